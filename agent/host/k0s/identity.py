"""The names and addresses that this host goes by, and the API servers that it has heard of."""

import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from agent.api.errors import AgentError
from agent.api.host import Machine
from agent.api.meta import Json
from agent.host.k0s.install import Install
from agent.host.k0s.settings import etcd_member_name, first_document, runs_etcd, setting, startup_config
from agent.host.k0s.status import K0sStatus

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
# Addresses that name no host in particular.
_NOBODY = ("", "0.0.0.0", "::", "127.0.0.1", "::1")


def this_arch() -> str:
    """As k0s names it."""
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
        # It has no kubelet, and yet k0s names its Lease so.
        aliases.append(kubelet.get("--hostname-override", "").lower())
    endpoint = ""
    if install.role.controls:
        spec = _spec(install, status)
        # Never externalAddress, which all controllers share.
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
        aliases=tuple(each for each in dict.fromkeys(aliases) if each not in (*_NOBODY, install.hostname)),
        dynamic_config=install.dynamic_config,
        endpoint=endpoint,
    )


def _spec(install: Install, status: K0sStatus | None) -> Json:
    """The running k0s knows best, since it has filled in the addresses that the file leaves out."""
    running = setting(status.cluster_config, "spec") if status else None
    if isinstance(running, dict):
        return running
    with suppress(AgentError):
        return startup_config(install)
    return {}


def known_api_servers(install: Install) -> list[str]:
    """From the worker config that k0s last loaded. Empty if there is none."""
    path = Path(install.data_dir, "worker-profile.yaml")
    try:
        profile = first_document(path)
        listed = msgspec.json.decode(str(setting(profile, "data", "apiServerAddresses")), type=list[str])
    except (AgentError, msgspec.DecodeError):
        return []
    return [f"https://{each}" for each in listed if re.fullmatch(r"[\w.:\[\]-]+:[0-9]+", each)]
