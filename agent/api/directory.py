"""A directory that an Upgrade asks for, and that each Host's spec repeats."""

from typing import Annotated

from agent.api import formats
from agent.api.meta import Data
from agent.api.rules import about, max_entries, obeys

_RelativePath = Annotated[str, obeys(formats.RELATIVE_PATH)]


class Directory(Data):
    path: Annotated[
        str,
        about(
            "An absolute path with no `..`. It must be under one of the allowedDirectories in the agent's "
            "config on the host.",
            formats.ABSOLUTE_PATH,
        ),
    ]
    mode: Annotated[
        str,
        about(
            "The mode of a new directory, in octal and in quotes. An existing directory keeps its mode. If "
            "you set a mode other than the default, and an existing directory gives its group or others more "
            "access, the host is not ready until you run chmod.",
            formats.MODE,
        ),
    ] = "0755"
    owner: Annotated[
        str,
        about(
            "The owner of a new directory: `user` or `user:group`, as names or numbers. An existing "
            "directory keeps its owner.",
            formats.OWNER,
        ),
    ] = "root"
    must_contain: Annotated[
        tuple[_RelativePath, ...],
        about(
            "Relative paths that must exist in the directory before the host is ready. At most 64.",
            max_entries(formats.MOST_ITEMS),
        ),
    ] = ()
