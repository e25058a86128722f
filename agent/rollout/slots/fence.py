"""Makes a pause or an abort binding before the status shows it.

A slot is granted by a compare-and-swap on the Lease, and not on the Upgrade. So the Lease first records the
resource version of the Upgrade that holds the request. A coordinator with an older copy then grants nothing.
"""

from msgspec.structs import replace

from agent.api.run import ABORTED
from agent.api.slots import Fence, Ledger
from agent.api.upgrade import Phase, Upgrade, UpgradeStatus

FENCES_KEPT = 8


def _fence(upgrade: Upgrade) -> Fence:
    version = upgrade.metadata.resource_version
    return Fence(upgrade.metadata.uid, int(version) if version.isdecimal() else 0)


def fenced_off(upgrade: Upgrade, ledger: Ledger) -> bool:
    """Whether no slot may be granted on this copy of the Upgrade, because it is stale or shows Paused.

    The end of a pause thus takes effect only once the status shows it.
    """
    ours = _fence(upgrade)
    stale = any(each.upgrade == ours.upgrade and each.version > ours.version for each in ledger.fences)
    return stale or upgrade.status.phase is Phase.PAUSED


def ledger_before(upgrade: Upgrade, status: UpgradeStatus, ledger: Ledger) -> Ledger | None:
    """Return the ledger that the Lease must hold before a status may show a new pause or abort.

    None if the Lease has that fence already, or the status needs none.
    """
    run, was = status.run, upgrade.status
    pauses = status.phase is Phase.PAUSED and was.phase is not Phase.PAUSED
    aborts = run is not None and run.reason == ABORTED and run.ended is not None and run != was.run
    if not (pauses or aborts):
        return None
    ours = _fence(upgrade)
    if any(each.upgrade == ours.upgrade and each.version >= ours.version for each in ledger.fences):
        return None
    others = (each for each in ledger.fences if each.upgrade != ours.upgrade)
    return replace(ledger, fences=(*others, ours)[-FENCES_KEPT:])
