"""Trusted keys, against files that the real cosign has signed. It is conda-forge's, and runs with no network."""

import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from msgspec.structs import replace

from agent.api.errors import BadInput
from agent.api.host import Source
from agent.host.downloads.bundles import fetch_bundle
from agent.runtime.config import Config
from tests.lab import images
from tests.lab.base import CACHE, HERE, run
from tests.lab.cache import cached, prepare_machine, tools_python
from tests.mirror import Mirror
from tests.staging import KEYS, VERSION, Machine, program, sha256
from tests.unit.host.kit import INSTALL


def _fetch(path):
    # The major version that k0s signs with. Debian's build imports no RSA key.
    prepare_machine()
    with tempfile.TemporaryDirectory(dir=CACHE) as work:
        run(tools_python(), "-I", HERE / "fetch_conda.py", work, "cosign 3.*")
        Path(work, "prefix/bin/cosign").rename(path / "cosign")


@pytest.fixture(scope="module")
def signer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cosign")
    binary = cached(CACHE / "cosign-3", _fetch, "fetching cosign (once)") / "cosign"

    def cosign(*words):
        env = {"COSIGN_PASSWORD": "", "HOME": str(folder), "PATH": os.environ["PATH"]}
        command = ["unshare", "--net", binary, *words]
        return subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, check=True).stdout

    def sign(key, data):
        (folder / "blob").write_bytes(data)
        detached = ("--use-signing-config=false", "--new-bundle-format=false", "--tlog-upload=false")
        return cosign("sign-blob", "--yes", *detached, f"--key={key}.key", "blob")

    for name in ("ours", "theirs"):
        cosign("generate-key-pair", f"--output-key-prefix={name}")
    return SimpleNamespace(sign=sign, cosign=cosign, folder=folder, trusted=(str(folder / "ours.pub"),))


@pytest.fixture
def mirror(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with Mirror() as server:
        yield server


def test_a_binary_runs_only_once_cosign_has_signed_it_with_a_trusted_key(signer, mirror, tmp_path):
    k0s = program(tmp_path)
    host, mirror.files["/k0s"] = Machine(tmp_path / "bin", mirror, k0s), k0s.data

    assert "requires a signature" in host.refused(trusted_keys=signer.trusted)
    for key, data in (("theirs", k0s.data), ("ours", k0s.data + b"\0")):
        mirror.files["/k0s.sig"] = signer.sign(key, data)
        assert "is not a signature of the file" in host.refused(trusted_keys=signer.trusted)

    mirror.files |= {"/k0s.sig": signer.sign("ours", k0s.data), "/k0s": k0s.data + b"\0"}
    assert "but the expected checksum is" in host.refused(trusted_keys=signer.trusted)

    mirror.files["/k0s"] = k0s.data
    assert host.stage(trusted_keys=signer.trusted).components.k0s == VERSION
    assert k0s.ran.exists()


# cosign 3.0 crashes on an Ed25519 key unless it can reach the transparency log.
@pytest.mark.parametrize("kind", ["rsa", "p384", "p521"])
def test_every_kind_of_key_that_cosign_imports_can_be_trusted(signer, mirror, tmp_path, kind):
    pem = KEYS[kind]().private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (signer.folder / f"{kind}.pem").write_bytes(pem)
    signer.cosign("import-key-pair", f"--key={kind}.pem", f"--output-key-prefix={kind}")
    k0s, trusted = program(tmp_path), (str(signer.folder / f"{kind}.pub"),)
    host, mirror.files["/k0s"] = Machine(tmp_path / "bin", mirror, k0s), k0s.data

    mirror.files["/k0s.sig"] = signer.sign(kind, k0s.data + b"\0")
    assert "is not a signature of the file" in host.refused(trusted_keys=trusted)

    mirror.files["/k0s.sig"] = signer.sign(kind, k0s.data)
    assert host.stage(trusted_keys=trusted).components.k0s == VERSION


def test_a_bundle_needs_a_signature_too(signer, mirror, tmp_path):
    data = mirror.files["/bundle"] = images.archive(images.PAUSE)

    def fetch():
        source, install = (
            Source(f"{mirror.url}/bundle", sha256(data)),
            replace(INSTALL, data_dir=str(tmp_path)),
        )
        return fetch_bundle(source, install, Config(trusted_keys=signer.trusted), lambda *_: None, "")

    for signature in (404, signer.sign("theirs", data)):
        mirror.files["/bundle.sig"] = signature
        with pytest.raises(BadInput, match="signature"):
            fetch()
    assert list(tmp_path.iterdir()) == []

    mirror.files["/bundle.sig"] = signer.sign("ours", data)
    assert list(fetch().images) == [f"docker.io/{images.PAUSE}"]
