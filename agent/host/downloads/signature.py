"""Checks that a download is signed by a trusted key. Signatures are in the format of `cosign sign-blob`."""

import base64
import hashlib
import mmap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa, utils

from agent.api.errors import AgentError, BadInput
from agent.api.masking import mask
from agent.host.downloads.remote import Remote, is_html
from agent.host.downloads.urls import parse
from agent.runtime.files import as_text, open_regular
from agent.runtime.paths import CONFIG_FILE

SIZE_LIMIT = 1 << 16

Key = ec.EllipticCurvePublicKey | rsa.RSAPublicKey | ed25519.Ed25519PublicKey
_KEY_LIMIT = 1 << 16
_CHUNK = 1 << 20
# Newer versions of cosign choose the digest to match the curve. Older versions use SHA-256 for every curve.
_DIGESTS: dict[str, hashes.HashAlgorithm] = {"secp384r1": hashes.SHA384(), "secp521r1": hashes.SHA512()}


class Unsigned(BadInput):
    """This host requires a signature, and none could be found beside the file."""


def early_signature(url: str, sha256: str, key_files: Sequence[Path], remote: Remote, saved: bytes) -> bytes:
    """Get the signature before the download, and reject it now if that is possible without the file.

    The caller must still call `check_signature` on the downloaded file.
    """
    if any(_needs_file(_load_key(path)) for path in key_files):
        return saved or _fetch_signature(_signature_url(url), remote)
    return check_signature(url, sha256, key_files, remote, saved)


def check_signature(
    url: str, sha256: str, key_files: Sequence[Path], remote: Remote, saved: bytes, file: Path | None = None
) -> bytes:
    """Return a trusted key's signature of the file with this SHA-256, or raise BadInput.

    The `saved` signature is tried first, and then the one at `<url>.sig`.
    """
    keys = [_load_key(path) for path in key_files]

    def holds(signature: bytes) -> bool:
        return any(_signs_sha256(key, signature, sha256) for key in keys) or any(
            file and _needs_file(key) and signs_file(key, signature, file) for key in keys
        )

    if holds(saved):
        return saved
    signature = _fetch_signature(_signature_url(url), remote)
    if signature != saved and holds(signature):
        return signature
    raise BadInput(
        f"{mask(_signature_url(url))} is not a signature of the file with SHA-256 {sha256} "
        f"by a trusted key ({', '.join(map(str, key_files))})",
        f"Check the checksum, and who signed the file. The keys are trustedKeys in {CONFIG_FILE}.",
    )


def _signature_url(url: str) -> str:
    parsed = parse(url)
    path, mark, query = parsed.raw_path.partition(b"?")
    return str(parsed.copy_with(raw_path=path + b".sig" + mark + query))


def _fetch_signature(address: str, remote: Remote) -> bytes:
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


def _load_key(path: Path) -> Key:
    remedy = f"Correct trustedKeys in {CONFIG_FILE}."
    try:
        with open_regular(path) as file:
            pem = as_text(file.read(_KEY_LIMIT)).encode()
    except OSError as error:
        raise AgentError(f"cannot read the trusted key {path}: {error.strerror}", remedy) from error
    with suppress(ValueError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_pem_public_key(pem), Key):
            return key
    raise AgentError(f"the trusted key {path} is not an ECDSA, RSA or Ed25519 public key in PEM", remedy)


def _signs_sha256(key: Key, signature: bytes, sha256: str) -> bool:
    """Whether `signature` is the key's signature of this SHA-256. This can be checked before the download."""
    digest, prehashed = bytes.fromhex(sha256), utils.Prehashed(hashes.SHA256())
    with suppress(InvalidSignature):
        if isinstance(key, rsa.RSAPublicKey):
            key.verify(signature, digest, padding.PKCS1v15(), prehashed)
            return True
        if isinstance(key, ec.EllipticCurvePublicKey):
            key.verify(signature, digest, ec.ECDSA(prehashed))
            return True
    return False


def _needs_file(key: Key) -> bool:
    """Whether the key may sign something other than the SHA-256, so that verifying needs the file itself."""
    if isinstance(key, ec.EllipticCurvePublicKey):
        return key.curve.name in _DIGESTS
    return isinstance(key, ed25519.Ed25519PublicKey)


def signs_file(key: Key, signature: bytes, path: Path) -> bool:
    """Whether `signature` is the key's signature of the file. Use this for keys for which `_needs_file` is true."""
    if not (signature and path.stat().st_size):
        return False
    with (
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
        memoryview(mapped) as data,
        suppress(InvalidSignature),
    ):
        if isinstance(key, ec.EllipticCurvePublicKey) and (algorithm := _DIGESTS.get(key.curve.name)):
            digest = hashlib.new(algorithm.name, data).digest()
            key.verify(signature, digest, ec.ECDSA(utils.Prehashed(algorithm)))
            return True
        if isinstance(key, ed25519.Ed25519PublicKey):
            # cosign signs the SHA-512 if it uploads to the transparency log, and otherwise the file itself.
            if not _signs_prehashed(key, signature, data):
                key.verify(signature, data)
            return True
    return False


def _signs_prehashed(key: ed25519.Ed25519PublicKey, signature: bytes, data: memoryview) -> bool:
    """Verify an Ed25519ph signature, which the cryptography package does not support.

    Few hosts need this, so Cryptodome is imported only here.
    """
    from Cryptodome.Hash import SHA512
    from Cryptodome.Signature import eddsa

    digest = SHA512.new()
    for at in range(0, len(data), _CHUNK):
        digest.update(bytes(data[at : at + _CHUNK]))
    with suppress(ValueError):
        eddsa.new(eddsa.import_public_key(key.public_bytes_raw()), "rfc8032").verify(digest, signature)
        return True
    return False
