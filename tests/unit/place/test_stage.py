"""Staging against a loopback mirror, with a small C program for k0s."""

import base64
import hashlib
import logging
import os
import shutil
import ssl
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from agent.api.errors import AgentError, BadInput
from agent.api.host import Source
from agent.config import Config
from agent.host.stage import access, download, remote, stage

VERSION = "v1.34.3+k0s.0"
PEM = serialization.Encoding.PEM
PROGRAM = r"""
#include <stdio.h>
int main(void) {
    fclose(fopen("%s", "w"));
    puts("{\"k0s\": \"v1.34.3+k0s.0\", \"kubernetes\": \"1.34.3\"}");
}
"""


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture(scope="module")
def k0s(tmp_path_factory):
    """The program's bytes, and the file that it leaves when it runs."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    folder = tmp_path_factory.mktemp("k0s")
    program = PROGRAM % (folder / "ran")
    subprocess.run(["gcc", "-xc", "-o", folder / "k0s", "-"], input=program, text=True, check=True)
    return SimpleNamespace(data=(folder / "k0s").read_bytes(), ran=folder / "ran")


class Handler(BaseHTTPRequestHandler):
    """Serves `files`, in which bytes are a body, a number is a status, and text is a redirect."""

    def do_GET(self):
        mirror = self.server
        mirror.requests.append((self.path, self.headers["Range"]))
        mirror.logins.append(self.headers["Authorization"])
        answer = mirror.files.get(self.path.partition("?")[0], 404)
        if isinstance(answer, int):
            return self.send(answer)
        if isinstance(answer, str):
            return self.send(302, {"Location": answer})
        if not self.headers["Range"] or mirror.ranges == "ignored":
            return self.send(200, body=answer)
        start = int(self.headers["Range"][6:-1]) // (2 if mirror.ranges == "wrong" else 1)
        if start >= len(answer):
            return self.send(416)
        return self.send(
            206, {"Content-Range": f"bytes {start}-{len(answer) - 1}/{len(answer)}"}, answer[start:]
        )

    def send(self, code, headers=None, body=b""):
        self.send_response(code)
        length = {"Content-Length": len(body)} if self.server.says_length else {}
        for name, value in {**length, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: self.server.cut_at])
        self.server.may_close.wait()

    def log_message(self, *_):
        pass


@pytest.fixture
def start_mirror(k0s, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    # Loading the system's certificates takes longer than the rest of a test.
    monkeypatch.setattr(access, "_SYSTEM_BUNDLES", ())
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)
    servers = []

    def start(tls=None):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.files, server.requests, server.logins = {"/k0s": k0s.data}, [], []
        server.ranges, server.says_length, server.cut_at = "served", True, None
        server.may_close = threading.Event()
        server.may_close.set()
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.may_close.set()
        server.shutdown()
        server.server_close()


@pytest.fixture
def mirror(start_mirror):
    return start_mirror()


class Machine:
    def __init__(self, folder, mirror, k0s):
        self.binary, self.k0s, self.url = folder / "k0s", k0s, f"{mirror.url}/k0s"
        self.partial = folder / f".k0s-agent/k0s-{sha256(k0s.data)}.partial"
        self.progress = []
        folder.mkdir()
        self.binary.write_text("old")
        self.binary.chmod(0o751)
        k0s.ran.unlink(missing_ok=True)

    def stage(self, url=None, data=None, version=VERSION, checksums_url="", **config):
        checksum = "" if checksums_url else sha256(self.k0s.data if data is None else data)
        source = Source(url or self.url, checksum, checksums_url)
        return stage(source, version, self.binary, Config(**config), lambda *told: self.progress.append(told))

    def refused(self, *args, may_run=False, **kwargs):
        """The cause of a BadInput, which must leave nothing behind."""
        with pytest.raises(BadInput) as caught:
            self.stage(*args, **kwargs)
        assert os.listdir(self.binary.parent) == ["k0s"]
        assert may_run or not self.k0s.ran.exists()
        return caught.value.cause

    def delayed(self, *args, **kwargs):
        """The cause of a failure that a retry may mend."""
        with pytest.raises(AgentError) as caught:
            self.stage(*args, **kwargs)
        assert not isinstance(caught.value, BadInput)
        return caught.value.cause


@pytest.fixture
def host(tmp_path, mirror, k0s):
    return Machine(tmp_path / "bin", mirror, k0s)


def test_a_binary_is_staged_once_with_the_old_ones_mode(host, mirror, k0s):
    staged = host.stage()

    assert Path(staged.path).read_bytes() == k0s.data
    assert Path(staged.path).stat().st_mode & 0o777 == 0o751
    assert (staged.sha256, staged.size, staged.components.kubernetes) == (
        sha256(k0s.data),
        len(k0s.data),
        "1.34.3",
    )
    assert host.progress[-1] == (staged.size, staged.size)
    assert host.stage() == staged
    assert mirror.requests == [("/k0s", None)]


def test_a_damaged_staged_file_is_downloaded_again(host, k0s):
    Path(host.stage().path).write_bytes(b"damaged")

    assert Path(host.stage().path).read_bytes() == k0s.data


def test_the_download_is_synced_before_it_gets_its_name(host, disk_calls):
    name = Path(host.stage().path).name

    assert disk_calls[-3:] == [("fsync", f"{name}.partial"), ("rename", name), ("fsync", ".k0s-agent")]


@pytest.mark.parametrize(
    ("ranges", "asked"),
    [("served", ["bytes=1000-"]), ("ignored", ["bytes=1000-"]), ("wrong", ["bytes=1000-", None])],
)
def test_a_cut_download_is_resumed(host, mirror, k0s, ranges, asked):
    mirror.cut_at = 1000
    assert host.delayed().startswith(f"cannot download {host.url}")
    assert (host.partial.stat().st_size, host.partial.stat().st_mode & 0o111) == (1000, 0)
    mirror.cut_at, mirror.ranges = None, ranges

    assert Path(host.stage().path).read_bytes() == k0s.data
    assert [header for _, header in mirror.requests[1:]] == asked


@pytest.mark.parametrize("size", [1000, 1_000_000])
def test_a_stale_partial_file_is_not_blamed_on_the_checksum(host, mirror, k0s, size):
    host.partial.parent.mkdir(0o755)
    host.partial.write_bytes(bytes(size))

    assert Path(host.stage().path).read_bytes() == k0s.data
    assert [header for _, header in mirror.requests] == [f"bytes={size}-", None]


def test_a_download_that_stalls_times_out(host, mirror, monkeypatch):
    monkeypatch.setattr(remote, "STALL_TIMEOUT", 0.2)
    mirror.cut_at = 1000
    mirror.may_close.clear()

    assert host.delayed().startswith(f"{host.url} sent nothing for")


def test_a_wrong_checksum_names_the_url_and_both_hashes(host, k0s):
    expected = f"{host.url} has SHA-256 {sha256(k0s.data)}, but the expected checksum is {sha256(b'other')}"

    assert host.refused(data=b"other") == expected


@pytest.mark.parametrize(("code", "words"), [(403, "403 Forbidden"), (404, "404 Not Found")])
def test_place_4_a_refusal_names_the_code_and_url_and_no_secret(host, mirror, caplog, code, words):
    mirror.files["/k0s"] = code
    with caplog.at_level(logging.INFO):
        cause = host.refused(host.url.replace("//", "//me:hunter2@") + "?token=hunter2")

    assert cause == f"{host.url} answered {words}"
    assert mirror.logins == [f"Basic {base64.b64encode(b'me:hunter2').decode()}"]
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("code", [407, 408, 429, 503])
def test_a_passing_failure_is_not_the_upgrades_fault(host, mirror, code):
    mirror.files["/k0s"] = code

    assert host.delayed().startswith(f"{host.url} answered {code}")
    assert os.listdir(host.binary.parent) == ["k0s"]


def test_what_is_not_k0s_for_this_host_is_named_and_never_run(host, mirror, k0s):
    page, script = b"<!DOCTYPE html><p>Sign in", f"#!/bin/sh\ntouch {k0s.ran}\n".encode()
    foreign = k0s.data[:18] + (22).to_bytes(2, "little") + k0s.data[20:]
    for served, listed, words in [
        (page, k0s.data, "is an HTML page"),
        (page, page, "is an HTML page"),
        (script, script, "is not a Linux (ELF) executable"),
        (b"", b"", "is not a Linux (ELF) executable"),
        (foreign, foreign, "is built for s390x, but this host's architecture is"),
    ]:
        mirror.files["/k0s"] = served
        assert host.refused(data=listed).startswith(f"{host.url} {words}")


def test_another_version_is_refused(host):
    assert (
        host.refused(version="v1.34.3+k0s.1", may_run=True)
        == f"{host.url} is k0s {VERSION}, not v1.34.3+k0s.1"
    )


@pytest.mark.parametrize("program", ["/bin/true", "/bin/false"])
def test_another_program_is_refused(host, mirror, program):
    mirror.files["/k0s"] = Path(program).read_bytes()

    assert host.refused(data=mirror.files["/k0s"]).startswith(f"{host.url} is not a working k0s")


@pytest.mark.parametrize("says_length", [True, False])
def test_a_download_has_a_size_limit(host, mirror, monkeypatch, says_length):
    monkeypatch.setattr("agent.host.stage.BINARY", download.Cargo("k0s", 1000, 1))
    mirror.says_length = says_length

    assert "is larger than" in host.refused()


def test_a_full_disk_is_the_hosts_fault(host, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))

    assert host.delayed().endswith(f"{host.binary.parent}; 1 MiB is free")
    assert os.listdir(host.binary.parent) == ["k0s"]


def test_place_3_nothing_is_downloaded_for_a_binary_that_cannot_be_replaced(host, mirror):
    host.binary = Path("/nix/store/abc-k0s/bin/k0s")

    assert "the operating system manages it" in host.delayed()
    assert mirror.requests == []


def test_a_checksum_file_is_searched_for_the_decoded_name(host, mirror, k0s):
    mirror.files |= {"/k0s%2B0": "/k0s", "/sums": f"{sha256(k0s.data)} *k0s+0\n".encode()}

    assert host.stage(f"{mirror.url}/k0s%2B0", checksums_url=f"{mirror.url}/sums").sha256 == sha256(k0s.data)


def test_a_file_url_must_name_a_regular_file(host, k0s, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "k0s +1").write_bytes(k0s.data)

    assert host.refused((tmp_path / "pipe").as_uri()) == f"{tmp_path}/pipe is not a regular file"
    assert host.refused((tmp_path / "lost").as_uri()) == f"{tmp_path}/lost does not exist on this host"
    assert host.stage((tmp_path / "k0s +1").as_uri()).size == len(k0s.data)


def test_allowed_urls_hold_across_redirects_and_credentials_do_not(host, mirror, start_mirror):
    other = start_mirror()
    mirror.files["/k0s"] = f"{other.url}/k0s?signature=hunter2"

    cause = host.refused(allowed_urls=(mirror.url,))
    assert cause.startswith(f"{host.url} redirects, and {other.url}/k0s is not among")
    assert other.requests == []
    host.stage(host.url.replace("//", "//me:hunter2@"), allowed_urls=(mirror.url, other.url))
    assert other.logins == [None]


def test_a_redirect_may_not_loop_or_lead_to_a_file(host, mirror):
    mirror.files["/k0s"] = "/k0s"
    assert "redirects more than 10 times" in host.refused()
    mirror.files["/k0s"] = host.binary.as_uri()
    assert "which is not https or http" in host.refused()


def test_the_environments_proxy_is_used(host, mirror, start_mirror, k0s, monkeypatch):
    proxy = start_mirror()
    proxy.files[host.url] = k0s.data
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    host.stage()

    assert (proxy.requests, mirror.requests) == ([(host.url, None)], [])


@pytest.fixture
def tls_mirror(tmp_path, start_mirror):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string("CN=mirror"), timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    (tmp_path / "ca.pem").write_bytes(certificate.public_bytes(PEM))
    secret = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "key.pem").write_bytes(secret)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    return start_mirror(tls)


@pytest.mark.parametrize("store", ["environment", "system"])
def test_https_trusts_the_hosts_cas_and_no_others(host, tls_mirror, k0s, tmp_path, monkeypatch, store):
    assert "CERTIFICATE_VERIFY_FAILED" in host.delayed(f"{tls_mirror.url}/k0s")
    if store == "environment":
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    else:
        monkeypatch.setattr(access, "_SYSTEM_BUNDLES", (tmp_path / "lost.pem", tmp_path / "ca.pem"))

    assert host.stage(f"{tls_mirror.url}/k0s").sha256 == sha256(k0s.data)


def test_a_checksum_file_is_not_followed_from_https_to_http(host, mirror, tls_mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    tls_mirror.files["/sums"] = f"{mirror.url}/sums"

    assert host.refused(checksums_url=f"{tls_mirror.url}/sums").endswith("which is not https")


def test_with_trusted_keys_a_binary_needs_their_signature(host, mirror, k0s, tmp_path):
    first, second, stranger = (ec.generate_private_key(ec.SECP256R1()) for _ in range(3))
    keys = (str(tmp_path / "first.pub"), str(tmp_path / "second.pub"))
    for path, key in zip(keys, (first, second), strict=True):
        Path(path).write_bytes(
            key.public_key().public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
        )

    def signed(key, data):
        return base64.b64encode(key.sign(data, ec.ECDSA(hashes.SHA256()))) + b"\r\n"

    for signature, words in [
        (404, f"requires a signature, but {host.url}.sig answered 404"),
        (signed(stranger, k0s.data), "by a trusted key"),
        (signed(first, b"another file"), "by a trusted key"),
        (b"AAAA", "by a trusted key"),
        (b"<html>", "is an HTML page"),
    ]:
        mirror.files["/k0s.sig"] = signature
        assert words in host.refused(trusted_keys=keys)

    mirror.files["/k0s.sig"] = signed(second, k0s.data)
    host.stage(f"{host.url}?token=1", trusted_keys=keys)
    assert [path for path, _ in mirror.requests[-2:]] == ["/k0s.sig?token=1", "/k0s?token=1"]


def test_a_bad_trusted_key_is_the_hosts_fault(host, tmp_path):
    keys = (str(tmp_path / "key.pub"),)
    assert host.delayed(trusted_keys=keys).startswith("cannot read the trusted key")
    (tmp_path / "key.pub").write_text("not a key")
    assert host.delayed(trusted_keys=keys).endswith("is not an ECDSA public key in PEM")


def test_importing_staged_does_not_load_cryptography():
    code = "import sys, agent.host.stage; print('cryptography' in sys.modules)"
    root = Path(remote.__file__).parents[3]

    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "False\n"
