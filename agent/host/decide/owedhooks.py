"""Reruns the `after-switch` hooks, without a restart, if they failed when the running k0s was started.

Otherwise a retry would find nothing left to do on the host, and its run would be Complete.
"""

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.units import seconds
from agent.host.decide import hooklegs
from agent.host.decide.draft import Draft
from agent.host.state import tasks
from agent.host.state.decision import Preparation
from agent.host.state.journal import HOOK_POINTS, AttemptState
from agent.k0s.install import Install

POINT = CHILD = HOOK_POINTS[AttemptState.AFTER_SWITCH]


def advance(draft: Draft, was: Preparation, install: Install) -> Preparation:
    """Run the hooks if they are still owed. They run once for each step, and a failure halts that step's run."""
    owed = draft.journal.owes_hooks and was.step.may_restart
    if not (owed and was.satisfied) or was.hook_failure:
        return replace(was, owes_hooks=owed)
    environment = hooklegs.environment(install.name, install.role, was.step)
    result = draft.run(CHILD, tasks.Hooks(POINT, environment, seconds(draft.seen.config.hook_timeout)))
    if isinstance(result, AgentError):
        return replace(
            was, owes_hooks=True, hook_failure=f"{result.cause}. Fix that, then run `agentctl retry`."
        )
    paid = result is not None and draft.record(replace(draft.journal, owes_hooks=False))
    return replace(was, owes_hooks=not paid)
