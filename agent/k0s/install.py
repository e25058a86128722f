"""Describes how k0s is installed on a host: the command that its next start will run, and where its files are."""

import os
from pathlib import Path

from agent.api.errors import AgentError
from agent.api.host import Role
from agent.api.masking import MASK
from agent.api.meta import Data
from agent.k0s import computed
from agent.k0s.flags import DEFAULT_CONFIG, Flags, masked, parse_flags
from agent.k0s.init.launch import Launch
from agent.k0s.init.tree import Tree
from agent.k0s.service import command_of, find_k0s_service


class Install(Data, frozen=True):
    init: str
    service: str
    role: Role
    binary: str
    # The arguments as written, without the binary. They may hold a join token, so display only `shown_args`.
    args: tuple[str, ...]
    data_dir: str
    # None on a worker.
    config_file: str | None
    hostname: str
    # None on a controller without a worker, and for a copied file tree that has no hostname.
    node_name: str | None
    # Only two variables are recorded: AUTOPILOT_HOSTNAME, and K0S_TOKEN with its value masked.
    env: dict[str, str] = {}
    warnings: tuple[str, ...] = ()
    # The service's working directory, against which relative paths are resolved.
    directory: str = "/"
    # If k0s does not run as root, this is under the data directory.
    run_directory: str = "/run/k0s"
    # Set only if the service computes its command at run time: the SHA-256 of each of the service's files, by
    # path. In that case `args` are the arguments that k0s last ran with.
    computed_by: dict[str, str] = {}

    def __repr__(self) -> str:
        return f"Install({self.init} {self.service}: {self.binary} {' '.join(self.shown_args)})"

    def flag(self, name: str) -> str | None:
        """Return a flag's value, or None if unset. A boolean is "true" or "false"; a list is joined with commas."""
        return parse_flags(self.args).values.get(name.lstrip("-"))

    @property
    def shown_args(self) -> tuple[str, ...]:
        return masked(self.args)

    @property
    def name(self) -> str:
        """The name of this machine's Host object."""
        return self.node_name or self.hostname.lower()

    @property
    def profile(self) -> str:
        return self.flag("profile") or "default"

    @property
    def dynamic_config(self) -> bool:
        return self.flag("enable-dynamic-config") == "true"

    @property
    def kubelet_args(self) -> dict[str, str]:
        return parse_flags(self.args).kubelet_args

    @property
    def disabled_components(self) -> set[str]:
        return set((self.flag("disable-components") or "").split(","))

    @property
    def runs_containerd(self) -> bool:
        return self.role.runs_kubelet and not self.flag("cri-socket")

    @property
    def run_dir(self) -> Path:
        return Path(self.run_directory)

    @property
    def status_socket(self) -> Path:
        return self._path(self.flag("status-socket")) or self.run_dir / "status.sock"

    @property
    def token_file(self) -> Path | None:
        return self._path(self.flag("token-file"))

    @property
    def kubelet_root(self) -> Path:
        given = self.kubelet_args.get("--root-dir") or self.flag("kubelet-root-dir")
        return self._path(given) or Path(self.data_dir, "kubelet")

    @property
    def kubelet_kubeconfig(self) -> Path:
        return Path(self.data_dir, "kubelet.conf")

    @property
    def admin_kubeconfig(self) -> Path:
        return Path(self.data_dir, "pki/admin.conf")

    @property
    def kubeconfig(self) -> Path:
        return self.admin_kubeconfig if self.role.controls else self.kubelet_kubeconfig

    def _path(self, given: str | None) -> Path | None:
        return Path(absolute(self.directory, given)) if given else None


def absolute(directory: str, path: str) -> str:
    return os.path.normpath(os.path.join(directory, path))


def find_install(root: Path = Path("/")) -> Install:
    tree = Tree(root)
    service, others = find_k0s_service(root)
    launch, computed_by = command_of(service, root)
    flags = parse_flags(launch.argv[1:])
    if flags.command == "controller" and flags.values.get("config") == "-":
        raise AgentError(
            f"{launch.source} has k0s read its config from standard input", "Give --config a file."
        )
    role = _role(flags)
    hostname = tree.hostname()
    override = flags.kubelet_args.get("--hostname-override")
    data_dir = absolute(launch.directory, flags.data_dir)
    config_file = absolute(launch.directory, flags.values.get("config") or DEFAULT_CONFIG)
    warnings = [*others, *launch.warnings]
    if not hostname:
        warnings.append(f"{root / 'etc/hostname'} is missing or empty, so the host's name is not known")
    if {"true", "false"} & set(flags.positional):
        warnings.append(f"{launch.source}: a boolean flag takes a value only after `=`, as in --single=false")
    return Install(
        init=service.init,
        service=service.name,
        role=role,
        binary=launch.argv[0],
        args=launch.argv[1:],
        data_dir=data_dir,
        config_file=config_file if role.controls else None,
        hostname=hostname,
        node_name=((override or hostname).lower() or None) if role.runs_kubelet else None,
        env=_env(launch),
        warnings=tuple(warnings),
        directory=os.path.normpath(launch.directory),
        run_directory="/run/k0s" if launch.user in ("", "root", "0") else f"{data_dir}/run",
        computed_by=computed_by or {},
    )


def remember_command(install: Install) -> None:
    """Save a command that the service computes at run time, so that `find_install` works while k0s is down."""
    if install.computed_by:
        argv, as_root = (install.binary, *install.args), install.run_directory == "/run/k0s"
        computed.remember(
            computed.SavedCommand(install.service, argv, install.env, install.directory, as_root)
        )


def _role(flags: Flags) -> Role:
    if flags.command == "worker":
        return Role.WORKER
    if flags.values.get("single") == "true":
        return Role.SINGLE
    return Role.CONTROLLER_WORKER if flags.values.get("enable-worker") == "true" else Role.CONTROLLER


def _env(launch: Launch) -> dict[str, str]:
    env = {"K0S_TOKEN": MASK} if launch.env.get("K0S_TOKEN") else {}
    if name := launch.env.get("AUTOPILOT_HOSTNAME"):
        env["AUTOPILOT_HOSTNAME"] = name
    return env
