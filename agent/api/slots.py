"""The annotations on the Lease and on Nodes that record slots. A slot is permission for one host to be down."""

import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from agent.api.core import Lease, Node
from agent.api.freeze import FreezeSpec
from agent.api.host import Mark
from agent.api.meta import GROUP, Data, Json, decode_versioned

LEASE_NAME = "coordinator"
# On the Lease: `Ledger` as JSON.
SLOTS_ANNOTATION = f"{GROUP}/slots"
# Format 2 adds Freezes to format 1. The higher number stops older coordinators, which would ignore a Freeze.
LEDGER_FORMAT = 2
# On a Node: its `Mark`, whether the agent cordoned it, and its `Workload`s as JSON.
MARK_ANNOTATION = f"{GROUP}/mark"
CORDON_ANNOTATION = f"{GROUP}/cordoned"
WORKLOADS_ANNOTATION = f"{GROUP}/workloads"
# On a Node: `DrainRecord` as JSON, if there is anything to record.
DRAIN_ANNOTATION = f"{GROUP}/drain"
# On a Node, during a turn that should leave its containers alone: `node_containers` as JSON.
CONTAINERS_ANNOTATION = f"{GROUP}/containers"
_MARK = re.compile(r"(open|closed) ([0-9]{1,9})")


def node_mark(node: Node) -> Mark:
    """Read from a Node's annotation its latest slot (permission to be down), and whether that has ended.

    A Node that has never had a slot reads as slot 0, closed.
    """
    found = _MARK.fullmatch(node.metadata.annotations.get(MARK_ANNOTATION, ""))
    return Mark(int(found[2]), found[1] == "closed") if found else Mark(0, True)


class Slot(Data):
    """Permission for one host to be unavailable. It has all that the host's turn needs, even if the Upgrade
    is deleted.
    """

    host: str
    id: int
    upgrade: str
    # The `run_key` of the run that the slot belongs to.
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
    # The seconds of `drain_timeout` already used by earlier slots that ended because someone uncordoned the Node.
    drained_for: float = 0.0
    # The release that the restart tries out, in the format of `Failure.release`.
    release: str = ""
    # Whether the Node's pods stay where they are, except those that a restart of the kubelet could kill.
    in_place: bool = False
    # Whether no other host may get a slot while this one is held.
    alone: bool = False
    # For how many seconds after the restart the Node's containers must go on untouched. None if they are not compared.
    watch: float | None = None

    @property
    def open(self) -> Mark:
        """What the Host and the Node record while this slot is held."""
        return Mark(self.id, False)

    @property
    def closed(self) -> Mark:
        """What the Host and the Node record once this slot has ended."""
        return Mark(self.id, True)


class FailedTurn(Data):
    run: str
    message: str
    # The release that failed. Empty if the halt has another cause.
    release: str = ""


class Pace(Data):
    """What the finished turns of one run have shown about restarting k0s under running containers."""

    run: str
    # Whether a host with a kubelet has had its turn. The first such host is drained.
    tried: bool = False
    # How many workers have passed an undrained turn.
    undrained: int = 0
    # Whether an undrained turn has passed on a Node that had working pods.
    proven: bool = False
    # The Node and the pods that a restart has disturbed. The rest of the run then drains.
    disturbed: str | None = None


class Fence(Data):
    """Forbids granting a slot from a read of the Upgrade that is older than this resource version.

    `upgrade` is the Upgrade's uid.
    """

    upgrade: str
    version: int


class KnownFreeze(Data):
    """A copy of a Freeze on the Lease. It stops a coordinator whose own view of the Freezes is out of date."""

    name: str
    uid: str
    generation: int
    spec: FreezeSpec


class Ledger(Data):
    """The content of the Lease's annotation: the slots that are held, and everything that must stop new grants."""

    format: int = LEDGER_FORMAT
    slots: tuple[Slot, ...] = ()
    # The latest halts. They are copied here so that a stale read of a halted Upgrade cannot lead to a new slot.
    halts: tuple[FailedTurn, ...] = ()
    fences: tuple[Fence, ...] = ()
    freezes: tuple[KnownFreeze, ...] = ()
    # The pace of the latest runs. It changes in the write that frees a slot, so no grant can overtake it.
    paces: tuple[Pace, ...] = ()
    # True from the creation of the Lease until slots are first written to it. Meanwhile, the slots are
    # rebuilt from the marks that are open.
    rebuild: bool = False

    def pace(self, run: str) -> Pace:
        return next((each for each in self.paces if each.run == run), Pace(run))


def read_ledger(lease: Lease) -> Ledger:
    """Read from the coordinator's Lease which hosts have permission to be down.

    A Lease without the annotation is new, so the result asks for that list to be rebuilt from the Hosts and Nodes.
    """
    text = lease.metadata.annotations.get(SLOTS_ANNOTATION)
    return Ledger(format=1, rebuild=True) if text is None else _ledger(text)


def ledger_patch(ledger: Ledger) -> Json:
    """Return the patch that stores the ledger on the Lease, always in the current format."""
    text = msgspec.json.encode(replace(ledger, format=LEDGER_FORMAT)).decode()
    return {"metadata": {"annotations": {SLOTS_ANNOTATION: text}}}


@lru_cache(maxsize=4)
def _ledger(text: str) -> Ledger:
    """Decode the Lease's annotation that lists the hosts with permission to be down."""
    remedy = "Make sure that no host is restarting, then remove the annotation."
    return decode_versioned(text, Ledger, f"the Lease's annotation {SLOTS_ANNOTATION}", LEDGER_FORMAT, remedy)


class Workload(Data):
    """An owner of pods on a Node, and how many of its pods were Ready when the Node was cordoned."""

    kind: str
    name: str
    uid: str
    ready: int


def node_workloads(node: Node) -> tuple[Workload, ...]:
    """Return the workloads that had pods on the Node when the agent cordoned it, from the Node's annotation."""
    try:
        text = node.metadata.annotations.get(WORKLOADS_ANNOTATION, "[]")
        return msgspec.json.decode(text, type=tuple[Workload, ...])
    except (msgspec.DecodeError, RecursionError):
        return ()


def node_containers(node: Node) -> dict[str, tuple[str, int]]:
    """Return each working pod's container ids and the time it became Ready, as at the cordon, by the end of its uid."""
    try:
        text = node.metadata.annotations.get(CONTAINERS_ANNOTATION, "{}")
        return msgspec.json.decode(text, type=dict[str, tuple[str, int]])
    except (msgspec.DecodeError, RecursionError):
        return {}


class DrainRecord(Data, omit_defaults=True):
    """What a turn that stops containers records about the Node's running work. Each cordon rewrites the record."""

    step: str
    # The uids of the owners of run-once pods that had a PodDisruptionBudget when the Node was cordoned.
    # Longhorn deletes its instance manager's budget to allow the eviction, and that pod never ends by itself.
    budgeted: tuple[str, ...] = ()
    # Whether the slot is waiting for running work, and how many seconds after the slot's start that wait ended.
    waiting: bool = False
    waited: float = 0.0
    # The id of the last slot for this step that was given back because the running work did not end.
    given_back: int | None = None


def node_drain_record(node: Node, step: str) -> DrainRecord:
    """Return the Node's record for this step, or an empty record if the Node has no readable one."""
    if text := node.metadata.annotations.get(DRAIN_ANNOTATION):
        with suppress(msgspec.DecodeError, RecursionError):
            if (record := msgspec.json.decode(text, type=DrainRecord)).step == step:
                return record
    return DrainRecord(step)
