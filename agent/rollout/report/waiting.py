"""The waits in an Upgrade's status: their dates, their order, and the message that sums them up."""

from collections.abc import Iterable
from datetime import datetime

from msgspec.structs import replace

from agent.api.units import seconds
from agent.api.upgrade import Phase, UpgradeStatus
from agent.api.waits import Code, Wait
from agent.rollout.intent.goal import Goal

MOST_LISTED = 20
PAUSE_PATIENCE = 24 * 3600


def waiting(
    goal: Goal, status: UpgradeStatus, phase: Phase, waits: Iterable[Wait], now: datetime
) -> UpgradeStatus:
    earlier = {(wait.code, wait.host): wait for wait in goal.upgrade.status.waits}
    patience = seconds(goal.spec.prepare_timeout)
    dated = [
        wait.dated(
            earlier.get((wait.code, wait.host)), now, PAUSE_PATIENCE if wait.code == Code.PAUSED else patience
        )
        for wait in dict.fromkeys(waits)
    ]
    dated.sort(key=lambda wait: not stalls(wait, now))
    if not dated:
        # No wait exists for an instant between two writes of the slot protocol. Keep the last message, so
        # that the status does not flicker.
        message = status.message if status.phase is phase else "taking the next step"
        return replace(status, phase=phase, waits=(), message=message)
    more = f" (and {len(dated) - 1} more)" if len(dated) > 1 else ""
    return replace(status, phase=phase, waits=tuple(dated[:MOST_LISTED]), message=said(dated[0]) + more)


def said(wait: Wait) -> str:
    return f"{wait.host}: {wait.reason}" if wait.host else wait.reason


def stalls(wait: Wait, now: datetime) -> bool:
    return wait.code != Code.PAUSED and wait.overdue(now)
