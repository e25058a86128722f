"""Masks the secrets in whatever is quoted: log lines, flags, URLs, the output of programs, and config.

A secret is recognised by its name, as in `password=...`, or by its shape, as a join token is. In doubt, the text is
masked. The input comes from outside, so every search here takes linear time: each pattern can start only at the
beginning of a word, or consumes all that it has scanned.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, cast
from urllib.parse import quote, unquote

T = TypeVar("T")

MASK = "***"
_LOGIN = re.compile(r"^([A-Za-z]+://)[^/?#]*@")

# kine's dataSource has each database's own syntax, and configText is a whole k0s.yaml.
_SECRET_NAME = re.compile(
    r"passw(?:or)?d|passphrase|pass$|pwd$|secret|token|credential|authorization|cookie|signature$|data[-_]?source$"
    r"|(?:api|access|account|private|client|encryption|licen[cs]e)[-_]?key|key[-_]?data"
    r"|^(?:auth|headers?|username|configText|sig|jwt)$",
    re.IGNORECASE,
)
# A name such as `tokenFile` or `authorization-mode` says where a secret is or how it is used. Its value is no
# secret.
_HARMLESS_NAME = re.compile(r"(?:file|path|dir|ref|mode|ttl|secret[-_]?name|bypass)$", re.IGNORECASE)
# The values of these names hold spaces, as in `Authorization: Basic ...`.
_PHRASE_NAME = re.compile(r"authorization|cookie|passphrase", re.IGNORECASE)

_SHAPES = (
    # A PEM key. The first or last lines of a log may hold only one end of it.
    (re.compile(r"(?s)-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----.*?(?:-----END [A-Z ]{0,40}-----|\Z)"), MASK),
    (re.compile(r"(?<![\w+/=])[\w+/=]++\s++-----END [A-Z ]{0,30}PRIVATE KEY-----"), MASK),
    # A join token, which is gzip in base64.
    (re.compile(r"H4sI[A-Za-z0-9+/=]{8,}"), MASK),
    # The secret half of a bootstrap token.
    (re.compile(r"\b([a-z0-9]{6}\.)[a-z0-9]{16}\b"), rf"\1{MASK}"),
    # A JSON Web Token.
    (re.compile(r"(?<![\w-])eyJ[\w-]{8,}+\.[\w.-]+"), MASK),
    # An HTTP login without its header's name. "Basic" is also an ordinary word, so base64 must follow.
    (re.compile(r"""(\b(?i:bearer) )[^\s"',\\]+"""), rf"\1{MASK}"),
    (re.compile(r"(\b(?i:basic) )(?![A-Za-z][a-z]*+(?![\w+/=]))[\w+/=]{8,}"), rf"\1{MASK}"),
    # A Helm chart's values may hold anything. Kubernetes's "supported values: ..." is left alone.
    (re.compile(r"""(?i)(\bvalues(?:\\?["']:|=|:(?! ))).+"""), rf"\1{MASK}"),
)
_BASE64 = re.compile(r"[A-Za-z0-9+/]{40,}={0,2}")

_WORD_WITH_LOGIN_OR_QUERY = re.compile(r"(?<!\S)[^\s@?#]*+[@?#]\S*")
_LOGIN_START = re.compile(r"(?<=://)(?=[^/:@]*+[:@])|(?<![\w.%-])(?=[\w.%-]++:(?!//))")
_QUERY_OF_URL = re.compile(r"""([?#])[^"'`]+""")
_QUERY_OF_PATH = re.compile(r"""(\?)[\w.%-]++=[^"'`]*""")

# Matches `name=`, `"name": ` or `--name `. Before a colon, the last part of a path or the host of a URL does
# not count as a name.
_NAME = re.compile(
    r"""(?<![\w.-])(?:(?P<flag>--[\w.-]++)[ \t]++(?![-=])"""
    r"""|(?P<assigned>[\w.-]++)\\*+["']?[ \t]*+=>?[ \t]*+"""
    r"""|(?<![/@])(?P<key>[\w.-]++)\\*+["']?[ \t]?:[ \t]*+)"""
)
_QUOTED_VALUE = re.compile(r"""\\++"((?:[^"\n]|(?<=\\\\\\)")*+)|"((?:\\.|[^"\n])*+)|'([^'\n]*+)""")
_WORD_VALUE = re.compile(r"(\S*)")
_PHRASE_VALUE = re.compile(r"""([^"'\n]*)""")
_NOT_SECRET_VALUES = ("", "true", "false", "null", MASK)

# A shorter secret is not searched for in other text, because ordinary words would be masked with it.
_SHORTEST_KNOWN = 6
_LONGEST_COMPARED = 32

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LONGEST_LINE = 500


def mask(value: T) -> T:
    """Return a copy of a text, or of JSON-like data, with `***` in place of each secret.

    In data, a secret that is found under its name is also masked in every other text, because a log may quote
    the secret with nothing beside it to say what it is.
    """
    if isinstance(value, str):
        return cast(T, _mask_text(value))
    return cast(T, _mask_data(value, _KnownSecrets(_secrets_in(value))))


def last_lines(text: str, count: int) -> tuple[str, ...]:
    """Return the last non-blank lines of a program's output, masked and cut short enough for a status."""
    lines = [line.rstrip() for line in _COLOUR.sub("", text).splitlines() if line.strip()]
    # The lines are masked together, since a PEM key spans several.
    masked = mask("\n".join(lines[max(0, len(lines) - count) :]))
    return tuple(line[:_LONGEST_LINE] for line in masked.splitlines())


def is_secret_name(name: str) -> bool:
    """Whether a field, flag, header or query parameter of this name holds a secret."""
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def _mask_text(text: str) -> str:
    """Mask the secrets that the text itself gives away: by their shape, their place in a URL, or their name."""
    for pattern, replacement in _SHAPES:
        text = pattern.sub(replacement, text)
    text = _WORD_WITH_LOGIN_OR_QUERY.sub(lambda word: _mask_url(word[0]), text)
    text = _mask_spans(text, _named_values(text))
    return _BASE64.sub(lambda found: MASK if _looks_random(found[0]) else found[0], text)


def _mask_spans(text: str, spans: Iterable[tuple[int, int]]) -> str:
    kept, position = [], 0
    for start, end in spans:
        kept.append(text[position:start])
        position = end
    return MASK.join((*kept, text[position:]))


def _looks_random(text: str) -> bool:
    """Return whether base64-like text looks like a key, and not like a checksum, a path or a feature gate's name."""
    mixed_case = sum(map(str.isupper, text)) >= len(text) // 8 and any(map(str.islower, text))
    return mixed_case and not text.isalpha()


def _mask_url(word: str) -> str:
    """Mask the login and the query of a URL, since either may hold a password or a token."""
    if login := _login_in(word):
        start, end = login
        # If a `?` comes before the `@`, the `@` may be part of a query, so the rest of the word is masked too.
        word = word[:start] + MASK + ("" if "?" in word[start:end] else word[end:])
    return (_QUERY_OF_URL if "://" in word else _QUERY_OF_PATH).sub(rf"\1{MASK}", word)


def _login_in(word: str) -> tuple[int, int] | None:
    """Return the span of `user:password`. It ends at the last `@`, since a password may hold any character."""
    end = word.partition("@sha256:")[0].rfind("@")
    start = _LOGIN_START.search(word, 0, end + 1)
    return (start.start(), end) if start else None


def _named_values(text: str) -> Iterator[tuple[int, int]]:
    """Yield the span of each value that follows the name of a secret."""
    position = 0
    while found := _NAME.search(text, position):
        name, position = found["flag"] or found["assigned"] or found["key"], found.end()
        if not is_secret_name(name):
            continue
        unquoted = _PHRASE_VALUE if _PHRASE_NAME.search(name) else _WORD_VALUE
        value = _QUOTED_VALUE.match(text, position) or unquoted.match(text, position)
        assert value and value.lastindex
        # Closing quotes and commas belong to the text around the value.
        secret = value[value.lastindex].rstrip("\\\"',")
        start, position = value.start(value.lastindex), value.end()
        if secret not in _NOT_SECRET_VALUES:
            yield start, start + len(secret)


class _KnownSecrets:
    """Finds any of many secrets in a text, in a time that does not grow with their number."""

    def __init__(self, secrets: Iterable[str]) -> None:
        """Index each secret, and its URL-encoded and URL-decoded forms, by its first characters."""
        forms = {
            form for each in secrets for form in (each, quote(each, "", errors="replace"), unquote(each))
        }
        usable = sorted((each for each in forms if len(each) >= _SHORTEST_KNOWN), key=len)
        self._starts = {each[:_SHORTEST_KNOWN] for each in usable}
        self._length_by_head = {each[:_LONGEST_COMPARED]: len(each) for each in usable}

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Yield the start and end of each place where the text has a secret. A long secret is matched by its start."""
        end = 0
        for start in range(len(text) if self._starts else 0):
            if start >= end and text[start : start + _SHORTEST_KNOWN] in self._starts:
                heads = (text[start : start + size] for size in range(_SHORTEST_KNOWN, _LONGEST_COMPARED + 1))
                if length := max(self._length_by_head.get(head, 0) for head in heads):
                    end = start + length
                    yield start, end


def _is_secret_field(name: str, value: Any) -> bool:
    if name == "values":
        # The values of a chart or a worker profile may hold secrets. A label selector's values, a list, do not.
        return not isinstance(value, list)
    return is_secret_name(name) and not isinstance(value, bool)


def _secrets_in(data: Any, secret: bool = False) -> Iterator[str]:
    """Yield the secrets in JSON-like data, so that they can be masked wherever else they are quoted.

    `secret` says that `data` is under a field with a secret's name. The last word of such a value is yielded too,
    as the token of `Bearer TOKEN` is.
    """
    if isinstance(data, dict):
        for name, value in data.items():
            # These fields are masked in place, but most of their content is ordinary text that must not be
            # masked elsewhere.
            ordinary = name in ("values", "username", "configText")
            yield from _secrets_in(value, not ordinary and (secret or _is_secret_field(str(name), value)))
    elif isinstance(data, list):
        for item in data:
            yield from _secrets_in(item, secret)
    elif isinstance(data, str):
        yield from _secrets_in_text(data)
        if secret:
            yield from (data, *data.split()[-1:])


def _secrets_in_text(text: str) -> Iterator[str]:
    """Yield the passwords of the URLs in the text, and the values that follow a secret's name."""
    for word in _WORD_WITH_LOGIN_OR_QUERY.findall(text):
        if login := _login_in(word):
            yield word[slice(*login)].partition(":")[2]
    # In prose, what follows "token: " may be an ordinary word.
    yield from (text[start:end] for start, end in _named_values(text) if not text[start:end].isalpha())


def _mask_data(data: Any, known: _KnownSecrets) -> Any:
    """Return a copy of JSON-like data with its secret fields masked, and the `known` secrets masked in all text."""
    if isinstance(data, dict):
        return {
            _mask_data(name, known): (
                MASK if value and _is_secret_field(str(name), value) else _mask_data(value, known)
            )
            for name, value in data.items()
        }
    if isinstance(data, list):
        if data and all(isinstance(item, str) and "\n" not in item for item in data):
            # The lines of a log are masked together, since a PEM key spans several.
            return _mask_data("\n".join(data), known).split("\n")
        return [_mask_data(item, known) for item in data]
    if isinstance(data, str):
        text = _mask_text(data)
        return _mask_spans(text, known.spans(text))
    return data


def without_login(url: str) -> str:
    """Return the URL without its user name and password. A host supplies its own, from `downloads.credentials`."""
    return _LOGIN.sub(r"\1", url)


def address_of(url: str) -> str:
    """Return only the scheme, host and path, which identify a release list without revealing its credentials."""
    return re.split("[?#]", without_login(url), maxsplit=1)[0]


def is_plain_http(url: str | None) -> bool:
    """Whether anyone on the network could alter what this URL returns."""
    return url is not None and url.lower().startswith("http:")
