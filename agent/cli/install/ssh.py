"""Where a host is, and the ssh command that reaches it."""

import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from agent.api.errors import AgentError, BadInput

Option = tuple[str, str]

# ssh keeps the first value that it gets for an option, so neither a k0sctl file nor an ssh config can change these.
_FORCED = (
    ("StrictHostKeyChecking", "yes"),
    ("NoHostAuthenticationForLocalhost", "no"),
    # Many hosts are asked at once, so none may ask for a password.
    ("BatchMode", "yes"),
    # A terminal would garble the package, and a shared connection that stayed open would keep our pipes open.
    ("RequestTTY", "no"),
    ("ControlMaster", "no"),
    ("RemoteCommand", "none"),
    ("ClearAllForwardings", "yes"),
    # A quieter ssh does not say why it failed.
    ("LogLevel", "INFO"),
)
_DEFAULTS = (("ConnectTimeout", "20"), ("ServerAliveInterval", "15"))
_SSH_FAILED = 255

# An ssh config may hand the address and the user to a shell, as %h and %r of a ProxyCommand.
_ADDRESS = re.compile(r"\w[\w.-]*|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*(%[\w.-]+)?", re.ASCII)
_USER = re.compile(r"\w[\w.@+\\-]*")
# ssh has no way to escape these in a path that all its versions understand.
_SPECIAL_IN_PATH = re.compile(r'["\\]|\$\{')
_LOGIN = re.compile(r"(?:(?P<user>.*)@)?(?:(?P<address>\[.*\]|[^:]*):(?P<port>[0-9]{1,5})|(?P<bare>.*))")


class NoAnswer(AgentError):
    """The host gave no answer, as during a reboot."""


@dataclass(frozen=True)
class SshTarget:
    """How to log in to a host. A field that is None is left to the operator's ssh config."""

    # None is this machine, which needs no ssh.
    address: str | None
    user: str | None = None
    port: int | None = None
    key: Path | None = None
    config: Path | None = None
    options: tuple[Option, ...] = ()
    bastion: "SshTarget | None" = None

    def __post_init__(self) -> None:
        if self.address is not None and not _ADDRESS.fullmatch(self.address):
            raise BadInput(f"{self.address!r} is not a host name or an IP address")
        if self.user is not None and not _USER.fullmatch(self.user):
            raise BadInput(f"{self.user!r} is not a user name")
        if self.port is not None and not 0 < self.port < 1 << 16:
            raise BadInput(f"the port of {self.address} must be from 1 to 65535")
        for name, value in self._options():
            if not (name.isalnum() and value.isprintable()):
                raise BadInput(f"{name!r} with the value {value!r} is not an option of ssh")

    @property
    def name(self) -> str:
        if self.address is None:
            return "localhost"
        if self.port in (None, 22):
            return self.address
        return f"[{self.address}]:{self.port}" if ":" in self.address else f"{self.address}:{self.port}"

    def command(self, *words: str) -> list[str]:
        """The command that runs these words on the host."""
        if self.address is None:
            return list(words)
        return [*self._ssh(_FORCED, _DEFAULTS), "--", self.address, shlex.join(words)]

    def login(self) -> str:
        """A shell command with which a person can log in, and is asked about an unknown host key."""
        return shlex.join([*self._ssh((("StrictHostKeyChecking", "ask"),), ()), self.address or ""])

    def _options(self) -> list[Option]:
        key = [("IdentityFile", path_option(self.key))] if self.key else []
        return [*key, *self.options]

    def _ssh(self, first: tuple[Option, ...], last: tuple[Option, ...]) -> list[str]:
        """Return the ssh command without its destination. ssh keeps the first value of an option, so `first` overrides
        the host's own options, and `last` gives defaults.
        """
        words = ["ssh"]
        for flag, value in (("-F", self.config), ("-l", self.user), ("-p", self.port)):
            if value is not None:
                words += [flag, str(value)]
        proxy = []
        if self.bastion:
            # ProxyJump would give the bastion neither its own key nor the forced options.
            jump = shlex.join(self.bastion._ssh(first, last)).replace("%", "%%")
            address = str(self.bastion.address).replace("%", "%%")
            proxy = [("ProxyCommand", f"{jump} -W '[%h]:%p' -- {address}")]
        return words + [f"-o{name}={value}" for name, value in (*first, *proxy, *self._options(), *last)]


def path_option(path: Path) -> str:
    """Write a path as the value of an ssh option, in which spaces and % have a meaning."""
    if _SPECIAL_IN_PATH.search(str(path)):
        raise BadInput(f"ssh cannot be given the path {str(path)!r}", "Rename it, or link to it.")
    return '"' + str(path).replace("%", "%%") + '"'


def known_hosts_options() -> tuple[Option, ...]:
    """The file of host keys that SSH_KNOWN_HOSTS names, as for k0sctl."""
    path = os.environ.get("SSH_KNOWN_HOSTS")
    # To k0sctl, an empty value or /dev/null means that no key is checked. Here the usual files then apply.
    return (("UserKnownHostsFile", path_option(Path(path))),) if path and path != os.devnull else ()


def parse_login(text: str) -> SshTarget:
    """Parse `[USER@]HOST[:PORT]`."""
    found = _LOGIN.fullmatch(text)
    if found is None:
        raise BadInput(f"{text!r} is not of the form USER@HOST")
    return SshTarget(
        address=(found["address"] or found["bare"] or "").strip("[]"),
        user=found["user"],
        port=int(found["port"]) if found["port"] else None,
        options=known_hosts_options(),
    )


def run(target: SshTarget, words: list[str], timeout: float, stdin: Path | None = None) -> str:
    """Run a command on the host, and return its output."""
    with open(stdin or os.devnull, "rb") as source:
        try:
            done = subprocess.run(
                target.command(*words),
                stdin=source,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=timeout,
                # ssh runs a ProxyCommand with $SHELL, and ours is quoted for sh.
                env=os.environ | {"SHELL": "/bin/sh"},
                # Ctrl-C must not cut an installation short.
                start_new_session=True,
            )
        except FileNotFoundError:
            raise AgentError("this machine has no `ssh` command", "Install OpenSSH's client.") from None
        except subprocess.TimeoutExpired:
            raise NoAnswer(f"no answer came in {timeout:g}s") from None
    if done.returncode == _SSH_FAILED:
        raise _ssh_failure(target, done.stderr)
    if done.returncode:
        raise AgentError(_last_lines(done.stderr) or f"a command exited with {done.returncode}")
    return done.stdout


def _ssh_failure(target: SshTarget, stderr: str) -> AgentError:
    """Explain why ssh failed. Only a failure that is not about a host key or the login counts as Unreachable."""
    if changed := re.search(r"[Hh]ost key for (\S+) has changed", stderr):
        return AgentError(
            f"the host key of {changed[1]} is not the one that is known for it",
            "Find out why before you trust the new key.",
        )
    if unknown := re.search(r"host key is known for (\S+)", stderr):
        return AgentError(
            f"the host key of {unknown[1]} is not known",
            f"Add it to known_hosts, or log in once and compare its fingerprint: `{target.login()}`",
        )
    if re.search(r"Permission denied|authentication failures", stderr):
        return AgentError(_last_lines(stderr), "A key that has a passphrase must be in ssh-agent.")
    return NoAnswer(f"ssh failed: {_last_lines(stderr) or 'it gave no reason'}")


def _last_lines(text: str) -> str:
    return "; ".join(line.strip()[:300] for line in text.strip().splitlines()[-3:] if line.strip())
