"""Judges the cluster's state in one place, so that all headlines, rows and exit statuses agree."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from agent.api.core import Lease
from agent.api.errors import BadInput
from agent.api.freeze import Freeze
from agent.api.host import Host, State
from agent.api.requests import requests_for
from agent.api.slots import Slot, read_ledger
from agent.api.units import some
from agent.api.upgrade import Phase, Upgrade
from agent.api.validation import checked_upgrade
from agent.api.waits import Code, Wait
from agent.cli.cluster.access import coordinator_problem, message_of, phase_of
from agent.cli.cluster.hostrows import HostRow, host_rows
from agent.cli.output import now


@dataclass(frozen=True)
class UpgradeState:
    """The state of one Upgrade as agentctl reports it, which allows for a stored status that is out of date."""

    upgrade: Upgrade
    phase: Phase
    message: str
    ready: bool = False
    waits: tuple[Wait, ...] = ()
    # Whether a coordinator is alive, and the status reflects the current spec and any retry or rollback request.
    attended: bool = False

    @property
    def title(self) -> str:
        return "Complete, but not Ready" if self.phase is Phase.COMPLETE and not self.ready else self.phase

    @property
    def sentence(self) -> str:
        return f"Upgrade {self.upgrade.name} is {self.title}: {self.message}"

    @property
    def trouble(self) -> str:
        """The Upgrade's problem, worded to follow its name. Empty if it is fine or is progressing normally."""
        if not self.attended:
            return "is not being looked after"
        if self.phase in (Phase.HALTED, Phase.COMPLETE) and not self.ready:
            return "is Halted" if self.phase is Phase.HALTED else "is not Ready"
        if any(wait.overdue(now()) and wait.code != Code.PAUSED for wait in self.waits):
            return "is Stalled"
        if (following := self.upgrade.status.follow) and following.problem:
            return "cannot use its list of releases"
        return "has drift" if self.upgrade.status.drift else ""


def standing_of(upgrade: Upgrade, hosts: Sequence[Host], unled: str) -> UpgradeState:
    """Judge one Upgrade. `unled` is the reason why there is no coordinator, or "" if there is one."""
    status, phase = upgrade.status, phase_of(upgrade)
    if upgrade.metadata.deletion_timestamp:
        return UpgradeState(upgrade, phase, "it is being deleted, and a finalizer holds it")
    if not (upgrade.observed and status.phase):
        return UpgradeState(upgrade, phase, message_of(upgrade))
    if run_is_due(upgrade):
        return UpgradeState(
            upgrade, Phase.PENDING, "no coordinator has started the run that was asked for yet"
        )
    if unled:
        message = f"there is no coordinator, and the last one said: {status.message}"
        return UpgradeState(upgrade, phase, message, waits=status.waits)
    message = status.message
    ready = phase is Phase.COMPLETE and ("Ready", "True") in ((c.type, c.status) for c in status.conditions)
    # A Host can be Unknown while the Upgrade still says Ready, because the Upgrade's status is written a
    # moment later.
    ours = set(status.run.covered if status.run else ()) - {*status.skipped, *status.absent}
    if ready and (unknown := [host.name for host in hosts if host.name in ours and host.status.unknown]):
        ready, message = False, f"its run completed, but nothing is known of {some(unknown)} now"
    return UpgradeState(upgrade, phase, message, ready, status.waits, attended=True)


def run_is_due(upgrade: Upgrade) -> bool:
    """Return whether the status says Complete or Halted, but a requested retry or rollback has yet to start."""
    requests = requests_for(upgrade)
    if upgrade.status.phase not in (Phase.COMPLETE, Phase.HALTED):
        return False
    return bool(requests.retry or requests.rollback) and is_valid(upgrade)


def is_valid(upgrade: Upgrade) -> bool:
    try:
        checked_upgrade(upgrade)
    except BadInput:
        return False
    return True


@dataclass(frozen=True)
class Judgement:
    # The coordinator's name. If there is no coordinator, this is None and `unled` gives the reason.
    coordinator: str | None
    unled: str
    upgrades: list[UpgradeState]
    hosts: Sequence[Host]
    rows: list[HostRow]
    slots: tuple[Slot, ...]
    # The Freezes that have not ended, or None if the user may not list them.
    freezes: Sequence[Freeze] | None = ()

    @property
    def unknown(self) -> list[HostRow]:
        return [row for row in self.rows if row.phase is State.UNKNOWN]

    @property
    def troubles(self) -> list[str]:
        return [
            *(["there is no coordinator"] if self.unled else []),
            *([] if self.rows else ["no host is known"]),
            *(f"Upgrade {each.upgrade.name} {each.trouble}" for each in self.upgrades if each.trouble),
            *(f"{row.name} {row.trouble}" for row in self.rows if row.trouble),
        ]


def judge(hosts: Sequence[Host], upgrades: Sequence[Upgrade], lease: Lease) -> Judgement:
    unled, slots = coordinator_problem(lease), read_ledger(lease).slots
    rows = host_rows(hosts, upgrades, slots)
    if unled:
        # Without a coordinator, nothing marks a silent host as Unknown, so a report of health cannot be trusted.
        rows = [replace(row, healthy=None) if row.healthy else row for row in rows]
    standings = [standing_of(upgrade, hosts, unled) for upgrade in upgrades]
    return Judgement(None if unled else lease.spec.holder_identity, unled, standings, hosts, rows, slots)
