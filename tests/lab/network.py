"""The lab's user namespace, its bridge, and the cgroup that holds every process of the lab."""

import ctypes
import fcntl
import functools
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Sequence
from io import FileIO
from pathlib import Path

from .base import HERE, ID_COUNT, NAME, ROOT_ID, STATE, SYSTEM_PATH, LabError, T, run, together, wait_for

SUBNET = "10.77.0"
BRIDGE = f"{SUBNET}.1"
RELEASE_PORT = 8080
RELEASES = STATE / "releases"
REGISTRY_PORT = 5000
REGISTRY = STATE / "registry"
_HOLDER = STATE / "holder.pid"
_CLONE_NEWNET = 0x40000000
_TUNSETIFF = 0x400454CA
_IFF_TAP, _IFF_NO_PI = 0x2, 0x1000


@functools.cache
def cgroup_mount() -> Path:
    for line in Path("/proc/mounts").read_text().splitlines():
        _, target, kind, *_ = line.split()
        if kind == "cgroup2":
            return Path(target)
    raise LabError("the lab needs a mounted cgroup2 file system")


def cgroup() -> Path:
    return cgroup_mount() / NAME


def in_cgroup(group: Path, *command: object) -> list[str]:
    return ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(group / "cgroup.procs"), *map(str, command)]


def account_memory() -> bool:
    """Let hosts read how much memory they use. Returns False if the machine's cgroup v2 has no such controller."""
    if "memory" not in (cgroup() / "cgroup.controllers").read_text().split():
        return False
    (cgroup() / "cgroup.subtree_control").write_text("+memory")
    return True


def is_populated(group: Path) -> bool:
    try:
        return "populated 1" in (group / "cgroup.events").read_text()
    except FileNotFoundError:
        return False


def remove_cgroup(group: Path) -> None:
    """Kill everything in a cgroup at the same instant, and remove it."""
    if not group.exists():
        return
    (group / "cgroup.kill").write_text("1")
    wait_for(f"the processes in {group} to die", lambda: not is_populated(group), every=0.01)
    for directory, _, _ in os.walk(group, topdown=False):
        os.rmdir(directory)


def detach(command: list[str], log: Path, keep: Sequence[int] = (), **env: str) -> subprocess.Popen[bytes]:
    """Start a process that outlives us, and holds none of our descriptors but those to `keep`."""
    with log.open("ab") as output:
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=keep,
            cwd="/",
            env={"PATH": SYSTEM_PATH, **env},
            start_new_session=True,
            umask=0o022,
        )


def holder() -> int:
    """The process that keeps the user namespace and the bridge's network namespace alive."""
    return int(_HOLDER.read_text())


def beside_bridge(*command: object) -> list[str]:
    """A command with this machine's files and the lab's network. `down` ends it."""
    return in_cgroup(cgroup() / "bridge", "nsenter", f"--net=/proc/{holder()}/ns/net", *command)


def as_lab_root(*command: object) -> list[object]:
    """A command that is root in the lab's user namespace, and nobody on the machine."""
    if Path(f"/proc/{holder()}/uid_map").read_text().split() != ["0", str(ROOT_ID), str(ID_COUNT)]:
        raise LabError("refusing to boot a host: the lab's user namespace does not map root away")
    return ["nsenter", f"--user=/proc/{holder()}/ns/user", "--setuid=0", "--setgid=0", *command]


def ip(*lines: str) -> None:
    run(*beside_bridge("ip", "-batch", "-"), input="\n".join(lines) + "\n")


def start() -> None:
    group = cgroup() / "bridge"
    group.mkdir()
    pid = detach(
        in_cgroup(group, "unshare", "--user", "--net", "sleep", "infinity"), STATE / "bridge.log"
    ).pid

    def unshared() -> bool:
        return Path(f"/proc/{pid}/comm").read_text() == "sleep\n"

    try:
        wait_for("a user namespace", unshared, timeout=10, every=0.005)
    except LabError:
        raise LabError(f"cannot make a user namespace: {(STATE / 'bridge.log').read_text()}") from None
    for name in ("uid_map", "gid_map"):
        Path(f"/proc/{pid}/{name}").write_text(f"0 {ROOT_ID} {ID_COUNT}\n")
    _HOLDER.write_text(str(pid))
    ip(
        "link set lo up",
        # A bridge with no address of its own changes it when a port goes, and hosts lose their gateway.
        "link add br0 address 02:00:00:00:00:01 type bridge",
        f"address add {BRIDGE}/24 dev br0",
        "link set br0 up",
    )
    run(*beside_bridge("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward"))
    server = (sys.executable, "-I", HERE / "server.py")
    detach(beside_bridge(*server, RELEASES, BRIDGE, RELEASE_PORT), STATE / "releases.log")
    detach(beside_bridge(*server, REGISTRY, BRIDGE, REGISTRY_PORT, "registry"), STATE / "registry.log")


def connect(address: str, port: int, timeout: float = 2) -> socket.socket:
    """A TCP connection from the bridge."""
    return _on_bridge(lambda: socket.create_connection((address, port), timeout))


def listen() -> socket.socket:
    return _on_bridge(lambda: socket.create_server((BRIDGE, 0)))


def tap(name: str) -> FileIO:
    """A new link beside the bridge, which lasts while the file is open."""
    device = _on_bridge(lambda: FileIO("/dev/net/tun", "r+"))
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TAP | _IFF_NO_PI))
    return device


def _on_bridge(make: Callable[[], T]) -> T:
    # setns moves only the calling thread, and a socket stays where it was made.
    def there() -> T:
        with open(f"/proc/{holder()}/ns/net") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise LabError(f"cannot enter the lab's network: {os.strerror(ctypes.get_errno())}")
        return make()

    return together([there])[0]
