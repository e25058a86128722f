"""Checks that a download is signed by a trusted key. Signatures are in the format of `cosign sign-blob`."""

import base64
from collections.abc import Sequence
from pathlib import Path

from agent.api.errors import BadInput
from agent.api.masking import mask
from agent.host.act.stage.checksums import Unsigned
from agent.host.act.stage.contents import is_html
from agent.host.act.stage.keys import load_key, needs_file, signs_file, signs_sha256
from agent.host.act.stage.remote import Remote
from agent.host.urls import parse
from agent.runtime.files import as_text
from agent.runtime.paths import CONFIG_FILE

SIZE_LIMIT = 1 << 16


def early_signature(url: str, sha256: str, key_files: Sequence[Path], remote: Remote, saved: bytes) -> bytes:
    """Get the signature before the download, and reject it now if that is possible without the file.

    The caller must still call `check_signature` on the downloaded file.
    """
    if any(needs_file(load_key(path)) for path in key_files):
        return saved or _fetch(_address(url), remote)
    return check_signature(url, sha256, key_files, remote, saved)


def check_signature(
    url: str, sha256: str, key_files: Sequence[Path], remote: Remote, saved: bytes, file: Path | None = None
) -> bytes:
    """Return a trusted key's signature of the file with this SHA-256, or raise BadInput.

    The `saved` signature is tried first, and then the one at `<url>.sig`.
    """
    keys = [load_key(path) for path in key_files]

    def holds(signature: bytes) -> bool:
        return any(signs_sha256(key, signature, sha256) for key in keys) or any(
            file and needs_file(key) and signs_file(key, signature, file) for key in keys
        )

    if holds(saved):
        return saved
    signature = _fetch(_address(url), remote)
    if signature != saved and holds(signature):
        return signature
    raise BadInput(
        f"{mask(_address(url))} is not a signature of the file with SHA-256 {sha256} "
        f"by a trusted key ({', '.join(map(str, key_files))})",
        f"Check the checksum, and who signed the file. The keys are trustedKeys in {CONFIG_FILE}.",
    )


def _address(url: str) -> str:
    parsed = parse(url)
    path, mark, query = parsed.raw_path.partition(b"?")
    return str(parsed.copy_with(raw_path=path + b".sig" + mark + query))


def _fetch(address: str, remote: Remote) -> bytes:
    try:
        data = remote.read(address, SIZE_LIMIT)
    except BadInput as error:
        raise Unsigned(f"this host requires a signature, but {error.cause}", error.remedy) from None
    try:
        return base64.b64decode("".join(as_text(data).split()), validate=True)
    except ValueError:
        kind = "an HTML page, not" if is_html(data) else "not"
        raise BadInput(
            f"{mask(address)} is {kind} a signature in base64", "Publish what `cosign sign-blob` prints."
        ) from None
