"""Answers the Host's `spec.check`, apart from the host's decision, so that it can never lead to a restart."""

import shutil
from collections.abc import Callable
from pathlib import Path

from agent.api.errors import AgentError
from agent.api.host import CheckRequest, CheckStatus, Finding, Host, Result, State
from agent.host.children import RunningTask
from agent.host.files.placement import scratch_folder
from agent.host.state.observation import K0s
from agent.host.state.tasks import CheckStep
from agent.runtime.config import Config


class CheckRequests:
    """Runs the preflight that `agentctl check --cluster` asks for in a child process, and holds the findings."""

    def __init__(self, config: Config, config_fault: AgentError | None, wake: Callable[[], None]) -> None:
        self.answer: CheckStatus | None = None
        self._config, self._config_fault, self._wake = config, config_fault, wake
        self._request: CheckRequest | None = None
        self._child: RunningTask[tuple[Finding, ...]] | None = None
        self._scratch: Path | None = None

    def follow(self, host: Host | None, k0s: K0s, in_turn: bool) -> None:
        """Start, collect or stop the check. It gives way to a run's download or turn, and starts again afterwards."""
        request = host.spec.check if host else None
        if k0s.install and self._child is None:
            self._scratch = scratch_folder(Path(k0s.install.binary))
        if request != self._request:
            self.stop()
            self._request, self.answer = request, None
        if host and request and not (self.answer or in_turn or _is_busy(host)):
            self._advance(request, host, k0s)
        else:
            self.stop()

    def _advance(self, request: CheckRequest, host: Host, k0s: K0s) -> None:
        """Start the check's child process, or take its findings once it has ended."""
        if self._config_fault:
            self._conclude(request.id, self._config_fault)
        elif self._child and (result := self._child.result()) is not None:
            self._conclude(request.id, result)
        elif self._child is None and k0s.install:
            self._remove_downloads()
            task = CheckStep(request.step, k0s.install, k0s.version, host.spec.endpoints, self._config)
            self._child = RunningTask(task, tuple[Finding, ...], self._wake)

    def stop(self) -> None:
        if self._child:
            self._child.kill()
        self._child = None
        self._remove_downloads()

    def _remove_downloads(self) -> None:
        """Remove the scratch folder, which an earlier daemon may also have left when it was killed."""
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _conclude(self, request_id: str, result: tuple[Finding, ...] | AgentError) -> None:
        """Store the findings for the Host's status. A check that could not run becomes one failed finding."""
        self.stop()
        if isinstance(result, AgentError):
            result = (Finding("agent", Result.FAIL, result.cause, result.remedy),)
        self.answer = CheckStatus(request_id, result)


def _is_busy(host: Host) -> bool:
    """Whether a rollout has ordered this host to restart, or is downloading files or running checks here."""
    return not host.spec.order.closed or host.status.phase is State.STAGING
