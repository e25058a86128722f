"""Takes the secrets out of a report. It would rather mask too much.

A secret is known by the key that it stands under, or by its shape. One that is known by its key is also taken
out of all other text, since a log may quote it with nothing beside it to say what it is.
"""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from agent.host.init.redact import MASK, redact

_WORDS = (
    r"passw(?:or)?d|passphrase|auth[-_]?pass|secret|token|credential|authorization|cookie"
    r"|(?:api|access|private|client|encryption)[-_]?key|key[-_]?data"
)
# kine's dataSource is in each database's own syntax, and configText is a whole k0s.yaml.
_SECRET_KEY = re.compile(rf"(?i){_WORDS}|^(?:auth|headers?|username|dataSource|configText)$")
# These only say where a secret is.
_POINTER_KEY = re.compile(r"(?i)(?:file|path|ref)$")
_NAMED = re.compile(rf"""(?i)((?:{_WORDS})\w{{0,20}}\\?["']?(?:=|: ?))(\\?"[^"\n]*"|'[^'\n]*'|[^\s,]+)""")
# Up to the last @, since a password may hold any character. An image's digest is no host.
_USERINFO = re.compile(r"(?<![\w.%-])([\w.%-]{1,200}):(?!//)(\S{1,500})@(?!sha256:)")
_QUERY = re.compile(r"""\?[\w.%-]+=[^\s"'`]*|(?<=://)[^\s?]{1,2000}\?[^\s"'`]+""")
_SHAPES = (
    # A log's first or last lines may hold only one end of it.
    (re.compile(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\Z)"), MASK),
    (re.compile(r"(?<![\w+/=])[\w+/=]+\s+-----END [A-Z ]*PRIVATE KEY-----"), MASK),
    (re.compile(r"(?i)(\b(?:basic|bearer) )[\w+/=.~-]{8,}"), rf"\1{MASK}"),
    (re.compile(r"""(?i)(\bvalues\\?["']?[:=]).+"""), rf"\1{MASK}"),
    (_USERINFO, f"{MASK}@"),
    (_NAMED, rf"\1{MASK}"),
)
_BASE64 = re.compile(r"[A-Za-z0-9+/]{40,}={0,2}")
# To mask a shorter one everywhere would take ordinary words with it.
_SHORTEST = 6


def scrubbed(data: Any) -> Any:
    """A copy of plain data, fit to be published."""
    known = {form for secret in _secrets(data) for form in (secret, quote(secret, safe=""), unquote(secret))}
    return _scrub(data, sorted((each for each in known if len(each) >= _SHORTEST), key=len, reverse=True))


def _hides(key: str, value: Any) -> bool:
    if key == "values":
        # A chart's or a worker profile's. A selector's are a list.
        return not isinstance(value, list)
    return bool(_SECRET_KEY.search(key)) and not _POINTER_KEY.search(key) and not isinstance(value, bool)


def _secrets(data: Any, hidden: bool = False) -> Iterator[str]:
    if isinstance(data, dict):
        for key, value in data.items():
            # These are masked where they stand. Most of what they hold is no secret elsewhere.
            ordinary = key in ("values", "username", "configText")
            yield from _secrets(value, not ordinary and (hidden or _hides(key, value)))
    elif isinstance(data, list):
        for item in data:
            yield from _secrets(item, hidden)
    elif isinstance(data, str):
        yield from (found[2] for found in _USERINFO.finditer(data))
        # In prose, what follows "token: " may be an ordinary word.
        yield from (
            word for found in _NAMED.finditer(data) if not (word := found[2].strip("\\\"'")).isalpha()
        )
        if hidden:
            yield from (data, *data.split()[-1:])


def _scrub(data: Any, known: list[str]) -> Any:
    if isinstance(data, dict):
        return {
            _text(key, known): MASK if value and _hides(key, value) else _scrub(value, known)
            for key, value in data.items()
        }
    if isinstance(data, list):
        if data and all(isinstance(item, str) and "\n" not in item for item in data):
            # As one text, since a key spans a log's lines.
            return _text("\n".join(data), known).split("\n")
        return [_scrub(item, known) for item in data]
    return _text(data, known) if isinstance(data, str) else data


def _text(text: str, known: list[str]) -> str:
    for pattern, replacement in _SHAPES:
        text = pattern.sub(replacement, text)
    text = _QUERY.sub(lambda found: f"{found[0].partition('?')[0]}?{MASK}", text)
    text = _BASE64.sub(lambda found: MASK if _looks_random(found[0]) else found[0], redact(text))
    for secret in known:
        text = text.replace(secret, MASK)
    return text


def _looks_random(text: str) -> bool:
    """As opposed to a checksum or a path."""
    return sum(map(str.isupper, text)) >= len(text) // 8 and any(map(str.islower, text))
