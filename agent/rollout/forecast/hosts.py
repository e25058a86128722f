"""Simulated agents. Each does what its Host asks at once, and succeeds unless its status shows that it would fail."""

from collections.abc import Collection, Mapping
from datetime import UTC, datetime

from msgspec.structs import replace

from agent.api.configpatch import changed_fields, split
from agent.api.core import Node
from agent.api.host import (
    DirectoryStatus,
    DrainHooks,
    Host,
    HostStatus,
    ImageList,
    ImageStatus,
    KeptStatus,
    OrderStatus,
    Outcome,
    Result,
    State,
    Step,
    StepStatus,
    Upkeep,
)
from agent.api.meta import Json
from agent.api.waits import Code, Wait

# For each controller, the fields of k0s.yaml that its running k0s is known to have read.
Configs = Mapping[str, Json]

_LATER = datetime(9000, 1, 1, tzinfo=UTC)
_AT_REST = (State.IDLE, State.STAGING, State.BLOCKED, State.PREPARED, State.ROLLED_BACK)
_IN_A_TURN = (State.SWITCHING, State.VERIFYING, State.PROBATION)


def file_change(host: Host, config: Json | None) -> Json:
    """Return the part of a config change that goes into this host's k0s.yaml."""
    machine = host.status.machine
    return split(config or {})[0] if machine and machine.dynamic_config else config or {}


def needs_reboot(host: Host, step: Step) -> bool:
    return bool(step.reboot and not step.spares and step.reboot.due(host.status.upkeep or Upkeep()))


def needs_restart(host: Host, step: Step, configs: Configs, changing: Collection[str] = ()) -> bool:
    """Return whether the step would restart k0s on the host. `changing` names the worker profiles that the
    run alters.
    """
    upkeep = host.status.upkeep or Upkeep()
    if needs_reboot(host, step) or (step.restart and step.restart.due(upkeep)):
        return True
    if step.profiles and upkeep.profile in changing:
        return True
    change = file_change(host, step.config)
    # If nothing is known of the host's k0s.yaml, assume that any change alters it, even one that only removes
    # fields.
    differs = changed_fields(configs.get(host.name, {}), change) or (change and host.name not in configs)
    return step.version not in ("", host.status.version) or bool(differs)


def answer(host: Host, configs: Configs, changing: Collection[str] = ()) -> HostStatus:
    """Return the status that the host's agent would report for its current spec, before any restart."""
    spec, status = host.spec, host.status
    if status.agent is None or status.phase not in _AT_REST:
        return status
    known = {(each.upgrade, each.hash): each for each in status.directories}
    wanted = ((each.upgrade, each.hash) for each in spec.directories)
    directories = tuple(known.get(each) or DirectoryStatus(*each, ready=True) for each in wanted)
    if directories != status.directories:
        status = replace(status, directories=directories)
    if spec.images and (status.images is None or status.images.hash != spec.images.hash):
        status = replace(status, images=ImageStatus(spec.images.hash))
    if status.drain_hooks and status.drain_hooks.id != spec.draining:
        status = replace(status, drain_hooks=DrainHooks(spec.draining))
    if spec.step is None:
        return status
    if spec.controller and (status.image_list is None or status.image_list.step != spec.step.hash):
        status = replace(status, image_list=ImageList(spec.step.hash))
    said = status.step
    if said and said.hash == spec.step.hash:
        unfinished = status.phase is State.STAGING or any(c.result is Result.DEFERRED for c in said.checks)
        if not unfinished or status.phase is State.BLOCKED:
            return status
    report = StepStatus(spec.step.hash, spec.step.version)
    restarts = needs_restart(host, spec.step, configs, changing)
    if wait := _obstacle(status, spec.step, restarts):
        return replace(status, phase=State.BLOCKED, wait=wait, step=report)
    phase = State.PREPARED if restarts else State.IDLE
    return replace(status, phase=phase, wait=None, step=replace(report, done=not restarts))


def _obstacle(status: HostStatus, step: Step, restarts: bool) -> Wait | None:
    """Return the wait that would block this step, judging by what the host has already reported, or None."""
    able = status.agent.capabilities if status.agent else ()
    if able and (lacking := [need for need in step.needs if need not in able]):
        reason = f"this agent cannot do {', '.join(lacking)}"
        return Wait(Code.UNSUPPORTED, reason, "Upgrade k0s-agent on this host.")
    wait, last = status.wait, status.step
    if not status.version:
        return wait or Wait(Code.K0S_DOWN, status.problem or "k0s is not running", "Start k0s there.")
    if status.phase is not State.BLOCKED or wait is None:
        return None
    if last is None or wait.code == Code.JOURNAL_FAULT:
        return wait
    # A step that changes the config may be the fix for these two checks, so their failures do not count.
    curable = ("config", "arguments") if step.config else ()
    failed = any(each.result is Result.FAIL and each.name not in curable for each in last.checks)
    return wait if failed and restarts and last.version == step.version else None


def has_turn(host: Host) -> bool:
    """Return whether the host is carrying out an order to restart, or has an order that it is ready to begin."""
    order, status = host.spec.order, host.status
    if order.closed or host.spec.step is None:
        return False
    return status.phase in _IN_A_TURN or (status.phase is State.PREPARED and order.id > status.journal)


def switched(host: Host) -> Host:
    """Return the Host as it would be after its turn has succeeded."""
    order, step, was = host.spec.order, host.spec.step, host.status
    assert step is not None
    version = step.version or was.version
    upkeep = was.upkeep and replace(was.upkeep, started=_LATER, certificates_expire=_LATER)
    if upkeep and needs_reboot(host, step):
        upkeep = replace(upkeep, booted=_LATER, reboot_needed="")
    status = replace(
        was,
        phase=State.IDLE,
        wait=None,
        version=version,
        healthy=True,
        problem="",
        step=StepStatus(step.hash, step.version, done=True),
        order=OrderStatus(order.id, Outcome.SUCCEEDED, order.step),
        journal=order.id,
        upkeep=upkeep,
        kept=KeptStatus(was.version) if was.version not in ("", version) else was.kept,
    )
    return replace(host, status=status)


def with_kubelet(node: Node, version: str) -> Node:
    """Return the Node as it would be when it is Ready and runs the kubelet of this k0s version."""
    info = replace(node.status.node_info, kubelet_version=version)
    conditions = tuple(
        replace(each, status="True") if each.type == "Ready" else each for each in node.status.conditions
    )
    return replace(node, status=replace(node.status, node_info=info, conditions=conditions))
