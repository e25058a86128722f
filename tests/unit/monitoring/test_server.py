import contextlib
import ipaddress
import socket
import ssl
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from agent.api.errors import BadInput
from agent.runtime import daemon
from agent.runtime.config import Config, Metrics, Tls
from agent.runtime.configloader import load_config
from agent.runtime.metrics import server as metrics
from agent.runtime.metrics.readings import Readings

READINGS = Readings(lambda: None)
SAMPLE = "k0s_agent_coordinator 0.0"


@pytest.fixture
def issue(tmp_path):
    """Writes NAME.crt and NAME.key, self-signed for loopback, and gives their paths."""

    def issue(name, password=None):
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
        dates = (now - timedelta(days=1), now + timedelta(days=1))
        loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
        builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, *dates)
        certificate = builder.add_extension(loopback, critical=False).sign(key, hashes.SHA256())
        lock = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
        pem, files = serialization.Encoding.PEM, (tmp_path / f"{name}.crt", tmp_path / f"{name}.key")
        files[0].write_bytes(certificate.public_bytes(pem))
        files[1].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, lock))
        return str(files[0]), str(files[1])

    return issue


@pytest.fixture
def serve():
    """Starts a server, and gives its address."""
    with contextlib.ExitStack() as cleanup:

        def serve(tls=None):
            server = cleanup.enter_context(metrics.serve(Metrics("127.0.0.1:0", tls), READINGS))
            cleanup.callback(server.shutdown)
            return server.server_address

        yield serve


def scrape(address, trusting=None, login=None):
    """The text, or None if the connection fails."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if trusting:
        context.load_verify_locations(trusting)
    if login:
        context.load_cert_chain(*login)
    url = f"{'https' if trusting else 'http'}://{address[0]}:{address[1]}/metrics"
    try:
        return httpx.get(url, verify=context, trust_env=False).raise_for_status().text
    except httpx.TransportError:
        return None


def test_plain_http_by_default(serve):
    assert SAMPLE in scrape(serve())


def test_with_tls_there_is_no_plain_http_and_a_silent_client_holds_up_no_other(serve, issue):
    certificate, key = issue("server")
    address = serve(Tls(certificate, key))

    assert scrape(address) is None
    with socket.create_connection(address):
        assert SAMPLE in scrape(address, certificate)


def test_a_client_ca_admits_only_its_own_clients(serve, issue):
    (certificate, key), known, stranger = issue("server"), issue("prometheus"), issue("stranger")
    address = serve(Tls(certificate, key, known[0]))

    assert scrape(address, certificate) is None
    assert scrape(address, certificate, stranger) is None
    assert SAMPLE in scrape(address, certificate, known)


def test_a_renewed_certificate_needs_no_restart(serve, issue):
    address = serve(Tls(*issue("server")))
    renewed, _ = issue("server")
    assert SAMPLE in scrape(address, renewed)


@pytest.mark.parametrize("fault", ["no key", "another's key", "encrypted key", "no client CA"])
def test_files_that_cannot_be_used_are_named_once_and_serve_nothing_until_mended(
    serve, issue, tmp_path, caplog, fault
):
    certificate, key = issue("server", b"secret" if fault == "encrypted key" else None)
    client = issue("client")
    if fault == "no key":
        (tmp_path / "server.key").unlink()
    if fault == "another's key":
        (tmp_path / "client.key").replace(key)
    if fault == "no client CA":
        (tmp_path / "client.crt").unlink()

    address = serve(Tls(certificate, key, client[0]))

    assert scrape(address) is None
    assert scrape(address, certificate) is None
    (logged,) = caplog.messages
    assert (client[0] if fault == "no client CA" else key) in logged
    assert SAMPLE in scrape(address, issue("server")[0], issue("client"))


@pytest.mark.parametrize("secure", [False, True])
def test_clients_that_drip_block_no_scrape(serve, issue, secure):
    files = issue("agent") if secure else None
    address = serve(files and Tls(*files))

    with contextlib.ExitStack() as held:
        drips = [
            held.enter_context(socket.create_connection(address, 60)) for _ in range(metrics.MOST_CLIENTS)
        ]
        assert SAMPLE in scrape(address, files and files[0])
        assert drips[0].recv(1) == b""


def answer_to(address, request):
    with socket.create_connection(address, 60) as client, contextlib.suppress(ConnectionError):
        client.sendall(request)
        return client.recv(100)
    return b""


def test_a_request_beyond_the_limit_is_dropped_unread(serve):
    def with_headers(size):
        return b"GET /metrics HTTP/1.0\r\n" + b"A: %s\r\n" % (b"a" * 1000) * (size // 1005) + b"\r\n"

    address = serve()
    assert answer_to(address, with_headers(metrics.LARGEST_REQUEST - 1000)).startswith(b"HTTP/1.0 200")
    assert answer_to(address, with_headers(metrics.LARGEST_REQUEST + 2000)) == b""


def test_a_path_that_is_no_url_is_refused_with_no_traceback(serve, capfd):
    assert answer_to(serve(), b"GET http://[ HTTP/1.0\r\n\r\n").startswith(b"HTTP/1.0 400")
    assert capfd.readouterr().err == ""


def test_a_silent_client_is_dropped(serve, monkeypatch):
    monkeypatch.setattr(metrics, "CLIENT_TIMEOUT", 0.05)
    with socket.create_connection(serve(), timeout=60) as silent:
        assert silent.recv(1) == b""


def test_a_taken_port_is_logged_and_does_not_stop_the_daemon(serve, caplog):
    address = f"127.0.0.1:{serve()[1]}"
    daemon._serve_metrics(Config(metrics=Metrics(address)), READINGS)
    assert f"cannot serve metrics on {address}: Address already in use. Change metrics.address" in caplog.text


def test_tls_paths_are_relative_to_the_config_file(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text("metrics: {tls: {certificate: a.crt, key: /etc/a.key, clientCA: pki/ca.crt}}")
    assert load_config(file).metrics == Metrics(
        tls=Tls(f"{tmp_path}/a.crt", "/etc/a.key", f"{tmp_path}/pki/ca.crt")
    )


@pytest.mark.parametrize(
    ("tls", "cause"),
    [
        ("", "metrics.tls has no value"),
        ("true", "must be a mapping"),
        ("{certificate: a}", "metrics.tls.key .*is missing"),
        ("{clientCA: a}", "metrics.tls.certificate .*is missing"),
        ("{certificate: a, key: b, clientCa: c}", "did you mean clientCA"),
        ("{certificate: a, key: b, clientCA: }", "metrics.tls.clientCA has no value"),
        ("{certificate: a, key: b, clientCA: ''}", "metrics.tls.clientCA must be the path"),
        ("{certificate: a, key: '-----BEGIN PRIVATE KEY----- secret'}", "metrics.tls.key must be the path"),
    ],
)
def test_half_written_tls_is_refused(tmp_path, tls, cause):
    file = tmp_path / "config.yaml"
    file.write_text(f"metrics:\n  tls: {tls}")
    with pytest.raises(BadInput, match=cause) as refused:
        load_config(file)
    assert "secret" not in str(refused.value)
