"""The values that describe k0s on a host: how it is installed, the versions in its binary, and its process."""

import posixpath
from pathlib import Path

from agent.api.host import Role
from agent.api.meta import Data
from agent.k0s.flags import masked, parse_flags


class Process(Data, frozen=True):
    pid: int
    boot: str
    # The start time, in seconds of CLOCK_BOOTTIME.
    started: float

    @property
    def exe(self) -> Path:
        """A path that opens the running executable, even if that file has since been replaced or deleted."""
        return Path(f"/proc/{self.pid}/exe")


class Components(Data, frozen=True):
    """The versions that `k0s version --json` prints. A component that it does not list is empty."""

    k0s: str
    kubernetes: str = ""
    etcd: str = ""
    containerd: str = ""
    kine: str = ""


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
    def runs_konnectivity(self) -> bool:
        has_server = self.role.controls and self.role is not Role.SINGLE
        return has_server and "konnectivity-server" not in self.disabled_components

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
    return posixpath.normpath(posixpath.join(directory, path))


class EtcdMember(Data, frozen=True):
    # A member that was added but never started has no name, so its id is used here.
    name: str
    # In hexadecimal, as etcdctl shows it.
    id: str
    peer_url: str
