"""Each host's last good version: the version that it ran before the latest series of attempts to change it."""

from collections.abc import Iterable

from agent.api.host import LastGood
from agent.api.run import RunPhase
from agent.k0s.version import Version, is_older
from agent.rollout.cluster.snapshot import Member, Snapshot
from agent.rollout.intent.failures import run_key, runs_of
from agent.rollout.intent.goal import Goal


class Series:
    """Tracks each host's series of attempts to change version, which lasts until a run completes.

    A series begins for all hosts of a run at once, including those that never get their turn.
    """

    def __init__(self, goals: Iterable[Goal]) -> None:
        self._complete: set[str] = set()
        self._failed: set[str] = set()
        # By host: the key and version of the run that is to change its version, and whether that run has halted.
        self._attempts: dict[str, tuple[str, Version, bool]] = {}
        for goal in goals:
            self._failed.update(each.version for each in goal.failures)
            for run in runs_of(goal.upgrade)[:2]:
                if run.rollback or not (target := Version.of(run.version)):
                    continue
                key = run_key(goal.upgrade, run)
                if run.phase is RunPhase.COMPLETE:
                    self._complete.add(key)
                elif run is goal.last_run:
                    self._attempts |= dict.fromkeys(
                        filter(goal.decides, run.hosts), (key, target, bool(run.ended))
                    )

    def last_good(self, member: Member) -> LastGood | None:
        good, running = member.host.spec.last_good, member.version
        if good and good.series in self._complete:
            good = LastGood(good.version)
        if member.name not in self._attempts:
            return good
        key, target, halted = self._attempts[member.name]
        if good and (good.series or str(running) in self._failed):
            # A person may have taken the host further back by hand.
            older = running and is_older(str(running), good.version)
            return LastGood(str(running) if older else good.version, (halted and good.series) or key)
        return LastGood(str(running), key) if running and running < target else good


def way_back(member: Member) -> str | None:
    """Return the host's last good version, or None if the host is not ahead of it.

    A host whose k0s is down counts as ahead. With no record, the version is that of the binary which the host
    kept from before its last upgrade.
    """
    good, kept, running = member.host.spec.last_good, member.status.kept, member.status.version
    version = good.version if good else kept.version if kept else None
    return version if version and (not running or is_older(version, running)) else None


def way_back_for_all(goal: Goal, snapshot: Snapshot) -> dict[str, str]:
    """Return the version that `rollback --all` takes each host to.

    A host with no recorded last good version is included only if it runs the Upgrade's version.
    """
    if not (goal.spec.version or goal.spec.follow):
        return {}
    members = (snapshot.members[name] for name in goal.selection.hosts)
    known = (each for each in members if each.host.spec.last_good or each.status.version == goal.spec.version)
    return {each.name: version for each in known if (version := way_back(each))}
