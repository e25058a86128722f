"""The waits of a host that is to reboot: before its turn, and while it is away."""

from datetime import timedelta

from agent.api.host import REBOOT_BLOCKERS, Host, Outcome
from agent.api.slots import Slot
from agent.api.waits import Code, Wait

# A host gets this many health timeouts to boot, since firmware alone can take minutes.
TIMEOUTS_TO_BOOT = 2


def blocked(host: Host) -> Wait | None:
    """Return a wait if a package manager or a shutdown inhibitor keeps this host from rebooting."""
    checks = host.status.step.checks if host.status.step else ()
    found = next((each for each in checks if each.name == REBOOT_BLOCKERS), None)
    return Wait(Code.REBOOT_BLOCKED, found.finding, found.remedy, host.name) if found else None


def away(slot: Slot, host: Host) -> Wait | None:
    step, order, wait = host.spec.step, host.status.order, host.status.wait
    begun = order and (order.id, order.outcome) == (slot.id, Outcome.ACCEPTED)
    if not (step and step.reboot and begun and wait and wait.code in (Code.REBOOTING, Code.UNKNOWN)):
        return None
    remedy = (
        f"Look at its console. If it is off for good, delete its Node or run `agentctl release {slot.host}`."
    )
    deadline = (wait.since or slot.since) + timedelta(seconds=TIMEOUTS_TO_BOOT * slot.health_timeout)
    return Wait(
        Code.REBOOTING, "waiting for it to come back from its reboot", remedy, slot.host, None, deadline
    )
