import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from agent.host.downloads import remote
from tests.mirror import Mirror, private_ca
from tests.staging import Machine, program


@pytest.fixture
def disk_calls(monkeypatch):
    """Each fsync and rename from now on, with the name of the file that was synced or replaced."""
    calls = []
    fsync, replace = os.fsync, os.replace

    def record_fsync(descriptor):
        calls.append(("fsync", Path(os.readlink(f"/proc/self/fd/{descriptor}")).name))
        fsync(descriptor)

    def record_replace(source, target):
        calls.append(("rename", Path(target).name))
        replace(source, target)

    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(os, "replace", record_replace)
    return calls


@pytest.fixture
def as_root():
    if os.geteuid() != 0:
        pytest.skip("needs root, to set owners")


@pytest.fixture(scope="session")
def k0s(tmp_path_factory):
    return program(tmp_path_factory.mktemp("k0s"))


@pytest.fixture
def start_mirror(k0s, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    # Loading the system's certificates takes longer than the rest of a test.
    monkeypatch.setattr(remote, "_SYSTEM_BUNDLES", ())
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)
    with ExitStack() as servers:

        def start(tls=None):
            server = servers.enter_context(Mirror(tls=tls))
            server.files["/k0s"] = k0s.data
            return server

        yield start


@pytest.fixture
def mirror(start_mirror):
    return start_mirror()


@pytest.fixture
def tls_mirror(tmp_path, start_mirror):
    """Its CA is ca.pem in `tmp_path`."""
    return start_mirror(private_ca(tmp_path))


@pytest.fixture
def machine(tmp_path, mirror, k0s):
    return Machine(tmp_path / "bin", mirror, k0s)
