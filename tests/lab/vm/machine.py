"""A host under QEMU's software emulation, with the same power switch and commands as any other."""

import contextlib
import json
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import network
from ..base import ARCH, HERE, SHARE, SYSTEM_PATH, LabError, wait_for
from ..cache import provide
from ..host import STATUS_SOCKET, Host, Result, own_directory
from ..rootfs import rootfs
from . import disks, kernel

_QEMU = "qemu-system-x86_64"
# Seconds, for a boot or a command.
_TIMEOUT = 600
_KERNEL_FLAGS = (
    # The stand-in runs as real root only where it finds the first.
    *("k0s-agent-lab.vm=1", "console=ttyS0", "quiet", "systemd.show_status=error"),
    # With fixed addresses, QEMU translates a program once and not for each process.
    *("norandmaps", "nokaslr"),
    # These checks and defences take long under emulation, or fail on a busy machine.
    *("mitigations=off", "init_on_alloc=0", "audit=0", "lsm=capability", "cryptomgr.notests"),
    *("no_timer_check", "tsc=reliable", "nowatchdog", "page_alloc.shuffle=0"),
)

# Each would add a process to every boot.
_MASKED = (
    *("getty.target", "dev-hugepages.mount", "dev-mqueue.mount", "sys-kernel-tracing.mount", "tmp.mount"),
    *("sys-kernel-config.mount", "sys-fs-fuse-connections.mount", "proc-sys-fs-binfmt_misc.automount"),
    *("modprobe@.service", "ldconfig.service", "systemd-binfmt.service", "systemd-sysctl.service"),
    *("systemd-journal-catalog-update.service", "systemd-random-seed.service", "systemd-sysusers.service"),
    *("systemd-tmpfiles-setup-dev.service", "systemd-tmpfiles-setup-dev-early.service"),
    *("systemd-remount-fs.service", "systemd-logind.service", "systemd-firstboot.service"),
    *("systemd-journal-flush.service", "systemd-tmpfiles-setup.service", "systemd-tmpfiles-clean.timer"),
    *("systemd-update-done.service", "systemd-user-sessions.service", "run-lock.mount"),
)

_COMMANDS_UNIT = """\
[Unit]
Description=Runs the lab's commands
DefaultDependencies=no

[Service]
ExecStart=/usr/bin/python3 -IS /etc/lab/remote.py serve {address} {bridge}
Environment=PATH={path} HOME=/root LANG=C.UTF-8
"""


@dataclass(frozen=True)
class VirtualMachine(Host):
    @staticmethod
    def gather() -> None:
        """Install and fetch what only a lab with a virtual machine needs."""
        if ARCH != "amd64":
            raise LabError(f"the lab has a virtual machine only on amd64, and this machine is {ARCH}")
        provide({_QEMU: "qemu-system-x86", "mke2fs": "e2fsprogs"})
        kernel.boot_files()

    def disk(self, mount_point: str) -> Path:
        return self.directory / disks.DISKS[mount_point]

    def start(self) -> None:
        self._clear()
        if not self.disk("/").exists():
            self._install()
        self.cgroup.mkdir()
        console = self.directory / "console.log"
        with network.tap(self.name) as tap:
            qemu = network.in_cgroup(
                self.cgroup,
                *("nsenter", f"--net=/proc/{network.holder()}/ns/net"),
                *network.as_lab_root(*self._qemu(tap.fileno())),
            )
            process = network.detach(qemu, console, keep=[tap.fileno()])
        network.ip(
            f"link set {self.name} master br0 up", f"route replace {self.pod_subnet} via {self.address}"
        )

        def has_booted() -> bool:
            if process.poll() is not None:
                raise LabError(f"{self.name} did not boot:\n{console.read_text(errors='replace')}")
            return self.run("true", check=False).returncode == 0

        wait_for("QEMU", lambda: process.poll() is not None or self.is_on, every=0.01)
        wait_for(f"{self.name} to take commands", has_booted, _TIMEOUT, every=1)
        self.run("systemctl", "start", "basic.target")

    def stay_off(self) -> None:
        orders = [
            {"execute": "qmp_capabilities"},
            {"execute": "set-action", "arguments": {"reboot": "shutdown"}},
        ]
        self._require_on()
        with socket.socket(socket.AF_UNIX) as monitor, monitor.makefile("rw") as stream:
            monitor.connect(str(self.directory / "monitor.sock"))
            for order in orders:
                print(json.dumps(order), file=stream, flush=True)
                answer = next(each for each in map(json.loads, stream) if each.keys() & {"return", "error"})
                if "error" in answer:
                    raise LabError(f"QEMU refused {order}: {answer['error']}")

    def command(self, *words: object) -> list[str]:
        self._require_on()
        client = (sys.executable, "-IS", HERE / "vm/remote.py", "run", self.address)
        return network.beside_bridge(*client, "env", *words)

    def run(
        self, *words: object, input: str | None = None, check: bool = True, timeout: float | None = _TIMEOUT
    ) -> Result:
        return super().run(*words, input=input, check=check, timeout=timeout)

    def sync(self) -> None:
        self.run("sync")

    def reach(self, path: str) -> str:
        raise LabError(f"{self.name} is a virtual machine, whose files only its own commands can reach")

    def exists(self, path: str) -> bool:
        return self.run("sh", "-c", '[ -e "$0" ] || [ -L "$0" ]', path, check=False).returncode == 0

    def k0s_status(self, timeout: float = 2) -> dict[str, Any]:
        # The pause keeps a caller that polls from taking the guest's only processor.
        script = '[ -S "$0" ] && curl -fsm "$1" --unix-socket "$0" http://k0s/status || sleep 2'
        with contextlib.suppress(LabError, ValueError):
            return json.loads(self.run("sh", "-c", script, STATUS_SOCKET, 10 * timeout).stdout)
        return {}

    def _install(self) -> None:
        for unit in _MASKED:
            self.link(f"/etc/systemd/system/{unit}", "/dev/null")
        for generator in (rootfs() / "usr/lib/systemd/system-generators").iterdir():
            self.link(f"/etc/systemd/system-generators/{generator.name}", "/dev/null")
        self.write("/etc/lab/remote.py", (HERE / "vm/remote.py").read_text())
        unit = _COMMANDS_UNIT.format(address=self.address, bridge=network.BRIDGE, path=SYSTEM_PATH)
        self.write("/etc/systemd/system/lab-commands.service", unit)
        self.link("/etc/systemd/system/sysinit.target.wants/lab-commands.service", "../lab-commands.service")
        for part in ("root", "data", "upper/var/lib/k0s"):
            own_directory(self.directory / part)
        disks.make(self.directory)

    def _qemu(self, tap: int) -> list[object]:
        files = kernel.boot_files()
        flags = (*_KERNEL_FLAGS, f"address={self.address}", f"gateway={network.BRIDGE}")
        words: list[object] = [
            *(_QEMU, "-nodefaults", "-no-user-config", "-display", "none", "-serial", "stdio"),
            *("-accel", "tcg", "-cpu", "qemu64,+rdrand", "-smp", "1", "-m", "1536"),
            *("-kernel", files / "vmlinuz", "-initrd", files / "initramfs", "-append", " ".join(flags)),
            *("-qmp", f"unix:{self.directory}/monitor.sock,server=on,wait=off"),
            *("-netdev", f"tap,id=lab,fd={tap}"),
            *("-device", f"virtio-net-pci,netdev=lab,mac={self.mac},romfile="),
        ]
        # What the guest has written is in the image, which outlasts QEMU, with no sync on this machine.
        for mount_point in disks.DISKS:
            words += ["-drive", f"file={self.disk(mount_point)},format=raw,if=virtio,cache=unsafe"]
        for tag, path in (("lab", SHARE), ("lab-releases", network.RELEASES)):
            words += ["-virtfs", f"local,path={path},mount_tag={tag},security_model=none,readonly=on"]
        return words
