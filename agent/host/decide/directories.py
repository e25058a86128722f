"""Keeps the directories that the Host lists in place, whether or not a run is under way."""

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.host import DirectorySet, DirectoryStatus
from agent.api.waits import Code, Wait
from agent.host.decide.draft import Draft
from agent.host.state import tasks
from agent.host.state.decision import Directories, Memory

CHILD = "directories"
# Seconds between checks while all directories are ready, and while one is missing.
WHILE_READY = 30
WHILE_MISSING = 2
# Seconds before a failed attempt to create them is repeated, hooks included.
PROVIDE_AGAIN = 30


def advance(draft: Draft, wanted: list[DirectorySet], data_dir: str) -> None:
    """Start a child process to create a missing set of directories and run its hooks, one set at a time."""
    known = {each: last for each, last in draft.memory.directories.items() if each in wanted}
    child, busy = draft.seen.children.get(CHILD), None
    if child and isinstance(child.task, tasks.CreateDirectories) and child.task.wanted in wanted:
        busy, result = child.task.wanted, draft.run(CHILD, child.task)
        if isinstance(result, AgentError):
            result = DirectoryStatus(busy.upgrade, busy.hash, False, result.cause, result.remedy)
        if isinstance(result, DirectoryStatus):
            known[busy] = Directories(result, draft.now)
            draft.within(0)
    for each in wanted:
        found, last = draft.seen.files.directories[each], known.get(each)
        # A child's failure is reported until a later child succeeds, because the disk does not show a failed
        # hook.
        if last and not last.status.ready:
            known[each] = replace(last, lacked=last.lacked or not found.ready)
            supplied = last.lacked and found.ready
            due = draft.now >= last.failed_at + (WHILE_MISSING if supplied else PROVIDE_AGAIN)
        else:
            due = not found.ready
            known |= {each: Directories(found)} if found.ready and each != busy else {}
        if due and busy is None:
            busy, draft.children[CHILD] = each, tasks.CreateDirectories(each, data_dir, draft.seen.config)
    ready = all(each in known and known[each].status.ready for each in wanted)
    if wanted:
        draft.within(WHILE_READY if ready else WHILE_MISSING)
    draft.remember(directories=known)


def statuses(memory: Memory) -> list[DirectoryStatus]:
    return [each.status for each in memory.directories.values()]


def missing(memory: Memory, upgrade: str | None = None) -> Wait | None:
    """The wait for the first directory set that is not ready, among `upgrade`'s sets or, if that is None, all."""
    faults = (each for each in statuses(memory) if not each.ready and upgrade in (None, each.upgrade))
    return next((Wait(Code.DIRECTORIES, each.finding, each.remedy) for each in faults), None)
