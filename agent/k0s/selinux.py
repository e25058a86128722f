"""Restores the SELinux labels of the container runtime that k0s unpacks.

Before 1.34.4, k0s unpacks containerd, its shims and runc as new files with their folder's label, whenever its own
binary has changed. containerd then runs outside the SELinux domain that the policy has for container runtimes.
"""

import logging
import os
import signal
from collections.abc import Collection
from pathlib import Path

from agent.api.errors import AgentError
from agent.k0s.install import Install, Process
from agent.k0s.process import child, kill

log = logging.getLogger(__name__)

_RUNTIME_TYPE = "container_runtime_exec_t"
# The label that k0s itself sets from 1.34.4.
_RUNTIME_LABEL = f"system_u:object_r:{_RUNTIME_TYPE}:s0"
_ATTRIBUTE = "security.selinux"
_ENFORCE = Path("/sys/fs/selinux/enforce")


def mislabelled(data_dir: str) -> tuple[str, ...]:
    """The container runtime's executables that lack the runtime's label. Empty unless SELinux is enforcing."""
    if not _ENFORCE.exists() or _ENFORCE.read_text().strip() != "1":
        return ()
    folder = Path(data_dir, "bin")
    files = sorted([*folder.glob("containerd*"), *folder.glob("runc")])
    return tuple(str(path) for path in files if not _is_labelled(path))


class RuntimeLabels:
    """Gives the runtime's files their label back after one start of k0s.

    `unlabelled_before` is what `mislabelled` found before the restart. Those files are left alone.
    """

    def __init__(self, install: Install, unlabelled_before: Collection[str]) -> None:
        self._install, self._unlabelled_before = install, unlabelled_before
        self._containerd = str(Path(install.data_dir, "bin/containerd"))
        # A containerd that started before its file had the label. A process keeps the domain that it started in.
        self._in_wrong_domain: Process | None = None

    def restore(self, k0s: Process) -> str | None:
        """Label the files, and have k0s restart containerd. Returns what is still to happen, or None."""
        if not self._install.runs_containerd or self._containerd in self._unlabelled_before:
            return None
        for path in mislabelled(self._install.data_dir):
            if path not in self._unlabelled_before:
                _label(path)
                if path == self._containerd:
                    self._in_wrong_domain = child(self._install, k0s, "containerd")
        if self._in_wrong_domain is None:
            return None
        if child(self._install, k0s, "containerd") not in (None, self._in_wrong_domain):
            self._in_wrong_domain = None
            return None
        # Until it starts the kubelet, k0s may be importing images, and would exit if containerd did.
        if child(self._install, k0s, "kubelet"):
            kill(self._in_wrong_domain, signal.SIGTERM)
        return "containerd has yet to restart with its SELinux label"


def _label(path: str) -> None:
    try:
        os.setxattr(path, _ATTRIBUTE, _RUNTIME_LABEL.encode())
    except OSError as error:
        raise AgentError(
            f"SELinux enforces, and {path} lost the label {_RUNTIME_TYPE}, which cannot be set again "
            f"({error.strerror}): run `restorecon -R {os.path.dirname(path)}`, or use k0s 1.34.4 or later"
        ) from None
    log.info("gave %s the SELinux label %s again", path, _RUNTIME_TYPE)


def _is_labelled(path: Path) -> bool:
    try:
        return f":{_RUNTIME_TYPE}:".encode() in os.getxattr(path, _ATTRIBUTE)
    except OSError:
        return False
