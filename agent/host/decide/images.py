"""Lists the system images of the upcoming releases, and pulls the images that the Host's spec names."""

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.host import HostSpec, ImageList, ImageStatus
from agent.api.run import SystemImages
from agent.host.decide.draft import Draft
from agent.host.decide.preparation import checks_to_come
from agent.host.state import tasks
from agent.host.state.decision import Images, Repeated
from agent.host.state.observation import Running

LISTING, PULLING = "list images", "pull images"
# Seconds between runs, after a success and after a failure. The tasks repeat because the kubelet may
# garbage-collect an unused image, and a person may change the config.
WHILE_WELL = 60
WHILE_ILL = 10


def advance(draft: Draft, spec: HostSpec, running: Running) -> None:
    was, preparation = draft.memory.images, draft.memory.preparation
    step, install = spec.step, running.install
    # A bundle may contain the images, so nothing is pulled until the bundles are imported.
    staged = preparation is None or (preparation.satisfied is not None and not preparation.staging.missing)
    ask, wanted = None, spec.images if staged else None
    if step and preparation and staged and checks_to_come(preparation) and install.role.controls:
        versions = (step.version, *(each.version for each in step.spares))
        binaries = {each: found.path for each in versions if (found := preparation.staging.staged(each))}
        present = {running.version: running.exe}
        ask = tasks.ListImages(install, binaries | present, step.version, step.config) if binaries else None
    listing = _repeat(draft, LISTING, was.listing, ask)
    pulling = _repeat(draft, PULLING, was.pulling, tasks.GetImages(wanted, install) if wanted else None)
    listed = status = None
    if step and isinstance(listing.result, SystemImages):
        listed = ImageList(step.hash, listing.result)
    elif step and isinstance(listing.result, AgentError):
        listed = ImageList(step.hash, problem=listing.result.cause)
    if isinstance(pulling.result, ImageStatus):
        status = pulling.result
    elif wanted and isinstance(pulling.result, AgentError):
        status = ImageStatus(wanted.hash, wanted.names, pulling.result.cause)
    draft.remember(images=Images(listing, pulling, listed, status))


def _repeat(draft: Draft, name: str, was: Repeated, task: tasks.Task | None) -> Repeated:
    now = was if task == was.task else Repeated(task)
    if task and draft.now >= now.due and (result := draft.run(name, task)) is not None:
        ill = isinstance(result, AgentError) or (isinstance(result, ImageStatus) and result.missing)
        now = replace(now, result=result, due=draft.now + (WHILE_ILL if ill else WHILE_WELL))
    if draft.now < now.due:
        draft.within(now.due - draft.now)
    return now
