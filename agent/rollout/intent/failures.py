"""Releases that have failed on a host. No edit tries one again: only a retry does."""

from collections.abc import Iterator

from agent.api.host import Host, Outcome, State
from agent.api.meta import digest
from agent.api.upgrade import Failure, Run, UpgradeSpec
from agent.rollout.cluster.snapshot import Snapshot
from agent.rollout.intent.goal import Goal, run_key

FAILURES_KEPT = 32
LONGEST_CAUSE = 400
_CONFIG = "config"


def release_of(version: str, sha256: str) -> str:
    """Short, since each slot on the Lease carries one."""
    return f"{version}@{sha256[:16]}"


def config_release(spec: UpgradeSpec) -> str:
    """For a restart that changes no version."""
    return release_of(_CONFIG, digest(repr(spec.config and spec.config.spec)))


def release_failed(host: Host) -> bool:
    """Whether the k0s that its last order started was given up."""
    said, order = host.status.order, host.spec.order
    # A released host may be given another slot for the same step, and have it withdrawn, before it has spoken.
    if said is None or not order.release or (said.id != order.id and said.step != order.step):
        return False
    going_back = said.outcome is Outcome.ACCEPTED and host.status.phase is State.ROLLING_BACK
    return going_back or said.was_stranded or said.outcome in (Outcome.ROLLED_BACK, Outcome.STRANDED)


def failures(
    goal: Goal, snapshot: Snapshot, run: Run | None, more: tuple[Failure, ...] = ()
) -> tuple[Failure, ...]:
    """Those of this Upgrade that no later run was asked to retry. `run` is its newest, stored or not."""
    status = goal.upgrade.status
    runs = [each for each in (run, status.run, *status.history) if each]
    found: dict[str, Failure] = {}
    for failure in (*status.failed, *more, *_witnessed(goal, snapshot, runs)):
        if not any(_retries(each, failure) for each in runs):
            found.setdefault(failure.release, failure)
    return tuple(found.values())[-FAILURES_KEPT:]


def _witnessed(goal: Goal, snapshot: Snapshot, runs: list[Run]) -> Iterator[Failure]:
    """A run may be edited away before its status shows the failure, and a released host may fail after its run."""
    seen = [(halt.run, halt.release, halt.message) for halt in snapshot.ledger.halts if halt.release]
    for host in snapshot.hosts.values():
        if host.status.order and release_failed(host):
            order = host.spec.order
            seen.append((order.run, order.release, f"{host.name}: {host.status.order.message}"))
    ids = {run_key(goal.upgrade, each): each.id for each in runs} if seen else {}
    for key, release, cause in seen:
        if key in ids:
            yield Failure(release, ids[key], cause[:LONGEST_CAUSE])


def _retries(run: Run, failure: Failure) -> bool:
    return run.retried and run.id > failure.run and failure.version in (_CONFIG, run.version, *run.path)


def tried_before(spec: UpgradeSpec, versions: tuple[str, ...], failed: tuple[Failure, ...]) -> str:
    """Why a run to those versions may not go on. Empty if it may."""
    for failure in failed:
        version, _, sha256 = failure.release.partition("@")
        given = [each.sha256 for each in spec.binaries if (each.version or spec.version) == version]
        rebuilt = any(given) and not any(each.startswith(sha256) for each in given)
        same_config = version == _CONFIG and spec.config and failure.release == config_release(spec)
        if same_config or (version in versions and not rebuilt):
            return (
                f"{'This config' if same_config else version} failed in run {failure.run}, and no edit tries it "
                f"again ({failure.cause.rstrip('.')}). Run `agentctl retry`, or change spec.retry."
            )
    return ""
