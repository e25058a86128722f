"""Obtains and checks the checksum and the signature of a download.

Both are saved beside the file, so that it can be verified again later without contacting the mirror.
"""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agent.api.host import Source
from agent.host.act.stage.checksums import expected_sha256
from agent.host.act.stage.remote import Remote
from agent.runtime.config import Config
from agent.runtime.files import read_bounded, write_durably


@dataclass(frozen=True)
class Proof:
    source: Source
    # A checksum from a checksum file is cached for one run only, since the mirror may be fixed before the next.
    run: str
    folder: Path

    @property
    def sum_file(self) -> Path:
        key = "\n".join((self.run, self.source.url, self.source.checksums_url))
        return self.folder / f"sum-{hashlib.sha256(key.encode()).hexdigest()}"

    def signature_file(self, sha256: str) -> Path:
        return self.folder / f"signature-{sha256}"

    def known_sha256(self) -> str:
        """Return the checksum from the Upgrade or from the cache, or "" if it must be fetched from the mirror."""
        text = self.source.sha256 or _saved(self.sum_file).decode(errors="replace")
        return text.lower() if re.fullmatch("[0-9a-fA-F]{64}", text) else ""

    def obtain(self, config: Config, remote: Remote) -> tuple[str, bytes]:
        """Return the SHA-256 that the file must have, and a signature to pass to `confirm` if this host needs
        one.
        """
        sha256 = self.known_sha256() or expected_sha256(self.source, remote)
        if not config.trusted_keys:
            return sha256, b""
        # Imported here, so that the daemon does not load the cryptography package.
        from agent.host.act.stage.signature import early_signature

        keys, saved = [Path(key) for key in config.trusted_keys], _saved(self.signature_file(sha256))
        return sha256, early_signature(self.source.url, sha256, keys, remote, saved)

    def confirm(self, file: Path, sha256: str, signature: bytes, config: Config, remote: Remote) -> bytes:
        """Verify the signature against the downloaded file, and return the valid signature.

        `obtain` cannot always do this, because some keys sign something other than the SHA-256.
        """
        if not config.trusted_keys:
            return b""
        from agent.host.act.stage.signature import check_signature

        keys = [Path(key) for key in config.trusted_keys]
        return check_signature(self.source.url, sha256, keys, remote, signature, file)

    def save(self, sha256: str, signature: bytes) -> None:
        if self.known_sha256() != sha256:
            write_durably(self.sum_file, sha256.encode())
        if signature and signature != _saved(self.signature_file(sha256)):
            write_durably(self.signature_file(sha256), signature)


def _saved(path: Path) -> bytes:
    with suppress(OSError):
        return read_bounded(path, 1 << 20)
    return b""
