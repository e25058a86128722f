"""Holds steps back, so that no more hosts download at once than `spec.maxDownloads`."""

from agent.api.waits import Code, Wait
from agent.rollout.cluster.snapshot import Member
from agent.rollout.executor.rollout import Rollout


def queued(rollout: Rollout) -> dict[str, Wait]:
    """Return a wait for each host that must not be given its step yet, because too many hosts are downloading."""
    limit = rollout.spec.max_downloads
    if limit is None:
        return {}
    busy, waiting = 0, []
    for member in rollout.members:
        step, given = rollout.steps.get(member.name), member.host.spec.step
        if step is None or not (step.bundles or step.version not in ("", member.status.version)):
            continue
        if given and given.hash in rollout.versions_by_hash:
            busy += _downloading(rollout, member)
        else:
            waiting.append(member.name)
    reason = f"waiting for its turn to download: spec.maxDownloads is {limit}"
    remedy = "Raise spec.maxDownloads, or look at the hosts that are downloading."
    return {name: Wait(Code.DOWNLOAD_QUEUE, reason, remedy, name) for name in waiting[max(limit - busy, 0) :]}


def _downloading(rollout: Rollout, member: Member) -> bool:
    """Whether the host counts against `spec.maxDownloads`. A failed download does, since it is tried again."""
    wait = member.status.wait
    fetching = wait is not None and wait.code in (Code.DOWNLOADING, Code.STAGING_FAILED)
    return rollout.report(member) is None or fetching
