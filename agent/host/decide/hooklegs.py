"""The legs of an attempt that run the host's hooks."""

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.host import Outcome, Step
from agent.api.units import seconds
from agent.api.waits import Code
from agent.host.decide.moves import enter
from agent.host.state import tasks
from agent.host.state.decision import Effect, TimedWait, Timers, Transition
from agent.host.state.journal import EARLY_STATES, HOOK_POINTS, Attempt, AttemptState
from agent.host.state.observation import Facts, Observation

# Extra seconds before the daemon kills the child process. The child times each hook itself, and this gives it
# time to report which one hung.
GRACE = 15


def time_allowed(seen: Observation) -> dict[AttemptState, float]:
    """The seconds that each hook leg may take. Legs with no hooks are left out."""
    each = seconds(seen.config.hook_timeout)
    return {leg: seen.hooks[point] * each for leg, point in HOOK_POINTS.items() if seen.hooks.get(point)}


def environment(host: str, role: str, step: Step | None) -> dict[str, str]:
    """The environment variables that all hooks around a drain and restart receive."""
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
    return tasks.Hooks(HOOK_POINTS[attempt.state], env, seconds(seen.config.hook_timeout))


def waiting_for(point: str, deadline: float) -> TimedWait:
    remedy = "None needed. At the deadline they are killed."
    return TimedWait(Code.HOOK, f"running the {point} hooks", remedy, deadline)


def first_leg(hooks: dict[AttemptState, float]) -> AttemptState:
    return next(
        (leg for leg in (AttemptState.AFTER_DRAIN, AttemptState.BEFORE_SWITCH) if leg in hooks),
        AttemptState.CHECK,
    )


def run(attempt: Attempt, timers: Timers, facts: Facts) -> Transition:
    """Run this leg's hooks, then move to the next leg.

    A failure before k0s is touched fails the attempt. A later failure is recorded, and the attempt continues.
    """
    leg, point, early = attempt.state, HOOK_POINTS[attempt.state], attempt.state in EARLY_STATES
    if early and facts.released:
        return Transition(attempt, outcome=Outcome.REFUSED, message="its slot was released")
    if leg is AttemptState.AFTER_SWITCH and facts.process != attempt.incoming:
        # k0s has exited, so go back to Verify without waiting for the hooks.
        return Transition(enter(attempt, AttemptState.VERIFY, facts))
    began = facts.now if timers.hooks_began is None else timers.hooks_began
    # In a rollback the deadline counts from the journalled start, so that an agent crash cannot extend it.
    deadline = attempt.hooks[leg] + (attempt.state_began if attempt.going_back else began + GRACE)
    if facts.result is None and facts.now < deadline:
        return Transition(attempt, Timers(hooks_began=began), Effect.HOOKS, waiting_for(point, deadline))
    if not isinstance(facts.result, str):
        late = AgentError(f"the {point} hooks did not finish in time")
        failure = facts.result if isinstance(facts.result, AgentError) else late
        if early:
            message = f"{failure.cause}, so k0s was not touched. {failure.remedy}".rstrip()
            return Transition(attempt, outcome=Outcome.FAILED, message=message)
        attempt = replace(attempt, hook_failures=(*attempt.hook_failures, failure.cause))
    left = {each: time for each, time in attempt.hooks.items() if each is not leg}
    # Hooks that follow a start lead back to Verify, so that the outcome rests on health seen after the last hook.
    then = (
        first_leg(left)
        if early
        else AttemptState.STOP
        if leg is AttemptState.BEFORE_ROLLBACK
        else AttemptState.VERIFY
    )
    return Transition(enter(replace(attempt, hooks=left), then, facts))
