"""Which Upgrade decides each host's version: the one whose version or hosts changed last, or that rolled it back."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from agent.api.meta import digest, to_json
from agent.api.records import VersionDecision
from agent.api.run import Run, Trigger
from agent.api.upgrade import Upgrade

# How many decisions to keep that govern no host any more. Their Upgrade may only be missing from a stale
# list.
_UNUSED_KEPT = 16


@dataclass(frozen=True)
class Claim:
    """An Upgrade as it is stored, with the version that it asks for and the hosts that it selects."""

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
    def asked(self) -> str:
        # Hash the hosts as text, because an empty value in a selector means something.
        hosts = self.upgrade.spec.hosts
        return digest(self.version, hosts and repr(in_key_order(to_json(hosts))))

    @property
    def state(self) -> tuple[int, int, int]:
        """The Upgrade's resource version, generation and run id."""
        metadata, run = self.upgrade.metadata, self.upgrade.status.run
        version = int(metadata.resource_version) if metadata.resource_version.isdecimal() else 0
        return version, metadata.generation, run.id if run else 0

    def only_follows_on_from(self, decision: VersionDecision) -> bool:
        """Whether all that has changed since that decision is the release that the Upgrade follows."""
        same_hosts = dataclasses.replace(self, version=decision.version).asked == decision.asked
        return self.upgrade.spec.follow is not None and same_hosts

    def is_older_than(self, decision: VersionDecision) -> bool:
        version, generation, run = self.state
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
    if isinstance(value, dict):
        return {key: in_key_order(value[key]) for key in sorted(value)}
    return [in_key_order(item) for item in value] if isinstance(value, list | tuple) else value


def latest_by_upgrade(decisions: Iterable[VersionDecision]) -> dict[str, VersionDecision]:
    """Return each Upgrade's latest decision, by the Upgrade's uid."""
    return {each.uid: each for each in decisions}


def updated(
    stored: tuple[VersionDecision, ...], claims: Collection[Claim], hosts: Collection[str]
) -> tuple[VersionDecision, ...]:
    """Return the stored decisions, updated with the edits, rollbacks and retries that they do not yet reflect."""
    book = _Book(stored, claims, hosts)
    for claim in sorted(claims, key=lambda each: _decided_at(each, first_record=not stored)):
        book.take_in(claim)
    book.adopt_selected_hosts()
    return book.decisions()


def deciders(decisions: tuple[VersionDecision, ...], claims: Iterable[Claim]) -> dict[str, Decider]:
    """Return the deciding Upgrade by host. A host that no Upgrade with a version has ever selected is left out."""
    selected = _selections(decisions, claims)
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


def _selections(decisions: Iterable[VersionDecision], claims: Iterable[Claim]) -> dict[int, frozenset[str]]:
    """Return the hosts that each living Upgrade's latest decision selects now, by the decision's number."""
    latest, found = latest_by_upgrade(decisions), {}
    for claim in claims:
        if (decision := latest.get(claim.uid)) is None:
            continue
        if claim.hosts is None or claim.is_older_than(decision):
            found[decision.number] = frozenset(decision.hosts)
        elif claim.version:
            found[decision.number] = claim.hosts
    return found


def _decided_at(claim: Claim, first_record: bool) -> tuple[float, int]:
    """Return the sort key that orders the Upgrades' decisions, oldest first.

    Edits first seen in the same pass are ordered by resource version. When the record is first made, each
    Upgrade is dated by its rollback if its last run is one, or else by its earliest remembered run to its
    version.
    """
    status = claim.upgrade.status
    runs = [run for run in (status.run, *status.history) if run and first_record and claim.upgrade.observed]
    rollback = next((run for run in runs[:1] if run.rollback), None)
    first = next((run for run in reversed(runs) if run.version == claim.version and not run.rollback), None)
    deciding = rollback or first
    return deciding.started.timestamp() if deciding else float("inf"), claim.state[0]


class _Book:
    """The decisions while they are being brought up to date."""

    def __init__(
        self, stored: tuple[VersionDecision, ...], claims: Collection[Claim], hosts: Collection[str]
    ) -> None:
        self._claims = claims
        self._by_number = {each.number: each for each in stored}
        # These two map each host to the number of its decision, and to the version that it was rolled back
        # to.
        self._owner = {host: each.number for each in stored for host in each.hosts if host in hosts}
        self._rolled_back = {host: to for each in stored for host, to in each.rolled_back.items()}

    def take_in(self, claim: Claim) -> None:
        last = latest_by_upgrade(self._by_number.values()).get(claim.uid)
        if claim.hosts is None or (last and claim.is_older_than(last)):
            return
        run = claim.upgrade.status.run
        if last and run and run.id > last.run:
            self._take_in_run(last, run, claim.hosts)
        edited = claim.asked != last.asked if last else claim.version is not None
        if edited:
            self._take_in_edit(claim, claim.hosts, last)
        elif last:
            self._note_progress(claim, claim.hosts, last)

    def _take_in_edit(self, claim: Claim, selected: frozenset[str], last: VersionDecision | None) -> None:
        followed = last is not None and claim.only_follows_on_from(last)
        passed_over = selected & self._rolled_back_by_others(claim) if followed else frozenset()
        number = max(self._by_number, default=0) + 1
        decision = VersionDecision(
            number, claim.upgrade.name, claim.uid, claim.version or "", claim.asked, *claim.state
        )
        self._by_number[number] = replace(decision, passed_over=tuple(sorted(passed_over)))
        self._give(selected - passed_over if claim.version else (), number)
        # An Upgrade that is older than the record may have rolled hosts back already.
        if last is None and claim.upgrade.observed and (run := claim.upgrade.status.run):
            self._take_in_run(decision, run, frozenset())

    def _note_progress(self, claim: Claim, selected: frozenset[str], last: VersionDecision) -> None:
        """Note a new run or a retry of an Upgrade whose version and hosts have not changed."""
        if (run := claim.upgrade.status.run) is None:
            return
        if run.id > last.run:
            version, generation, _ = claim.state
            last = replace(last, resource_version=version, generation=generation, run=run.id)
            self._by_number[last.number] = last
        if claim.retrying and claim.version:
            self._take_in_retry(last, run, selected)

    def _take_in_retry(self, decision: VersionDecision, last_run: Run, selected: frozenset[str]) -> None:
        """Give the Upgrade the hosts that no other decides any more, once, when the retry is first seen.

        The retry may wait long for its turn, and nobody asked it to take hosts that are abandoned meanwhile.
        """
        if decision.retry_after != last_run.id:
            self._by_number[decision.number] = replace(decision, retry_after=last_run.id)
            self._give(self._abandoned(selected), decision.number)

    def _rolled_back_by_others(self, claim: Claim) -> set[str]:
        """Return the hosts that other Upgrades have rolled back.

        No person asked for a followed release, so it must not undo those rollbacks.
        """
        owners = {
            host: self._by_number[self._owner[host]] for host in self._rolled_back if host in self._owner
        }
        return {host for host, decision in owners.items() if decision.uid != claim.uid}

    def _take_in_run(self, decision: VersionDecision, run: Run, selected: frozenset[str]) -> None:
        if run.rollback:
            versions = run.back_to or dict.fromkeys(run.hosts if run.version else (), run.version)
            self._give(versions, decision.number)
            self._rolled_back |= versions
        elif run.trigger in (Trigger.EDIT, Trigger.RETRY) and decision.version:
            # A person has sent the Upgrade forward again, which ends its own rollbacks.
            own = [host for host in selected if self._owner.get(host) == decision.number]
            self._give(own, decision.number)

    def _abandoned(self, hosts: Iterable[str]) -> list[str]:
        """Return the given hosts whose deciding Upgrade is gone, or no longer selects them."""
        selected = _selections(self._by_number.values(), self._claims)
        return [host for host in hosts if host not in selected.get(self._owner.get(host, 0), ())]

    def _give(self, hosts: Iterable[str], number: int) -> None:
        for host in hosts:
            self._owner[host] = number
            self._rolled_back.pop(host, None)

    def adopt_selected_hosts(self) -> None:
        """Give each host that has joined or been relabelled to the latest decision that selects it."""
        for number, hosts in _selections(self._by_number.values(), self._claims).items():
            free = hosts.difference(self._rolled_back, self._by_number[number].passed_over)
            self._give([host for host in free if self._owner.get(host, 0) < number], number)

    def decisions(self) -> tuple[VersionDecision, ...]:
        hosts: Mapping[int, list[str]] = {number: [] for number in self._by_number}
        for host, number in sorted(self._owner.items()):
            hosts[number].append(host)
        latest = latest_by_upgrade(self._by_number.values())
        living = {latest[claim.uid].number for claim in self._claims if claim.uid in latest}
        unused = [number for number, each in hosts.items() if not each and number not in living]
        return tuple(
            replace(decision, hosts=tuple(hosts[number]), rolled_back=self._rolled_back_among(hosts[number]))
            for number, decision in self._by_number.items()
            if number not in unused[:-_UNUSED_KEPT]
        )

    def _rolled_back_among(self, hosts: list[str]) -> dict[str, str]:
        return {host: self._rolled_back[host] for host in hosts if host in self._rolled_back}
