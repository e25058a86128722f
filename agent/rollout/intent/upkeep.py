"""What a spec asks for by the clock or by the hosts' state, and whether a new run is due for it."""

from collections.abc import Callable, Iterator
from datetime import datetime, timedelta

from msgspec.structs import replace

from agent.api.host import RebootStep, RestartStep, State, Upkeep
from agent.api.units import moment, seconds, some
from agent.api.upgrade import Reboot, Restart, Run, UpgradeSpec
from agent.releases.version import Version
from agent.rollout.cluster.snapshot import Member, Snapshot
from agent.rollout.intent.converge import stragglers

# A worker can claim to need a reboot at will, and its runs must not crowd out everything else.
BETWEEN_RUNS = timedelta(seconds=30)


def outstanding(spec: UpgradeSpec, run: Run) -> dict[str, str]:
    """By `restart` and `reboot`, each `after` that had not come when that run started."""
    asked = {"restart": (spec.restart, run.restart_after), "reboot": (spec.reboot, run.reboot_after)}
    return {
        name: part.after for name, (part, done) in asked.items() if part and part.after and part.after != done
    }


def with_times_that_have_come(run: Run, spec: UpgradeSpec, now: datetime) -> Run:
    come = {name: after for name, after in outstanding(spec, run).items() if moment(after) <= now}
    return replace(run, restart_after=come.get("restart", ""), reboot_after=come.get("reboot", ""))


def restart_step(spec: UpgradeSpec, run: Run, controller: bool) -> RestartStep | None:
    within = (spec.restart or Restart()).certificates_expire_within if controller else None
    step = RestartStep(moment(run.restart_after) if run.restart_after else None)
    if within:
        step = replace(
            step, expiring_before=run.started + timedelta(seconds=seconds(within)), lasting=seconds(within)
        )
    return None if step == RestartStep() else step


def reboot_step(spec: UpgradeSpec, run: Run) -> RebootStep | None:
    when_needed = bool((spec.reboot or Reboot()).when_needed)
    step = RebootStep(moment(run.reboot_after) if run.reboot_after else None, when_needed)
    return None if step == RebootStep() else step


def rolled_back_since(run: Run, skipped: tuple[str, ...], snapshot: Snapshot) -> list[Member]:
    """The hosts that a person has taken back, on the host itself, from what this Complete run brought."""
    target = Version.of(run.version)
    members = (snapshot.members.get(name) for name in run.covered if target and name not in skipped)
    back = (each for each in members if each and each.status.phase is State.ROLLED_BACK)
    return [each for each in back if target and each.version and each.version < target]


def _certificates(spec: UpgradeSpec, members: list[Member], now: datetime) -> Iterator[str]:
    if within := spec.restart and spec.restart.certificates_expire_within:
        step = RestartStep(expiring_before=now.replace(microsecond=0) + timedelta(seconds=seconds(within)))
        if due := [
            each.name for each in members if each.controller and step.due(each.status.upkeep or Upkeep())
        ]:
            yield f"the certificates of {some(due)} expire within {within}"


def _reboots(spec: UpgradeSpec, members: list[Member], now: datetime) -> Iterator[str]:
    asking = members if spec.reboot and spec.reboot.when_needed else []
    if due := [each.name for each in asking if each.status.upkeep and each.status.upkeep.reboot_needed]:
        yield f"a reboot is needed on {some(due)}"


WISHES: tuple[Callable[[UpgradeSpec, list[Member], datetime], Iterator[str]], ...] = (_certificates, _reboots)


def unmet(spec: UpgradeSpec, members: list[Member], now: datetime) -> list[str]:
    return [reason for wish in WISHES for reason in wish(spec, members, now)]


def next_wish(
    spec: UpgradeSpec, last: Run, members: list[Member], paused: bool, snapshot: Snapshot
) -> tuple[str, tuple[str, ...]]:
    """Why a run is to follow that one, unasked, and its hosts if it is only for some.

    `members` are the selected hosts that nobody has skipped.
    """
    now, names = snapshot.now, {each.name for each in members}
    if last.result != "Complete" or last.rollback or last.ended is None:
        return "", ()
    found = [
        f"the time of {name}.after has come"
        for name, at in outstanding(spec, last).items()
        if moment(at) <= now
    ]
    late: list[str] = []
    if not paused and not (last.due and now < last.ended + BETWEEN_RUNS):
        found += unmet(spec, members, now)
        late = stragglers(spec, last, members, snapshot) if spec.converge and not found else []
        found += [f"{some(late)} joined, returned or fell behind"] if late else []
    # A person's rollback is about to halt the Upgrade, and a new run would undo it.
    undone = found and any(each.name in names for each in rolled_back_since(last, (), snapshot))
    return ("", ()) if undone else ("; ".join(found), tuple(late))
