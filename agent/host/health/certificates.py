"""Reads the expiry times of the client and server certificates that the agent and k0s use."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm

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
# k0s's CAs, by name under the `pki` folder, and the common names that k0s gives them.
_CAS = ("ca", "front-proxy-ca", "etcd/ca")
_K0S_CA_NAMES = {"kubernetes-ca", "kubernetes-front-proxy-ca", "etcd-ca"}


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


def signed_by_custom_ca(install: Install, paths: Iterable[str]) -> tuple[str, ...]:
    """Those of the certificates that were signed by a CA which the operator gave to k0s, together with its key.

    k0s renews a certificate only if it knows the issuer's name. Before 1.35 it knows only the names of the CAs
    that it creates itself. From 1.35 it also knows the name in ca.crt.
    """
    cas = []
    for path in (Path(install.data_dir, "pki", f"{name}.crt") for name in _CAS):
        with suppress(OSError, ValueError):
            ca = _load(path)
            names = {each.value for each in ca.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)}
            if path.with_suffix(".key").exists() and names.isdisjoint(_K0S_CA_NAMES):
                cas.append(ca)
    return tuple(path for path in paths if any(_is_signed_by(Path(path), ca) for ca in cas))


def _is_signed_by(path: Path, ca: x509.Certificate) -> bool:
    try:
        _load(path).verify_directly_issued_by(ca)
    except (OSError, ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True


def _load(path: Path) -> x509.Certificate:
    return x509.load_pem_x509_certificate(read_bounded(path, 1 << 20))


def _expiry(pem: bytes) -> float:
    return x509.load_pem_x509_certificate(pem).not_valid_after_utc.timestamp()
