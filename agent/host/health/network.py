"""Reads this host's addresses and default routes. pyroute2 is heavy, so only child processes load it."""

import importlib
import socket
from collections.abc import Collection
from contextlib import suppress
from ipaddress import ip_interface

from agent.api.errors import AgentError
from agent.api.meta import Data, Json

# Starting Python and loading pyroute2 takes over 10 s on a slow host that has just booted.
TIMEOUT = 60
_MAIN_TABLE = 254
# IFA_F_SECONDARY (which is IFA_F_TEMPORARY for IPv6), IFA_F_DEPRECATED and IFA_F_TENTATIVE.
_PASSING_FLAGS = 0x01 | 0x20 | 0x40
# Interfaces of CNIs, kube-proxy, container runtimes and k0s's load balancer, which come and go with pods.
_CLUSTER_INTERFACES = (
    *("antrea", "bpf", "cali", "cilium", "cni", "docker", "dummyvip", "flannel", "genev", "kube-", "lxc"),
    *("nodelocaldns", "ovn", "tun-", "tunl", "veth", "vxlan", "weave", "wg-v6.cali", "wireguard.cali"),
)


class Address(Data, frozen=True):
    """An address of global scope."""

    interface: str
    cidr: str
    flags: int = 0

    def __str__(self) -> str:
        return f"address {ip_interface(self.cidr).ip}"


class Route(Data, frozen=True):
    """A default route of the main table."""

    interface: str
    gateway: str = ""

    def __str__(self) -> str:
        if self.gateway:
            return f"default route via {self.gateway}"
        return f"default route on {self.interface}" if self.interface else "default route"


class Network(Data, frozen=True):
    addresses: tuple[Address, ...] = ()
    routes: tuple[Route, ...] = ()

    def lasting(self, virtual_ips: Collection[str]) -> tuple[str, ...]:
        """The addresses and default routes that no restart of k0s should remove."""
        virtual = {f"address {each}" for each in virtual_ips}
        fixed: list[Address | Route] = [each for each in self.addresses if not self._may_move(each)]
        fixed += self.routes
        own = {str(each) for each in fixed if not each.interface.startswith(_CLUSTER_INTERFACES)}
        return tuple(sorted(own - virtual))

    def lacks(self, wanted: Collection[str]) -> list[str]:
        """The entries of `wanted` that are gone. An entry that moved to another interface counts as present."""
        present = {str(each) for each in (*self.addresses, *self.routes)}
        return [each for each in wanted if each not in present]

    def _may_move(self, address: Address) -> bool:
        """Whether the address is temporary or floats between hosts, so that losing it is no fault of a restart."""
        if address.flags & _PASSING_FLAGS:
            return True
        # kube-vip and similar tools add a floating address as a /32 or /128 beside the interface's own address.
        parsed = ip_interface(address.cidr)
        has_company = address.interface == "lo" or any(
            other != address
            and other.interface == address.interface
            and ip_interface(other.cidr).version == parsed.version
            for other in self.addresses
        )
        return parsed.network.num_addresses == 1 and has_company


def virtual_ips(spec: Json) -> list[str]:
    """The addresses that k0s's keepalived moves between controllers, from the `spec` of its config."""
    balancing = (spec.get("network") or {}).get("controlPlaneLoadBalancing") or {}
    instances = (balancing.get("keepalived") or {}).get("vrrpInstances") or ()
    return [str(ip_interface(cidr).ip) for each in instances for cidr in each.get("virtualIPs") or ()]


def load_pyroute2() -> None:
    """Load pyroute2 ahead of time, since that is slower than the query. `read_network` reports a failure to load."""
    with suppress(ImportError):
        importlib.import_module("pyroute2")


def read_network() -> Network:
    """Ask the kernel. This loads pyroute2, so the daemon must leave it to a child process."""
    try:
        return _ask_kernel()
    except Exception as error:
        raise AgentError(f"cannot read this host's addresses and routes: {error}") from error


def _ask_kernel() -> Network:
    from pyroute2 import IPRoute

    with IPRoute() as kernel:
        names = dict(socket.if_nameindex())
        addresses = [
            Address(
                names.get(each["index"], ""),
                # On a point-to-point link IFA_ADDRESS is the peer's.
                f"{each.get_attr('IFA_LOCAL') or each.get_attr('IFA_ADDRESS')}/{each['prefixlen']}",
                each["flags"],
            )
            for each in kernel.get_addr()
            if each["scope"] == 0 and each["family"] in (socket.AF_INET, socket.AF_INET6)
        ]
        routes = [
            Route(names.get(each.get_attr("RTA_OIF"), ""), each.get_attr("RTA_GATEWAY") or "")
            for family in (socket.AF_INET, socket.AF_INET6)
            for each in kernel.get_routes(family=family, table=_MAIN_TABLE)
            if each["dst_len"] == 0
        ]
    return Network(tuple(addresses), tuple(routes))
