"""Every legal move of an attempt. The diagram in docs/architecture.md is made from this table."""

from agent.api.host import Outcome
from agent.host.state.journal import EARLY_LEGS, Attempt, Leg
from agent.host.state.switch import Facts, Move, strand

# Where an attempt begins. It ends at an outcome.
AT_REST = "AtRest"
# A rollback passes through the same three legs as a switch.
STOP_NEW, START_OLD, VERIFY_OLD = "StopNew", "StartOld", "VerifyOld"
_ON_THE_WAY_BACK = {Leg.STOP: STOP_NEW, Leg.START: START_OLD, Leg.VERIFY: VERIFY_OLD}

# The causes that can cut in anywhere.
REBOOT, BY_HAND = "reboot", "rollback --local"

_EARLY: dict[str, str] = {Outcome.REFUSED: "released", Outcome.FAILED: "hook fails"}
_TRIAL: dict[str, str] = {
    Leg.BEFORE_ROLLBACK: "fails",
    STOP_NEW: "fails",
    Leg.STOP: REBOOT,
    Outcome.REFUSED: REBOOT,
}
_VERDICT: dict[str, str] = {
    Leg.START: "exits with the API down",
    Outcome.SUCCEEDED: "healthy throughout",
    Outcome.FAILED: "healthy, but a hook failed",
}
_BACK: dict[str, str] = {STOP_NEW: REBOOT, Leg.STRANDED: "fails"}

# From each position, those that may follow, each with its usual cause.
MOVES: dict[str, dict[str, str]] = {
    AT_REST: {
        **dict.fromkeys((Leg.AFTER_DRAIN, Leg.BEFORE_SWITCH, Leg.CHECK), "order"),
        **dict.fromkeys((Leg.BEFORE_ROLLBACK, STOP_NEW), BY_HAND),
        Outcome.REFUSED: "order, and not ready",
    },
    Leg.AFTER_DRAIN: {Leg.BEFORE_SWITCH: "", Leg.CHECK: "", **_EARLY},
    Leg.BEFORE_SWITCH: {Leg.CHECK: "", **_EARLY},
    Leg.CHECK: {
        Leg.SNAPSHOT: "etcd will migrate",
        Leg.STOP: "",
        Outcome.REFUSED: "fails",
        Outcome.FAILED: BY_HAND,
    },
    Leg.SNAPSHOT: {Leg.CHECK: "", Outcome.FAILED: "fails", Outcome.REFUSED: REBOOT},
    Leg.STOP: {
        Leg.START: "files in place",
        STOP_NEW: "cannot place files",
        Leg.STRANDED: "will not stop",
        Outcome.REFUSED: "released",
        Outcome.FAILED: "files were changed",
    },
    Leg.START: {Leg.VERIFY: "", **_TRIAL},
    Leg.VERIFY: {Leg.AFTER_SWITCH: "healthy", Leg.PROBATION: "healthy", **_VERDICT, **_TRIAL},
    Leg.AFTER_SWITCH: {Leg.VERIFY: "", **_TRIAL, Leg.BEFORE_ROLLBACK: BY_HAND, STOP_NEW: BY_HAND},
    Leg.PROBATION: {**_VERDICT, **_TRIAL},
    Leg.BEFORE_ROLLBACK: {STOP_NEW: "", Leg.STRANDED: REBOOT},
    STOP_NEW: {START_OLD: "old files in place", Leg.RESTORE: "restore allowed", Leg.STRANDED: "no way back"},
    Leg.RESTORE: {START_OLD: "", **_BACK},
    START_OLD: {VERIFY_OLD: "", **_BACK},
    VERIFY_OLD: {
        Outcome.ROLLED_BACK: "healthy",
        Leg.AFTER_ROLLBACK: "healthy",
        START_OLD: "exits with the API down",
        **_BACK,
    },
    Leg.AFTER_ROLLBACK: {VERIFY_OLD: "", STOP_NEW: REBOOT, Leg.STRANDED: REBOOT},
    Leg.STRANDED: {Outcome.ROLLED_BACK: "mended, old files", Outcome.FAILED: "mended", STOP_NEW: BY_HAND},
}


def position(attempt: Attempt) -> str:
    return _ON_THE_WAY_BACK.get(attempt.leg, attempt.leg) if attempt.going_back else attempt.leg


def allowed(attempt: Attempt, move: Move, facts: Facts) -> Move:
    """The move if the table has it. Any other is a fault in the agent, which then changes nothing more."""
    here, there = position(attempt), move.outcome or position(move.attempt)
    if there == here or there in MOVES[here]:
        return move
    cause = f"the agent has a fault: it may not go from {here} to {there}"
    if attempt.leg in EARLY_LEGS:
        return Move(attempt, outcome=Outcome.FAILED, message=f"{cause}, so k0s was not touched")
    return strand(attempt, facts, cause)
