"""YAML and JSON text to written data, and data to YAML, in the dialect of kubectl and k0s.

ruamel.yaml only parses. Values are built here, since its constructors forget how a number was spelt,
put no bound on aliases, and quote the file, secrets included, in their errors.
"""

import io
import math
import re
import warnings
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.scanner import Scanner

from agent.api.errors import BadInput
from agent.formats.written import Bare, Fields

MAX_DEPTH = 64
# Values and characters, with every alias expanded.
MAX_VALUES = 100_000
MAX_CHARACTERS = 16 << 20

_TAG = "tag:yaml.org,2002:"
# It comes with text copied from a web page, and looks like any other space.
_HARD_SPACE = "\xa0"
_HARD_SPACE_FAULT = "a no-break space (U+00A0) stands where YAML needs a space"
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {
    spelling: value
    for value, words in ((True, ("y", "yes", "on", "true")), (False, ("n", "no", "off", "false")))
    for word in words
    for spelling in (word, word.title(), word.upper())
}


class _TooMuch(Exception):
    pass


class _Composer(Composer):
    """Counts as it goes: to parse megabytes of tiny values, and only then refuse them, takes minutes."""

    values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.values += 1
        if self.values > MAX_VALUES:
            raise _TooMuch
        return super().compose_node(parent, index)


class _Scanner(Scanner):
    def fetch_flow_collection_start(self, TokenClass: Any, to_push: str) -> None:
        """The scanner runs far ahead of the parser, and takes quadratic time over open brackets."""
        if self.flow_level > MAX_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(TokenClass, to_push)

    def scan_to_next_token(self) -> None:
        """Takes a tab for a space wherever it does not indent, as YAML says and ruamel.yaml does not."""
        super().scan_to_next_token()
        while self.reader.peek() == "\t":
            blanks = 1
            while self.reader.peek(blanks) in " \t":
                blanks += 1
            if self.allow_simple_key and self.reader.peek(blanks) not in "#\n\0":
                return
            self.reader.forward(blanks)
            super().scan_to_next_token()


def parse(text: str, source: str) -> list[Any]:
    """Every document of the text, empty ones included."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner, yaml.Composer = _Scanner, _Composer
    builder = _Builder(source)
    try:
        with warnings.catch_warnings(action="ignore"):
            return [builder.build(node, 0) for node in yaml.compose_all(text)]
    except _TooMuch:
        raise BadInput(
            f"{source} has more than {MAX_VALUES} values", "Check that it is the right file."
        ) from None
    except RecursionError:
        raise BadInput(f"{source} is nested more than {MAX_DEPTH} levels deep") from None
    except MarkedYAMLError as error:
        raise _syntax_error(error, text, source) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise BadInput(f"{source}, line {line}: a control character is not allowed", "Remove it.") from None
    # ruamel.yaml lets the last four out for an unknown %YAML version and an impossible \U escape.
    except (YAMLError, AssertionError, KeyError, ValueError, OverflowError):
        raise BadInput(f"{source} is not valid YAML") from None


def _syntax_error(error: MarkedYAMLError, text: str, source: str) -> BadInput:
    mark = error.problem_mark or error.context_mark
    place = f"{source}, line {mark.line + 1}"
    lines = text.split("\n")[: mark.line + 1]
    # The parser may stumble only on the line after.
    for number, line in list(enumerate(lines, 1))[-2:]:
        if _HARD_SPACE in line.partition("#")[0]:
            return BadInput(f"{source}, line {number}: {_HARD_SPACE_FAULT}", "Type it again.")
    if re.match(r" *\t", lines[-1]):
        return BadInput(f"{place}: a tab is used to indent, which YAML forbids", "Indent with spaces.")
    problem = error.problem or error.context
    if error.context and error.context_mark and error.context_mark.line != mark.line:
        problem = f"{problem} ({error.context} from line {error.context_mark.line + 1})"
    return BadInput(
        f"{place}: not valid YAML: {problem}", "Check the indentation, quotes and brackets there."
    )


class _Builder:
    def __init__(self, source: str) -> None:
        self._source = source
        self._values = 0
        self._characters = 0

    def build(self, node: Node, depth: int) -> Any:
        self._values += 1
        if depth > MAX_DEPTH:
            raise self._fault(node, f"nested more than {MAX_DEPTH} levels deep, or an alias holds itself")
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise self._fault(node, "too much data, with its aliases expanded")
        if not str(node.tag).startswith(_TAG):
            raise self._fault(node, "a value starts with `!`, which YAML reads as a tag", "Put it in quotes.")
        if isinstance(node, ScalarNode):
            text = self._text(node)
            return text if node.style or _tagged_as_text(node) else _unquoted(text)
        if isinstance(node, MappingNode):
            return self._fields(node, depth)
        return [self.build(item, depth + 1) for item in node.value]

    def _fields(self, node: MappingNode, depth: int) -> Fields:
        fields = Fields()
        inherited: list[Any] = []
        for key_node, value_node in node.value:
            if not isinstance(key_node, ScalarNode):
                raise self._fault(key_node, "a key must be text", "If this is a template, render it first.")
            key, value = self._text(key_node), self.build(value_node, depth + 1)
            if _HARD_SPACE in key and not key_node.style:
                raise self._fault(key_node, _HARD_SPACE_FAULT, "Type it again.")
            if key_node.tag == f"{_TAG}merge":
                inherited += value if isinstance(value, list) else [value]
            elif key in fields:
                raise self._fault(
                    key_node,
                    f"the key {key!r} is a duplicate of the one on line {fields.lines[key]}",
                    "Keep one of them, or put `---` between two documents.",
                )
            else:
                fields[key], fields.lines[key] = value, key_node.start_mark.line + 1
        for parent in inherited:
            if not isinstance(parent, Fields):
                raise self._fault(node, "`<<` can merge only mappings")
            for key, value in parent.items():
                if key not in fields:
                    fields[key], fields.lines[key] = value, parent.lines[key]
        return fields

    def _text(self, node: ScalarNode) -> str:
        text: str = node.value
        self._characters += len(text)
        try:
            # JSON escapes a rare character as two halves, which the parser leaves apart.
            return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise self._fault(node, "an escape stands for half a character") from None

    def _fault(self, node: Node, cause: str, remedy: str = "") -> BadInput:
        return BadInput(f"{self._source}, line {node.start_mark.line + 1}: {cause}", remedy)


def _tagged_as_text(node: ScalarNode) -> bool:
    """Whether `!!str` was written. The parser gives the same tag to `yes`, which kubectl reads as true."""
    written: int = node.end_mark.index - node.start_mark.index
    return node.tag == f"{_TAG}str" and written > len(node.value) and node.anchor is None


def _unquoted(text: str) -> Bare | str | None:
    if text in _NULLS:
        return None
    if text in _BOOLEANS:
        return Bare(text, _BOOLEANS[text])
    digits = text.replace("_", "")
    if len(text) > 100 or text.startswith("_"):
        return text
    if re.fullmatch(r"[-+]?0[0-7]+", digits):
        return Bare(text, int(digits, 8))
    if re.fullmatch(r"[-+]?(0|[1-9][0-9]*|0o[0-7]+|0x[0-9a-fA-F]+|0b[01]+)", digits):
        return Bare(text, int(digits, 0))
    if re.fullmatch(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?", digits):
        return Bare(text, float(digits)) if math.isfinite(float(digits)) else text
    return text


class _Representer(SafeRepresenter):
    def represent_text(self, text: str) -> ScalarNode:
        # ruamel.yaml would leave `no` unquoted, and kubectl would then read false.
        style = None if _unquoted(text) == text and not re.fullmatch(r"[0-9:.]+", text) else '"'
        return self.represent_scalar(f"{_TAG}str", text, style if text.isprintable() else '"')


_Representer.add_representer(str, _Representer.represent_text)


def dump(data: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.default_flow_style = False
    yaml.width = MAX_CHARACTERS
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(data, stream := io.StringIO())
    return stream.getvalue()
