"""Restarts k0s to apply a changed worker profile, which the kubelet reads only when it starts."""

from itertools import pairwise
from pathlib import Path

from agent.api.errors import AgentError
from agent.api.host import Step
from agent.api.profiles import lacking
from agent.api.units import some
from agent.host.state.journal import Attempt
from agent.host.state.observation import Running
from agent.host.work import nothing
from agent.k0s.install import Install, Process
from agent.k0s.process import child
from agent.k0s.settings import first_document

keep, apply, on_disk, undo = nothing.keep, nothing.change, nothing.on_disk, nothing.change


def in_effect(step: Step, running: Running, switched: bool) -> bool:
    try:
        return switched or (running.process is not None and not _lack(step, running.install, running.process))
    except AgentError:
        return False


def shortfall(attempt: Attempt, process: Process) -> str:
    return _lack(attempt.step, attempt.install, process)


def _lack(step: Step, install: Install, k0s: Process) -> str:
    """Which settings of the step's worker profile the running kubelet lacks.

    Empty if it has them all.

    This reads the config file that the kubelet was started with, since k0s's cached copy of the profile may
    be newer. It raises AgentError if there is no such kubelet or file, which means that k0s is not healthy.
    """
    wanted = (step.profiles or {}).get(install.profile) if install.role.runs_kubelet else None
    if not wanted:
        return ""
    kubelet = child(install, k0s, "kubelet")
    flags = _flags(kubelet.args() if kubelet else [])
    try:
        found = first_document(Path(install.data_dir, flags["config"])) if "config" in flags else None
    except AgentError as error:
        raise AgentError(f"its kubelet's configuration cannot be read: {error.cause}") from error
    if not isinstance(found, dict):
        raise AgentError("no kubelet is seen running with a configuration file")
    if fields := lacking(found, wanted):
        return f"its kubelet does not have the profile's {some(fields)}"
    ours = {name.removeprefix("--").replace("-", "") for name in install.kubelet_args}
    # The --feature-gates flag adds to the config file's gates. Any other flag overrides the file.
    overridden = [key for key in wanted if key.lower() in ours - {"featuregates"}]
    return f"--kubelet-extra-args overrides the profile's {some(overridden)}" if overridden else ""


def _flags(words: list[str]) -> dict[str, str]:
    split = ((word.removeprefix("--").partition("="), after) for word, after in pairwise([*words, ""]))
    return {name: value if equals else after for (name, equals, value), after in split}
