"""What spreads a default cluster's traffic over its controllers: HAProxy on the bridge, or k0s's own load balancers."""

from typing import Any

from . import addons, network
from .base import STATE
from .host import Host
from .layout import Balancer, Layout
from .rootfs import on_machine

VIRTUAL_IP = f"{network.SUBNET}.200"
# The API server, konnectivity, and the API through which controllers join.
_PORTS = (6443, 8132, 9443)

_HAPROXY_DEFAULTS = """\
global
  maxconn 1000
  nbthread 1
defaults
  mode tcp
  timeout connect 5s
  timeout client 1h
  timeout server 1h
"""


def config(layout: Layout) -> dict[str, Any]:
    """What to merge into k0s.yaml."""
    if layout.balancer == Balancer.HAPROXY:
        return {"spec": {"api": {"externalAddress": network.BRIDGE}}}
    if layout.balancer == Balancer.K0S:
        keepalived = {"vrrpInstances": [{"virtualIPs": [f"{VIRTUAL_IP}/24"], "authPass": "lab"}]}
        settings = {
            "controlPlaneLoadBalancing": {"enabled": True, "type": "Keepalived", "keepalived": keepalived},
            "nodeLocalLoadBalancing": {"enabled": True},
        }
        return {"spec": {"network": settings}}
    return {}


def start(layout: Layout) -> None:
    if layout.balancer != Balancer.HAPROXY:
        return
    controllers = [host for host in layout.hosts if host.is_controller]
    lines = []
    for port in _PORTS:
        lines += [f"listen port-{port}", f"  bind {network.BRIDGE}:{port}"]
        lines += [f"  server {host.name} {host.address}:{port} check" for host in controllers]
    path = STATE / "haproxy.cfg"
    path.write_text(_HAPROXY_DEFAULTS + "\n".join([*lines, ""]))
    path.chmod(0o644)
    haproxy = on_machine("usr/sbin/haproxy", addons.files("haproxy"))
    network.detach(
        network.beside_bridge(*network.as_lab_root(*haproxy, "-db", "-f", path)), STATE / "haproxy.log"
    )


def equip(layout: Layout, host: Host) -> None:
    """Give a running controller Debian's keepalived, which k0s uses unless it embeds its own."""
    if layout.balancer == Balancer.K0S and host.is_controller:
        host.run(*addons.unpacking("keepalived"))
