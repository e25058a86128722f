"""Checking a cosign blob signature: base64 of a DER ECDSA signature over the file's SHA-256."""

import base64
import codecs
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from agent.api.errors import AgentError, BadInput
from agent.files import open_regular
from agent.host.stage.contents import is_html
from agent.host.stage.remote import Remote
from agent.host.stage.urls import parse, shown
from agent.paths import CONFIG_FILE

SIZE_LIMIT = 1 << 16
_KEY_LIMIT = 1 << 16


def check_signature(url: str, sha256: str, key_files: Sequence[Path], remote: Remote, saved: bytes) -> bytes:
    """A signature of that digest by one of the keys: the `saved` one, or else that at `<url>.sig`."""
    keys = [_load_key(path) for path in key_files]
    if _signs(saved, sha256, keys):
        return saved
    parsed = parse(url)
    path, mark, query = parsed.raw_path.partition(b"?")
    address = str(parsed.copy_with(raw_path=path + b".sig" + mark + query))
    signature = _fetch(address, remote)
    if _signs(signature, sha256, keys):
        return signature
    raise BadInput(
        f"{shown(address)} is not a signature of the file with SHA-256 {sha256} "
        f"by a trusted key ({', '.join(map(str, key_files))})",
        f"Check the checksum, and who signed the file. The keys are trustedKeys in {CONFIG_FILE}.",
    )


def _signs(signature: bytes, sha256: str, keys: Sequence[ec.EllipticCurvePublicKey]) -> bool:
    for key in keys:
        with suppress(InvalidSignature):
            key.verify(signature, bytes.fromhex(sha256), ec.ECDSA(utils.Prehashed(hashes.SHA256())))
            return True
    return False


def _fetch(address: str, remote: Remote) -> bytes:
    try:
        text = remote.read(address, SIZE_LIMIT)
    except BadInput as error:
        raise BadInput(f"this host requires a signature, but {error.cause}", error.remedy) from None
    try:
        return base64.b64decode(b"".join(text.removeprefix(codecs.BOM_UTF8).split()), validate=True)
    except ValueError:
        kind = "an HTML page, not" if is_html(text) else "not"
        raise BadInput(
            f"{shown(address)} is {kind} a signature in base64", "Publish what `cosign sign-blob` prints."
        ) from None


def _load_key(path: Path) -> ec.EllipticCurvePublicKey:
    remedy = f"Correct trustedKeys in {CONFIG_FILE}."
    try:
        with open_regular(path) as file:
            pem = file.read(_KEY_LIMIT).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise AgentError(f"cannot read the trusted key {path}: {error.strerror}", remedy) from error
    with suppress(ValueError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_pem_public_key(pem), ec.EllipticCurvePublicKey):
            return key
    raise AgentError(f"the trusted key {path} is not an ECDSA public key in PEM", remedy)
