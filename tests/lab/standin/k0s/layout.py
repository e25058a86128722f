"""Where k0s keeps its files."""

import os
from pathlib import Path

from .flags import Flags
from .release import since

DEFAULT_CONFIG = "/etc/k0s/k0s.yaml"


class Layout:
    def __init__(self, flags: Flags) -> None:
        self.invocation = os.urandom(16).hex()
        self.config = flags["config"] or DEFAULT_CONFIG
        self.single = bool(flags["single"])
        self.data = Path(flags["data-dir"]).absolute()
        self.run = Path("/run/k0s") if os.geteuid() == 0 else self.data / "run"
        self.pki = self.data / "pki"
        self.etcd = self.data / "etcd"
        self.images = self.data / "images"
        self.manifests = self.data / "manifests"
        self.admin_conf = self.pki / "admin.conf"
        self.kubelet_conf = self.data / "kubelet.conf"
        self.kubelet_root = Path(flags["kubelet-root-dir"] or self.data / "kubelet").absolute()
        self.runtime_config = self.run / "k0s.yaml"
        self.status_socket = Path(flags["status-socket"] or self.run / "status.sock")
        self.containerd_socket = self.run / "containerd.sock"

    def k0s_vars(self) -> dict[str, str]:
        """The `K0sVars` of the status socket and of the runtime config."""
        values = {
            "AdminKubeConfigPath": self.admin_conf,
            "BinDir": self.data / "bin",
            "CertRootDir": self.pki,
            "DataDir": self.data,
            "DefaultStorageType": "kine" if self.single else "etcd",
            "EtcdCertDir": self.pki / "etcd",
            "EtcdDataDir": self.etcd,
            "KubeletAuthConfigPath": self.kubelet_conf,
            "ManifestsDir": self.manifests,
            "OCIBundleDir": self.images,
            "RunDir": self.run,
            "RuntimeConfigPath": self.runtime_config,
            "StartupConfigPath": self.config,
            "StatusSocketPath": self.status_socket,
        }
        if since("1.30"):
            values["InvocationID"] = self.invocation
        if since("1.31.8"):
            values["KubeletRootDir"] = self.kubelet_root
        return {name: str(value) for name, value in values.items()}
