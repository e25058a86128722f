"""The check that a host which is to reboot will come back."""

import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from agent.host.checks.context import Context
from agent.host.checks.verdict import Verdict, combined, failed, passed
from agent.host.observe.clock import booted_at
from agent.k0s.init.boot import enabling, reboot_command, starts_at_boot
from agent.k0s.init.programs import clean_environment
from agent.k0s.install import Install
from agent.runtime import paths

_AGENT = "k0s-agent"
_HOSTNAME = Path("/etc/hostname")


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
    faults += _name_at_boot(install)
    program = reboot_command(settings, install.init)[0]
    if not shutil.which(program, path=clean_environment()["PATH"]):
        faults.append(failed(f"there is no program {program}", f"Set reboot.command in {paths.CONFIG_FILE}."))
    return combined(faults) if faults else passed(f"{install.service} and {_AGENT} start at boot")


def _name_at_boot(install: Install) -> list[Verdict]:
    """Fail if /etc/hostname would give the host another name at the next boot.

    Only a file edited since this boot counts. An older one has been overridden, for example by DHCP.
    """
    if install.role.runs_kubelet and install.kubelet_args.get("--hostname-override"):
        return []
    with suppress(OSError):
        lines = (line.strip().lower() for line in _HOSTNAME.read_text(errors="replace").splitlines())
        name = next((line for line in lines if line and not line.startswith("#")), install.name)
        if name != install.name and _HOSTNAME.stat().st_mtime >= booted_at():
            finding = f"{_HOSTNAME} would bring this host back as {name}, and not as {install.name}"
            return [failed(finding, f"Write {install.name} into {_HOSTNAME}.")]
    return []


def _in_memory(path: Path) -> bool:
    # If two file systems are mounted on one folder, the later one counts.
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    real = path.resolve()
    return next((kinds[each] for each in (real, *real.parents) if each in kinds), "") in ("tmpfs", "ramfs")
