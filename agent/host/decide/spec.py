"""Follows everything in the Host's spec except the order: the step's preparation, directories, images and hooks."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.host import (
    DirectorySet,
    DirectoryStatus,
    Host,
    HostSpec,
    ImageList,
    ImageStatus,
    Outcome,
    SystemImages,
)
from agent.host.decide import hooks, orders, preparation
from agent.host.decide.jobs import Backoff, Job
from agent.host.state import tasks
from agent.host.state.decision import (
    Directories,
    ImageJobs,
    JobState,
    Look,
    Preparation,
    SpecMemory,
    Tidy,
    Todo,
)
from agent.host.state.journal import Journal
from agent.host.state.observation import K0s, Observation, Running
from agent.k0s.install import Install

# Seconds between checks while all directories are ready, and while one is missing.
WHILE_READY = 30
WHILE_MISSING = 2
# Seconds before a failed attempt to create the directories is repeated, hooks included.
PROVIDE_AGAIN = 30

_CREATE_DIRECTORIES = Job("directories", retry=Backoff(PROVIDE_AGAIN, PROVIDE_AGAIN))
# The retry comes sooner once a person has supplied what was missing.
_FINISH_DIRECTORIES = replace(_CREATE_DIRECTORIES, retry=Backoff(WHILE_MISSING, WHILE_MISSING))
# These repeat because a person may change the config, and the kubelet may garbage-collect an unused image.
_LIST_IMAGES = Job("list images", retry=Backoff(10, 10), period=60)
_PULL_IMAGES = Job("pull images", retry=Backoff(10, 10), period=60)

_JOBS_OF_THE_HOST = (_CREATE_DIRECTORIES, _LIST_IMAGES, _PULL_IMAGES)
_JOBS_OF_A_STEP = (preparation.STAGING, preparation.PREFLIGHT, hooks.RERUN_AFTER_SWITCH)


class Followed(NamedTuple):
    journal: Journal
    memory: SpecMemory
    look: Look
    todo: Todo = Todo()


def follow(seen: Observation, journal: Journal, memory: SpecMemory, look: Look) -> Followed:
    """Work towards what the Host's spec asks for, short of restarting k0s.

    That means downloads, the preflight, directories, images and `before-drain` hooks. Most of it waits while a
    restart is under way.
    """
    if (host := seen.host_to_follow) is None:
        return Followed(journal, memory, look)
    if seen.cluster.current:
        journal = seen.if_writable(orders.caught_up(host, journal), otherwise=journal)
    at_rest = not (seen.journal.attempt or journal.attempt)
    drain_hooks, drain_job, draining = hooks.run_before_drain(seen, host, memory, at_rest)
    memory = replace(memory, drain_hooks=drain_hooks, drain_job=drain_job)
    if not at_rest:
        return Followed(journal, memory, look, draining)
    followed = _follow_at_rest(seen, host, journal, memory, look)
    return followed._replace(todo=draining + followed.todo)


def _follow_at_rest(
    seen: Observation, host: Host, journal: Journal, memory: SpecMemory, look: Look
) -> Followed:
    """While no restart is under way, take up any new work in the Host's spec (a step), and prepare for it."""
    step, was = host.spec.step, memory.preparation
    same_step = step is not None and was is not None and was.step.hash == step.hash
    if step and not same_step and orders.may_prepare(host, journal):
        # A new step must not be compared with what was seen of k0s before the step arrived.
        memory, look = replace(memory, preparation=Preparation(step), tidy=False), look.again(seen)
    elif not same_step:
        memory = replace(memory, preparation=None)
    if look.is_pending(seen):
        jobs = (*_JOBS_OF_THE_HOST, *(_JOBS_OF_A_STEP if same_step else ()))
        return Followed(
            journal, memory, look, sum((job.leave_running(seen.children) for job in jobs), Todo())
        )
    if seen.k0s.install is None:
        return Followed(journal, memory, look)
    return _prepare(seen, host, journal, memory, look, seen.k0s.install)


def _prepare(
    seen: Observation, host: Host, journal: Journal, memory: SpecMemory, look: Look, install: Install
) -> Followed:
    """Get the host ready for its step, and keep its directories and images in place."""
    spec, k0s, ready, todo = host.spec, look.result(seen), memory.preparation, Todo()
    if ready and orders.may_prepare(host, journal):
        switched = orders.outcome_of_step(host, journal) is Outcome.SUCCEEDED
        running = k0s.to_repair(ready.step) or k0s.running
        ready, preparing = preparation.advance(seen, ready, running, spec, switched)
        journal, ready, rerunning = hooks.rerun_after_switch(seen, journal, ready, install)
        todo = preparing + rerunning
    finished = spec.step is None or (ready is not None and preparation.done(ready))
    if finished and not memory.tidy:
        todo += Todo(actions=(Tidy(install, spec.step, k0s.version, finished=True),))
    wanted = _directories_to_keep(spec, ready, k0s, memory.directories)
    directories, creating = _keep_directories(seen, memory.directories, wanted, install.data_dir)
    images, pulling = _keep_images(seen, memory.images, spec, ready, k0s.running)
    memory = replace(
        memory, preparation=ready, tidy=memory.tidy or finished, directories=directories, images=images
    )
    return Followed(journal, memory, look, todo + creating + pulling)


def _directories_to_keep(
    spec: HostSpec, ready: Preparation | None, k0s: K0s, known: Mapping[DirectorySet, Directories]
) -> list[DirectorySet]:
    """The Host's directory sets, without a new set of an Upgrade whose binary has yet to be verified.

    A bad binary then leaves the host unchanged.
    """
    step, verified = spec.step, ready and ready.staging.staged(ready.step.version)
    if step is None or step.version in ("", k0s.version) or verified:
        return list(spec.directories)
    return [each for each in spec.directories if each.upgrade != step.upgrade or each in known]


def _keep_directories(
    seen: Observation, was: Mapping[DirectorySet, Directories], wanted: list[DirectorySet], data_dir: str
) -> tuple[dict[DirectorySet, Directories], Todo]:
    """Have a child process create each missing set of directories and run its hooks, one set at a time."""
    known = {each: last for each, last in was.items() if each in wanted}
    busy, result, todo = _poll_directories(seen, wanted)
    if busy and result:
        known[busy] = result
    for each in wanted:
        state, due = _compare_with_disk(
            known.get(each), seen.files.directories[each], each == busy, seen.uptime
        )
        if state:
            known[each] = state
        if due and busy is None:
            busy, task = each, tasks.CreateDirectories(each, data_dir, seen.config)
            todo += _CREATE_DIRECTORIES.poll(JobState(), task, seen.children, seen.uptime).todo
    return known, todo + _next_directory_check(known, wanted)


def _poll_directories(
    seen: Observation, wanted: list[DirectorySet]
) -> tuple[DirectorySet | None, Directories | None, Todo]:
    """The set that a child process is working on, if any, and the child's result once it has ended."""
    child = seen.children.get(_CREATE_DIRECTORIES.name)
    if not (child and isinstance(child.task, tasks.CreateDirectories) and child.task.wanted in wanted):
        return None, None, Todo()
    busy = child.task.wanted
    job, todo, result = _CREATE_DIRECTORIES.poll(
        JobState(), child.task, seen.children, seen.uptime, _is_failure
    )
    if isinstance(result, AgentError):
        result = DirectoryStatus(busy.upgrade, busy.hash, False, result.cause, result.remedy)
    if isinstance(result, DirectoryStatus):
        return busy, Directories(result, job), Todo(delay=0)
    return busy, None, todo


def _compare_with_disk(
    last: Directories | None, found: DirectoryStatus, busy: bool, now: float
) -> tuple[Directories | None, bool]:
    """What is known of one set of directories, and whether a child process should work on it now."""
    if last and not last.status.ready:
        # A child's failure is reported until a later child succeeds, because the disk does not show a failed hook.
        job = _FINISH_DIRECTORIES if last.lacked and found.ready else _CREATE_DIRECTORIES
        return replace(last, lacked=last.lacked or not found.ready), now >= job.due(last.job)
    return Directories(found) if found.ready and not busy else last, not found.ready


def _next_directory_check(known: Mapping[DirectorySet, Directories], wanted: list[DirectorySet]) -> Todo:
    """When to look again at the directories that Upgrades ask for. That is sooner while one is not ready."""
    if not wanted:
        return Todo()
    ready = all(each in known and known[each].status.ready for each in wanted)
    return Todo(delay=WHILE_READY if ready else WHILE_MISSING)


def _keep_images(
    seen: Observation, was: ImageJobs, spec: HostSpec, ready: Preparation | None, running: Running | None
) -> tuple[ImageJobs, Todo]:
    """List the system images of the upcoming releases, and pull the images that the Host's spec names."""
    if running is None:
        return was, Todo()
    list_task = pull_task = None
    # A bundle may contain the images, so nothing is pulled until the bundles are imported.
    if ready is None or (ready.satisfied is not None and not ready.staging.missing):
        list_task = _listing_task(spec, ready, running)
        pull_task = tasks.GetImages(spec.images, running.install) if spec.images else None
    listing, to_list = _repeat(seen, _LIST_IMAGES, was.listing, list_task)
    pulling, to_pull = _repeat(seen, _PULL_IMAGES, was.pulling, pull_task)
    images = ImageJobs(
        listing, pulling, _image_list(spec, listing.result), _image_status(spec, pulling.result)
    )
    return images, to_list + to_pull


def _listing_task(spec: HostSpec, ready: Preparation | None, running: Running) -> tasks.ListImages | None:
    """The task that lists the system images of the staged binaries. Only a controller has the config for that."""
    step = spec.step
    if not (step and ready and preparation.checks_to_come(ready) and running.install.role.controls):
        return None
    versions = (step.version, *(each.version for each in step.spares))
    binaries = {each: found.path for each in versions if (found := ready.staging.staged(each))}
    if not binaries:
        return None
    return tasks.ListImages(
        running.install, binaries | {running.version: running.exe}, step.version, step.config
    )


def _repeat(seen: Observation, job: Job, was: JobState, task: tasks.Task | None) -> tuple[JobState, Todo]:
    """Poll a periodic job. When its task changes, the last result is dropped and the job runs at once."""
    if task is None:
        return JobState(), Todo()
    polled = job.poll(was if task == was.task else JobState(), task, seen.children, seen.uptime, _is_failure)
    return polled.state, polled.todo


def _is_failure(result: object) -> bool:
    """Whether a child's result calls for a retry: an error, a missing image, or a directory that is not ready."""
    if isinstance(result, ImageStatus):
        return bool(result.missing)
    if isinstance(result, DirectoryStatus):
        return not result.ready
    return isinstance(result, AgentError)


def _image_list(spec: HostSpec, result: object) -> ImageList | None:
    """The result of listing k0s's system images, as the Host's status reports it. None if there is no result."""
    if spec.step and isinstance(result, SystemImages):
        return ImageList(spec.step.hash, result)
    if spec.step and isinstance(result, AgentError):
        return ImageList(spec.step.hash, problem=result.cause)
    return None


def _image_status(spec: HostSpec, result: object) -> ImageStatus | None:
    """The result of pulling images, as the Host's status reports it. After an error, all count as missing."""
    if spec.images and isinstance(result, AgentError):
        return ImageStatus(spec.images.hash, spec.images.names, result.cause)
    return result if isinstance(result, ImageStatus) else None
