"""The download of official releases, from the lab's own release server on loopback."""

import base64
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from agent.k0s.skew import newest_of
from agent.k0s.version import Minor
from tests.e2e.kit import eventually
from tests.lab import airgap, official
from tests.lab.base import ARCH, HERE
from tests.staging import KEYS, program, sha256

EARLY, OLD, NEW = "v1.34.3+k0s.0", "v1.35.4+k0s.0", str(newest_of(Minor(1, 36)))
NAME = f"k0s-{NEW}-{ARCH}"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return SimpleNamespace(
        k0s=program(tmp_path_factory.mktemp("k0s")), ours=KEYS["rsa"](), theirs=KEYS["rsa"]()
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    with subprocess.Popen([sys.executable, "-I", HERE / "server.py", folder, *map(str, address)]) as process:
        try:
            eventually(lambda: socket.create_connection(address).close() is None, "the server")
            yield SimpleNamespace(folder=folder, url="http://{}:{}/".format(*address))
        finally:
            process.kill()


def public(key):
    return key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def signed(key, data):
    return base64.b64encode(key.sign(data, padding.PKCS1v15(), hashes.SHA256()))


@pytest.fixture
def site(server, made, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("no_proxy", "*")
    folder = tmp_path / "releases"

    def publish(version, data):
        name, assets = f"k0s-{version}-{ARCH}", server.folder / version
        assets.mkdir(exist_ok=True)
        (assets / name).write_bytes(data)
        (assets / f"{name}.sig").write_bytes(signed(made.ours, data))
        bundle = airgap.file_name(version)
        (assets / bundle).write_text(f"images of {version}")
        listed = {f"{name}.sig": b"", name: data, bundle: (assets / bundle).read_bytes()}
        (assets / "sha256sums.txt").write_text(
            "".join(f"{sha256(listed[each])} *{each}\n" for each in listed)
        )
        if version != EARLY:
            (assets / "cosign.pub").write_bytes(public(made.ours))

    def run(*words):
        status = official.main([str(folder), "--from", server.url, *map(str, words)])
        return status, capsys.readouterr().err

    for version in (EARLY, OLD, NEW):
        publish(version, made.k0s.data + version.encode())
    return SimpleNamespace(folder=folder, assets=server.folder / NEW, publish=publish, run=run)


def test_releases_arrive_under_the_names_that_the_lab_wants_and_are_downloaded_once(site, made):
    assert site.run(EARLY, OLD, "1.36")[0] == 0

    found = {path.name: (path.read_bytes(), os.access(path, os.X_OK)) for path in site.folder.iterdir()}
    assert found == {
        f"k0s-{each}-{ARCH}": (made.k0s.data + each.encode(), True) for each in (EARLY, OLD, NEW)
    }
    assert not made.k0s.ran.exists()

    (site.assets / NAME).unlink()
    assert site.run(NEW)[0] == 0


def test_bundles_arrive_under_the_name_that_each_minor_gives_them(site):
    assert site.run(OLD, NEW, "--bundles")[0] == 0

    assert {path.name: path.read_text() for path in site.folder.glob("*bundle*")} == {
        f"k0s-airgap-bundle-{OLD}-{ARCH}": f"images of {OLD}",
        f"k0s-airgap-bundle-{NEW}-linux-{ARCH}.tar": f"images of {NEW}",
    }


def test_a_bundle_that_differs_from_its_checksum_is_refused(site):
    (site.assets / airgap.file_name(NEW)).write_text("other images")

    status, said = site.run(NEW, "--bundles")

    assert (status, "but the expected checksum is" in said) == (1, True), said
    assert list(site.folder.glob("*bundle*")) == []


@pytest.mark.parametrize("name", [NAME, f"{NAME}.partial"])
def test_a_file_that_is_damaged_or_cut_short_is_made_whole(site, made, name):
    site.folder.mkdir()
    (site.folder / name).write_bytes(made.k0s.data[:1000] + b"damage" * (name == NAME))

    assert site.run(NEW)[0] == 0
    assert [path.read_bytes() for path in site.folder.iterdir()] == [made.k0s.data + NEW.encode()]


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda site, made: (site.assets / NAME).write_bytes(made.k0s.data), "but the expected checksum is"),
        (lambda site, made: (site.assets / NAME).unlink(), "answered 404"),
        (lambda site, made: (site.assets / "sha256sums.txt").write_text(""), "lists no checksum"),
        (lambda site, made: (site.assets / f"{NAME}.sig").unlink(), "requires a signature"),
        (
            lambda site, made: (site.assets / "cosign.pub").write_bytes(public(made.theirs)),
            "by a trusted key",
        ),
        (lambda site, made: (site.assets / "cosign.pub").write_text("<html>"), "public key in PEM"),
        (lambda site, made: (site.assets / "cosign.pub").unlink(), "cosign.pub answered 404"),
        (lambda site, made: site.publish(NEW, b"#!/bin/sh\n"), "is not a Linux (ELF) executable"),
    ],
)
def test_what_cannot_be_verified_is_refused_and_the_lab_never_finds_it(site, made, harm, words):
    harm(site, made)

    status, said = site.run(NEW)

    assert (status, words in said) == (1, True), said
    assert not (site.folder / NAME).exists()


def test_a_key_of_ones_own_replaces_the_published_one_also_for_what_is_here_already(site, made, tmp_path):
    for name in ("ours", "theirs"):
        (tmp_path / name).write_bytes(public(getattr(made, name)))

    assert "Give it with --key" in site.run(EARLY)[1]
    assert site.run(EARLY, NEW, "--key", tmp_path / "ours")[0] == 0
    assert "by a trusted key" in site.run(NEW, "--key", tmp_path / "theirs")[1]
    assert not (site.folder / NAME).exists()


@pytest.mark.parametrize(
    ("asked", "words"),
    [("1.99", "knows no release of 1.99"), ("1.36.3", "is not a k0s version"), ("1.27", "no checksums")],
)
def test_a_release_that_cannot_be_had_is_named(site, asked, words):
    status, said = site.run(asked)

    assert (status, words in said) == (1, True), said
