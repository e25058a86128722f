"""Keeping the directories that the Host lists in place, whether or not a run is under way."""

from agent.api.errors import AgentError
from agent.api.host import DirectorySet, DirectoryStatus
from agent.api.waits import Code, Wait
from agent.host.decide.draft import Draft
from agent.host.state import tasks
from agent.host.state.memory import Memory

CHILD = "directories"
# Seconds between looks, and between runs of the hooks while something is missing.
WHILE_READY = 30
WHILE_MISSING = 2
PROVIDE_AGAIN = 30


def advance(draft: Draft, wanted: list[DirectorySet], data_dir: str) -> None:
    """One child at a time makes a set of directories, between its hooks."""
    known = {each: last for each, last in draft.memory.directories.items() if each in wanted}
    child, busy = draft.seen.children.get(CHILD), None
    if child and isinstance(child.task, tasks.Provide) and child.task.wanted in wanted:
        busy, result = child.task.wanted, draft.run(CHILD, child.task)
        if isinstance(result, AgentError):
            result = DirectoryStatus(busy.upgrade, busy.hash, False, result.cause, result.remedy)
        if isinstance(result, DirectoryStatus):
            known[busy] = (result, draft.now)
            draft.within(0)
    for each in wanted:
        found, (last, at) = draft.seen.files.directories[each], known.get(each, (None, 0.0))
        # What a failed child found stands until one succeeds: only it knows of a hook that failed.
        failed, again = last and not last.ready, WHILE_MISSING if found.ready else PROVIDE_AGAIN
        if found.ready and not failed and each != busy:
            known[each] = (found, draft.now)
        elif busy is None and (not failed or draft.now - at >= again):
            busy, draft.children[CHILD] = each, tasks.Provide(each, data_dir, draft.seen.config)
    ready = all(each in known and known[each][0].ready for each in wanted)
    if wanted:
        draft.within(WHILE_READY if ready else WHILE_MISSING)
    draft.remember(directories=known)


def statuses(memory: Memory) -> list[DirectoryStatus]:
    return [status for status, _ in memory.directories.values()]


def missing(memory: Memory, upgrade: str | None = None) -> Wait | None:
    """The first fault among that Upgrade's directories, or among all."""
    faults = (each for each in statuses(memory) if not each.ready and upgrade in (None, each.upgrade))
    return next((Wait(Code.DIRECTORIES, each.finding, each.remedy) for each in faults), None)
