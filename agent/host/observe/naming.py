"""Detects that a host's name no longer matches the name that the cluster knows it by."""

import re
import socket
import ssl
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from agent.api.errors import AgentError
from agent.k0s.install import Install
from agent.k0s.process import Process
from agent.kube.kubeconfig import load_kubeconfig

# In DER, the byte before the common name is its length. A regex is used because a certificate parser is too
# large to load into the daemon.
_NODE_SUBJECT = re.compile(rb"(.)(system:node:.*)", re.DOTALL)


def renamed(install: Install, known_as: str | None) -> AgentError | None:
    """The problem and its remedy, if k0s would now start under another name than `known_as`."""
    override = install.kubelet_args.get("--hostname-override") if install.role.runs_kubelet else None
    name = (override or socket.gethostname()).lower()
    if known_as in (None, name):
        return None
    setting = "the kubelet's --hostname-override" if override else "the host's name, also in /etc/hostname,"
    return AgentError(
        f"this host is now named {name}, but the cluster knows it as {known_as}",
        f"Set {setting} back to {known_as}, and restart {install.service}.",
    )


def joined_as(install: Install, k0s: Process) -> str | None:
    """The Node that the kubelet's certificate is for. None if there is no certificate to read."""
    with suppress(AgentError, ValueError):
        return _certified_node(install.kubelet_kubeconfig, k0s) if install.role.runs_kubelet else None
    return None


@lru_cache(maxsize=1)
def _certified_node(kubeconfig: Path, _k0s: Process) -> str | None:
    """The Node name in the kubelet's certificate.

    It is cached for each k0s process, since joining under another name takes a restart.
    """
    text = load_kubeconfig(kubeconfig).client_certificate.decode()
    pem = text[text.index(ssl.PEM_HEADER) : text.index(ssl.PEM_FOOTER)] + ssl.PEM_FOOTER
    found = _NODE_SUBJECT.search(ssl.PEM_cert_to_DER_cert(pem))
    return found[2][: ord(found[1])].decode().removeprefix("system:node:") if found else None
