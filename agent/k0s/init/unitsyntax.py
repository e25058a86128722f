"""Parses the syntax of systemd's files: settings, words, variables and environment files. No I/O."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from agent.api.errors import AgentError
from agent.k0s.init.launch import UNKNOWN

_ESCAPE = re.compile(
    r"\\(?:x(?!00)([0-9a-fA-F]{2})|(?!000)([0-3][0-7]{2})|"
    r"u(?!0000|[dD][89a-fA-F])([0-9a-fA-F]{4})|U(?!0000)(000[0-9a-fA-F]{5})|(.?))",
    re.DOTALL,
)
_LETTERS = dict(zip("abfnrtvs\\\"'", "\a\b\f\n\r\t\v \\\"'", strict=True))
_ENV_LINE = re.compile(
    r"""[ \t]*+ (?: [#;][^\n]*                             # a comment
        | ([^=\n]*) = [ \t]*                               # or a name,
          ((?: (?:'[^']*' | "(?:\\.|[^"\\])*") [ \t]* )*)  # the value's quoted beginning
          ((?: \\. | [^\n\\] )*)                           # and its bare rest
        | [^\n]* )                                         # or a line that means nothing
    """,
    re.DOTALL | re.VERBOSE,
)
_VARIABLE = re.compile(r"\$\$|\$\{([^}:]{0,255})\}")
_QUOTED = re.compile(r"""'([^']*)'|"((?:\\.|[^"\\])*)\"""", re.DOTALL)


class Setting(NamedTuple):
    key: str
    value: str
    # Where the setting is, as "path:line".
    source: str


def service_settings(text: str, path: str) -> Iterator[Setting]:
    section = ""
    for number, line in _logical_lines(text):
        key, equals, value = line.partition("=")
        if line.startswith("["):
            if not line.endswith("]"):
                raise AgentError(f"{path}:{number} is not a valid section header", "Write it as [Service].")
            section = line
        elif equals and section == "[Service]":
            yield Setting(key.strip(), value.strip(), f"{path}:{number}")


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    joined, first = "", 0
    for number, line in enumerate([*text.split("\n"), ""], 1):
        # systemd drops a comment even within a continued line, and a backslash does not continue a comment.
        if line.lstrip().startswith(("#", ";")):
            continue
        first = first or number
        if (len(line) - len(line.rstrip("\\"))) % 2:
            joined += line[:-1] + " "
        else:
            yield first, (joined + line).strip()
            joined, first = "", 0


def split_words(text: str, source: str, *, c_escapes: bool = True) -> list[str]:
    r"""Split a value into words as systemd does. An escaped space, such as \x20, stays inside its word."""
    words: list[bytearray] = []
    quote, inside, at = "", False, 0
    while at < len(text):
        char = text[at]
        at += 1
        if not quote and char in " \t\n\r":
            inside = False
            continue
        if not inside:
            words.append(bytearray())
            inside = True
        if escape := _ESCAPE.match(text, at - 1) if c_escapes else None:
            words[-1] += _unescaped(escape)
            at = escape.end()
        elif char == "\\":
            words[-1] += text[at : at + 1].encode()
            at += 1
        elif char == quote:
            quote = ""
        elif not quote and char in "\"'":
            quote = char
        else:
            words[-1] += char.encode()
    if quote:
        raise AgentError(f"{source} has a quote that is never closed", "Close it.")
    return [word.decode(errors="replace") for word in words]


def _unescaped(escape: re.Match[str]) -> bytes:
    byte, octal, short, long, letter = escape.groups()
    if byte or octal:
        return bytes([int(byte, 16) if byte else int(octal, 8)])
    if short or long:
        return chr(int(short or long, 16)).encode()
    # systemd keeps an unknown escape as written, including the backslash.
    return _LETTERS.get(letter, escape[0]).encode()


def with_specifiers(text: str, specifiers: Mapping[str, str]) -> str:
    return re.sub(r"%([%A-Za-z0-9])", lambda found: specifiers.get(found[1], UNKNOWN), text)


def with_variables(word: str, env: Mapping[str, str], source: str) -> list[str]:
    """Expand the variables in one word of ExecStart=, which may turn it into several words.

    `$NAME` is expanded only as a whole word, and its value is split. `${NAME}` is expanded anywhere in a
    word, and is not split.
    """
    if _is_variable(word):
        return split_words(env.get(word[1:], ""), f"{word} in {source}", c_escapes=False)
    return [_VARIABLE.sub(lambda m: "$" if m[1] is None else env.get(m[1], ""), word)]


def variables_in(word: str) -> list[str]:
    return [word[1:]] if _is_variable(word) else _VARIABLE.findall(word)


def _is_variable(word: str) -> bool:
    return word.startswith("$") and word[1:2] not in ("{", "$")


def parse_environment_file(text: str) -> dict[str, str]:
    """Parse an EnvironmentFile= as systemd does.

    The syntax is like a shell's, but nothing is expanded, `export` is not supported, and a comment must be on
    its own line.
    """
    env = {}
    for name, quoted, bare in _ENV_LINE.findall(text):
        if name.strip().isidentifier():
            parts = [
                single or re.sub(r'\\(?:\n|(["\\`$]))', r"\1", double)
                for single, double in _QUOTED.findall(quoted)
            ]
            env[name.strip()] = "".join(parts) + re.sub(r"\\(?:\n|(.))", r"\1", bare.rstrip())
    return env
