"""The steps at which a host is cut, made from the product's own lists of a Host's phases and an attempt's states."""

from dataclasses import dataclass

from agent.api.host import State
from agent.host.state.journal import (
    ROLLBACK_STATES,
    START_STATES,
    STOP_STATES,
    VERIFY_STATES,
    Attempt,
    AttemptState,
)

KINDS = ("kill", "power")
ROLES = ("controller", "single", "worker")
INITS = ("systemd", "openrc")


@dataclass(frozen=True)
class Scene:
    """A run that leads through certain steps."""

    # Of the stand-in release.
    fault: str | None
    # The Host's phase at the end, unless the order is refused.
    ends: State
    steps: tuple[str, ...]
    roles: tuple[str, ...] = ROLES


UPGRADE = Scene(
    None,
    State.IDLE,
    (
        *("Blocked", "Staging", "Prepared", "Prepared+accepted", "AfterDrain", "BeforeSwitch", "Check"),
        *("Stop", "Stop+swapped", "Start", "Verify", "AfterSwitch", "Probation", "Idle"),
    ),
)
ROLLBACK = Scene(
    "exit",
    State.ROLLED_BACK,
    (
        *("back/BeforeRollback", "back/Stop", "back/Stop+swapped", "back/Start", "back/Verify"),
        *("back/AfterRollback", "RolledBack"),
    ),
)
# Someone else replaces the binary as the rollback begins.
STRANDING = Scene("exit", State.ROLLED_BACK, ("Stranded",))
# A worker has no datastore.
RESTORE = Scene(
    "migrate",
    State.ROLLED_BACK,
    ("Snapshot", "back/Restore", "back/Restore+swapped"),
    roles=("controller", "single"),
)
# A new version and a reboot in one turn.
REBOOT = Scene(None, State.IDLE, ("Reboot", "Verify+rebooted"))
# No file changes, as when certificates are renewed or a kubelet loads a profile.
RESTART = Scene(None, State.IDLE, ("Stop+restart", "Start+restart", "Verify+restart"))
SCENES = (UPGRADE, ROLLBACK, STRANDING, RESTORE, REBOOT, RESTART)

# The sweep fails if it sees a host in one of these.
EXCUSED = {
    "NoAgent": "It is the phase of a Host that no agent has reported to, so there is nothing to cut.",
    "Unknown": "It is what the cluster says of a host that has been cut.",
}
# The trap reads the journal's file, in which these states share their names with the way forward.
_AS_STORED = {
    AttemptState.STOP_NEW: "Stop",
    AttemptState.START_OLD: "Start",
    AttemptState.VERIFY_OLD: "Verify",
}
# The sweep also fails if it sees a journal that contradicts itself: a failure in a state that only the way forward
# has, or none in a state that only the way back has.
CONTRADICTORY = {
    str(state) if state in ROLLBACK_STATES else f"back/{state}"
    for state in AttemptState
    if state not in (*STOP_STATES, *START_STATES, *VERIFY_STATES, AttemptState.STRANDED)
}


def _states():
    states = {}
    for state in AttemptState:
        phase = Attempt(None, 0, 0, None, None, "", 0, state).phase
        prefix = "back/" if phase is State.ROLLING_BACK else ""
        states[f"{prefix}{_AS_STORED.get(state, state)}"] = phase
    states |= {str(state): state for state in State if state not in states.values()}
    # Moments within a step, at which the world is ahead of the journal.
    moments = ("Prepared+accepted", "Stop+swapped", "back/Stop+swapped", "back/Restore+swapped")
    moments += ("Verify+rebooted", *RESTART.steps)
    return states | {moment: states[moment.partition("+")[0]] for moment in moments}


# Every step, and the Host's state during it.
STATES = _states()


def steps_of(role):
    return [step for scene in SCENES if role in scene.roles for step in scene.steps]
