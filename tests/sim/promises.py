"""The five promises, judged from what really happens, with as little of the planner's code as can be."""

from collections import defaultdict

from agent.api import kinds
from agent.api.host import Outcome
from agent.api.requests import requests_for
from agent.api.slots import CORDON_ANNOTATION
from agent.api.upgrade import Phase, Workers


class Violation(AssertionError):
    pass


def require(holds, promise, message):
    if not holds:
        raise Violation(f"{promise}: {message}")


class Promises:
    def __init__(self, cluster):
        self._cluster = cluster
        # Hosts whose slot or cordon a person has tampered with, and Nodes that a person has cordoned.
        self.excused, self.theirs = set(), set()
        # The hosts whose k0s was stopped for an order, in turn.
        self.restarts = []
        self.most_down = 0
        self._stopped = set()
        # By Upgrade and run. Reads are stale, so whatever once held in a run counts.
        self._ready, self._skipped, self._hosts = defaultdict(set), defaultdict(set), {}
        self._budgets = defaultdict(int)
        # By host: the versions that it has run, and those that it ran outside a switch.
        self._ran, self._kept = defaultdict(set), defaultdict(set)
        cluster.api.watchers.append(self._changed)

    def ready(self, machine, step):
        self._ready[step.upgrade, step.run].add(machine.name)

    def stopping(self, machine):
        attempt = machine.journal.attempt
        if attempt.failure:
            return
        run = (attempt.step.upgrade, attempt.step.run)
        unready = self._hosts[run] - self._ready[run] - self._skipped[run] - self.excused
        require(not unready, "promise 1", f"{machine.name} restarts, and {sorted(unready)} never were ready")
        order = (machine.name, machine.journal.order_id)
        require(order not in self._stopped, "promise 2", f"order {order} stops k0s twice")
        self._stopped.add(order)
        self.restarts.append(machine.name)

    def placing(self, machine):
        require(machine.process is None, "promise 3", f"{machine.name} swaps the binary under a running k0s")

    def ended(self, machine, outcome, old, new):
        if outcome is Outcome.FAILED:
            return
        wanted = new if outcome is Outcome.SUCCEEDED else old
        require(machine.files == wanted, "promise 3", f"{machine.name} is {outcome} with {machine.files}")
        if outcome is not Outcome.REFUSED:
            require(machine.healthy, "promise 3", f"{machine.name} is {outcome}, and not healthy")

    def check(self):
        """What must hold in every state."""
        cluster = self._cluster
        slots = {slot.host: slot for slot in cluster.slots}
        require(len(slots) == len(cluster.slots), "promise 2", "a host has two slots")
        if len(slots) > 1:
            controllers = [name for name in slots if cluster[name].role.controls]
            require(not controllers, "promise 2", f"a controller shares the slots: {sorted(slots)}")
            budget = min(self._budgets[slot.upgrade] for slot in slots.values())
            require(len(slots) <= budget, "promise 2", f"{sorted(slots)} hold slots, of {budget}")
        self.most_down = max(self.most_down, sum(each.switching for each in cluster.machines.values()))
        for name, machine in cluster.machines.items():
            self._ran[name].add(machine.version)
            if not machine.switching:
                self._kept[name].add(machine.version)
            if name not in self.excused:
                self._check_host(machine, slots.get(name), cluster.node(name))

    def _check_host(self, machine, slot, node):
        name = machine.name
        if machine.switching:
            inside = slot and slot.id == machine.journal.order_id
            require(inside, "promise 2", f"{name} is switching outside its slot")
            require(not node or node.spec.unschedulable, "promise 2", f"{name} is switching with no cordon")
        if node:
            ours = CORDON_ANNOTATION in node.metadata.annotations
            require(slot or not ours, "cordons", f"{name} has our cordon and no slot")
            require(node.spec.unschedulable or name not in self.theirs, "cordons", f"{name} lost a person's")

    def decided(self, snapshot, writes):
        """What can only be judged by what the coordinator had read."""
        for write in writes:
            order = write.body.get("spec", {}).get("order", {}) if write.kind is kinds.HOST else {}
            if order.get("closed") is False:
                self._check_order(snapshot, write.name)
        for upgrade in () if writes else snapshot.upgrades.values():
            status = upgrade.status
            ended = status.phase in (Phase.COMPLETE, Phase.HALTED)
            current = status.observed_generation == upgrade.metadata.generation
            require(current and (ended or status.waits), "promise 5", f"{upgrade.name} waits in silence")

    def _check_order(self, snapshot, name):
        def down(host):
            node = snapshot.nodes.get(host.name)
            ill = host.status.agent and not host.status.healthy
            return ill or host.status.phase.in_flight or (node and not node.ready)

        host = snapshot.hosts[name]
        peers = [each for each in snapshot.hosts.values() if each.spec.controller == host.spec.controller]
        others = {each.name for each in peers if down(each)} - {name}
        if host.spec.controller:
            require(not others, "promise 2", f"{name} is ordered while {sorted(others)} are down")
            return
        slot = next(each for each in snapshot.ledger.slots if each.host == name)
        others -= set(requests_for(snapshot.upgrades[slot.upgrade]).skip)
        fits = len(others) < self._budgets[slot.upgrade]
        require(fits, "promise 2", f"{name} is ordered while {sorted(others)} are down")

    def _changed(self, kind, upgrade):
        if kind is not kinds.UPGRADE or upgrade is None or upgrade.status.run is None:
            return
        status, run, machines = upgrade.status, upgrade.status.run, self._cluster.machines
        key = (upgrade.name, run.id)
        self._hosts[key] = self._hosts.get(key, set(run.hosts)) & set(run.hosts)
        self._skipped[key] |= set(requests_for(upgrade).skip)
        workers = sum(not machines[name].role.controls for name in run.hosts if name in machines)
        budget = Workers.budget(upgrade.spec.workers, workers)
        self._budgets[upgrade.name] = max(self._budgets[upgrade.name], budget)
        for version, count in status.versions.items():
            ran = sum(version in self._ran[name] for name in run.hosts)
            require(count <= ran, "promise 4", f"{version} is reported on {count} hosts, and ran on {ran}")
        if status.phase is Phase.COMPLETE and run.version:
            behind = {name for name in run.hosts if run.version not in self._kept[name]}
            behind -= {*status.skipped, *(run.hosts - machines.keys())}
            require(not behind, "promise 4", f"Complete, and {sorted(behind)} never kept {run.version}")
            require(set(status.skipped) <= self._skipped[key], "promise 4", "nobody asked for that skip")
        for wait in status.waits:
            require(wait.reason and wait.remedy and wait.since and wait.deadline, "promise 5", f"{wait}")
