"""The check that a host which is to reboot will come back."""

import shutil
from pathlib import Path

import psutil

from agent import paths
from agent.host.checks.context import Context
from agent.host.checks.verdict import Verdict, combined, failed, passed
from agent.host.init.boot import enabling, reboot_command, starts_at_boot
from agent.host.init.programs import clean_environment

_AGENT = "k0s-agent"


def boot(context: Context) -> Verdict | None:
    install, settings = context.install, context.subject.reboot
    if settings is None:
        return None
    faults = [
        failed(f"{service} would not start at boot", f"Run `{enabling(install.init, service)}`.")
        for service in (install.service, _AGENT)
        if not starts_at_boot(install.init, service)
    ]
    faults += [
        failed(f"{path} is kept in memory, and a reboot would lose it", "Move it to a disk.")
        for path in (Path(install.binary), Path(install.data_dir), paths.STATE_DIR)
        if _in_memory(path)
    ]
    program = reboot_command(settings, install.init)[0]
    if not shutil.which(program, path=clean_environment()["PATH"]):
        faults.append(failed(f"there is no program {program}", f"Set reboot.command in {paths.CONFIG_FILE}."))
    return combined(faults) if faults else passed(f"{install.service} and {_AGENT} start at boot")


def _in_memory(path: Path) -> bool:
    # Of two mounts on one folder, the later counts.
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    real = path.resolve()
    return next((kinds[each] for each in (real, *real.parents) if each in kinds), "") in ("tmpfs", "ramfs")
