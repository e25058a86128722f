"""Finds this host's names and addresses, and the API servers that its k0s knows of."""

import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from agent.api.errors import AgentError
from agent.api.host import Machine
from agent.api.meta import Json
from agent.k0s.install import Install
from agent.k0s.settings import etcd_member_name, first_document, runs_etcd, setting, startup_config
from agent.k0s.status import K0sStatus

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
# Wildcard and loopback addresses, which do not identify a host.
_NON_IDENTIFYING_ADDRESSES = ("", "0.0.0.0", "::", "127.0.0.1", "::1")


def this_arch() -> str:
    """Return this host's CPU architecture under k0s's name for it, such as amd64."""
    machine = platform.machine()
    # Raspberry Pi OS runs 32-bit programs on a 64-bit kernel.
    if machine.startswith("armv") or (machine == "aarch64" and sys.maxsize < 1 << 32):
        return "arm"
    return _ARCHITECTURES.get(machine, machine)


def describe(install: Install, status: K0sStatus | None) -> Machine:
    aliases = [install.env.get("AUTOPILOT_HOSTNAME", "").lower()]
    kubelet = install.kubelet_args
    aliases += kubelet.get("--node-ip", "").split(",")
    if install.node_name is None:
        # A controller without a worker has no kubelet, but k0s still names its Lease after this kubelet flag.
        aliases.append(kubelet.get("--hostname-override", "").lower())
    endpoint = ""
    if install.role.controls:
        spec = _spec(install, status)
        # externalAddress is not used, because all controllers share it.
        if (address := setting(spec, "api", "address")) and address not in ("0.0.0.0", "::"):
            host = f"[{address}]" if ":" in str(address) else address
            endpoint = f"https://{host}:{setting(spec, 'api', 'port') or 6443}"
            aliases.append(str(address))
        if runs_etcd(install.role, spec):
            aliases.append(etcd_member_name(install, spec))
            aliases.append(str(setting(spec, "storage", "etcd", "peerAddress") or ""))
    return Machine(
        hostname=install.hostname,
        arch=this_arch(),
        init=install.init,
        role=install.role,
        aliases=tuple(
            each
            for each in dict.fromkeys(aliases)
            if each not in (*_NON_IDENTIFYING_ADDRESSES, install.hostname)
        ),
        dynamic_config=install.dynamic_config,
        endpoint=endpoint,
    )


def _spec(install: Install, status: K0sStatus | None) -> Json:
    """Return the ClusterConfig's spec from the running k0s, or else from k0s.yaml.

    The running k0s is preferred, because it has filled in the addresses that the file omits.
    """
    running = setting(status.cluster_config, "spec") if status else None
    if isinstance(running, dict):
        return running
    with suppress(AgentError):
        return startup_config(install)
    return {}


def known_api_servers(install: Install) -> list[str]:
    """Return the API server URLs in the worker profile that k0s last loaded, or [] if there is no profile."""
    path = Path(install.data_dir, "worker-profile.yaml")
    try:
        profile = first_document(path)
        listed = msgspec.json.decode(str(setting(profile, "data", "apiServerAddresses")), type=list[str])
    except (AgentError, msgspec.DecodeError):
        return []
    return [f"https://{each}" for each in listed if re.fullmatch(r"[\w.:\[\]-]+:[0-9]+", each)]
