"""JSON that is nested too deeply for Python. The API server takes it, and one such object must hide no other."""

import re
from typing import TypeVar

import msgspec

T = TypeVar("T")

# What lies deeper is cut off. Validation refuses far less, so an object that was cut is never acted on.
CUT_AT = 100
# A string may lack its closing quote. Otherwise each quote inside an unfinished string would start a new search.
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)


def shallow(body: bytes) -> bytes:
    """The same JSON, with an empty list in place of whatever is nested too deeply."""
    kept, depth, kept_from = bytearray(), 0, 0
    for token in _TOKEN.finditer(body):
        if token[0] in (b"[", b"{"):
            if (depth := depth + 1) == CUT_AT:
                kept += body[kept_from : token.start()] + b"[]"
        elif token[0] in (b"]", b"}"):
            kept_from, depth = token.end() if depth == CUT_AT else kept_from, depth - 1
    return bytes(kept + body[kept_from:])


def decode(body: bytes, type: type[T]) -> T:
    """For a list or a watch event, which may hold such an object."""
    try:
        return msgspec.json.decode(body, type=type)
    except RecursionError:
        return msgspec.json.decode(shallow(body), type=type)
