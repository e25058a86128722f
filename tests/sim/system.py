"""A cluster with k0s's system components: kube-proxy from whichever controller leads, its images, and a scheduler."""

import dataclasses

import msgspec
from msgspec.structs import replace

from agent.api import kinds
from agent.api.core import Pod, PodOwner, StackWorkload
from agent.api.host import AgentInfo, ImageList, ImageStatus, Program, SystemImages
from agent.host.decide.preparation import CAPABILITIES
from agent.rollout.cluster.snapshot import System
from agent.rollout.decide import needs_workloads
from tests.sim.cluster import OLD, SimCluster

_OWNER = {"kind": "DaemonSet", "name": "kube-proxy", "uid": "kube-proxy", "controller": True}


def image(version):
    return f"registry.example/kube-proxy:{version.replace('+', '-')}"


class SystemCluster(SimCluster):
    def __init__(self, names="c1 w1 w2", version=OLD, **versions):
        # The releases whose kube-proxy crashes, and the Nodes on which any does.
        self.crashing, self.broken_nodes = set(), set()
        self.leader = names.split()[0]
        # Whether the leader applies its stacks, and how many pods may still be replaced.
        self.applies, self.replacements = True, float("inf")
        self.template, self.proxies = version, {}
        # Whether it runs CoreDNS too, with two replicas that each need a Node of their own.
        self.runs_dns, self._first_template = False, version
        # Whether CoreDNS's new pods are still starting beside an old one, and their probe's initial delay.
        self.dns_starting, self.dns_delay = False, 0
        # By controller: what is wrong with its scheduler. And the Leases that nobody renews.
        self.scheduler_problems, self.unled = {}, set()
        # By host: the images that it cannot get, and its pins. And the hosts whose agent knows nothing of images.
        self.unpullable, self.pins, self.older_agents, self.list_problem = {}, {}, set(), ""
        super().__init__(names, version, **versions)

    def pass_time(self, seconds):
        for _ in range(seconds // 5):
            self.wait(5)
        return self

    def run_kubernetes(self):
        super().run_kubernetes()
        up = [name for name, each in self.machines.items() if each.role.controls and each.process]
        self.leader = self.leader if self.leader in up or not up else up[0]
        if self.applies and self.leader in up:
            self.template = self[self.leader].version
        nodes = self.api.list(kinds.NODE)
        self.proxies = {name: self.proxies.get(name, self.template) for name in nodes}
        for name in sorted(nodes, key=self._works):
            room = not self._works(name) or all(map(self._works, nodes))
            room = room and not nodes[name].unreachable
            if self.proxies[name] != self.template and room and self.replacements > 0:
                self.proxies[name], self.replacements = self.template, self.replacements - 1

    def _works(self, node):
        return not (self._crashes(node) or self._is_dead(node))

    def _crashes(self, node):
        return self.proxies[node] in self.crashing or node in self.broken_nodes

    def _is_dead(self, name):
        return (node := self.node(name)) is not None and node.unreachable

    def power_off(self, name):
        self.heartbeats = True
        self[name].power_off()
        return self.settle()

    def _dns(self):
        """The Deployment and its pods that are down. A new template takes a replica off its dead Node."""
        dead = [name for name in self.proxies if self._is_dead(name)]
        available = min(len(self.proxies) - len(dead), 2)
        nodes = (dead if self.template == self._first_template else ["", ""])[: 2 - available]
        replicas = 2
        if self.dns_starting and self.template != self._first_template:
            replicas, available, nodes = 3, 1, list(self.proxies)[:2]
        metadata = {"namespace": "kube-system", "labels": {"app": "dns"}, "creationTimestamp": self.api.now}
        pods = [
            {"metadata": metadata | {"name": f"coredns-{at}"}, "spec": {"nodeName": node}}
            for at, node in enumerate(nodes)
        ]
        probe = {"initialDelaySeconds": self.dns_delay}
        template = {"spec": {"containers": [{"image": f"coredns:{self.template}", "readinessProbe": probe}]}}
        spec = {"replicas": 2, "selector": {"matchLabels": {"app": "dns"}}, "template": template}
        status = {"replicas": replicas, "updatedReplicas": 2, "availableReplicas": available}
        body = {"metadata": {"name": "coredns", "namespace": "kube-system"}, "spec": spec, "status": status}
        return (msgspec.convert(body, StackWorkload),), msgspec.convert(pods, list[Pod])

    def _pod(self, node):
        works = self._works(node)
        backing_off = {"restartCount": 3, "state": {"waiting": {"reason": "CrashLoopBackOff"}}}
        crashes = [backing_off] if self._crashes(node) else []
        metadata = {"name": f"kube-proxy-{node}", "namespace": "kube-system", "ownerReferences": [_OWNER]}
        status = {"conditions": [{"type": "Ready", "status": str(works)}], "containerStatuses": crashes}
        body = {
            "metadata": metadata | {"labels": {"app": "proxy"}},
            "spec": {"nodeName": node},
            "status": status,
        }
        return msgspec.convert(body, Pod)

    def _daemon_set(self):
        template = {"spec": {"containers": [{"image": image(self.template)}]}}
        status = {
            "desiredNumberScheduled": len(self.proxies),
            "updatedNumberScheduled": sum(each == self.template for each in self.proxies.values()),
            "numberAvailable": sum(map(self._works, self.proxies)),
        }
        spec = {"selector": {"matchLabels": {"app": "proxy"}}, "template": template}
        return msgspec.convert(
            {"metadata": {"name": "kube-proxy", "namespace": "kube-system"}, "spec": spec, "status": status},
            StackWorkload,
        )

    def snapshot(self, pick=None, skew=0.0):
        seen = super().snapshot(pick, skew)
        seen = dataclasses.replace(
            seen, hosts={name: replace(host, status=self._status(host)) for name, host in seen.hosts.items()}
        )
        # A forecast for the first Upgrade reads everything, and the coordinator only what it needs.
        if seen.upgrades and not needs_workloads(seen):
            return seen
        deployments, dns_pods = self._dns() if self.runs_dns else ((), ())
        pods = (*seen.workloads.pods, *map(self._pod, self.proxies), *dns_pods)
        workloads = dataclasses.replace(
            seen.workloads, pods=pods, owners=seen.workloads.owners | {"kube-proxy": PodOwner()}
        )
        return dataclasses.replace(
            seen,
            workloads=workloads,
            system=System((self._daemon_set(),), deployments, frozenset(self.unled)),
        )

    def _status(self, host):
        status, step, wanted = host.status, host.spec.step, host.spec.images
        if status.agent is None:
            return status
        if host.name in self.older_agents:
            return replace(status, agent=AgentInfo("1.0.0"), image_list=None, images=None)
        status = replace(status, agent=AgentInfo("1.0.0", CAPABILITIES), pins=self.pins.get(host.name, {}))
        if wanted:
            missing = tuple(each for each in wanted.names if each in self.unpullable.get(host.name, ()))
            status = replace(status, images=ImageStatus(wanted.hash, missing, "not found" * bool(missing)))
        if not host.spec.controller:
            return status
        if step and step.version and status.version:
            versions = (status.version, step.version, *(each.version for each in step.spares))
            listed = SystemImages({each: (image(each),) for each in versions})
            status = replace(status, image_list=ImageList(step.hash, listed, self.list_problem))
        problem = self.scheduler_problems.get(host.name, "")
        status = replace(status, programs=(Program("kube-scheduler", problem, elected=not problem),))
        return (
            replace(status, healthy=False, problem=problem, only_program_down=True)
            if problem and status.healthy
            else status
        )
