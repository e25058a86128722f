"""Reads the expiry times of the client and server certificates that the agent and k0s use."""

from contextlib import suppress
from pathlib import Path

from cryptography import x509

from agent.api.errors import AgentError
from agent.k0s.install import Install
from agent.k0s.settings import uses_etcd
from agent.kube.kubeconfig import load_kubeconfig
from agent.runtime.files import read_bounded

# The certificates that a controller reissues at each start, by name under its `pki` folder.
_ISSUED = (
    *("server", "k0s-api", "admin", "ccm", "scheduler", "konnectivity"),
    *("apiserver-kubelet-client", "front-proxy-client"),
)
_ISSUED_FOR_ETCD = ("etcd/server", "etcd/peer", "apiserver-etcd-client")


def expiries(install: Install) -> dict[str, float]:
    """When the kubelet's and the admin's client certificates expire, in Unix time.

    A certificate that is missing or unreadable is left out.
    """
    found = {}
    for name, path in (("kubelet", install.kubelet_kubeconfig), ("admin", install.admin_kubeconfig)):
        with suppress(AgentError, ValueError):
            found[name] = _expiry(load_kubeconfig(path).client_certificate)
    return found


def issued(install: Install) -> dict[str, float]:
    """When the certificates that a restart should renew expire, in Unix time, by path."""
    found = {}
    names = (*_ISSUED, *(_ISSUED_FOR_ETCD if uses_etcd(install) else ())) if install.role.controls else ()
    for path in (Path(install.data_dir, "pki", f"{name}.crt") for name in names):
        with suppress(AgentError, OSError, ValueError):
            found[str(path)] = _expiry(read_bounded(path, 1 << 20))
    return found


def _expiry(pem: bytes) -> float:
    return x509.load_pem_x509_certificate(pem).not_valid_after_utc.timestamp()
