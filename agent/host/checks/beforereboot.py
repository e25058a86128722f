"""Runs the last checks before a reboot, and then reboots.

This runs in a child process.

Minutes may have passed since the last preflight, and this host's k0s may have been stopped meanwhile.
"""

from collections.abc import Iterator
from contextlib import closing, suppress

from agent.api.errors import AgentError
from agent.api.host import Result
from agent.api.kinds import NODE
from agent.api.units import some
from agent.host.checks import boot, cluster
from agent.host.checks.context import Context
from agent.host.checks.verdict import NotChecked
from agent.host.observe.blockers import reboot_blockers
from agent.host.state.journal import Attempt, Before, PostponedReboot
from agent.host.state.preflight import Subject
from agent.k0s.etcd import silent_peers
from agent.k0s.init.boot import ask_for_reboot
from agent.k0s.install import find_install
from agent.kube.liveness import unready


def reboot_if_safe(attempt: Attempt, endpoints: tuple[str, ...]) -> str | PostponedReboot:
    """Reboot the host if that is still safe. Returns the command that was run, or why the host must stay up."""
    assert attempt.reboot is not None and attempt.before is not None
    with closing(Context(Subject(attempt.install, endpoints=endpoints, reboot=attempt.reboot))) as context:
        if danger := next(_dangers(context, attempt.before), None):
            return PostponedReboot(danger)
    # The blockers come last, because they can change from one second to the next.
    if blockers := reboot_blockers():
        return PostponedReboot.because_of(blockers)
    try:
        return ask_for_reboot(attempt.reboot, attempt.install.init)
    except AgentError:
        # systemd refuses a reboot if an inhibitor has been taken since the check above.
        if blockers := reboot_blockers():
            return PostponedReboot.because_of(blockers)
        raise


def _dangers(context: Context, before: Before) -> Iterator[str]:
    install = context.install
    if (name := find_install().name) != install.name:
        yield f"this host has been renamed from {install.name} to {name}"
    for check in (boot.boot,) if install.role.controls else (boot.boot, cluster.api):
        if (verdict := check(context)) and verdict.result is Result.FAIL:
            yield verdict.finding
    if install.role.controls:
        yield from _other_controllers_down(context, before)
    # Ignore errors: a cluster's only controller has no API server to ask while its k0s is stopped.
    with suppress(AgentError, NotChecked):
        node = context.client().get(NODE, install.name) if install.role.runs_kubelet else None
        if node and not node.spec.unschedulable:
            yield "its Node is no longer cordoned, so pods may have come back"


def _other_controllers_down(context: Context, before: Before) -> Iterator[str]:
    if silent := silent_peers(context.install, before.other_etcd_members):
        yield f"etcd members do not answer: {some(sorted(silent))}"
    stopped = context.found_process() is None
    if stopped and len(before.other_etcd_members) == 1:
        # One member of two has no quorum, so the other API server cannot be ready.
        return
    down = [url for url, cause in context.ask_each(context.subject.endpoints, unready).items() if cause]
    # While k0s is stopped, one of these is this host's own API server.
    if len(down) > (1 if stopped else 0):
        yield f"API servers are not ready: {some(down)}"
