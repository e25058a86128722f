"""What a lab is made of. It is saved at `up`, so that later commands can attach."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from .base import LabError
from .host import Host
from .vm.machine import VirtualMachine

DEFAULT_VERSION = "v1.33.4+k0s.0"
_MOST_HOSTS = 80


class Balancer(StrEnum):
    HAPROXY = "haproxy"
    # k0s's control plane load balancing and its node-local load balancing, together.
    K0S = "k0s"


@dataclass(frozen=True)
class Layout:
    controllers: int
    workers: int
    enable_worker: bool = False
    single: bool = False
    openrc: list[str] = field(default_factory=list)
    version: str = DEFAULT_VERSION
    k0s: str | None = None
    dynamic_config: bool = False
    no_agent: list[str] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    # The number of its first controller and first worker. Clusters that share a lab each have their own.
    first: int = 1
    system_pods: bool = False
    # The worker that is a virtual machine.
    vm: str | None = None
    # Whether CoreDNS is among the system pods.
    dns: bool = True
    # Whether k0s runs all that it does by default: kube-router, konnectivity and metrics-server too.
    default_pods: bool = False
    balancer: Balancer | None = None

    def __post_init__(self) -> None:
        if not (1 <= self.controllers <= _MOST_HOSTS and 0 <= self.workers <= _MOST_HOSTS):
            raise LabError(f"a lab has 1 to {_MOST_HOSTS} controllers and 0 to {_MOST_HOSTS} workers")
        if self.single and (self.controllers, self.workers) != (1, 0):
            raise LabError("nothing can join a --single cluster: it has one controller and no workers")
        for name in {*self.openrc, *self.no_agent, *self.names} - {"all"}:
            self.host(name)
        if self.vm and (self.host(self.vm).is_controller or self.host(self.vm).init != "systemd"):
            raise LabError("only a worker under systemd can be a virtual machine")
        if self.default_pods and not self.k0s:
            raise LabError("the stand-in has no default pods; name a folder of real releases with --k0s DIR")
        if self.balancer and (self.single or not self.default_pods):
            raise LabError("a load balancer needs --default-pods, and a cluster that is not --single")

    @property
    def real(self) -> Path | None:
        return Path(self.k0s) if self.k0s else None

    @property
    def hosts(self) -> list[Host]:
        counts = {"c": self.controllers, "w": self.workers}
        names = [f"{letter}{self.first + n}" for letter, count in counts.items() for n in range(count)]
        inits = {name: "openrc" if {name, "all"} & {*self.openrc} else "systemd" for name in names}
        return [(VirtualMachine if name == self.vm else Host)(name, init) for name, init in inits.items()]

    @property
    def agents(self) -> list[Host]:
        return [host for host in self.hosts if not {host.name, "all"} & {*self.no_agent}]

    def host(self, name: str) -> Host:
        for host in self.hosts:
            if host.name == name:
                return host
        raise LabError(f"no host is named {name!r}; the lab has {', '.join(h.name for h in self.hosts)}")

    def has_kubelet(self, host: Host) -> bool:
        return not host.is_controller or self.enable_worker or self.single

    def node_name(self, host: Host) -> str:
        """The name of a host's Node, or its hostname if it has none."""
        return self.names.get(host.name, host.name).lower() if self.has_kubelet(host) else host.name
