"""Stages a step's files on the host, one at a time: binaries, then image bundles, then the bundles' import."""

from msgspec.structs import replace

from agent.api.errors import AgentError, BadInput
from agent.api.host import Source, State, Step
from agent.api.masking import address_of
from agent.api.waits import Code, Wait
from agent.host.decide.draft import Draft
from agent.host.downloads.urls import check_list_trusted
from agent.host.state import tasks
from agent.host.state.decision import Need, Staging, StagingKind, Tidy
from agent.host.state.journal import run_of
from agent.host.state.observation import Child, Running
from agent.host.state.values import Staged, StagedBundle
from agent.k0s.version import is_older
from agent.runtime.config import Config

CHILD = "staging"
# The first and the longest wait before a retry, in seconds.
FIRST_RETRY = 1
LONGEST_RETRY = 15


def retry_after(failures: int) -> float:
    return min(FIRST_RETRY << min(failures, LONGEST_RETRY), LONGEST_RETRY)


def binaries_ahead(step: Step, running: str) -> list[tuple[str, Source]]:
    """The versions and sources of the step's binary and its spares, leaving out versions already reached."""
    named = [(step.version, step.binary), *((each.version, each.binary) for each in step.spares)]
    return [
        (version, source)
        for version, source in named
        if source and version not in ("", running) and not is_older(version, running)
    ]


def needs_of(step: Step, running: str) -> list[Need]:
    """What the step needs staged, in order.

    All downloads come before the import, so that a bad download leaves containerd unchanged.
    """
    needs = [Need(StagingKind.BINARY, version, source) for version, source in binaries_ahead(step, running)]
    if is_older(step.version, running):
        needs.insert(0, Need(StagingKind.KEPT, step.version, step.binary))
    elif step.version not in ("", running) and step.binary is None:
        needs.insert(0, Need(StagingKind.BINARY, step.version))
    needs += [Need(StagingKind.BUNDLE, source=each) for each in step.bundles]
    return [*needs, Need(StagingKind.IMPORT)] if step.bundles else needs


def advance(draft: Draft, was: Staging, step: Step, running: Running, needs: list[Need]) -> Staging:
    staged = ((need, was.met.get(need)) for need in needs)
    gone = [need for need, each in staged if isinstance(each, Staged) and each.path in draft.seen.files.gone]
    met = {need: each for need, each in was.met.items() if need not in gone}
    staging = _work(draft, replace(was, met=met), step, running, needs)
    if bool(staging.missing) != bool(was.missing):
        # Tidy before staging, to make room, and again afterwards, since only then is every checksum known.
        draft.actions.append(Tidy(running.install, step, running.version))
    return staging


def _work(draft: Draft, was: Staging, step: Step, running: Running, needs: list[Need]) -> Staging:
    """Work on the first missing need, with backoff after a failure, and move on to the next once it is met."""
    missing = tuple(need for need in needs if need not in was.met)
    staging = replace(was, missing=missing)
    if missing[:1] != was.missing[:1]:
        sources = {need.source for need in missing if need.source and need.kind is not StagingKind.KEPT}
        staging = Staging(was.met, missing, downloads=bool(sources - draft.seen.files.downloaded))
    if not missing or staging.fault:
        return staging
    if draft.now < staging.due:
        draft.within(staging.due - draft.now)
        return staging
    task = _task(staging, step, running, draft.seen.config)
    result = task if isinstance(task, BadInput) else draft.run(CHILD, task)
    if result is None:
        # Poll every second, to report the download's progress.
        draft.within(1)
        return staging
    if isinstance(result, AgentError):
        due = draft.now + retry_after(staging.failures)
        staging = replace(staging, error=result, failures=staging.failures + 1, due=due)
    else:
        staging = replace(staging, met={**staging.met, missing[0]: result})
    return _work(draft, staging, step, running, needs)


def _task(staging: Staging, step: Step, running: Running, config: Config) -> tasks.Task | BadInput:
    (kind, version, source), install = staging.missing[0], running.install
    if kind is StagingKind.KEPT:
        return tasks.StageKept(install.binary, running.version, version, source.sha256 if source else "")
    if kind is StagingKind.IMPORT:
        bundles = tuple(each for each in staging.met.values() if isinstance(each, StagedBundle))
        return tasks.ImportBundles(bundles, step.version, install, running.exe, running.version)
    if source is None:
        return BadInput(f"the step names no binary for {version}", "Add one to spec.binaries.")
    try:
        check_list_trusted(step.release_list, config, source.url if kind is StagingKind.BUNDLE else None)
    except BadInput as refusal:
        return refusal
    if kind is StagingKind.BUNDLE:
        return tasks.FetchBundle(source, install, config, run_of(step))
    return tasks.Stage(source, version, install.binary, config, run_of(step))


def state(staging: Staging, child: Child | None) -> tuple[State, Wait]:
    """The phase and the wait to report while a need is still missing."""
    need, error = staging.missing[0], staging.error
    done, total = child.progress if child and child.result is None else (0, 0)
    if error and not done:
        again = "Correct the Upgrade." if staging.fault else "It is tried again by itself."
        return State.BLOCKED, Wait(Code.STAGING_FAILED, error.cause, error.remedy or again)
    if need.kind is StagingKind.IMPORT:
        remedy = "If it lasts, see the lines about OCI bundles in k0s's log."
        return State.STAGING, Wait(Code.IMPORTING, "waiting for containerd to import the bundles", remedy)
    what = (
        need.version or f"the bundle {address_of(need.source.url if need.source else '').rpartition('/')[2]}"
    )
    # The coordinator counts downloading hosts by the wait's code, so the code stays DOWNLOADING from the
    # first download to the last.
    if not (staging.downloads or done):
        return State.STAGING, Wait(Code.CHECKING, f"verifying {what}", "None needed.")
    # Report progress in steps of 10 %, since each change is a write to the API.
    share = f": {done * 10 // total * 10}% of {total >> 20} MiB" if total else ""
    remedy = "If it is slow, put the file on a nearer mirror."
    return State.STAGING, Wait(Code.DOWNLOADING, f"downloading {what}{share}", remedy)
