"""`install`, `start` and `stop`, for systemd and OpenRC."""

import os
import subprocess
from pathlib import Path

from .common import Failure, require_lab_host, write
from .flags import Flags
from .release import FIXED, since

_DESCRIPTION = "k0s - Zero Friction Kubernetes"
_PATH_FLAGS = ("config", "data-dir", "kubelet-root-dir", "token-file")


def _systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def _file(service: str) -> Path:
    return Path(f"/etc/systemd/system/{service}.service" if _systemd() else f"/etc/init.d/{service}")


def _run(*command: str) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise Failure(f"{' '.join(command)}: exit status {done.returncode}: {done.stderr.strip()}")


def _unit(binary: str, args: list[str], env: list[str]) -> str:
    words = [word.replace(" ", r"\x20") for word in (binary, *args)]
    environment = "".join(f'\nEnvironment="{pair}"' for pair in env)
    return f"""[Unit]
Description={_DESCRIPTION}
Documentation=https://docs.k0sproject.io
ConditionFileIsExecutable={words[0]}

After=network-online.target\x20
Wants=network-online.target\x20

[Service]
StartLimitInterval=5
StartLimitBurst=10
ExecStart={" ".join(words)}{environment}

RestartSec={10 if FIXED else 120}
Delegate=yes
KillMode=process
LimitCORE=infinity
TasksMax=infinity
TimeoutStartSec=0
LimitNOFILE=999999
Restart=always

[Install]
WantedBy=multi-user.target
"""


def _script(binary: str, args: list[str], env: list[str]) -> str:
    exports = "".join(f"export {pair}\n" for pair in env)
    quoted = "".join(f"'{word}' " for word in args)
    patience = "retry=90\n" if since("1.33.12", "1.34.8", "1.35.5") else ""
    return f"""#!/sbin/openrc-run
{exports}supervisor=supervise-daemon
description="{_DESCRIPTION}"
command={binary}
command_args="{quoted}"
name=$(basename $(readlink -f $command))
supervise_daemon_args="--stdout /var/log/${{name}}.log --stderr /var/log/${{name}}.err"
{patience}
: "${{rc_ulimit=-n 1048576 -u unlimited}}"
depend() {{
\tneed cgroups
\tneed net
\tuse dns
\tafter firewall
}}
"""


def _install(role: str, flags: Flags) -> None:
    require_lab_host()
    args = [role]
    for name, value in sorted(flags.given.items()):
        if name in ("env", "force"):
            continue
        if name in _PATH_FLAGS:
            value = os.path.abspath(value)
        elif isinstance(value, bool):
            value = str(value).lower()
        elif isinstance(value, list):
            value = ",".join(value)
        args.append(f"--{name}={value}")

    service = f"k0s{role}"
    path = _file(service)
    if path.exists() and not flags["force"]:
        raise Failure(f"failed to install k0s service: Init already exists: {path}")
    binary = os.readlink("/proc/self/exe")
    if _systemd():
        write(path, _unit(binary, args, flags["env"]))
        # `enable` also reloads the units.
        _run("systemctl", "enable", path.name)
    else:
        write(path, _script(binary, args, flags["env"]), 0o755)
        _run("rc-update", "add", service, "default")


def install_controller(flags: Flags) -> None:
    from . import config
    from .layout import Layout

    config.load(Layout(flags).config, flags["single"])
    _install("controller", flags)


def install_worker(flags: Flags) -> None:
    _install("worker", flags)


def _control(verb: str, refusal: str) -> None:
    require_lab_host()
    service = next((name for name in ("k0scontroller", "k0sworker") if _file(name).exists()), None)
    if not service:
        raise Failure("k0s has not been installed as a service")
    if _systemd():
        state = subprocess.run(["systemctl", "is-active", service], capture_output=True, text=True)
        running = state.stdout.strip() in ("active", "activating")
    else:
        running = subprocess.run(["rc-service", service, "status"], capture_output=True).returncode == 0
    if running == (verb == "start"):
        raise Failure(refusal)
    _run(*(("systemctl", verb, service) if _systemd() else ("rc-service", service, verb)))


def start(_: Flags) -> None:
    _control("start", "already running")


def stop(_: Flags) -> None:
    _control("stop", "already stopped")
