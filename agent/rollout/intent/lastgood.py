"""Each host's last good version: the one that it ran before the latest series of attempts to change it."""

from agent.api.host import LastGood
from agent.releases.version import Version, is_older
from agent.rollout.cluster.snapshot import Member, Snapshot
from agent.rollout.intent.goal import Goal, run_key


class Series:
    """A series begins for all hosts of a run at once, also for those that never get their turn."""

    def __init__(self, goals: list[Goal]) -> None:
        self._complete: set[str] = set()
        # The runs to a version that are not Complete: the key, the version, the hosts, and whether it has ended.
        self._open: list[tuple[str, Version, frozenset[str], bool]] = []
        for upgrade in (goal.upgrade for goal in goals):
            current = upgrade.status.run
            for run in filter(None, (current, *upgrade.status.history[:1])):
                if run.rollback or not (target := Version.of(run.version)):
                    continue
                if run.result == "Complete":
                    self._complete.add(run_key(upgrade, run))
                elif run is current:
                    self._open.append((run_key(upgrade, run), target, frozenset(run.hosts), bool(run.ended)))

    def last_good(self, member: Member) -> LastGood | None:
        good, running = member.host.spec.last_good, member.version
        if good and good.series in self._complete:
            good = LastGood(good.version)
        for key, target, hosts, ended in self._open:
            if member.name not in hosts:
                continue
            if good and good.series:
                # It may have been taken further back by hand.
                older = running and is_older(str(running), good.version)
                good = LastGood(str(running) if older else good.version, good.series if ended else key)
            elif running and running < target:
                good = LastGood(str(running), key)
        return good


def way_back_for_all(goal: Goal, snapshot: Snapshot) -> dict[str, str]:
    """By host, the version to go back to. One whose version is not known may be ahead, and so is among them."""
    versions = {}
    for member in (snapshot.members[name] for name in goal.selection.hosts):
        good, kept, running = member.host.spec.last_good, member.status.kept, member.status.version
        # A coordinator before 0.2.0 recorded none.
        version = good.version if good else kept.version if kept and running == goal.spec.version else ""
        if version and (not running or is_older(version, running)):
            versions[member.name] = version
    return versions
