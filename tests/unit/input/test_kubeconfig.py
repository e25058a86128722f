import base64
import contextlib
import json
import ssl
import sys
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from agent.api.errors import AgentError, BadInput
from agent.kube.kubeconfig import load_kubeconfig, parse_kubeconfig

PEM = serialization.Encoding.PEM


class Identity:
    """A certificate with none of the extensions that strict verification asks for."""

    def __init__(self, name, issuer=None):
        self.secret = ec.generate_private_key(ec.SECP256R1())
        self.name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
        now, day = datetime.now(UTC), timedelta(days=1)
        builder = x509.CertificateBuilder(
            (issuer or self).name, self.name, self.secret.public_key(), 1, now - day, now + day
        )
        extension = (
            x509.SubjectAlternativeName([x509.DNSName(name)]) if issuer else x509.BasicConstraints(True, None)
        )
        signed = builder.add_extension(extension, False).sign((issuer or self).secret, hashes.SHA256())
        self.certificate = signed.public_bytes(PEM).decode()
        self.key = self.key_with(serialization.NoEncryption())

    def key_with(self, encryption):
        return self.secret.private_bytes(
            PEM, serialization.PrivateFormat.TraditionalOpenSSL, encryption
        ).decode()


CA, STRANGER = Identity("ca"), Identity("stranger")
SERVER, CLIENT = Identity("kubernetes", CA), Identity("admin", CA)


def inline(text):
    return base64.b64encode(text.encode()).decode()


TRUST = {"certificate-authority-data": inline(CA.certificate)}
ADMIN = {"client-certificate-data": inline(CLIENT.certificate), "client-key-data": inline(CLIENT.key)}


def kubeconfig(cluster=TRUST, user=ADMIN, **top):
    document = {
        "current-context": "b",
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}} for name in "ab"],
        "clusters": [
            {"name": "a"},
            {"name": "b", "cluster": {"server": "https://localhost:6443/"} | cluster},
        ],
        "users": [{"name": "a", "user": {"auth-provider": {"name": "oidc"}}}, {"name": "b", "user": user}],
        "preferences": {},
    }
    return json.dumps(document | top)


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "config").write_text(text)
        return load_kubeconfig(tmp_path / "config")

    return load


@pytest.fixture
def seen_as(tmp_path):
    """Shakes hands with a server in memory, and gives the name by which that knows the client."""
    (tmp_path / "server.pem").write_text(SERVER.certificate + SERVER.key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem")
    context.load_verify_locations(cadata=CA.certificate)
    context.verify_mode = ssl.CERT_REQUIRED

    def seen_as(config, host="kubernetes"):
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = config.tls.wrap_bio(down, up, server_hostname=host)
        server = context.wrap_bio(up, down, server_side=True)
        for side in (client, server) * 3:
            with contextlib.suppress(ssl.SSLWantReadError):
                side.do_handshake()
        return server.getpeercert()["subject"][0][0][1]

    return seen_as


def test_inline_certificates_of_the_current_context_are_used(load, seen_as, tmp_path):
    config = load("\ufeff# mine\r\n---\r\n" + kubeconfig(TRUST | {"tls-server-name": "kubernetes"}))
    assert (config.server, config.headers) == ("https://localhost:6443", {})
    assert (config.files, config.client_certificate) == ((tmp_path / "config",), CLIENT.certificate.encode())
    assert seen_as(config, "localhost") == "admin"
    assert not config.tls.verify_flags & ssl.VERIFY_X509_STRICT


def test_the_kubelets_one_file_holds_certificate_and_key(load, seen_as, tmp_path):
    (tmp_path / "ca.crt").write_text(f"# Autorité\n{CA.certificate}".replace("\n", "\r\n"))
    (both := tmp_path / "kubelet-client-current.pem").write_text(CLIENT.certificate + CLIENT.key)
    user = {"client-certificate": str(both), "client-key": both.name}
    config = load(kubeconfig({"certificate-authority": "ca.crt"}, user))
    assert seen_as(config) == "admin"
    assert config.files == (tmp_path / "config", tmp_path / "ca.crt", both)
    assert config.client_certificate == CLIENT.certificate.encode()


@pytest.mark.parametrize(
    "cluster",
    [{"certificate-authority-data": inline(STRANGER.certificate)}, TRUST | {"tls-server-name": "other"}, {}],
)
def test_the_server_is_verified(load, seen_as, cluster):
    with pytest.raises(ssl.SSLCertVerificationError):
        seen_as(load(kubeconfig(cluster)), "localhost" if "tls-server-name" in cluster else "kubernetes")


def test_verification_can_be_turned_off(load, seen_as):
    assert seen_as(load(kubeconfig({"insecure-skip-tls-verify": True}))) == "admin"


def test_a_token_is_sent_and_never_shown(tmp_path):
    config = parse_kubeconfig(kubeconfig(user={"token": "hunter2"}), "the token", tmp_path)
    assert (config.headers, config.files, config.client_certificate) == (
        {"Authorization": "Bearer hunter2"},
        (),
        b"",
    )
    assert "hunter2" not in repr(config)


def test_a_token_file_wins_and_is_watched(load, tmp_path):
    (tmp_path / "token").write_text("fresh\r\n")
    config = load(kubeconfig(user={"token": "stale", "tokenFile": "token"}))
    assert (config.headers, config.files[-1]) == ({"Authorization": "Bearer fresh"}, tmp_path / "token")


def test_a_lone_context_needs_no_choosing(load):
    lone = {"current-context": "", "contexts": [{"name": "x", "context": {"cluster": "b"}}], "users": None}
    assert load(kubeconfig({"server": "192.0.2.1:6443"}, **lone)).server == "https://192.0.2.1:6443"


def plugin(code, **fields):
    return {"exec": {"command": sys.executable, "args": ["-Sc", code]} | fields}


def test_an_exec_plugin_gives_a_token_and_a_certificate(load, seen_as):
    code = (
        "import json, os; asked = json.loads(os.environ['KUBERNETES_EXEC_INFO']);"
        "token = {'token': asked['spec']['cluster']['server']};"
        "print(json.dumps({'status': json.loads(os.environ['PAIR']) | token}))"
    )
    pair = json.dumps({"clientCertificateData": CLIENT.certificate, "clientKeyData": CLIENT.key})
    config = load(
        kubeconfig(user=plugin(code, env=[{"name": "PAIR", "value": pair}], provideClusterInfo=True))
    )
    assert config.headers == {"Authorization": "Bearer https://localhost:6443/"}
    assert seen_as(config) == "admin"


@pytest.mark.parametrize(
    ("user", "cause"),
    [
        (plugin("raise SystemExit(3)"), "exit status 3"),
        (plugin("print('hunter2')"), "did not print an ExecCredential"),
        ({"exec": {"command": "./login", "installHint": "Install it."}}, "cannot be run.*Install it"),
    ],
)
def test_a_failed_exec_plugin_is_named(load, user, cause):
    with pytest.raises(AgentError, match=cause):
        load(kubeconfig(user=user))


LOCKED = CLIENT.key_with(serialization.BestAvailableEncryption(b"x"))
FAULTS = {
    "not a kubeconfig": "kind: Pod",
    "one YAML document": f"{kubeconfig()}\n---\n{kubeconfig()}",
    "current-context is not set": kubeconfig(**{"current-context": None}),
    r"no context named 'c' \(it has: a, b\)": kubeconfig(**{"current-context": "c"}),
    "cluster 'a': server is missing": kubeconfig(**{"current-context": "a"}),
    "2 users are named 'b'": kubeconfig(users=[{"name": "b"}] * 2),
    "server is not a URL": kubeconfig({"server": "https://me:hunter2@localhost"}),
    "not a URL such as": kubeconfig({"server": "https://localhost:port"}),
    "with --raw": kubeconfig({"certificate-authority-data": "DATA+OMITTED"}),
    "client-key-data is not base64": kubeconfig(user=ADMIN | {"client-key-data": CLIENT.key}),
    "certificate-authority is not a PEM": kubeconfig({"certificate-authority-data": inline("hunter2")}),
    "certificate-authority: cannot read .*ca.crt": kubeconfig({"certificate-authority": "ca.crt"}),
    "both a certificate-authority and insecure": kubeconfig(TRUST | {"insecure-skip-tls-verify": True}),
    "client-key is missing": kubeconfig(user=ADMIN | {"client-key-data": None}),
    "client-certificate is missing": kubeconfig(user=ADMIN | {"client-certificate-data": None}),
    "does not belong": kubeconfig(user=ADMIN | {"client-key-data": inline(STRANGER.key)}),
    "encrypted": kubeconfig(user=ADMIN | {"client-key-data": inline(LOCKED)}),
    "line break": kubeconfig(user={"token": "hunter2\nb"}),
    "token .* must be text": kubeconfig(user={"token": ["hunter2"]}),
    "proxy-url is not a URL": kubeconfig(TRUST | {"proxy-url": "ftp://me:hunter2@localhost"}),
    "Percent-encode": kubeconfig(TRUST | {"proxy-url": "http://localhost:1/hunter2@localhost"}),
    "uses as-user-extra": kubeconfig(user=ADMIN | {"as": "viewer", "as-user-extra": {"a": ["b"]}}),
    "need a user's name": kubeconfig(user=ADMIN | {"as-groups": ["viewers"]}),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_named_with_its_file_and_no_secret(load, tmp_path, cause):
    with pytest.raises(BadInput, match=f"^{tmp_path}/config.*{cause}") as caught:
        load(FAULTS[cause])
    assert "hunter2" not in str(caught.value)


def test_several_files_merge_as_in_kubectl(tmp_path):
    def write(folder, **document):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "token").write_text(f"of-{folder}")
        (tmp_path / folder / "config").write_text(json.dumps(document))
        return tmp_path / folder / "config"

    def cluster(server):
        return [{"name": "c", "cluster": {"server": server}}]

    first = write("a", clusters=cluster("http://first"), **{"current-context": "x"})
    contexts = [{"name": name, "context": {"cluster": "c", "user": user}} for name, user in ("xu", "yv")]
    users = [{"name": "u", "user": {"tokenFile": "token"}}]
    second = write(
        "b", clusters=cluster("http://second"), contexts=contexts, users=users, **{"current-context": "y"}
    )

    merged = load_kubeconfig(first, second)
    assert (merged.server, merged.headers) == ("http://first", {"Authorization": "Bearer of-b"})
    assert {first, second} < set(merged.files)
