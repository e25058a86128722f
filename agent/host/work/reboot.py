"""Rebooting the host. It has a leg of its own, between the stop of k0s and its start."""

from agent.api.host import Step
from agent.host.k0s.process import Process
from agent.host.observe.signals import command_signal, file_signal
from agent.host.state.journal import Attempt
from agent.host.state.observation import Running
from agent.host.work import nothing

keep, apply, on_disk, undo = nothing.keep, nothing.change, nothing.on_disk, nothing.change


def in_effect(step: Step, running: Running, switched: bool) -> bool | None:
    due = step.reboot is not None and not switched and step.reboot.due(running.upkeep)
    return None if due is None else not due


def shortfall(attempt: Attempt, process: Process) -> str:
    settings, wanted = attempt.reboot, attempt.step.reboot
    if settings is None or wanted is None:
        return ""
    if not attempt.rebooted:
        return f"the host did not reboot: {attempt.reboot_failure}"
    # Going on would start one run after another.
    if wanted.when_needed and (signal := file_signal(settings) or command_signal(settings)):
        return f"the host still needs a reboot, since {signal}. Clear that signal"
    return ""
