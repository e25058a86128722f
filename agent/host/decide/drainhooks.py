"""Runs the `before-drain` hooks. They run before any order exists, so only the Host's status records them."""

from agent.api.errors import AgentError
from agent.api.host import DrainHooks, Host, HostSpec
from agent.api.units import seconds
from agent.host.decide import hooklegs
from agent.host.decide.draft import Draft
from agent.host.state import tasks

POINT = "before-drain"


def due(spec: HostSpec, done: int) -> bool:
    """Whether the coordinator wants the hooks run for a slot that is still open.

    `done` is the id of the last slot for which they ran.
    """
    order = spec.order
    return spec.draining > done and (
        spec.draining > order.id or (spec.draining == order.id and not order.closed)
    )


def advance(draft: Draft, host: Host, role: str, may_start: bool) -> None:
    spec, count = host.spec, draft.seen.hooks.get(POINT, 0)
    name = f"{POINT} {spec.draining}"
    child, hold = draft.seen.children.get(name), None
    if not count and not child:
        draft.remember(drain_hooks=None, drain_wait=None)
        return
    done = draft.memory.drain_hooks or host.status.drain_hooks or DrainHooks()
    # Slot ids start over when a Host is recreated or restored, so a higher id is stale.
    done = done if done.id <= spec.draining else DrainHooks()
    if due(spec, done.id) and child and (hold := draft.memory.drain_wait):
        result = child.result
        if result is None and draft.now >= hold.deadline:
            result = AgentError(f"the {POINT} hooks did not finish in time")
        if result is None:
            draft.leave_running(name)
        else:
            failure = str(result) if isinstance(result, AgentError) else ""
            done, hold = DrainHooks(spec.draining, failure), None
    elif due(spec, done.id) and may_start:
        timeout = seconds(draft.seen.config.hook_timeout)
        draft.children[name] = tasks.Hooks(POINT, hooklegs.environment(host.name, role, spec.step), timeout)
        hold = hooklegs.waiting_for(POINT, draft.now + count * timeout + hooklegs.GRACE)
    draft.remember(drain_hooks=done, drain_wait=hold)
