"""When the certificates that the agent and k0s log in with expire."""

from contextlib import suppress

from cryptography import x509

from agent.api.errors import AgentError
from agent.host.k0s.install import Install
from agent.kube.kubeconfig import load_kubeconfig


def expiries(install: Install) -> dict[str, float]:
    """In Unix time, for those that this host has and that can be read."""
    found = {}
    for name, path in (("kubelet", install.kubelet_kubeconfig), ("admin", install.admin_kubeconfig)):
        with suppress(AgentError, ValueError):
            certificate = x509.load_pem_x509_certificate(load_kubeconfig(path).client_certificate)
            found[name] = certificate.not_valid_after_utc.timestamp()
    return found
