"""The legs that run the host's hooks."""

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.host import Outcome, Step
from agent.api.units import seconds
from agent.api.waits import Code
from agent.host.decide.moves import enter
from agent.host.state import tasks
from agent.host.state.journal import EARLY_LEGS, HOOK_POINTS, Attempt, Leg
from agent.host.state.observation import Observation
from agent.host.state.switch import Effect, Facts, Hold, Move, Trial

# The child times each hook itself, and can name the one that hung. This leaves it the time to say so.
GRACE = 15


def time_allowed(seen: Observation) -> dict[Leg, float]:
    """For each leg that has any hooks."""
    each = seconds(seen.config.hook_timeout)
    return {leg: seen.hooks[point] * each for leg, point in HOOK_POINTS.items() if seen.hooks.get(point)}


def environment(host: str, role: str, step: Step | None) -> dict[str, str]:
    """What every hook around a slot is told."""
    return {
        "K0S_AGENT_HOST": host,
        "K0S_AGENT_ROLE": role,
        "K0S_AGENT_UPGRADE": step.upgrade if step else "",
        "K0S_AGENT_VERSION": step.version if step else "",
    }


def task(seen: Observation, attempt: Attempt) -> tasks.Hooks:
    env = environment(attempt.install.name, attempt.install.role, attempt.step)
    if attempt.going_back:
        env["K0S_AGENT_FAILURE"] = attempt.failure.replace("\0", "")
    return tasks.Hooks(HOOK_POINTS[attempt.leg], env, seconds(seen.config.hook_timeout))


def waiting_for(point: str, deadline: float) -> Hold:
    remedy = "None needed. At the deadline they are killed."
    return Hold(Code.HOOK, f"running the {point} hooks", remedy, deadline)


def first_leg(hooks: dict[Leg, float]) -> Leg:
    return next((leg for leg in (Leg.AFTER_DRAIN, Leg.BEFORE_SWITCH) if leg in hooks), Leg.CHECK)


def run(attempt: Attempt, trial: Trial, facts: Facts) -> Move:
    leg, point, early = attempt.leg, HOOK_POINTS[attempt.leg], attempt.leg in EARLY_LEGS
    if early and facts.released:
        return Move(attempt, outcome=Outcome.REFUSED, message="its slot was released")
    if leg is Leg.AFTER_SWITCH and facts.process != attempt.incoming:
        # A k0s that has exited is judged at once.
        return Move(enter(attempt, Leg.VERIFY, facts))
    began = facts.now if trial.hooks_began is None else trial.hooks_began
    # On the way back the time counts from the journal, so that no crash of the agent adds to the delay.
    deadline = attempt.hooks[leg] + (attempt.leg_began if attempt.going_back else began + GRACE)
    if facts.result is None and facts.now < deadline:
        return Move(attempt, Trial(hooks_began=began), Effect.HOOKS, waiting_for(point, deadline))
    if not isinstance(facts.result, str):
        late = AgentError(f"the {point} hooks did not finish in time")
        failure = facts.result if isinstance(facts.result, AgentError) else late
        if early:
            message = f"{failure.cause}, so k0s was not touched. {failure.remedy}".rstrip()
            return Move(attempt, outcome=Outcome.FAILED, message=message)
        attempt = replace(attempt, hook_failures=(*attempt.hook_failures, failure.cause))
    left = {each: time for each, time in attempt.hooks.items() if each is not leg}
    # An outcome rests on evidence from after the last hook.
    then = first_leg(left) if early else Leg.STOP if leg is Leg.BEFORE_ROLLBACK else Leg.VERIFY
    return Move(enter(replace(attempt, hooks=left), then, facts))
