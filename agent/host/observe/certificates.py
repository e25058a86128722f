"""When the certificates that the agent and k0s log in and serve with expire."""

from contextlib import suppress
from pathlib import Path

from cryptography import x509

from agent.api.errors import AgentError
from agent.files import read_bounded
from agent.host.k0s.install import Install
from agent.host.k0s.settings import uses_etcd
from agent.kube.kubeconfig import load_kubeconfig

# What a controller issues anew at each start, under its folder `pki`.
_ISSUED = (
    *("server", "k0s-api", "admin", "ccm", "scheduler", "konnectivity"),
    *("apiserver-kubelet-client", "front-proxy-client"),
)
_ISSUED_FOR_ETCD = ("etcd/server", "etcd/peer", "apiserver-etcd-client")


def expiries(install: Install) -> dict[str, float]:
    """In Unix time, for those that this host has and that can be read."""
    found = {}
    for name, path in (("kubelet", install.kubelet_kubeconfig), ("admin", install.admin_kubeconfig)):
        with suppress(AgentError, ValueError):
            found[name] = _expiry(load_kubeconfig(path).client_certificate)
    return found


def issued(install: Install) -> dict[str, float]:
    """The same, by path, of those that a restart should renew."""
    found = {}
    names = (*_ISSUED, *(_ISSUED_FOR_ETCD if uses_etcd(install) else ())) if install.role.controls else ()
    for path in (Path(install.data_dir, "pki", f"{name}.crt") for name in names):
        with suppress(AgentError, OSError, ValueError):
            found[str(path)] = _expiry(read_bounded(path, 1 << 20))
    return found


def _expiry(pem: bytes) -> float:
    return x509.load_pem_x509_certificate(pem).not_valid_after_utc.timestamp()
