"""Staging against a loopback mirror, with a small C program for k0s."""

import base64
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from agent.api.errors import BadInput
from agent.host.downloads import remote, transfer
from tests.staging import VERSION, sha256

PEM = serialization.Encoding.PEM


@pytest.fixture
def host(machine):
    return machine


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


def test_a_cut_download_of_no_stated_length_is_not_blamed_on_the_checksum(host, mirror, k0s):
    mirror.cut_at, mirror.says_length = 1000, False

    assert Path(host.stage().path).read_bytes() == k0s.data
    assert [header for _, header in mirror.requests] == [None, "bytes=1000-"]


def test_the_binary_that_a_host_went_back_from_is_not_downloaded_again(host, mirror):
    staged = host.stage()
    Path(staged.path).rename(Path(staged.path).with_name(f"kept-{staged.sha256}"))

    assert host.stage() == staged
    assert len(mirror.requests) == 1


def test_a_download_that_stalls_times_out(host, mirror, monkeypatch):
    monkeypatch.setattr(remote, "STALL_TIMEOUT", 0.2)
    mirror.cut_at = 1000
    mirror.may_close.clear()

    assert host.delayed().startswith(f"{host.url} sent nothing for")


def test_a_wrong_checksum_names_the_url_and_both_hashes(host, k0s):
    expected = f"{host.url} has SHA-256 {sha256(k0s.data)}, but the expected checksum is {sha256(b'other')}"

    assert host.refused(data=b"other") == expected


@pytest.mark.parametrize(("code", "words"), [(403, "403 Forbidden"), (404, "404 Not Found")])
def test_a_refusal_names_the_code_and_url_and_no_secret(host, mirror, caplog, code, words):
    mirror.files["/k0s"] = code
    with caplog.at_level(logging.INFO):
        cause = host.refused(host.url.replace("//", "//me:hunter2@") + "?token=hunter2")

    assert cause == f"{host.url.replace('//', '//***@')}?*** answered {words}"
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
    monkeypatch.setattr("agent.host.downloads.staging.BINARY", transfer.DownloadKind("k0s", 1000, 1))
    mirror.says_length = says_length

    assert "is larger than" in host.refused()


def test_a_checksum_file_has_a_size_limit(host, mirror):
    # Only one byte is sent, so the stated length alone must be enough.
    mirror.files["/sums"], mirror.cut_at = bytes((1 << 20) + 1), 1

    assert host.refused(checksums_url=f"{mirror.url}/sums").endswith("is larger than 1024 KiB")
    mirror.says_length, mirror.cut_at = False, None
    assert host.refused(checksums_url=f"{mirror.url}/sums").endswith("is larger than 1024 KiB")


def test_a_checksum_file_is_read_once_in_a_run_and_again_in_the_next(host, mirror, k0s):
    mirror.files["/sums"] = f"{sha256(k0s.data)} *k0s\n".encode()

    for run in ("k0s/1", "k0s/1", "k0s/2"):
        host.stage(checksums_url=f"{mirror.url}/sums", run=run)

    assert [path for path, _ in mirror.requests] == ["/sums", "/k0s", "/sums"]


def test_a_full_disk_is_the_hosts_fault(host, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))

    assert host.delayed().endswith(f"{host.binary.parent}; 1 MiB is free")
    assert os.listdir(host.binary.parent) == ["k0s"]


def test_nothing_is_downloaded_for_a_binary_that_cannot_be_replaced(host, mirror):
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
    assert cause.startswith(f"{host.url} redirects, and {other.url}/k0s?*** is not among")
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


@pytest.mark.parametrize("store", ["environment", "system"])
def test_https_trusts_the_hosts_cas_and_no_others(host, tls_mirror, k0s, tmp_path, monkeypatch, store):
    assert "CERTIFICATE_VERIFY_FAILED" in host.delayed(f"{tls_mirror.url}/k0s")
    if store == "environment":
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    else:
        monkeypatch.setattr(remote, "_SYSTEM_BUNDLES", (tmp_path / "lost.pem", tmp_path / "ca.pem"))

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
        (b"A" * 65537, "is larger than 64 KiB"),
    ]:
        mirror.files["/k0s.sig"] = signature
        assert words in host.refused(trusted_keys=keys)

    mirror.files["/k0s.sig"] = signed(second, k0s.data)
    host.stage(f"{host.url}?token=1", trusted_keys=keys)
    assert [path for path, _ in mirror.requests[-2:]] == ["/k0s.sig?token=1", "/k0s?token=1"]

    # The saved signature needs no mirror, and counts only while its key is trusted.
    mirror.files.clear()
    host.stage(trusted_keys=keys)
    k0s.ran.unlink()
    with pytest.raises(BadInput, match="requires a signature"):
        host.stage(trusted_keys=keys[:1])
    assert not k0s.ran.exists()


def test_a_bad_trusted_key_is_the_hosts_fault(host, tmp_path):
    keys = (str(tmp_path / "key.pub"),)
    assert host.delayed(trusted_keys=keys).startswith("cannot read the trusted key")
    (tmp_path / "key.pub").write_text("not a key")
    assert host.delayed(trusted_keys=keys).endswith("is not an ECDSA, RSA or Ed25519 public key in PEM")


def test_importing_staged_does_not_load_cryptography():
    code = "import sys, agent.host.downloads.staging; print('cryptography' in sys.modules)"
    root = Path(remote.__file__).parents[3]

    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "False\n"
