"""`k0s-agent install`: writes the service file for this host's init system, and starts the service."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import agent
from agent.api.errors import AgentError, BadInput
from agent.runtime.files import write_durably

ROOT = Path("/")
# The executable's path in the shipped service files. `install` replaces it with the actual path.
_PACKAGED_PATH = "/usr/bin/k0s-agent"
_PATIENCE = 120


@dataclass(frozen=True)
class Init:
    # A directory that exists while this init system is running.
    sign: str
    shipped: str
    installed: str
    # The paths at which an OS package may have installed the service file.
    packaged: tuple[str, ...]
    # The symlink that starts the service at boot.
    enabled: str
    mode: int
    reload: str
    enable: str
    restart: str
    stop: str
    log: str


INITS = {
    "systemd": Init(
        sign="run/systemd/system",
        shipped="systemd/k0s-agent.service",
        installed="etc/systemd/system/k0s-agent.service",
        packaged=("usr/lib/systemd/system/k0s-agent.service", "lib/systemd/system/k0s-agent.service"),
        enabled="etc/systemd/system/multi-user.target.wants/k0s-agent.service",
        mode=0o644,
        reload="systemctl daemon-reload",
        enable="systemctl enable k0s-agent",
        restart="systemctl restart k0s-agent",
        stop="systemctl stop k0s-agent",
        log="journalctl -u k0s-agent",
    ),
    "openrc": Init(
        sign="run/openrc",
        shipped="openrc/k0s-agent",
        installed="etc/init.d/k0s-agent",
        packaged=(),
        enabled="etc/runlevels/default/k0s-agent",
        mode=0o755,
        reload="",
        enable="rc-update add k0s-agent default",
        restart="rc-service k0s-agent restart",
        stop="rc-service k0s-agent stop",
        log="tail /var/log/k0s-agent/agent.log",
    ),
}


def running_init_name() -> str:
    return next((name for name, init in INITS.items() if (ROOT / init.sign).is_dir()), "")


def running_init() -> Init | None:
    return INITS.get(running_init_name())


def has_service(init: Init) -> bool:
    return any((ROOT / path).exists() for path in (init.installed, *init.packaged))


def is_installed() -> bool:
    return any(map(has_service, INITS.values()))


def install(root: Path | None, init_name: str | None) -> str:
    """Write the service file, and return a message that says what was done.

    The service is also enabled and restarted, unless `root` is given.
    """
    init = INITS[init_name] if init_name else running_init()
    if init is None:
        raise AgentError(
            "neither systemd nor OpenRC runs here",
            "To write the service file into an image, give --root DIR and --init.",
        )
    if root is not None and not root.is_dir():
        raise BadInput(f"--root {root} is not a directory")
    text = _shipped(init.shipped).replace(_PACKAGED_PATH, _this_executable())
    path = (root or ROOT) / init.installed
    path.parent.mkdir(parents=True, exist_ok=True)
    write_durably(path, text.encode(), mode=init.mode)
    if root is not None:
        return f"Wrote {path}."
    for command in filter(None, (init.reload, init.enable, init.restart)):
        run(command, init)
    return f"Wrote {path}; k0s-agent is enabled and started. See `agentctl status`."


def _shipped(name: str) -> str:
    package = Path(agent.__file__).parent
    in_wheel = package / "data" / name
    return (in_wheel if in_wheel.exists() else package.parent / name).read_text()


def _this_executable() -> str:
    found = shutil.which(sys.argv[0])
    if found is None:
        raise AgentError(f"{sys.argv[0]} is not an executable", "Run the installed `k0s-agent` command.")
    path = os.path.realpath(found)
    # systemd expands % and $, and OpenRC passes its command through `eval`.
    if not re.fullmatch(r"[\w@+.,:=~/-]+", path):
        raise BadInput(
            f"a service file cannot safely name {path!r}",
            "Install k0s-agent under a path with no spaces or shell characters.",
        )
    return path


def run(command: str, init: Init) -> None:
    try:
        # Output is not captured: a supervisor that inherited a pipe and kept it open would block this call.
        subprocess.run(command.split(), stdin=subprocess.DEVNULL, check=True, timeout=_PATIENCE)
    except subprocess.CalledProcessError as error:
        raise AgentError(f"`{command}` exited with {error.returncode}", f"See `{init.log}`.") from error
    except subprocess.TimeoutExpired as error:
        raise AgentError(f"`{command}` did not end in {_PATIENCE}s", f"See `{init.log}`.") from error
