"""A release of both architectures, signed with a key that is made for the test."""

import shutil
import sys

import pytest

from tests.e2e.packages import built
from tests.lab.base import CHECKOUT, run
from tests.lab.cache import provide


class Keyring:
    def __init__(self, folder):
        self.folder = folder

    def gpg(self, *words):
        return run("gpg", "--batch", *words, GNUPGHOME=str(self.folder))

    def make_key(self, address, algorithm="rsa3072"):
        self.gpg("--passphrase=", "--quick-generate-key", f"Test <{address}>", algorithm, "sign", "never")
        return address

    def release(self, folder, key):
        run(
            sys.executable,
            CHECKOUT / "packaging/release.py",
            "--key",
            key,
            folder,
            GNUPGHOME=str(self.folder),
        )


@pytest.fixture(scope="session")
def keyring(tmp_path_factory):
    provide({"gpg": "gpg", "gpg-agent": "gpg-agent", "gpgv": "gpgv"})
    keyring = Keyring(tmp_path_factory.mktemp("gpg"))
    yield keyring
    run("gpgconf", "--kill", "gpg-agent", GNUPGHOME=str(keyring.folder))


@pytest.fixture(scope="session")
def dist():
    return built("amd64", "arm64")


@pytest.fixture(scope="session")
def release(dist, keyring, tmp_path_factory):
    folder = shutil.copytree(dist, tmp_path_factory.mktemp("release") / "dist")
    # Twice, since a folder that has been signed must take another key.
    for address in ("former@example.org", "release@example.org"):
        keyring.release(folder, keyring.make_key(address))
    yield folder
    shutil.rmtree(folder)
