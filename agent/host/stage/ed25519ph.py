"""Verifying Ed25519ph, by RFC 8032, section 5.1. The cryptography package has only plain Ed25519.

Nothing here is secret, so the arithmetic need not take constant time.
"""

import hashlib

_Point = tuple[int, int]

_PRIME = 2**255 - 19
_ORDER = 2**252 + 27742317777372353535851937790883648493
_D = -121665 * pow(121666, -1, _PRIME) % _PRIME
_NEUTRAL = (0, 1)
_BASE = bytes.fromhex("58" + "66" * 31)
# The prehashed variant, with an empty context.
PREFIX = b"SigEd25519 no Ed25519 collisions\x01\x00"


def signs(public_key: bytes, signature: bytes, sha512: bytes, prefix: bytes = PREFIX) -> bool:
    if len(signature) != 64:
        return False
    base, key, nonce = _decoded(_BASE), _decoded(public_key), _decoded(signature[:32])
    scalar = _number(signature[32:])
    if not (base and key and nonce) or scalar >= _ORDER:
        return False
    challenge = _number(hashlib.sha512(prefix + signature[:32] + public_key + sha512).digest()) % _ORDER
    return _times(scalar, base) == _sum(nonce, _times(challenge, key))


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _decoded(data: bytes) -> _Point | None:
    odd, y = divmod(_number(data), 1 << 255)
    square = (y * y - 1) * pow(_D * y * y + 1, -1, _PRIME) % _PRIME
    x = pow(square, (_PRIME + 3) // 8, _PRIME)
    if x * x % _PRIME != square:
        x = x * pow(2, (_PRIME - 1) // 4, _PRIME) % _PRIME
    if y >= _PRIME or x * x % _PRIME != square or (odd and not x):
        return None
    return (x if x % 2 == odd else _PRIME - x), y


def _sum(one: _Point, other: _Point) -> _Point:
    (x1, y1), (x2, y2) = one, other
    cross = _D * x1 * x2 * y1 * y2
    return (
        (x1 * y2 + x2 * y1) * pow(1 + cross, -1, _PRIME) % _PRIME,
        (y1 * y2 + x1 * x2) * pow(1 - cross, -1, _PRIME) % _PRIME,
    )


def _times(count: int, point: _Point) -> _Point:
    total = _NEUTRAL
    for bit in f"{count:b}":
        total = _sum(total, total)
        if bit == "1":
            total = _sum(total, point)
    return total
