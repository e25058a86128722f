"""Rebooting the host. The reboot itself is a leg of the attempt, between Stop and Start."""

from msgspec.structs import replace

from agent.api.host import Step
from agent.host.reboots import signal_now
from agent.host.state.journal import Attempt, Before
from agent.host.state.observation import Running
from agent.host.work import nothing
from agent.k0s.etcd import etcd_view
from agent.k0s.install import Process
from agent.k0s.settings import uses_etcd

apply, on_disk, undo = nothing.change, nothing.on_disk, nothing.change


def in_effect(step: Step, running: Running, switched: bool) -> bool | None:
    due = step.reboot is not None and not switched and step.reboot.due(running.upkeep)
    return None if due is None else not due


def keep(attempt: Attempt, before: Before) -> Before:
    if not (attempt.reboot and attempt.install.role.controls and uses_etcd(attempt.install)):
        return before
    view = etcd_view(attempt.install)
    others = tuple(each for each in view.members if each.name != view.member)
    return replace(before, other_etcd_members=others)


def shortfall(attempt: Attempt, process: Process) -> str:
    settings, wanted = attempt.reboot, attempt.step.reboot
    if settings is None or wanted is None or attempt.postponed_reboot:
        return ""
    if not attempt.rebooted:
        return f"the host did not reboot: {attempt.reboot_failure}"
    # If this counted as a success, the signal would trigger one reboot run after another.
    if wanted.when_needed and (signal := signal_now(settings)):
        return f"the host still needs a reboot, since {signal}. Clear that signal"
    return ""
