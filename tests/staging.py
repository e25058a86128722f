"""A host that stages from a mirror, with a small C program for k0s."""

import hashlib
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from agent.api.errors import AgentError, BadInput
from agent.api.host import Source
from agent.host.downloads.staging import stage
from agent.runtime.config import Config

VERSION = "v1.34.3+k0s.0"
KEYS = {
    "p256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "p384": lambda: ec.generate_private_key(ec.SECP384R1()),
    "p521": lambda: ec.generate_private_key(ec.SECP521R1()),
    "rsa": lambda: rsa.generate_private_key(65537, 2048),
    "ed25519": ed25519.Ed25519PrivateKey.generate,
}
_PROGRAM = r"""
#include <stdio.h>
int main(void) {
    fclose(fopen("%s", "w"));
    puts("{\"k0s\": \"%s\", \"kubernetes\": \"%s\"}");
}
"""


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def program(folder, version=VERSION):
    """Its bytes, and the file that it leaves when it runs."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    text = _PROGRAM % (folder / "ran", version, version[1:].partition("+")[0])
    subprocess.run(["gcc", "-xc", "-o", folder / "k0s", "-"], input=text, text=True, check=True)
    return SimpleNamespace(data=(folder / "k0s").read_bytes(), ran=folder / "ran")


class Machine:
    def __init__(self, folder, mirror, k0s):
        self.binary, self.k0s, self.url = folder / "k0s", k0s, f"{mirror.url}/k0s"
        self.partial = folder / f".k0s-agent/k0s-{sha256(k0s.data)}.partial"
        self.progress = []
        folder.mkdir()
        self.binary.write_text("old")
        self.binary.chmod(0o751)
        k0s.ran.unlink(missing_ok=True)

    def stage(self, url=None, data=None, version=VERSION, checksums_url="", run="", **config):
        checksum = "" if checksums_url else sha256(self.k0s.data if data is None else data)
        source = Source(url or self.url, checksum, checksums_url)
        return stage(
            source, version, self.binary, Config(**config), lambda *told: self.progress.append(told), run
        )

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
