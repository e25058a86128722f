"""The released interface of k0s.yaml's reader, on top of `agent.formats.yamltree`."""

from agent.api.errors import BadInput
from agent.formats.yamltree import Node, plain_value, read_trees

__all__ = ["Node", "key_name", "plain_value", "read_tree"]


def read_tree(text: str) -> Node | None:
    """The first document, or None if the text has none. Raises ValueError if it is malformed."""
    try:
        return next(read_trees(text, "the text"), None)
    except BadInput as error:
        raise ValueError(error.cause) from None


def key_name(key: Node) -> str:
    return str(key.value).lower() if isinstance(key.value, bool) else str(key.value)
