"""The table of an attempt's legal transitions, and the transitions that several legs share.

The diagram in docs/architecture.md is generated from the table.
"""

from msgspec.structs import replace

from agent.api.host import Outcome
from agent.host.state.decision import Effect, Transition
from agent.host.state.journal import EARLY_STATES, Attempt, AttemptState, Before, PostponedReboot
from agent.host.state.observation import Facts
from agent.k0s.version import Minor

# The position before an attempt begins. An attempt ends at an Outcome.
AT_REST = "AtRest"
# A rollback reuses the legs Stop, Start and Verify, which have these names in the table.
STOP_NEW, START_OLD, VERIFY_OLD = "StopNew", "StartOld", "VerifyOld"
_ON_THE_WAY_BACK = {
    AttemptState.STOP: STOP_NEW,
    AttemptState.START: START_OLD,
    AttemptState.VERIFY: VERIFY_OLD,
}

# Two causes that can interrupt any leg.
REBOOT, BY_HAND = "reboot", "rollback --local"

_EARLY: dict[str, str] = {Outcome.REFUSED: "released", Outcome.FAILED: "hook fails"}
_TRIAL: dict[str, str] = {
    AttemptState.BEFORE_ROLLBACK: "fails",
    STOP_NEW: "fails",
    AttemptState.STOP: REBOOT,
    Outcome.REFUSED: REBOOT,
}
_VERDICT: dict[str, str] = {
    AttemptState.START: "exits with the API down",
    Outcome.SUCCEEDED: "healthy throughout",
    Outcome.FAILED: "healthy, but not as asked",
}
_BACK: dict[str, str] = {STOP_NEW: REBOOT, AttemptState.STRANDED: "fails"}

# For each position, the positions that may follow, each with its usual cause.
MOVES: dict[str, dict[str, str]] = {
    AT_REST: {
        **dict.fromkeys((AttemptState.AFTER_DRAIN, AttemptState.BEFORE_SWITCH, AttemptState.CHECK), "order"),
        **dict.fromkeys((AttemptState.BEFORE_ROLLBACK, STOP_NEW), BY_HAND),
        Outcome.REFUSED: "order, and not ready",
    },
    AttemptState.AFTER_DRAIN: {AttemptState.BEFORE_SWITCH: "", AttemptState.CHECK: "", **_EARLY},
    AttemptState.BEFORE_SWITCH: {AttemptState.CHECK: "", **_EARLY},
    AttemptState.CHECK: {
        AttemptState.SNAPSHOT: "a backup is due",
        AttemptState.STOP: "",
        Outcome.REFUSED: "fails",
        Outcome.FAILED: BY_HAND,
    },
    AttemptState.SNAPSHOT: {AttemptState.CHECK: "", Outcome.FAILED: "fails", Outcome.REFUSED: REBOOT},
    AttemptState.STOP: {
        AttemptState.START: "files in place",
        AttemptState.REBOOT: "a reboot is due",
        STOP_NEW: "cannot place files",
        AttemptState.STRANDED: "will not stop",
        Outcome.REFUSED: "released",
        Outcome.FAILED: "files were changed",
    },
    AttemptState.REBOOT: {
        AttemptState.STOP: "it has booted",
        AttemptState.START: "it does not go down",
        **dict.fromkeys((AttemptState.BEFORE_ROLLBACK, STOP_NEW), BY_HAND),
        Outcome.REFUSED: "no longer safe",
    },
    AttemptState.START: {AttemptState.VERIFY: "", **_TRIAL},
    AttemptState.VERIFY: {
        AttemptState.AFTER_SWITCH: "healthy",
        AttemptState.PROBATION: "healthy",
        **_VERDICT,
        **_TRIAL,
    },
    AttemptState.AFTER_SWITCH: {
        AttemptState.VERIFY: "",
        **_TRIAL,
        AttemptState.BEFORE_ROLLBACK: BY_HAND,
        STOP_NEW: BY_HAND,
    },
    AttemptState.PROBATION: {**_VERDICT, **_TRIAL},
    AttemptState.BEFORE_ROLLBACK: {STOP_NEW: "", AttemptState.STRANDED: REBOOT},
    STOP_NEW: {
        START_OLD: "old files in place",
        AttemptState.RESTORE: "restore allowed",
        AttemptState.STRANDED: "no way back",
    },
    AttemptState.RESTORE: {START_OLD: "", **_BACK},
    START_OLD: {VERIFY_OLD: "", **_BACK},
    VERIFY_OLD: {
        Outcome.ROLLED_BACK: "healthy",
        AttemptState.AFTER_ROLLBACK: "healthy",
        START_OLD: "exits with the API down",
        **_BACK,
    },
    AttemptState.AFTER_ROLLBACK: {VERIFY_OLD: "", STOP_NEW: REBOOT, AttemptState.STRANDED: REBOOT},
    AttemptState.STRANDED: {
        Outcome.ROLLED_BACK: "fixed, old files",
        Outcome.FAILED: "fixed",
        STOP_NEW: BY_HAND,
    },
}


def position(attempt: Attempt) -> str:
    return _ON_THE_WAY_BACK.get(attempt.state, attempt.state) if attempt.going_back else attempt.state


def allowed(attempt: Attempt, move: Transition, facts: Facts) -> Transition:
    """The move itself if MOVES allows it.

    Any other move is a bug in the agent, so the attempt fails or the host is stranded instead.
    """
    here, there = position(attempt), move.outcome or position(move.attempt)
    if there == here or there in MOVES[here]:
        return move
    cause = f"the agent has a fault: it may not go from {here} to {there}"
    if attempt.state in EARLY_STATES:
        return Transition(attempt, outcome=Outcome.FAILED, message=f"{cause}, so k0s was not touched")
    return strand(attempt, facts, cause)


def enter(attempt: Attempt, leg: AttemptState, facts: Facts) -> Attempt:
    return replace(attempt, state=leg, state_began=facts.now)


def without_reboot(attempt: Attempt, postponed_reboot: PostponedReboot) -> Transition:
    """End the attempt with the reboot still due, so that the coordinator gives the host another turn."""
    message = f"its reboot was put off: {postponed_reboot.reason}"
    return Transition(
        replace(attempt, postponed_reboot=postponed_reboot), outcome=Outcome.REFUSED, message=message
    )


def turned_back(attempt: Attempt, facts: Facts, cause: str) -> Attempt:
    """The attempt marked as a rollback, with its retry counts reset."""
    counted_anew = replace(attempt, starts=0, boots=0, tolerated_exits=0)
    return replace(counted_anew, failure=cause, outgoing=facts.process, incoming=None)


def give_up(attempt: Attempt, facts: Facts, cause: str) -> Transition:
    """Start rolling back to the old k0s. If the rollback is what failed, strand the host."""
    if attempt.going_back:
        return strand(attempt, facts, f"going back failed too: {cause}")
    unstarted = attempt.state is AttemptState.STOP or (
        attempt.state is AttemptState.START and not attempt.starts
    )
    if attempt.before and unstarted and not attempt.boots and facts.process is None:
        # The new k0s never ran, so it has migrated nothing.
        attempt = replace(
            attempt, before=replace(attempt.before, migrates=False, unstarted=attempt.before.migrates)
        )
    # Skip the hooks if the new k0s was never started, since a reboot during the delay would start it.
    hooked = AttemptState.BEFORE_ROLLBACK in attempt.hooks and not unstarted
    return Transition(
        enter(
            turned_back(attempt, facts, cause),
            AttemptState.BEFORE_ROLLBACK if hooked else AttemptState.STOP,
            facts,
        )
    )


def strand(attempt: Attempt, facts: Facts, cause: str) -> Transition:
    """Stop making changes and wait for a person.

    The installed k0s is left running, or is started if that is safe, since it may still become healthy.
    """
    causes = [attempt.failure.rstrip("."), cause.rstrip(".")]
    if attempt.backup:
        causes.append(f"the backup from before the switch is {attempt.backup}")
    stranded = replace(attempt, failure="; ".join(filter(None, causes)), incoming=None)
    idle = facts.process is None and not facts.service.active and not facts.tampered
    # While a restore is unfinished, the old k0s must not start. It would find the migrated data, or create an
    # empty cluster in that data's place.
    safe = not (attempt.restore_pending and not facts.new_files)
    return Transition(
        enter(stranded, AttemptState.STRANDED, facts), effect=Effect.START if idle and safe else None
    )


def can_read_etcd_version_from_disk(before: Before | None, facts: Facts) -> bool:
    """Whether etcd has not reported its version, but its data files could show the version once it is stopped."""
    running = facts.process is not None or "etcd" in facts.leftovers.values()
    return before is not None and bool(before.etcd_data) and facts.datastore is None and running


def rollback_danger(before: Before | None, datastore: str | None) -> str:
    """Why the old k0s may be unable to open the data. Empty if it can."""
    if before is None or not before.migrates:
        return ""
    if datastore is None:
        return "no etcd member says whether the data has been migrated"
    if Minor.of(datastore) != Minor.of(before.components.etcd):
        return f"etcd has moved to {datastore}, which the old k0s cannot open"
    return ""
