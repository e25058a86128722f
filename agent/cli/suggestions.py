"""Adds --kubeconfig, --context and --upgrade to the commands that messages suggest between backticks.

A pasted command then acts on the same cluster and Upgrade as the command that printed it. The flags are added
at print time because many messages come from the coordinator or from hosts, which cannot know how agentctl
was called.
"""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

_COMMAND = re.compile(r"`(agentctl|kubectl) ([^`\n]+)`")
# The commands that read a kubeconfig, unless given --local. `status` reads one only with --cluster.
ASK_A_CLUSTER = frozenset(
    {"abort", "apply", "history", "pause", "purge", "reboot", "release", "report", "restart"}
    | {"resume", "retry", "rollback", "skip", "upgrade", "watch", "why"}
)
# The commands that get --upgrade added. `pause` and `resume` do not, because without that flag they mean the
# whole cluster. `release` does not, because it means the host's slot, whichever Upgrade that is for.
_MEAN_ONE_UPGRADE = frozenset({"abort", "retry", "rollback", "skip", "watch", "why"})


class Scope(NamedTuple):
    """The cluster and the Upgrade that printed messages refer to."""

    context: str | None = None
    kubeconfig: Path | None = None
    # A controller's admin.conf. agentctl finds that file by itself, but kubectl needs it as --kubeconfig.
    admin_kubeconfig: Path | None = None
    upgrade: str | None = None


_NO_SCOPE = Scope()
_scope = ContextVar("scope", default=_NO_SCOPE)


def current_scope() -> Scope:
    return _scope.get()


def set_scope(scope: Scope) -> None:
    """Set the scope of all later output, including any error message that ends the command."""
    _scope.set(scope)


@contextmanager
def about_upgrade(name: str) -> Iterator[None]:
    """Make the commands that are suggested inside the block name this Upgrade.

    If the block raises, the earlier scope is deliberately not restored, because the error is printed later.
    """
    before = current_scope()
    set_scope(before._replace(upgrade=name))
    yield
    set_scope(before)


def for_upgrade(name: str | None, text: str) -> str:
    """Add `--upgrade NAME` to the commands that the text suggests, for output that covers several Upgrades."""
    return completed(text, Scope(upgrade=name))


def completed(text: str, scope: Scope | None = None) -> str:
    """Add the scope's flags to each suggested command in the text that accepts them and does not have them."""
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
            # `kubectl config` edits the kubeconfig and contacts no cluster.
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
