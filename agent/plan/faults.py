"""What halts a run. Each function gives its cause with the remedy, or nothing."""

from collections.abc import Callable, Iterator

from agent.api.host import Host, Outcome, State
from agent.api.slots import Slot
from agent.plan import clusterconfig
from agent.plan.rollout import Rollout
from agent.releases.skew import refused_move

_FAILURES = {Outcome.FAILED: "failed", Outcome.ROLLED_BACK: "rolled back", Outcome.STRANDED: "is stranded"}


def slot_failure(slot: Slot, host: Host | None) -> str:
    """Why this slot must halt its run, as far as its Host shows it yet."""
    if host is None:
        return ""
    if host.spec.order.mark == slot.closed and host.spec.order.failure:
        return host.spec.order.failure
    reported = host.status.order
    if reported is None or reported.id != slot.id:
        return ""
    if reported.outcome is Outcome.REFUSED and slot.again:
        # Otherwise its Node would be drained for ever, with no wait ever growing overdue.
        return (
            f"{host.name} refused its order twice: {reported.message.rstrip('.')}. Its k0s was not touched. "
            "Mend that, then run `agentctl retry`."
        )
    return _reported_failure(host)


def _reported_failure(host: Host) -> str:
    reported = host.status.order
    if reported and reported.outcome in _FAILURES:
        return f"{host.name} {_FAILURES[reported.outcome]}: {reported.message}"
    if reported and host.status.phase is State.ROLLING_BACK:
        return f"{host.name} is rolling back: {reported.message}"
    return ""


def journal_ahead(host: Host) -> bool:
    return host.status.journal > host.spec.order.id


def _failed_slots(rollout: Rollout) -> Iterator[str]:
    yield from (halt.message for halt in rollout.snapshot.ledger.halts if halt.run == rollout.key)
    yield from (slot_failure(slot, rollout.snapshot.hosts.get(slot.host)) for slot in rollout.slots.values())
    # A host whose slot was released goes on from its journal, and may fail afterwards.
    everyone = (rollout.snapshot.hosts.get(name) for name in rollout.run.hosts)
    hashes = {step.hash for step in rollout.steps.values()}
    for host in everyone:
        if host and host.status.order and host.status.order.step in hashes:
            yield _reported_failure(host)


def _abort(rollout: Rollout) -> Iterator[str]:
    if rollout.goal.requests.abort:
        yield "Aborted on request. `agentctl retry` starts a new run."


def _lost_records(rollout: Rollout) -> Iterator[str]:
    for member in rollout.members:
        if journal_ahead(member.host):
            yield (
                f"{member.name} has carried out order {member.host.status.journal}, which the cluster has no "
                "record of: the datastore was restored, or its Host was deleted. Check the hosts with "
                "`agentctl status --cluster`, then run `agentctl retry`."
            )


def _impossible_moves(rollout: Rollout) -> Iterator[str]:
    for member in rollout.members:
        running, step = member.version, rollout.steps.get(member.name)
        if not rollout.target or not running or running == rollout.target:
            continue
        if refusal := refused_move(running, rollout.target, member.controller):
            yield f"{member.name}: {refusal}"
        if step and not step.binary:
            yield f"{member.name} is {member.arch}, and spec.binaries has no binary for that. Add one."


def _bad_binaries(rollout: Rollout) -> Iterator[str]:
    digests = dict(rollout.run.digests)
    for member in rollout.members:
        report = rollout.report(member)
        if report and report.fault:
            yield f"{member.name}: {report.fault}"
        if report and report.sha256 and digests.setdefault(member.arch, report.sha256) != report.sha256:
            yield (
                f"{member.name} staged a binary with SHA-256 {report.sha256}, and another {member.arch} host "
                f"one with {digests[member.arch]}. Give the right checksum in spec.binaries."
            )


FAULTS: tuple[Callable[[Rollout], Iterator[str]], ...] = (
    _failed_slots,
    _abort,
    _lost_records,
    _impossible_moves,
    _bad_binaries,
    clusterconfig.faults,
)


def first_fault(rollout: Rollout) -> str:
    return next((fault for find in FAULTS for fault in find(rollout) if fault), "")
