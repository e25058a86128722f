"""What vouches for a download: its checksum and its signature.

Both are saved beside the file, so that a later step needs no mirror to trust it again.
"""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agent.api.host import Source
from agent.config import Config
from agent.files import read_bounded, write_durably
from agent.host.act.stage.checksums import expected_sha256
from agent.host.act.stage.remote import Remote


@dataclass(frozen=True)
class Proof:
    source: Source
    # A checksum file's word holds for one run. By the next, the mirror may have been mended.
    run: str
    folder: Path

    @property
    def sum_file(self) -> Path:
        key = "\n".join((self.run, self.source.url, self.source.checksums_url))
        return self.folder / f"sum-{hashlib.sha256(key.encode()).hexdigest()}"

    def signature_file(self, sha256: str) -> Path:
        return self.folder / f"signature-{sha256}"

    def known_sha256(self) -> str:
        """Empty if only the mirror can tell."""
        text = self.source.sha256 or _saved(self.sum_file).decode(errors="replace")
        return text.lower() if re.fullmatch("[0-9a-fA-F]{64}", text) else ""

    def obtain(self, config: Config, remote: Remote) -> tuple[str, bytes]:
        """The digest that the file must have, and if this host asks for one, a signature to `confirm`."""
        sha256 = self.known_sha256() or expected_sha256(self.source, remote)
        if not config.trusted_keys:
            return sha256, b""
        # Imported late to keep cryptography out of the daemon.
        from agent.host.act.stage.signature import early_signature

        keys, saved = [Path(key) for key in config.trusted_keys], _saved(self.signature_file(sha256))
        return sha256, early_signature(self.source.url, sha256, keys, remote, saved)

    def confirm(self, file: Path, sha256: str, signature: bytes, config: Config, remote: Remote) -> bytes:
        """The signature that holds for the file. Some keys sign more than the SHA-256 can show."""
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
