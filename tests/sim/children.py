"""What each task of a simulated agent's children comes to."""

import hashlib

from agent.api.errors import AgentError, BadInput
from agent.api.host import DirectoryStatus, Finding, ImageStatus, Result, SystemImages
from agent.host.state import tasks
from agent.host.state.journal import Before
from agent.host.state.tasks import Preflight, RollbackPlan
from agent.host.state.values import Baseline, Kept, Staged, StagedBundle
from agent.k0s.install import Components
from tests.sim.computer import older

_FULL = Finding("disk", Result.FAIL, "it is full", "Free some space.")
_DEFERRED = Finding("worker-config", Result.DEFERRED, "no controller has written it")


def result_of(machine, task):
    """None for as long as it hangs."""
    cluster = machine.cluster
    match task:
        case tasks.Stage():
            return _download(machine, task.version)
        case tasks.StageKept() if all(each.version != task.version for each in machine.all_kept):
            return BadInput(f"{task.version} is a downgrade, and this host has not kept that binary")
        case tasks.StageKept():
            return _staged(machine, task.version)
        case tasks.FetchBundle():
            return StagedBundle("/k0s/images/bundle", task.source.sha256, 1, {})
        case tasks.ImportBundles():
            return True
        case tasks.ListImages():
            return SystemImages()
        case tasks.GetImages():
            return ImageStatus(task.wanted.hash)
        case tasks.CreateDirectories() if machine.lacks_directories:
            return DirectoryStatus(
                task.wanted.upgrade, task.wanted.hash, False, "ca.crt is missing", "Put it there."
            )
        case tasks.CreateDirectories():
            return DirectoryStatus(task.wanted.upgrade, task.wanted.hash, True)
        case tasks.Check():
            return Preflight((_FULL,) * machine.blocked + (_DEFERRED,) * machine.defers)
        case tasks.LastCheck():
            return _last_check(machine)
        case tasks.Hooks():
            ending = machine.drain_hooks if task.point == "before-drain" else machine.switch_hooks
            return {"pass": task.point, "fail": AgentError("a hook failed with exit status 1")}.get(ending)
        case tasks.TakeBackup():
            cluster.back_up()
            return "/backups/before"
        case tasks.RestoreBackup():
            cluster.restore(machine)
            return "/k0s/etcd.replaced"
        case tasks.Reboot():
            return _reboot(machine)
        case tasks.PlanRollback():
            return _way_back(machine, task.last_good)
    raise NotImplementedError(f"the simulation knows no {task}")


def _reboot(machine):
    if machine.inhibited:
        return AgentError("`systemctl reboot` failed")
    if not machine.rebooting:
        machine.cluster.promises.rebooting(machine)
    machine.rebooting = "asked"
    return "systemctl reboot"


def _download(machine, version):
    if machine.staging_fault:
        return BadInput(machine.staging_fault)
    if machine.download_hangs and version not in machine.staged:
        return None
    machine.staged |= {version}
    machine.cluster.promises.staged(machine)
    return _staged(machine, version)


def _components(machine, version):
    return Components(version, version.partition("+")[0], machine.etcd_of(version))


def _staged(machine, version):
    sha256 = machine.other_digest or hashlib.sha256(version.encode()).hexdigest()
    return Staged(f"/bin/.k0s-agent/{version}", sha256, 1, _components(machine, version))


def _before(machine, version, **more):
    return Before(
        _components(machine, version), machine.process, Kept("", "/bin/k0s.old"), Baseline(), **more
    )


def _last_check(machine):
    fit = machine.healthy or (machine.process and machine.journal.attempt.step.repair)
    if machine.blocked or machine.fails_last_check or not fit:
        return AgentError("the last preflight failed")
    if machine.new[0] != machine.version:
        machine.keep(machine.journal.attempt.last_good)
    migrates = machine.migrates(machine.version, machine.new[0])
    return _before(machine, machine.version, migrates=migrates, etcd_peers=machine.cluster.etcd_members)


def _way_back(machine, named_by_cluster):
    present, good = _staged(machine, machine.files[0]), named_by_cluster or machine.last_good
    if good and not older(good, machine.files[0]):
        return RollbackPlan(machine.install, present, None)
    # A controller that is two minors ahead of its last good version goes back to its stop first.
    direct = (each for each in machine.all_kept if each.version == good and not each.danger)
    kept = next(direct, next(iter(machine.all_kept), None))
    if kept is None or kept.danger:
        return AgentError(kept.danger if kept else "this host has kept no older binary")
    return RollbackPlan(machine.install, present, _before(machine, kept.version))
