"""What a daemon has seen in the middle of a run that went wrong: enough to give every metric a sample."""

import dataclasses
from datetime import UTC, datetime, timedelta

import msgspec

from agent.api.core import Lease, ManagedMetadata
from agent.api.freeze import Freeze, FreezeSpec
from agent.api.host import Finding, Host, HostStatus, Report, Result, State, StepStatus, Upkeep, as_unknown
from agent.api.meta import Metadata
from agent.api.requests import REQUESTER_ANNOTATION
from agent.api.run import Run
from agent.api.slots import SLOTS_ANNOTATION, Ledger, Slot
from agent.api.upgrade import Condition, Following, Phase, Upgrade, UpgradeSpec, UpgradeStatus
from agent.api.waits import Code, Wait
from agent.rollout.cluster.snapshot import Cluster
from agent.runtime.metrics.readings import Readings

OLD = "v1.33.4+k0s.0"
NEW = "v1.34.3+k0s.0"
NOW = datetime(2020, 1, 1, tzinfo=UTC)
STALLED = (Condition("Stalled", "True", "Halted", "", 1, NOW),)
_ASKING = Upkeep(reboot_needed="/run/reboot-required exists")


def wait(code=Code.CHECK_FAILED, host="", overdue=True):
    return Wait(code, "why", "remedy", host, deadline=NOW + timedelta(days=-1 if overdue else 99999))


def report(name="c1", api_problem="", **status):
    return Report(name, HostStatus(**{"phase": State.IDLE, "version": OLD} | status), NOW, api_problem)


def _status(state):
    if state is State.UNKNOWN:
        return as_unknown(HostStatus(State.IDLE, healthy=True), "it is silent", NOW)
    return state if isinstance(state, HostStatus) else HostStatus(state, healthy=state is State.IDLE)


def snapshot(states, slots="{}", **status):
    """Of hosts in those states, and of the Upgrade `k0s` with that status."""
    return Cluster(
        NOW,
        Lease(metadata=Metadata(annotations={SLOTS_ANNOTATION: slots})),
        upgrades={"k0s": Upgrade(Metadata("k0s"), UpgradeSpec(NEW), UpgradeStatus(**status))},
        hosts={name: Host(Metadata(name), status=_status(state)) for name, state in states.items()},
    )


def troubled():
    slot = Slot("w1", 1, "k0s", "run", "step", NOW, True, 0, 1, 1)
    seen = snapshot(
        {
            "c1": State.BLOCKED,
            "w1": State.STRANDED,
            "w2": State.NO_AGENT,
            "w3": HostStatus(State.IDLE, healthy=True, upkeep=_ASKING),
            "w4": State.UNKNOWN,
        },
        msgspec.json.encode(Ledger(slots=(slot,))).decode(),
        phase=Phase.HALTED,
        run=Run(1, "inputs", NOW, ended=NOW, reason="TurnFailed"),
        conditions=STALLED,
        progress="1/4",
        behind=("c1", "w1"),
        skipped=("w2",),
        drift=("w3",),
        follow=Following("source", next=NEW, due=NOW),
        waits=(wait(Code.DRAINING, "w1"), wait(Code.DRAINING, "c1", overdue=False)),
    )
    author = ManagedMetadata("holidays", annotations={REQUESTER_ANNOTATION: "ada"})
    freezes = {
        "holidays": Freeze(author, FreezeSpec(until=NOW + timedelta(days=1), reason="year end")),
        "ended": Freeze(ManagedMetadata("ended"), FreezeSpec(until=NOW)),
        "later": Freeze(ManagedMetadata("later"), FreezeSpec(start=NOW + timedelta(days=9))),
    }
    seen = dataclasses.replace(seen, freezes=freezes)
    step = StepStatus("step", NEW, checks=(Finding("disk", Result.FAIL, ""), Finding("api", Result.PASS, "")))
    readings = Readings(lambda: seen)
    readings.take(
        report(phase=State.BLOCKED, healthy=True, step=step, upkeep=_ASKING, wait=wait()), 2, {"admin": 1e9}
    )
    return readings
