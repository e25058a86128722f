"""Checks that this machine can hold and run the next k0s."""

import math
import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from agent.api.units import some
from agent.host.act import dropins
from agent.host.checks import writable
from agent.host.checks.context import Context
from agent.host.checks.hazards import etcd_versions
from agent.host.checks.verdict import Verdict, combined, failed, passed, warning
from agent.host.observe.health.pods import resident_pods
from agent.k0s import commands
from agent.k0s.hazards import point_of_no_return
from agent.runtime.paths import BACKUPS_DIR

# Required space is rounded up to this size. That leaves a margin, and keeps the finding stable as data grows.
_GRAIN = 128 << 20

# The hostPath types that the kubelet does not create.
_MUST_EXIST: dict[str, Callable[[Path], bool]] = {
    "Directory": Path.is_dir,
    "File": Path.is_file,
    "Socket": Path.is_socket,
    "CharDevice": Path.is_char_device,
    "BlockDevice": Path.is_block_device,
}


def disk(context: Context) -> Verdict:
    verdicts = [*writable.obstacles(context), *_shortages(context)]
    return combined(verdicts) if verdicts else passed("there is room for the next start")


def _shortages(context: Context) -> list[Verdict]:
    by_device: defaultdict[int, list[tuple[Path, str, int]]] = defaultdict(list)
    for folder, purpose, size in _needs(context):
        existing = next(each for each in (folder, *folder.parents) if each.exists())
        by_device[existing.stat().st_dev].append((existing, purpose, size))
    verdicts = []
    for needs in by_device.values():
        folder = needs[0][0]
        wanted = math.ceil((sum(size for _, _, size in needs) + 1) / _GRAIN) * _GRAIN
        if shutil.disk_usage(folder).free < wanted:
            purposes = " and ".join(purpose for _, purpose, _ in needs)
            finding = f"the file system of {folder} has less than the {wanted >> 20} MiB free for {purposes}"
            verdicts.append(failed(finding, f"Make room on the file system of {folder}."))
    return verdicts


def _needs(context: Context) -> list[tuple[Path, str, int]]:
    """Each folder that the step writes to, with the purpose and the approximate number of bytes."""
    binary, data = Path(context.install.binary), Path(context.install.data_dir)
    changes = context.target() != context.running()
    backup = []
    if context.subject.backup or (changes and point_of_no_return(*etcd_versions(context))):
        # k0s writes the etcd snapshot, packs it with the other data, and copies the archive. Its TMPDIR is in
        # the backup folder too.
        size = 3 * (_size(data / "etcd/member/snap") + _size(data / "db")) + 2 * _size(data / "images")
        backup.append((BACKUPS_DIR, "a backup", size))
    if not changes:
        return [(data, "k0s's data", 0), *backup]
    needs = [(data, "the programs that k0s unpacks", _size(data / "bin"))]
    if context.subject.staged is None:
        needs.append((binary.parent, "the new binary", context.running_binary().stat().st_size))
    elif not (binary.exists() and binary.samefile(context.running_binary())):
        # If the installed file is the running one, a hard link saves it for a rollback and takes no space.
        needs.append((binary.parent, "a copy of the old binary", context.running_binary().stat().st_size))
    return needs + backup


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*") if path.is_file())


def sysinfo(context: Context) -> Verdict:
    # Ignore the new k0s's complaints about drop-ins that will be replaced before it starts.
    swaps = dropins.swaps_for(context.install, str(context.running()), str(context.target()))
    replaced = tuple(f"Containerd config snippet: {Path(swap.path).name}:" for swap in swaps)
    said = commands.sysinfo(context.next_binary(), context.install)
    rejections = [line for line in said if not line.startswith(replaced)]
    if not rejections:
        return passed(f"{context.target()} accepts this host")
    finding = f"{context.target()} rejects this host: {'; '.join(rejections)}"
    if context.ignores_preflight():
        return warning(finding, "It starts all the same, as it has --ignore-pre-flight-checks.")
    return failed(finding, "Fix these, or k0s will not start. `k0s sysinfo` shows the whole report.")


def host_paths(context: Context) -> Verdict:
    missing = {
        f"DaemonSet {pod.daemon_set} needs the {mount.type} {mount.path}"
        for pod in resident_pods(context.client(), context.install.name)
        for volume in pod.spec.volumes
        if pod.daemon_set and (mount := volume.host_path) and mount.type in _MUST_EXIST
        if not _MUST_EXIST[mount.type](Path(mount.path))
    }
    if missing:
        return warning(
            f"{some(sorted(missing), most=50)}, which this host lacks",
            "Their pods cannot start here. An Upgrade's spec.directories makes a directory on every host.",
        )
    return passed("every hostPath that a DaemonSet needs here exists")
