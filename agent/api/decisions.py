"""The record of which Upgrade decides each host's version, and of the releases that have failed.

The record is kept in a ConfigMap, so that it outlives the Upgrades that it names.
"""

from functools import lru_cache

import msgspec

from agent.api.core import ConfigMap
from agent.api.errors import AgentError
from agent.api.meta import NAMESPACE, Data
from agent.api.upgrade import Failure

NAME = "decisions"
KEY = "decisions.json"
FORMAT = 1


class Decision(Data):
    """One change to an Upgrade's version or hosts. If two decisions select a host, the higher number wins."""

    number: int
    upgrade: str
    uid: str
    version: str
    # A hash of the version and of spec.hosts.
    asked: str
    # The newest state of the Upgrade that this record has seen. These three fields keep a stale read of the
    # Upgrade from being taken for an edit.
    resource_version: int
    generation: int
    run: int
    # The hosts whose version this decision sets. They stay listed after the Upgrade is deleted, or stops
    # selecting them.
    hosts: tuple[str, ...] = ()
    # Each of `hosts` that was rolled back, with the version that it returned to.
    rolled_back: dict[str, str] = {}
    # The id of the last run for which the record has seen a retry.
    retry_after: int = 0


class KnownFailure(Data):
    failure: Failure
    # A retried failure stays in the record for as long as a host or the Lease still reports it.
    retried: bool = False
    # The host turns after which the release crashed, each as HOST/ORDER. A retry forgives only the crashes
    # that were already listed, so a later crash counts again.
    crashes: tuple[str, ...] = ()
    # The hosts on which the release crashed after their turn, and for which a rollback has been started.
    undone: tuple[str, ...] = ()


class DecisionRecord(Data):
    format: int = FORMAT
    # Both lists are ordered oldest first.
    decisions: tuple[Decision, ...] = ()
    failures: tuple[KnownFailure, ...] = ()


def read_record(stored: ConfigMap | None) -> DecisionRecord:
    return _decoded(stored.data.get(KEY, "{}") if stored else "{}")


@lru_cache(maxsize=2)
def _decoded(text: str) -> DecisionRecord:
    subject = f"the ConfigMap {NAMESPACE}/{NAME}"
    try:
        if (stored := msgspec.json.decode(text, type=dict[str, object]).get("format", FORMAT)) != FORMAT:
            raise AgentError(
                f"{subject} has format {stored}, and this agent knows only {FORMAT}",
                "Upgrade k0s-agent on this host.",
            )
        return msgspec.json.decode(text, type=DecisionRecord)
    except (msgspec.DecodeError, RecursionError) as error:
        raise AgentError(
            f"{subject} is damaged: {error}",
            "Save a copy and delete it. The coordinator then rebuilds it from the Upgrades that exist.",
        ) from error
