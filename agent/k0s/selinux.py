"""The SELinux labels of the container runtime that k0s unpacks anew for each release."""

import os
from pathlib import Path

RUNTIME_TYPE = "container_runtime_exec_t"
_ENFORCE = Path("/sys/fs/selinux/enforce")


def mislabelled(data_dir: str) -> tuple[str, ...]:
    """The container runtime's executables that lack the runtime's label. Empty unless SELinux is enforcing."""
    if not _ENFORCE.exists() or _ENFORCE.read_text().strip() != "1":
        return ()
    folder = Path(data_dir, "bin")
    files = sorted([*folder.glob("containerd*"), *folder.glob("runc")])
    return tuple(str(path) for path in files if not _is_labelled(path))


def _is_labelled(path: Path) -> bool:
    try:
        return f":{RUNTIME_TYPE}:".encode() in os.getxattr(path, "security.selinux")
    except OSError:
        return False
