"""Which hosts Cluster API has permitted to restart, and which Machines must meanwhile be exempt from remediation."""

from agent.clusterapi.objects import Group, Machine
from agent.clusterapi.versions import agree, k0s_version
from agent.clusterapi.view import View
from agent.rollout.cluster.snapshot import Member


def may_restart(view: View, group: Group, version: str) -> tuple[str, ...]:
    """Return the hosts of the group that may restart, for the Upgrade's `spec.restartOnly`.

    A Machine that was reported done keeps its permission, so that a retry upgrades its host again if that
    host was rolled back.
    """

    def has_leave(machine: Machine) -> bool:
        if machine.asked:
            return view.wanted(machine) and agree(machine.spec.version, version)
        return str(k0s_version(machine.spec.version)) == version

    machines = [each for each in view.machines_of(group) if not view.paused(each)]
    chosen = [each for each in machines if has_leave(each)]
    run = view.upgrade.status.run if view.upgrade else None
    # If the run passes through intermediate releases, every controller must reach one before any moves to the
    # next. So the requested Machine cannot be updated alone.
    if run and run.path and run.version == version and any(each.asked for each in chosen):
        chosen = machines
    return tuple(sorted({host.name for host in map(view.host_of, chosen) if host}))


def in_turn(host: Member) -> bool:
    return host.status.phase.in_flight or not host.host.spec.order.closed


def due(view: View) -> set[str]:
    """Return the hosts that the run is restarting, or may restart without another write from the extension."""
    turning = {name for name in view.named if name in view.members and in_turn(view.members[name])}
    if not (view.upgrade and view.unfinished):
        return turning
    status = view.upgrade.status
    if view.phase is None:
        there = {name for name, host in view.members.items() if host.status.version == view.target}
        return turning | (set(view.allowed) - there)
    going = status.run.hosts if status.run and status.run.rollback else view.allowed
    return turning | set(going).intersection(status.behind)


def exempt(view: View) -> set[str]:
    """Return the Machines that no MachineHealthCheck may replace now.

    A Machine whose update is pending stays exempt after the run halts, since its replacement would start on
    the release that failed.
    """
    moving, allowed = due(view), set(view.allowed)
    hosts = ((machine, view.host_of(machine)) for machine in view.machines)
    return {
        machine.name
        for machine, host in hosts
        if host and (host.name in moving or (machine.asked and host.name in allowed))
    }
