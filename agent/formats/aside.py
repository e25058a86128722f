"""Parses YAML in a child process, for a daemon that reads only a few files, which seldom change.

This saves the 2 MiB that the parser takes for as long as it is imported.
"""

import marshal
import os
import subprocess
import sys
from functools import lru_cache
from typing import Any

from agent.api.errors import AgentError, BadInput
from agent.formats.written import Bare, Fields

_TIMEOUT = 60


def parse(text: str, source: str) -> list[Any]:
    """Return what `yamltree.parse` does, but run it in a child process."""
    documents, refusal = marshal.loads(_answer(text, source))
    if refusal:
        raise BadInput(*refusal)
    return list(map(_unpacked, documents))


@lru_cache(maxsize=8)
def _answer(text: str, source: str) -> bytes:
    command, question = [sys.executable, "-P", "-m", __name__], marshal.dumps((text, source))
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    try:
        return subprocess.run(
            command, input=question, env=env, stdout=subprocess.PIPE, timeout=_TIMEOUT, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise AgentError(f"cannot parse {source}: {error}", "Check this host's free memory.") from None


def _packed(data: Any) -> Any:
    """Convert `Fields` and `Bare` into the built-in types that `marshal` can send between processes."""
    if isinstance(data, Fields):
        return {key: (data.lines[key], _packed(value)) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(_packed, data))
    return (data.text, data.value) if isinstance(data, Bare) else data


def _unpacked(data: Any) -> Any:
    if isinstance(data, dict):
        fields = Fields()
        for key, (line, value) in data.items():
            fields[key], fields.lines[key] = _unpacked(value), line
        return fields
    if isinstance(data, list):
        return list(map(_unpacked, data))
    return Bare(*data) if isinstance(data, tuple) else data


def _main() -> None:
    from agent.formats import yamltree

    try:
        answer = (_packed(yamltree.parse(*marshal.load(sys.stdin.buffer))), None)
    except BadInput as error:
        answer = ([], (error.cause, error.remedy))  # type: ignore[assignment]
    marshal.dump(answer, sys.stdout.buffer)


if __name__ == "__main__":
    _main()
