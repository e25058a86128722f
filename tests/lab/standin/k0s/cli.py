"""The commands. Each imports only its own module, as nothing in the zip is compiled ahead."""

import importlib
import os
import sys

from . import common
from .common import Failure
from .flags import CONFIG, CONTROLLER, WORKER, Flags
from .release import since

# Before 1.36 `install` does not take this flag, so a service gets it only by being edited.
_START = {"ignore-pre-flight-checks": False}
_INSTALL = {"env": [], "force": False, **(_START if since("1.36") else {})}
_SYSINFO = {"controller": True, "worker": True, **({"output": "text"} if since("1.32") else {})}

COMMANDS = {
    "airgap list-images": ("images.list_command", CONFIG | {"all": False}),
    "api": ("joinapi.serve", {}),
    "backup": ("backup.backup", {"save-path": ""}),
    "config create": ("config.create", {}),
    "config validate": ("config.validate_command", CONFIG),
    "controller": ("controller.run", CONTROLLER | _START),
    "etcd member-list": ("etcd.member_list", {}),
    "install controller": ("service.install_controller", CONTROLLER | _INSTALL),
    "install worker": ("service.install_worker", WORKER | _INSTALL),
    "kubeconfig admin": ("admin.kubeconfig", CONFIG),
    "restore": ("backup.restore", {"config-out": ""}),
    "start": ("service.start", {}),
    "status": ("status.show", {"out": ""}),
    "stop": ("service.stop", {}),
    "sysinfo": ("sysinfo.show", _SYSINFO),
    "token create": ("tokens.create_command", CONFIG | {"role": "worker", "expiry": "0s", "wait": False}),
    "worker": ("worker.run", WORKER | _START),
}


def _dispatch(argv: list[str]) -> int:
    if argv[:1] in (["kubectl"], ["kc"]):
        return importlib.import_module("k0s.admin").kubectl(argv[1:])
    if argv[:1] == ["ctr"]:
        return importlib.import_module("k0s.bundles").ctr(argv[1:])
    if not argv or {"help", "--help", "-h"} & set(argv):
        print(
            "The lab's stand-in for k0s. Commands:",
            *sorted([*COMMANDS, "ctr", "kubectl", "version"]),
            sep="\n  ",
        )
        return 0
    for name, (target, known) in COMMANDS.items():
        words = name.split()
        if argv[: len(words)] == words:
            flags = Flags(argv[len(words) :], known)
            if flags["debug"]:
                common.debug.set()
            module, function = target.split(".")
            getattr(importlib.import_module(f"k0s.{module}"), function)(flags)
            return 0
    raise Failure(f'unknown command "{" ".join(argv[:2])}" for "k0s"')


def main() -> None:
    try:
        code = _dispatch(sys.argv[1:])
    except common.Stopped:
        code = 0
    except (Failure, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        code = 1
    # Threads may still be blocked in watches, and output is unbuffered: nothing needs finalising.
    os._exit(code)
