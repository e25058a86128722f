"""Restarts k0s with no change: on request, or so that a controller reissues its certificates."""

import threading
import time
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from agent.api.errors import AgentError
from agent.api.host import Step
from agent.api.units import spoken
from agent.host.children import RunningTask
from agent.host.state import tasks
from agent.host.state.journal import Attempt
from agent.host.state.observation import Running
from agent.host.work import nothing
from agent.k0s.discovery import find_install
from agent.k0s.install import Process

READ_TIMEOUT = 60

keep, apply, on_disk, undo = nothing.keep, nothing.change, nothing.on_disk, nothing.change


def in_effect(step: Step, running: Running, switched: bool) -> bool | None:
    due = step.restart is not None and not switched and step.restart.due(running.upkeep)
    return None if due is None else not due


def shortfall(attempt: Attempt, process: Process) -> str:
    wanted = attempt.step.restart
    if wanted is None or wanted.expiring_before is None:
        return ""
    if isinstance(found := _issued_by(process), AgentError):
        return f"its certificates cannot be read: {found.cause}"
    path, expiry = min(found.issued.items(), key=lambda each: each[1])
    needed_until = time.time() + wanted.lasting
    if expiry >= needed_until:
        return ""
    when = datetime.fromtimestamp(expiry, UTC)
    said = f"{path} expires at {when:%Y-%m-%d %H:%M} UTC, within {spoken(wanted.lasting)}"
    if Path(path).stat().st_mtime >= process.started_at() - 1:
        return f"{said}, though k0s has issued it anew. Raise k0s's ca.certificatesExpireAfter, or lower the threshold"
    if path in found.of_custom_ca:
        pki = Path(attempt.install.data_dir, "pki")
        expiring = [each for each in found.of_custom_ca if found.issued[each] < needed_until]
        names = ", ".join(each.removeprefix(f"{pki}/") for each in expiring)
        return (
            f"{said}, and k0s has not renewed it, because this k0s does not recognise a custom CA. It does issue a "
            f"certificate that is missing: stop k0s there, move {names} out of {pki}, and start k0s"
        )
    return (
        f"{said}, and k0s has not renewed it. It renews only what it has signed, with a CA whose key it has"
    )


@lru_cache(maxsize=1)
def _issued_by(process: Process) -> tasks.Expiries | AgentError:
    """The expiry times of the certificates that k0s issued.

    A child process reads them, since the certificate library is too large to load into the daemon.
    """
    ended = threading.Event()
    job = RunningTask(tasks.ReadExpiries(find_install()), tasks.Expiries, ended.set)
    if job.result() is None and not ended.wait(READ_TIMEOUT):
        job.kill()
    found = job.result() or AgentError(f"that took more than {spoken(READ_TIMEOUT)}")
    return found if isinstance(found, AgentError) or found.issued else AgentError("there are none")
