"""Handles JSON that is nested too deeply for Python to decode.

The API server accepts such objects, and one of them must not make the other objects in a list unreadable.
"""

import re
from typing import TypeVar

import msgspec

T = TypeVar("T")

# Anything nested this deeply is cut off. Validation's limit is far lower, so an object that was cut is never
# acted on.
CUT_AT = 100
# The closing quote of a string is optional. If it were required, each escaped quote inside an unterminated
# string would start a new search.
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)


def shallow(body: bytes) -> bytes:
    """Return the JSON with an empty list in place of each value that is nested too deeply."""
    kept, depth, kept_from = bytearray(), 0, 0
    for token in _TOKEN.finditer(body):
        if token[0] in (b"[", b"{"):
            if (depth := depth + 1) == CUT_AT:
                kept += body[kept_from : token.start()] + b"[]"
        elif token[0] in (b"]", b"}"):
            kept_from, depth = token.end() if depth == CUT_AT else kept_from, depth - 1
    return bytes(kept + body[kept_from:])


def decode(body: bytes, type: type[T]) -> T:
    """Decode a list or a watch event, cutting off the deepest values if an object in it is nested too deeply."""
    try:
        return msgspec.json.decode(body, type=type)
    except RecursionError:
        return msgspec.json.decode(shallow(body), type=type)
