"""Splits shell text into commands, and expands words as far as is possible without running anything. No I/O."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from agent.api.errors import AgentError
from agent.k0s.init.service import UNKNOWN

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_OPERATOR = re.compile(r"&&|\|\||;;|\([ \t]*\)|[;&|()\n]")
_REDIRECTION = re.compile(r"[0-9]?(<<-?|[<>]&|>>|[<>])[ \t]*")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*|[0-9@*#?$!-]")
_BRACED = re.compile(r"(\w+|[@*])(?:(:?)([-=+?])(.*))?", re.DOTALL)
_CLOSERS = {"'": "'", '"': '"', "`": "`", "$(": ")", "(": ")", "${": "}"}
_DEEPEST = 30
# Limits on a script together with the files that it sources. Each line can double the length of a value, so a
# limit on file size would not be enough.
MOST_WORDS = 10_000
MOST_EXPANDED = 1 << 20
# Marks where an unquoted expansion splits a word. It is a lone surrogate, which decoded text never contains.
_BREAK = "\ud800"
# Marks a word that had quotes, and is therefore kept even if it is empty.
_QUOTED = "\ud801"


class ShellCommand(NamedTuple):
    # The words as written, with their quotes but without redirections.
    words: list[str]
    # The operator that ends the command: a newline, ";", "&&", "()" and so on.
    end: str
    source: str


class _Unclosed(Exception):
    pass


@dataclass
class Allowance:
    """The remaining budget of words and expanded characters for one script. `spend` raises when it runs out."""

    words: int = MOST_WORDS
    characters: int = MOST_EXPANDED
    # The file and line being read, for the error message.
    source: str = "The script"

    def spend(self, *, words: int = 0, characters: int = 0) -> None:
        self.words -= words
        self.characters -= characters
        if self.words < 0 or self.characters < 0:
            raise AgentError(
                f"{self.source}: the script has more than {MOST_WORDS} words, "
                f"or its variables expand to more than {MOST_EXPANDED >> 20} MiB",
                "Shorten it, or write the service again with `k0s install --force`.",
            )


def commands(text: str, path: str) -> Iterator[ShellCommand]:
    """Split a script into simple commands, dropping comments, redirections and here-documents."""
    text += "\n\n"
    at, line, counted = 0, 1, 0
    words: list[str] = []
    here_documents: list[str] = []
    while (at := _skip(_BLANKS, text, at)) < len(text):
        if not words:
            line, counted = line + text.count("\n", counted, at), at
        if operator := _OPERATOR.match(text, at):
            at = operator.end()
            yield ShellCommand(words, re.sub(r"[ \t]", "", operator[0]), f"{path}:{line}")
            words = []
            while operator[0] == "\n" and here_documents:
                last = re.compile(rf"^\t*{re.escape(here_documents.pop(0))}$", re.MULTILINE).search(text, at)
                at = last.end() if last else len(text)
            continue
        redirection = _REDIRECTION.match(text, at)
        start = at = redirection.end() if redirection else at
        try:
            while at < len(text) and text[at] not in " \t\n;&|()<>":
                at = _end_of_part(text, at)
        except _Unclosed:
            raise AgentError(
                f"{path}:{line} has a quote or a bracket that is never closed", "Close it."
            ) from None
        if not redirection:
            words.append(text[start:at])
        elif redirection[1].startswith("<<"):
            here_documents.append(re.sub(r"[\\'\"]", "", text[start:at]))


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def _end_of_part(text: str, at: int, within: str = "", depth: int = 0) -> int:
    """Return the index after the character, escape, quoted string or substitution that starts at `at`."""
    if text[at] == "\\":
        return at + 2
    opener = text[at : at + 2] if text[at] == "$" else text[at]
    plain = (opener == "'" and within == '"') or (opener == "(" and within not in ("$(", "("))
    if opener not in _CLOSERS or plain or within == "`":
        return at + 1
    at += len(opener)
    while at < len(text) and depth < _DEEPEST:
        if text[at] == _CLOSERS[opener]:
            return at + 1
        inner = '"' if (opener, within) == ("${", '"') else opener
        at = at + 1 if opener == "'" else _end_of_part(text, at, inner, depth + 1)
    raise _Unclosed


class Expander:
    """Expands the words that `commands` yields. As in a shell, `${name:=value}` assigns to the variable."""

    def __init__(
        self, variables: dict[str, str], allowance: Allowance, arguments: tuple[str, ...] = ()
    ) -> None:
        self._allowance = allowance
        self._variables = variables
        self._arguments = arguments

    def value(self, word: str) -> str:
        """Expand a word without field splitting, as on the right side of an assignment."""
        return _unmarked(self._expand(word, quoted=False, split=False))

    def fields(self, words: list[str]) -> list[str]:
        """Expand a command's words and split the results, to get the arguments that a shell would pass."""
        kept = [word for word in words if self._arguments or word not in ('"$@"', '"${@}"')]
        expanded = _BREAK.join(self._expand(word, quoted=False, split=True) for word in kept)
        return [_unmarked(field) for field in expanded.split(_BREAK) if field]

    def _expand(self, text: str, *, quoted: bool, split: bool) -> str:
        """Expand the quotes and variables in a text. The result still has the markers _BREAK and _QUOTED."""
        result, at = "", 0
        while at < len(text):
            try:
                end = _end_of_part(text, at, '"' if quoted else "")
            except _Unclosed:
                return UNKNOWN
            if name := _NAME.match(text, end) if text[at:end] == "$" else None:
                end = name.end()
            part, at = text[at:end], end
            result += self._expand_part(part, quoted, split)
        return result

    def _expand_part(self, part: str, quoted: bool, split: bool) -> str:
        """Expand one character, escape, quoted string or substitution."""
        if len(part) == 1:
            return part
        if part == "\\\n":
            return ""
        if part[0] == "\\":
            return part if quoted and part[1] not in '$`"\\' else part[1]
        if part[0] == "'":
            return _QUOTED + part[1:-1]
        if part[0] == '"':
            return _QUOTED + self._expand(part[1:-1], quoted=True, split=split)
        if part.startswith(("`", "$(")):
            return UNKNOWN
        return self._parameter(part[2:-1] if part[1] == "{" else part[1:], quoted, split)

    def _parameter(self, text: str, quoted: bool, split: bool) -> str:
        """Expand what follows a `$`: a name, or a name with an operator and a word, as in `name:-word`."""
        if not (found := _BRACED.fullmatch(text)):
            return UNKNOWN
        name, colon, operator, word = found.groups()
        value = self._lookup(name)
        missing = not value if colon else value is None
        value = value or ""
        self._allowance.spend(characters=len(value))
        # The operators test whether the value is empty, and a wholly unknown value may be.
        if operator and set(value) == {UNKNOWN}:
            return UNKNOWN
        match operator, missing:
            case "=", True:
                value = self._variables[name] = _unmarked(self._expand(word, quoted=quoted, split=False))
            case ("-", True) | ("+", False):
                return self._alternative(word, quoted, split)
            case "?", True:
                return UNKNOWN
        return re.sub(r"[ \t\n]+", _BREAK, value) if split and not quoted else value

    def _alternative(self, word: str, quoted: bool, split: bool) -> str:
        """Expand the word of `${name:-word}` or `${name:+word}`, in which unquoted blanks also split fields."""
        if quoted or not split:
            return self._expand(word, quoted=quoted, split=split)
        parts = re.findall(r"""(?:"[^"]*"|'[^']*'|\$\{[^}]*\}|\\.|\S)+|\s""", word)
        return "".join(self._expand(p, quoted=False, split=True) if p.strip() else _BREAK for p in parts)

    def _lookup(self, name: str) -> str | None:
        """The value of a variable or a positional parameter, or None if it is unset. `$0` is never known."""
        if name in ("@", "*"):
            return (_BREAK if name == "@" else " ").join(self._arguments)
        if re.fullmatch("[0-9]{1,3}", name):
            return dict(enumerate((UNKNOWN, *self._arguments))).get(int(name))
        return self._variables.get(name)


def _unmarked(text: str) -> str:
    """The text without the markers that expansion uses for quotes and word breaks."""
    return text.replace(_QUOTED, "").replace(_BREAK, " ")
