"""Machines for the hosts of a simulated cluster, in place of a management cluster."""

import contextlib

import msgspec

from agent.api.meta import merge_patch, to_json
from agent.api.upgrade import UpgradeSpec
from agent.api.upgradekinds import UPGRADE
from agent.clusterapi import clients, objects
from agent.clusterapi.objects import ClusterApiMachine, MachineGroup, Owner
from agent.clusterapi.settings import Settings
from agent.clusterapi.updater import Updater
from agent.clusterapi.view import UPGRADE_NAME, k0s_version
from agent.rollout.cluster.selection import GROUP_ANNOTATION

CONTROL_PLANE = MachineGroup("K0sControlPlane", "cp")
POOL = MachineGroup("MachineDeployment", "pool")
OTHER_POOL = MachineGroup("MachineDeployment", "other")


class Estate:
    """The Machine of host `w1` is `m-w1`. Methods take the host's name."""

    def __init__(self, sim, monkeypatch, other_pool=()):
        self.sim, self.updater = sim, Updater(self)
        self.site = Settings(probation="0s", health_timeout="1m")
        self.groups = {
            name: OTHER_POOL if name in other_pool else POOL if name[0] == "w" else CONTROL_PLANE
            for name in sim.machines
        }
        self.versions = {name: host.version for name, host in sim.machines.items()}
        self.wishes, self.asked, self.exempt, self.paused = {}, set(), set(), False
        monkeypatch.setattr(clients, "connect_to_workload", contextlib.nullcontext)
        monkeypatch.setattr(clients, "read_workload", lambda _: (sim.snapshot().members, self.upgrade))
        monkeypatch.setattr(clients, "write_upgrade", self._write)
        monkeypatch.setattr("agent.clusterapi.updater._now", lambda: sim.api.now)

    @property
    def upgrade(self):
        return self.sim.upgrade(UPGRADE_NAME)

    def ask(self, name, version):
        self.wishes[self.groups[name]] = self.versions[name] = version
        self.asked.add(name)
        return self

    def call(self, name):
        """One call of the hook. As Cluster API does, it ends the update if the answer is `done`."""
        decision = self.updater.update(self._machine(name))
        if decision.done:
            assert self.sim[name].version == str(k0s_version(self.versions[name]))
            self.asked.remove(name)
        return decision

    def follow(self, name, seconds=30):
        """Calls until it is done, or for that long. Gives the last answer."""
        for _ in range(seconds // 5):
            decision = self.call(name)
            self.sim.settle().wait(5)
            if decision.done:
                break
        self.tend()
        return decision

    def tend(self):
        self.updater.tend("prod", "prod")
        self.sim.settle()

    def _machine(self, name):
        group, address = self.groups[name], {"type": "Hostname", "address": name}
        label = objects.CONTROL_PLANE_LABEL if group == CONTROL_PLANE else objects.DEPLOYMENT_LABEL
        marks = {objects.IN_PROGRESS: "", objects.PENDING_HOOKS: "UpdateMachine"}
        metadata = {
            "name": f"m-{name}",
            "labels": {label: group.name},
            "annotations": marks if name in self.asked else {},
            "ownerReferences": [{"kind": group.kind, "name": group.name, "controller": True}],
        }
        status = {"addresses": [address]} if name[0] == "c" else {"nodeRef": {"name": name}}
        document = {"metadata": metadata, "spec": {"version": self.versions[name]}, "status": status}
        return msgspec.convert(document, ClusterApiMachine)

    def _write(self, _, present, spec, group):
        change = merge_patch(to_json(present.spec if present else UpgradeSpec()), to_json(spec))
        metadata = {"annotations": {GROUP_ANNOTATION: str(group)}}
        self.sim.api.put(UPGRADE, UPGRADE_NAME, {"metadata": metadata, "spec": change})

    # What the updater asks of the management cluster.

    def kubeconfig(self, *_):
        return None

    def machines(self, *_):
        return tuple(map(self._machine, self.groups))

    def owners(self, *_):
        return {group: Owner(spec=objects.OwnerSpec(version)) for group, version in self.wishes.items()}

    def cluster(self, *_):
        return Owner(spec=objects.OwnerSpec(paused=self.paused))

    def version(self, machine):
        return k0s_version(machine.spec.version)

    def settings(self, *_):
        return self.site

    def set_version(self, machine, version):
        self.versions[machine.name.removeprefix("m-")] = version

    def set_exempt(self, machine, exempt):
        (self.exempt.add if exempt else self.exempt.discard)(machine.name.removeprefix("m-"))
