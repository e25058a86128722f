"""Works out which Upgrade sets each host's version when several Upgrades select the same host.

The Upgrade whose `version` or `hosts` changed last wins, or the one that has since rolled the host back. Each such
change is stored in a ConfigMap as a numbered VersionDecision, so the outcome survives a new coordinator and the
deletion of an Upgrade.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from agent.api.meta import digest, to_json
from agent.api.records import VersionDecision
from agent.api.run import Run, Trigger
from agent.api.upgrade import Upgrade

# How many decisions to keep that set no host's version any more. They are not dropped at once, since an Upgrade
# that seems to be deleted may only be missing from a stale cache.
_UNUSED_KEPT = 16


@dataclass(frozen=True)
class UpgradeSeen:
    """An Upgrade as the coordinator's cache shows it, with the version it asks for and the hosts it selects."""

    upgrade: Upgrade
    # None if the Upgrade asks for no version.
    version: str | None
    # None if the spec is invalid, in which case the Upgrade's earlier decision stands.
    hosts: frozenset[str] | None
    # Whether a person has asked for a retry whose run has yet to start.
    retrying: bool = False

    @property
    def uid(self) -> str:
        return self.upgrade.metadata.uid

    @property
    def version_and_hosts_hash(self) -> str:
        """A hash of the wanted version and of `spec.hosts`, by which an edit of either is noticed."""
        # Hash the hosts as text, because an empty value in a selector means something.
        hosts = self.upgrade.spec.hosts
        return digest(self.version, hosts and repr(in_key_order(to_json(hosts))))

    @property
    def counters(self) -> tuple[int, int, int]:
        """The Upgrade's resource version, generation and run id, which show how recent this copy of it is."""
        metadata, run = self.upgrade.metadata, self.upgrade.status.run
        version = int(metadata.resource_version) if metadata.resource_version.isdecimal() else 0
        return version, metadata.generation, run.id if run else 0

    def only_followed_release_changed(self, decision: VersionDecision) -> bool:
        """Whether the Upgrade uses `spec.follow`, and nobody has edited `spec.hosts` since `decision` was stored.

        A new version then comes from the release list, and not from a person.
        """
        same_hosts = (
            dataclasses.replace(self, version=decision.version).version_and_hosts_hash == decision.asked
        )
        return self.upgrade.spec.follow is not None and same_hosts

    def is_older_than(self, decision: VersionDecision) -> bool:
        """Whether this copy of the Upgrade is older than the copy from which `decision` was stored.

        The differences of such a stale copy must not be mistaken for an edit.
        """
        version, generation, run = self.counters
        return version < decision.resource_version and (
            generation < decision.generation or run < decision.run
        )


class Decider(NamedTuple):
    """The Upgrade that decides a host's version."""

    upgrade: str
    uid: str
    # None if that Upgrade is gone, or no longer selects the host. The host then stays as it is.
    version: str | None


def in_key_order(value: object) -> object:
    """Return a JSON value with the keys of every dict sorted, so that equal values give the same hash."""
    if isinstance(value, dict):
        return {key: in_key_order(value[key]) for key in sorted(value)}
    return [in_key_order(item) for item in value] if isinstance(value, list | tuple) else value


def latest_by_upgrade(decisions: Iterable[VersionDecision]) -> dict[str, VersionDecision]:
    """Return the most recently stored version change of each Upgrade, by the Upgrade's uid."""
    return {each.uid: each for each in decisions}


def updated(
    stored: tuple[VersionDecision, ...], upgrades: Collection[UpgradeSeen], hosts: Collection[str]
) -> tuple[VersionDecision, ...]:
    """Return the stored record of which Upgrade sets each host's version, brought up to date.

    The result includes the edits, rollbacks and retries that `upgrades` show and `stored` lacks. `hosts` names the
    Hosts that exist, and all others are dropped from the record.
    """
    update = _DecisionUpdate(stored, upgrades, hosts)
    for seen in sorted(upgrades, key=lambda each: _change_order(each, first_record=not stored)):
        update.take_in(seen)
    update.adopt_selected_hosts()
    return update.decisions()


def deciders(decisions: tuple[VersionDecision, ...], upgrades: Iterable[UpgradeSeen]) -> dict[str, Decider]:
    """Return, by host, the Upgrade that sets its version and the version that it should run.

    A host that no Upgrade with a version has ever selected is left out.
    """
    selected = _hosts_selected_now(decisions, upgrades)
    found: dict[str, Decider] = {}
    for each in decisions:
        hosts = selected.get(each.number, frozenset())
        asking, gone = Decider(each.upgrade, each.uid, each.version), Decider(each.upgrade, each.uid, None)
        found |= {host: asking if host in hosts else gone for host in each.hosts}
        found |= {
            host: Decider(each.upgrade, each.uid, to)
            for host, to in each.rolled_back.items()
            if host in hosts
        }
    return found


def _hosts_selected_now(
    decisions: Iterable[VersionDecision], upgrades: Iterable[UpgradeSeen]
) -> dict[int, frozenset[str]]:
    """Return the hosts that each existing Upgrade selects, keyed by the number of its latest stored decision.

    If the Upgrade's spec is invalid or our copy of it is stale, the hosts stored in the decision are used instead.
    """
    latest, found = latest_by_upgrade(decisions), {}
    for seen in upgrades:
        if (decision := latest.get(seen.uid)) is None:
            continue
        if seen.hosts is None or seen.is_older_than(decision):
            found[decision.number] = frozenset(decision.hosts)
        elif seen.version:
            found[decision.number] = seen.hosts
    return found


def _change_order(seen: UpgradeSeen, first_record: bool) -> tuple[float, int]:
    """Return a key that sorts Upgrades by when their version or hosts changed, oldest first.

    Edits first seen in the same pass are ordered by resource version. `first_record` says that no order has been
    stored yet. Each Upgrade is then dated by its last run if that is a rollback, or else by the earliest run in its
    status that went to its version.
    """
    status = seen.upgrade.status
    runs = [run for run in (status.run, *status.history) if run and first_record and seen.upgrade.observed]
    rollback = next((run for run in runs[:1] if run.rollback), None)
    first = next((run for run in reversed(runs) if run.version == seen.version and not run.rollback), None)
    deciding = rollback or first
    return deciding.started.timestamp() if deciding else float("inf"), seen.counters[0]


class _DecisionUpdate:
    """A working copy of the record of which Upgrade sets each host's version, while it is brought up to date.

    A decision is one change of an Upgrade's version or hosts. Later decisions have higher numbers, and win.
    """

    def __init__(
        self, stored: tuple[VersionDecision, ...], upgrades: Collection[UpgradeSeen], hosts: Collection[str]
    ) -> None:
        self._upgrades = upgrades
        self._by_number = {each.number: each for each in stored}
        # By host, the number of the decision that sets its version.
        self._decision_of_host = {
            host: each.number for each in stored for host in each.hosts if host in hosts
        }
        # By host, the version that it was rolled back to.
        self._rolled_back = {host: to for each in stored for host, to in each.rolled_back.items()}

    def take_in(self, seen: UpgradeSeen) -> None:
        """Record what has happened to one Upgrade since its last stored decision: a new run, an edit or a retry.

        An invalid Upgrade or a stale copy changes nothing.
        """
        last = latest_by_upgrade(self._by_number.values()).get(seen.uid)
        if seen.hosts is None or (last and seen.is_older_than(last)):
            return
        run = seen.upgrade.status.run
        if last and run and run.id > last.run:
            self._take_in_run(last, run, seen.hosts)
        edited = seen.version_and_hosts_hash != last.asked if last else seen.version is not None
        if edited:
            self._take_in_edit(seen, seen.hosts, last)
        elif last:
            self._note_progress(seen, seen.hosts, last)

    def _take_in_edit(
        self, seen: UpgradeSeen, selected: frozenset[str], last: VersionDecision | None
    ) -> None:
        """Record a change of the Upgrade's version or hosts as a new decision, which takes over the selected hosts.

        If the version came from a release list, hosts that other Upgrades have rolled back stay with those
        Upgrades.
        """
        followed = last is not None and seen.only_followed_release_changed(last)
        passed_over = selected & self._rolled_back_by_others(seen) if followed else frozenset()
        number = max(self._by_number, default=0) + 1
        decision = VersionDecision(
            number,
            seen.upgrade.name,
            seen.uid,
            seen.version or "",
            seen.version_and_hosts_hash,
            *seen.counters,
        )
        self._by_number[number] = replace(decision, passed_over=tuple(sorted(passed_over)))
        self._assign_hosts(selected - passed_over if seen.version else (), number)
        # An Upgrade that is older than the record may have rolled hosts back already.
        if last is None and seen.upgrade.observed and (run := seen.upgrade.status.run):
            self._take_in_run(decision, run, frozenset())

    def _note_progress(self, seen: UpgradeSeen, selected: frozenset[str], last: VersionDecision) -> None:
        """Note a new run or a retry of an Upgrade whose version and hosts have not changed."""
        if (run := seen.upgrade.status.run) is None:
            return
        if run.id > last.run:
            version, generation, _ = seen.counters
            last = replace(last, resource_version=version, generation=generation, run=run.id)
            self._by_number[last.number] = last
        if seen.retrying and seen.version:
            self._take_in_retry(last, run, selected)

    def _take_in_retry(self, decision: VersionDecision, last_run: Run, selected: frozenset[str]) -> None:
        """Let a retried Upgrade take over the selected hosts whose version no Upgrade sets any more.

        This happens only when the retry is first seen. The retry may then wait long in the queue, and the person
        who asked for it did not mean it for hosts that lose their Upgrade meanwhile.
        """
        if decision.retry_after != last_run.id:
            self._by_number[decision.number] = replace(decision, retry_after=last_run.id)
            self._assign_hosts(self._orphaned_hosts(selected), decision.number)

    def _rolled_back_by_others(self, seen: UpgradeSeen) -> set[str]:
        """Return the hosts that other Upgrades have rolled back.

        A release that `spec.follow` picks automatically must not undo those rollbacks, since no person asked for
        it.
        """
        owners = {
            host: self._by_number[self._decision_of_host[host]]
            for host in self._rolled_back
            if host in self._decision_of_host
        }
        return {host for host, decision in owners.items() if decision.uid != seen.uid}

    def _take_in_run(self, decision: VersionDecision, run: Run, selected: frozenset[str]) -> None:
        """Record the effect of an Upgrade's new run on which version each host should have.

        A rollback makes this Upgrade set its hosts' versions, and holds them at the versions that they go back to.
        """
        if run.rollback:
            versions = run.back_to or dict.fromkeys(run.hosts if run.version else (), run.version)
            self._assign_hosts(versions, decision.number)
            self._rolled_back |= versions
        elif run.trigger in (Trigger.EDIT, Trigger.RETRY) and decision.version:
            # A person has sent the Upgrade forward again, which ends its own rollbacks.
            own = [host for host in selected if self._decision_of_host.get(host) == decision.number]
            self._assign_hosts(own, decision.number)

    def _orphaned_hosts(self, hosts: Iterable[str]) -> list[str]:
        """Return those of `hosts` whose version no Upgrade sets, because it was deleted or no longer selects them."""
        selected = _hosts_selected_now(self._by_number.values(), self._upgrades)
        return [host for host in hosts if host not in selected.get(self._decision_of_host.get(host, 0), ())]

    def _assign_hosts(self, hosts: Iterable[str], number: int) -> None:
        """Make the decision with this number set the version of these hosts, and forget any rollback of them."""
        for host in hosts:
            self._decision_of_host[host] = number
            self._rolled_back.pop(host, None)

    def adopt_selected_hosts(self) -> None:
        """Assign each host that has joined or been relabelled to the most recently changed Upgrade that selects it.

        Hosts that were rolled back stay as they are.
        """
        for number, hosts in _hosts_selected_now(self._by_number.values(), self._upgrades).items():
            free = hosts.difference(self._rolled_back, self._by_number[number].passed_over)
            self._assign_hosts(
                [host for host in free if self._decision_of_host.get(host, 0) < number], number
            )

    def decisions(self) -> tuple[VersionDecision, ...]:
        """Return the decisions to store, each with its hosts. The oldest of those that are out of use are dropped."""
        hosts: Mapping[int, list[str]] = {number: [] for number in self._by_number}
        for host, number in sorted(self._decision_of_host.items()):
            hosts[number].append(host)
        latest = latest_by_upgrade(self._by_number.values())
        of_existing_upgrades = {latest[seen.uid].number for seen in self._upgrades if seen.uid in latest}
        unused = [number for number, each in hosts.items() if not each and number not in of_existing_upgrades]
        return tuple(
            replace(decision, hosts=tuple(hosts[number]), rolled_back=self._rolled_back_among(hosts[number]))
            for number, decision in self._by_number.items()
            if number not in unused[:-_UNUSED_KEPT]
        )

    def _rolled_back_among(self, hosts: list[str]) -> dict[str, str]:
        return {host: self._rolled_back[host] for host in hosts if host in self._rolled_back}
