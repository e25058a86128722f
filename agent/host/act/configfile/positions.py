"""The first document of a YAML text as k0s reads it, with the place of each value in the text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML, events

from agent.formats.yamltree import MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES

# k0s uses go-yaml v2: YAML 1.1's booleans and octals, but neither its base 60 nor its timestamps.
_WORDS: dict[str, bool | None] = {
    spelling: value
    for value, words in ((True, "y yes on true"), (False, "n no off false"), (None, "~ null"))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]+|0[bB][01]+|0[oO][0-7]+|(?P<octal>0[0-7]*)|[1-9][0-9]*)")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


@dataclass
class Node:
    start: int
    end: int
    value: Any = None
    # Of a collection. In a mapping, keys and values take turns.
    children: list["Node"] = field(default_factory=list)
    # Whether it is a collection laid out by indentation, and not in brackets.
    block: bool = False
    # Of a scalar: its quote or block indicator, if it has one.
    style: str = ""
    # Of an alias: the node that it repeats.
    target: "Node | None" = None
    # With every alias expanded.
    values: int = 1
    characters: int = 0
    height: int = 0

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def entries(self) -> list[tuple["Node", "Node"]]:
        return list(zip(self.children[::2], self.children[1::2], strict=True))


def read_tree(text: str) -> Node | None:
    """None if the text has no document. Raises YAMLError or ValueError if it is malformed."""
    stream = iter(YAML(typ="safe", pure=True).parse(text))
    try:
        for event in stream:
            if isinstance(event, events.NodeEvent):
                return _node(event, stream, text, {}, 0)
    # ruamel.yaml lets these out for an unknown %YAML version and an impossible \U escape.
    except (AssertionError, KeyError, OverflowError):
        raise ValueError("it is not valid YAML") from None
    return None


def plain_value(text: str) -> Any:
    """What a scalar without quotes means."""
    if not text or text in _WORDS:
        return _WORDS.get(text)
    digits = text if text.startswith("_") else text.replace("_", "")
    if found := _INTEGER.fullmatch(digits):
        return int(digits, 8 if found["octal"] else 0)
    return float(digits) if _FLOAT.fullmatch(digits) else text


def _node(event: Any, stream: Iterator[Any], text: str, anchors: dict[str, Node], depth: int) -> Node:
    node = Node(event.start_mark.index, event.end_mark.index)
    if isinstance(event, events.AliasEvent):
        if event.anchor not in anchors:
            raise ValueError(f"line {event.start_mark.line + 1} names the unknown anchor {event.anchor}")
        node.target = anchors[event.anchor]
        node.value, node.values = node.target.value, node.target.values
        node.characters, node.height = node.target.characters, node.target.height
        return node
    if isinstance(event, events.ScalarEvent):
        node.style, node.characters = event.style or "", len(event.value)
        literal = node.style or str(event.tag) == "tag:yaml.org,2002:str"
        node.value = event.value if literal else plain_value(event.value)
        # A block scalar's mark lies past its line break and any blank lines.
        node.end = node.start + len(text[node.start : node.end].rstrip("\r\n"))
    else:
        while not isinstance(inner := next(stream), events.CollectionEndEvent):
            _check_size(node, depth)
            _adopt(node, _node(inner, stream, text, anchors, depth + 1))
        _check_size(node, depth)
        node.block = not event.flow_style
        node.end = node.children[-1].end if node.block else inner.end_mark.index
        if isinstance(event, events.MappingStartEvent):
            node.value = _mapping(node, text)
        else:
            node.value = [child.value for child in node.children]
    if event.anchor:
        anchors[event.anchor] = node
    return node


def _adopt(node: Node, child: Node) -> None:
    node.children.append(child)
    node.values += child.values
    node.characters += child.characters
    node.height = max(node.height, child.height + 1)


def _check_size(node: Node, depth: int) -> None:
    if depth + node.height > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    if node.values > MAX_VALUES or node.characters > MAX_CHARACTERS:
        raise ValueError("it has too much data, with its aliases expanded")


def key_name(key: Node) -> str:
    return str(key.value).lower() if isinstance(key.value, bool) else str(key.value)


def _mapping(node: Node, text: str) -> dict[str, Any]:
    inherited: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, child in node.entries():
        if key.value == "<<" and not key.style:
            for base in child.value if isinstance(child.value, list) else [child.value]:
                for name, value in base.items() if isinstance(base, dict) else ():
                    inherited.setdefault(name, value)
        elif key_name(key) in own:
            line = text.count("\n", 0, key.start) + 1
            raise ValueError(f"line {line} repeats the key {key_name(key)}")
        else:
            own[key_name(key)] = child.value
    return {**inherited, **own}
