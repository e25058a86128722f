"""Gathers the facts that tell whether a recently upgraded k0s crashed or was stopped on purpose."""

from contextlib import suppress

from agent.api.errors import AgentError
from agent.host.observe.probe import Probe
from agent.host.observe.shutdown import shutting_down
from agent.host.state.journal import Watch
from agent.host.state.observation import K0s, WatchFacts
from agent.k0s.init import service_for
from agent.k0s.install import Install
from agent.k0s.process import alive
from agent.kube.client import Client
from agent.kube.liveness import silence


def watch_facts(watch: Watch, k0s: K0s, client: Client, probe: Probe[WatchFacts | None]) -> WatchFacts | None:
    """The state of k0s's service, once the watched process has exited or a suspended watch can resume.

    Returns None while that process lives, or while there is no healthy k0s to watch in its place.
    """
    install = k0s.install
    changed = not alive(watch.process) if watch.process else k0s.running and not k0s.problem
    return probe.ask(lambda: _look(install, client)) if install and changed else None


def _look(install: Install, client: Client) -> WatchFacts | None:
    with suppress(AgentError):
        service = service_for(install.init, install.service).state()
        # A controller's API server exits with k0s, so for a controller the monitor's last look is used instead.
        api_answers = install.role.controls or not silence(client)
        return WatchFacts(service, api_answers, shutting_down(install.init))
    return None
