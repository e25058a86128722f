"""What `agentctl rollback --local` makes of the attempt under way, or of a host at rest. It is pure."""

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.host import Outcome, Step
from agent.api.meta import Data
from agent.host.act.stage import Staged
from agent.host.k0s.install import Install
from agent.host.state.journal import EARLY_LEGS, Attempt, Before, Leg
from agent.host.state.switch import Facts, Move, Trial, enter, files_may_tell, give_up, no_way_back

CAUSE = "`agentctl rollback --local` was run on the host"
RESTORE_BY_HAND = "Only a restore from a backup can take it back: see the troubleshooting guide."
# With no order to say how long the old k0s may take.
HEALTH_TIMEOUT = 120


class WayBack(Data, frozen=True):
    """The binary in place, and the kept one that is to replace it."""

    install: Install
    present: Staged
    before: Before
    # What going back costs.
    caveats: tuple[str, ...] = ()


def local_attempt(way: WayBack, hooks: dict[Leg, float], boot: str, now: float) -> Attempt:
    """As if the binary in place had just been switched to, and given up."""
    step = Step(hash="", upgrade="", run=0, version=way.present.components.k0s)
    hooks = {leg: hooks[leg] for leg in (Leg.BEFORE_ROLLBACK, Leg.AFTER_ROLLBACK) if leg in hooks}
    leg = Leg.BEFORE_ROLLBACK if Leg.BEFORE_ROLLBACK in hooks else Leg.STOP
    attempt = Attempt(step, HEALTH_TIMEOUT, 0, way.install, way.present, boot, now, leg, way.before)
    return replace(attempt, outgoing=way.before.process, failure=CAUSE, hooks=hooks, asked=True, local=True)


def give_up_now(attempt: Attempt, trial: Trial, facts: Facts) -> Move | AgentError:
    """A refusal leaves the attempt to go on as it would have."""
    if attempt.boot != facts.boot:
        return AgentError("the agent has not yet taken up the switch after the reboot", "Try again.")
    service = facts.service
    undisturbed = facts.process == attempt.outgoing and service.active and not service.changing
    unstopped = attempt.leg is Leg.STOP and facts.old_files and undisturbed and trial.stop_asked is None
    if attempt.leg in EARLY_LEGS or (unstopped and not attempt.failure):
        return Move(attempt, outcome=Outcome.FAILED, message=f"{CAUSE}, before k0s was touched")
    attempt = replace(attempt, asked=True)
    if attempt.failure and attempt.leg is not Leg.STRANDED:
        return Move(attempt, trial)
    if facts.tampered:
        return AgentError(
            f"{facts.tampered}, and it is not overwritten", "Put the k0s you want there by hand."
        )
    if attempt.restore_pending:
        return AgentError(f"the datastore has not been restored from {attempt.backup}", RESTORE_BY_HAND)
    danger = no_way_back(attempt.before, facts.datastore)
    if danger and not facts.old_files and not files_may_tell(attempt.before, facts):
        return AgentError(f"going back is not safe, because {danger}", RESTORE_BY_HAND)
    # Nobody who asks for a rollback expects to lose data by it.
    attempt = replace(attempt, may_restore=False)
    if attempt.leg is not Leg.STRANDED:
        return give_up(attempt, facts, CAUSE)
    cause = attempt.failure if CAUSE in attempt.failure else f"{attempt.failure}; then {CAUSE}"
    again = replace(
        attempt, failure=cause, outgoing=facts.process, incoming=None, starts=0, boots=0, excuses=0
    )
    return Move(enter(again, Leg.STOP, facts))
