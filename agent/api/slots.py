"""What the slot protocol stores on the Lease and on Nodes."""

import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from agent.api.core import Lease, Node
from agent.api.errors import AgentError
from agent.api.freeze import FreezeSpec
from agent.api.meta import GROUP, Data, Json

LEASE_NAME = "coordinator"
# On the Lease: `Ledger` as JSON.
SLOTS_ANNOTATION = f"{GROUP}/slots"
# Format 2 holds what 1 did, and Freezes. Its number keeps out coordinators that would ignore a Freeze.
LEDGER_FORMAT = 2
# On a Node: its mark, whether its cordon is ours, and `Workload`s as JSON.
MARK_ANNOTATION = f"{GROUP}/mark"
CORDON_ANNOTATION = f"{GROUP}/cordoned"
WORKLOADS_ANNOTATION = f"{GROUP}/workloads"
# On a Node: `DrainRecord` as JSON, if there is anything to record.
DRAIN_ANNOTATION = f"{GROUP}/drain"
_MARK = re.compile(r"(open|closed) ([0-9]{1,9})")


class Mark(NamedTuple):
    """It only rises: open 1 < closed 1 < open 2."""

    id: int
    closed: bool

    def __str__(self) -> str:
        return f"{'closed' if self.closed else 'open'} {self.id}"


def node_mark(node: Node) -> Mark:
    found = _MARK.fullmatch(node.metadata.annotations.get(MARK_ANNOTATION, ""))
    return Mark(int(found[2]), found[1] == "closed") if found else Mark(0, True)


class Slot(Data):
    """Permission for one host to be unavailable. It holds all that the turn needs, even without its Upgrade."""

    host: str
    id: int
    upgrade: str
    # `run_key` of the run that it belongs to.
    run: str
    step: str
    since: datetime
    has_node: bool
    probation: float
    health_timeout: float
    drain_timeout: float
    # Whether the host refused its last order for this step.
    again: bool = False
    restore: bool = False
    # The seconds of `drain_timeout` that earlier slots used, whose cordon someone lifted.
    drained_for: float = 0.0
    # What the restart puts to the test, as in `Failure.release`.
    release: str = ""

    @property
    def open(self) -> Mark:
        return Mark(self.id, False)

    @property
    def closed(self) -> Mark:
        return Mark(self.id, True)


class FailedTurn(Data):
    run: str
    message: str
    # Set if that is what failed.
    release: str = ""


class Fence(Data):
    """No slot is granted on a reading of that Upgrade, by uid, from before that resource version."""

    upgrade: str
    version: int


class KnownFreeze(Data):
    """A copy of a Freeze. It binds a coordinator whose own reading of the Freezes is out of date."""

    name: str
    uid: str
    generation: int
    spec: FreezeSpec


class Ledger(Data):
    format: int = LEDGER_FORMAT
    slots: tuple[Slot, ...] = ()
    # The latest halts. They stand here too, so that a stale read of an Upgrade cannot win a slot.
    halts: tuple[FailedTurn, ...] = ()
    fences: tuple[Fence, ...] = ()
    freezes: tuple[KnownFreeze, ...] = ()
    # True from when the Lease is made until slots are first written. Until then, open marks count as slots.
    rebuild: bool = False


def read_ledger(lease: Lease) -> Ledger:
    text = lease.metadata.annotations.get(SLOTS_ANNOTATION)
    return Ledger(format=1, rebuild=True) if text is None else _ledger(text)


def ledger_patch(ledger: Ledger) -> Json:
    """The change to the Lease that stores the ledger, always in the present format."""
    text = msgspec.json.encode(replace(ledger, format=LEDGER_FORMAT)).decode()
    return {"metadata": {"annotations": {SLOTS_ANNOTATION: text}}}


@lru_cache(maxsize=4)
def _ledger(text: str) -> Ledger:
    try:
        stored = msgspec.json.decode(text, type=dict[str, object]).get("format", LEDGER_FORMAT)
        if stored not in (1, LEDGER_FORMAT):
            raise AgentError(
                f"the Lease's slots have format {stored}, and this agent knows only formats up to {LEDGER_FORMAT}",
                "Upgrade k0s-agent on this host.",
            )
        return msgspec.json.decode(text, type=Ledger)
    except (msgspec.DecodeError, RecursionError) as error:
        raise AgentError(
            f"the annotation {SLOTS_ANNOTATION} on the Lease cannot be read: {error}",
            "Make sure that no host is restarting, then remove the annotation.",
        ) from error


class Workload(Data):
    """An owner of pods on a Node, and how many of its pods were Ready when the Node was cordoned."""

    kind: str
    name: str
    uid: str
    ready: int


def node_workloads(node: Node) -> tuple[Workload, ...]:
    try:
        text = node.metadata.annotations.get(WORKLOADS_ANNOTATION, "[]")
        return msgspec.json.decode(text, type=tuple[Workload, ...])
    except (msgspec.DecodeError, RecursionError):
        return ()


class DrainRecord(Data, omit_defaults=True):
    """What a turn that stops containers remembers of the Node's running work. Each cordon writes it anew."""

    step: str
    # The owners, by uid, of the pods that run once and had a disruption budget at the cordon.
    # Longhorn deletes its instance manager's budget to allow the eviction, and that pod never ends by itself.
    budgeted: tuple[str, ...] = ()
    # Whether the slot is waiting for running work, and how many seconds after its start the wait ended.
    waiting: bool = False
    waited: float = 0.0
    # The id of the last slot for this step that was given back because the work did not end.
    given_back: int | None = None


def node_drain_record(node: Node, step: str) -> DrainRecord:
    """An empty record, unless the Node has a readable one for this step."""
    if text := node.metadata.annotations.get(DRAIN_ANNOTATION):
        with suppress(msgspec.DecodeError, RecursionError):
            if (record := msgspec.json.decode(text, type=DrainRecord)).step == step:
                return record
    return DrainRecord(step)
