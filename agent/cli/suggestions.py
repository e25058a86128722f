"""Completes the commands that messages suggest, so that each acts on the same cluster and Upgrade when pasted.

Messages come from the coordinator and from hosts too, which cannot know how agentctl was called.
A suggested command stands between backticks.
"""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

_COMMAND = re.compile(r"`(agentctl|kubectl) ([^`\n]+)`")
# The commands that read a kubeconfig, unless given --local. `status` does so only with --cluster.
ASK_A_CLUSTER = frozenset(
    {"abort", "apply", "history", "pause", "purge", "reboot", "release", "report", "restart"}
    | {"resume", "retry", "rollback", "skip", "upgrade", "watch", "why"}
)
# A bare `pause` or `resume` means the whole cluster, and `release` means the host's slot, so those get no name.
_MEAN_ONE_UPGRADE = frozenset({"abort", "retry", "rollback", "skip", "watch", "why"})


class Scope(NamedTuple):
    """What the text that is being printed is about."""

    context: str | None = None
    kubeconfig: Path | None = None
    # A controller's admin.conf, which agentctl finds by itself and kubectl does not.
    admin_kubeconfig: Path | None = None
    upgrade: str | None = None


_NO_SCOPE = Scope()
_scope = ContextVar("scope", default=_NO_SCOPE)


def current_scope() -> Scope:
    return _scope.get()


def set_scope(scope: Scope) -> None:
    """Applies to all that is printed from now on, including the error that may end the command."""
    _scope.set(scope)


@contextmanager
def about_upgrade(name: str) -> Iterator[None]:
    """An error that leaves the block keeps this scope, since it is printed later."""
    before = current_scope()
    set_scope(before._replace(upgrade=name))
    yield
    set_scope(before)


def for_upgrade(name: str | None, text: str) -> str:
    """For text about one Upgrade among several."""
    return completed(text, Scope(upgrade=name))


def completed(text: str, scope: Scope | None = None) -> str:
    """The text, with the scope's flags in each command that takes them and lacks them."""
    chosen = current_scope() if scope is None else scope
    return _COMMAND.sub(lambda found: _completed_command(found[1], found[2], chosen), text)


def _completed_command(program: str, arguments: str, scope: Scope) -> str:
    words = arguments.split()
    given = {word.partition("=")[0] for word in words}
    before: dict[str, object] = {"--kubeconfig": scope.kubeconfig, "--context": scope.context}
    after: dict[str, object] = {}
    if program == "kubectl":
        before["--kubeconfig"] = scope.kubeconfig or scope.admin_kubeconfig
        if words[:1] == ["config"]:
            # It edits the kubeconfig, and asks no cluster.
            del before["--context"]
    elif not _asks_a_cluster(words):
        before = {}
    elif words[0] in _MEAN_ONE_UPGRADE:
        after = {"--upgrade": scope.upgrade}
    return f"`{' '.join([program, *_flags(before, given), arguments, *_flags(after, given)])}`"


def _asks_a_cluster(words: list[str]) -> bool:
    if not words or {"--local", "--help"}.intersection(words):
        return False
    return words[0] in ASK_A_CLUSTER or "--cluster" in words


def _flags(values: dict[str, object], given: set[str]) -> Iterator[str]:
    for flag, value in values.items():
        if value and flag not in given:
            # After a space, a value that starts with a dash would be read as another flag.
            yield f"{flag}{'=' if str(value).startswith('-') else ' '}{shlex.quote(str(value))}"
