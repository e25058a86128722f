"""What is done on one host, by way of host.sh, and what that script reports."""

import re
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import msgspec

from agent.api.errors import AgentError
from agent.api.host import Role, State
from agent.api.meta import Data
from agent.cli.install import ssh
from agent.cli.install.packages import Format, Package, Platform

_AS_ROOT = """\
[ "$(id -u)" != 0 ] || exec "$@"
for tool in sudo doas; do
    if "$tool" -n true </dev/null >/dev/null 2>&1; then exec "$tool" -n -- "$@"; fi
done
echo "k0s-agent: error=$(id -un) is not root, and can use neither sudo nor doas without a password"
"""
_LOOK_TIMEOUT = 120
_WORK_TIMEOUT = 1800


class Status(Data):
    """The part of `agentctl status -o json` that is read here. Every release of the agent prints it."""

    daemon: str | None = None
    daemon_problem: str | None = None
    daemon_remedy: str | None = None
    agent_version: str | None = None
    role: str | None = None
    phase: str | None = None
    api: str | None = None

    @property
    def is_controller(self) -> bool:
        return bool(self.role) and self.role != Role.WORKER


@dataclass(frozen=True)
class HostFindings:
    system: Platform
    has_init: bool
    # Whether the agent is installed, but from none of the packages.
    installed_otherwise: bool
    # Whether dpkg failed or was cut short, and so would fail at its next run too.
    half_installed: bool
    enabled: bool
    # The version of the agent's files. The daemon's own is in the status.
    version: str | None
    status: Status
    # Changes whenever the daemon starts.
    started: str | None
    slot: str | None
    # The names of the files that have been sent, which are their checksums.
    inbox: str
    # Whether another package manager kept the package from being installed.
    locked: bool

    def runs(self, version: str) -> bool:
        """Whether the agent is up, and both the daemon and the installed files have this version."""
        return self.status.daemon == "up" and self.status.agent_version == self.version == version

    @property
    def turn(self) -> str | None:
        """The evidence that an upgrade is draining or restarting this host now, or None if there is none."""
        if self.status.phase in {state.value for state in State if state.in_flight}:
            return self.status.phase
        return self.slot


def look(target: ssh.SshTarget) -> HostFindings:
    return _run(target, "look", timeout=_LOOK_TIMEOUT)


def send(target: ssh.SshTarget, package: Package) -> HostFindings:
    return _run(target, "receive", package.sha256, stdin=package.path)


def install(target: ssh.SshTarget, package: Package) -> HostFindings:
    """Install a package that has been sent."""
    return _run(target, "install", package.sha256, package.format)


def _run(
    target: ssh.SshTarget, *words: str, timeout: float = _WORK_TIMEOUT, stdin: Path | None = None
) -> HostFindings:
    """Run host.sh as root on the host with these arguments, and return the facts that it prints."""
    script = (files(__package__) / "host.sh").read_text()
    command = ["sh", "-c", _AS_ROOT, "sh", "sh", "-c", script, "sh", *words]
    return parse_facts(ssh.run(target, command, timeout, stdin))


def parse_facts(output: str) -> HostFindings:
    """Parse the `k0s-agent: KEY=VALUE` lines that host.sh prints, and raise any error that they report."""
    found = dict(re.findall(r"k0s-agent: (\w+)=(.+)", output))
    if "error" in found:
        raise AgentError(found["error"])
    if "end" not in found:
        raise AgentError(f"the login gave no Linux shell, and printed {output.strip()[:200]!r}")
    try:
        status = msgspec.json.decode(found.get("status", "{}"), type=Status)
    except msgspec.DecodeError:
        # An agent that is too broken to report can still be replaced.
        status = Status()
    installed = found.get("installed")
    return HostFindings(
        system=Platform(
            distributions=found.get("distributions", "").split(),
            machine=found.get("machine", "unknown"),
            glibc=found.get("glibc"),
            writable_usr="writableUsr" in found,
            installed=next((each for each in Format if each == installed), None),
        ),
        has_init="init" in found,
        installed_otherwise=installed == "other",
        half_installed=found.get("dpkg") in ("half-installed", "unpacked", "half-configured"),
        enabled="enabled" in found,
        version=found.get("version"),
        status=status,
        started=found.get("started"),
        slot=found.get("slot"),
        inbox=found.get("inbox", ""),
        locked="locked" in found,
    )
