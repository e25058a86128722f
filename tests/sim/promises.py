"""The five promises, judged from what really happens, with as little of the planner's code as can be."""

from agent.api import kinds
from agent.api.host import Outcome, State
from agent.api.meta import GROUP
from agent.api.requests import requests_for
from agent.api.slots import CORDON_ANNOTATION, MARK_ANNOTATION
from agent.api.upgrade import Phase, Window, Workers
from agent.api.upgradekinds import UPGRADE
from tests.sim.computer import NEW_ETCD
from tests.sim.forks import fork
from tests.sim.trust import Trust
from tests.sim.upkeep import BAD_PROFILE, RAISED
from tests.sim.violation import Violation, require

ZONE_LABEL = "topology.kubernetes.io/zone"
SCALE_DOWN_DISABLED = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
NOT_BALANCED = "node.kubernetes.io/exclude-from-external-load-balancers"
FOREIGN_TAINT = "example.com/gpu"
# The clock starts at midnight, so a run must wait for this.
WINDOW = Window("01:00", "03:00")
NOBODY = frozenset()


def minor(version):
    return int(version.split(".")[1])


class Promises:
    """Each is judged the moment that anything it rests on changes, which is the same as at every step."""

    def __init__(self, cluster):
        self._cluster, self._trust = cluster, Trust(cluster)
        # Hosts whose slot or cordon a person has tampered with, and Nodes that a person has cordoned.
        self.excused, self.theirs = set(), set()
        # Hosts that a person has rolled back at rest, perhaps after another's last preflight.
        self.by_hand = set()
        # Nodes on which a person has set the autoscaler's annotation and a taint.
        self.protected = set()
        # The hosts whose k0s was stopped for an order, in turn.
        self.restarts = []
        self.most_down = 0
        # The hosts on which a start of k0s restarted containers.
        self.harmed = []
        # What came of each switch.
        self.outcomes = []
        # Pairs of a host and an order: that stopped k0s, that `before-drain` hooks let through, and that rebooted.
        self._stopped, self._hooked, self._rebooted = set(), set(), set()
        # By Upgrade and run. Reads are stale, so whatever once held in a run counts.
        self._ready, self._skipped, self._hosts = {}, {}, {}
        # The same, for the hosts whose version another Upgrade has decided.
        self._overruled = {}
        # The same, for `_staged` as it was at the first restart.
        self._in_hand = {}
        # By Upgrade. One that was deleted and made again counts its runs from 1 again.
        self._budgets, self._deleted = {}, set()
        # The Upgrades that have ever set workers.maxUnavailable.
        self._budgeted = set()
        # Pairs of a host and a version: that it has staged, that it has run, and that it ran outside a switch.
        self._staged, self._ran, self._kept = NOBODY, set(), set()
        self._may_restore = False
        # How many slots are held, and whether one has been freed since the gates were read.
        self._held, self._freed = 0, False
        # The hosts to look at again.
        self._due = set()
        cluster.api.watchers.append(self._changed)

    def fork(self, cluster):
        twin = fork(self, _cluster=cluster, _trust=self._trust.fork(cluster), outcomes=[])
        cluster.api.watchers.append(twin._changed)
        return twin

    # What a person does.

    def requested(self, upgrade, asked):
        self._trust.requested(upgrade, asked)

    def released(self, slot):
        self.excused.add(slot.host)
        self._trust.released(slot)

    # What machines do.

    def touched(self, name):
        self._due.add(name)

    def staged(self, machine):
        self._staged |= {(machine.name, version) for version in machine.staged}

    def has_kept(self, name, version):
        return (name, version) in self._kept

    def reporting(self, machine, step, status):
        name, phase, wait = machine.name, status.phase, status.wait
        true = (status.version, status.healthy) == (machine.version, machine.healthy)
        require(true, "promise 4", f"{name} reports a k0s that it does not see")
        if wait or phase in (State.STAGING, State.BLOCKED, State.PREPARED) or machine.hold:
            told = wait and wait.reason and wait.remedy and wait.deadline
            require(told, "promise 5", f"{name} waits in silence")
        if step and (phase is State.PREPARED or (phase is State.IDLE and status.step.done)):
            run = (step.upgrade, step.run)
            self._ready[run] = self._ready.get(run, NOBODY) | {name}

    def drain_hooks_ended(self, machine, ended):
        if not ended.failure:
            self._hooked.add((machine.name, ended.id))

    def stopping(self, machine):
        name, attempt = machine.name, machine.journal.attempt
        if attempt.going_back:
            return
        self._trust.stopping(machine)
        step, order = attempt.step, (name, machine.journal.order_id)
        run = (step.upgrade, step.run)
        left_out = self._skipped[run] | self._overruled[run] | self.excused
        if step.repair:
            # A rollback goes on past hosts that are down.
            left_out |= {each.name for each in self._cluster.machines.values() if not each.healthy}
        unready = self._hosts[run] - self._ready[run] - left_out
        require(not unready, "promise 1", f"{name} restarts, and {sorted(unready)} never were ready")
        in_hand = self._in_hand.setdefault(run, self._staged | self._ran)
        if step.version and name not in left_out and step.upgrade not in self._deleted:
            late = f"{name} staged {step.version} only after the first restart"
            require((name, step.version) in in_hand, "promise 1", late)
        require(order not in self._stopped, "promise 2", f"order {order} stops k0s twice")
        if machine.drain_hooks and name not in self.excused:
            require(
                order in self._hooked, "hooks", f"{name} restarts, and its before-drain hooks have not passed"
            )
        self._stopped.add(order)
        self.restarts.append(name)

    def containers_restarted(self, machine):
        self.harmed.append(machine.name)

    def rebooting(self, machine):
        order = (machine.name, machine.journal.order_id)
        require(order not in self._rebooted, "upkeep", f"order {order} reboots twice")
        self._rebooted.add(order)
        self.outcomes.append("host rebooted")
        if order not in self._stopped:
            self.stopping(machine)

    def placing(self, machine, version):
        name, was = machine.name, machine.files[0]
        require(machine.process is None, "promise 3", f"{name} swaps the binary under a running k0s")
        if machine.role.controls:
            require(abs(minor(version) - minor(was)) <= 1, "skew", f"{name} leaps from {was} to {version}")
        if minor(version) == minor(was) or name in self.excused:
            return
        for other in self._cluster.machines.values():
            if (
                other is not machine
                and other.name not in self.by_hand
                and (machine.role.controls or other.role.controls)
            ):
                lead = minor(version) - minor(other.files[0])
                over_workers = (0, 1) if minor(version) > minor(was) else (0, 3)
                over_other = (-1, 1) if other.role.controls else over_workers
                allowed = over_other if machine.role.controls else (-3, 0)
                clash = f"{name} goes to {version} while {other.name} has {other.files[0]}"
                require(allowed[0] <= lead <= allowed[1], "skew", clash)

    def opening_data(self, machine):
        version = machine.files[0]
        harms = machine.runs_etcd and self._cluster.datastore == NEW_ETCD != machine.etcd_of(version)
        require(not harms, "promise 3", f"{machine.name} starts {version} on data that has been migrated")

    def stranding(self, machine, old, new):
        attempt = machine.journal.attempt
        self.outcomes.append("host Stranded")
        if not attempt.local:
            self._trust.failed(machine, old, new)
        require("k0s-agent has a bug" not in attempt.failure, "moves", attempt.failure)
        cause = machine.migrates(old, new) or old in machine.bad or machine.ill or attempt.boots
        # With no word from the cluster, the old k0s fetches the bad profile again.
        cause = cause or (BAD_PROFILE in machine.bad and machine.kubelet == RAISED)
        require(cause, "promise 3", f"{machine.name} could have gone back, and strands: {attempt.failure}")

    def restoring(self, machine):
        self.outcomes.append("datastore restored")
        alone = [each.name for each in self._cluster.machines.values() if each.runs_etcd] == [machine.name]
        require(alone and not machine.process, "promise 3", f"{machine.name} restores under a running etcd")
        require(self._may_restore, "promise 3", f"{machine.name} restores, and nobody had allowed that")

    def restored(self):
        self._trust.restored()

    def ended(self, machine, outcome, old, new, local):
        self.outcomes.append(f"host {outcome}")
        if outcome is Outcome.ROLLED_BACK and not local:
            self._trust.failed(machine, old[0], new[0])
        if outcome is Outcome.FAILED:
            return
        wanted = new if outcome is Outcome.SUCCEEDED else old
        require(machine.files == wanted, "promise 3", f"{machine.name} is {outcome} with {machine.files}")
        if outcome is not Outcome.REFUSED:
            # A newer run takes the place of that message, and the status goes on showing the health.
            admitted = local and (
                not machine.journal.undone or "it has not become healthy" in machine.journal.message
            )
            require(machine.healthy or admitted, "promise 3", f"{machine.name} is {outcome}, and not healthy")

    # What must hold in every state.

    def check(self):
        if not self._due:
            return
        cluster, due, self._due = self._cluster, sorted(self._due), set()
        slots = {slot.host: slot for slot in cluster.slots}
        if len(cluster.slots) > 1:
            self._check_slots(slots)
        for name in due:
            if machine := cluster.machines.get(name):
                self._check_host(machine, slots.get(name), cluster.node(name))

    def _check_slots(self, slots):
        cluster, names = self._cluster, sorted(slots)
        require(len(slots) == len(cluster.slots), "promise 2", "a host has two slots")
        controllers = [name for name in slots if name in cluster.machines and cluster[name].role.controls]
        if controllers and self._is_rollback_beside_stranded_workers(slots, controllers):
            return
        require(not controllers, "promise 2", f"a controller shares the slots: {names}")
        budget = min(self._budgets[slot.upgrade] for slot in slots.values())
        require(len(slots) <= budget, "promise 2", f"{names} hold slots, of {budget}")
        if all(slot.upgrade not in self._budgeted for slot in slots.values()):
            drained = [name for name in names if not slots[name].in_place]
            require(not drained, "promise 2", f"{names} hold slots, and {drained} is drained")
        zones = {node.metadata.labels.get(ZONE_LABEL) for node in map(cluster.node, names) if node}
        require(len(zones) <= 1, "zones", f"{names} hold slots, and are not in one zone")

    def _is_rollback_beside_stranded_workers(self, slots, controllers):
        """A rollback takes a controller back past workers that are down, and a stranded one keeps its slot."""
        cluster, (first, *others) = self._cluster, controllers
        step, workers = cluster.host(first).spec.step, slots.keys() - {first}
        stranded = all(cluster.host(name).status.phase is State.STRANDED for name in workers)
        return not others and step is not None and step.repair and stranded

    def _check_host(self, machine, slot, node):
        name, switching = machine.name, machine.switching
        self._ran.add((name, machine.version))
        if switching:
            self.most_down = max(
                self.most_down, sum(each.switching for each in self._cluster.machines.values())
            )
        else:
            self._kept.add((name, machine.version))
        if name in self.excused:
            return
        if switching:
            inside = slot and slot.id == machine.journal.order_id
            require(inside, "promise 2", f"{name} is switching outside its slot")
            require(not node or node.spec.unschedulable, "promise 2", f"{name} is switching with no cordon")
            held = not node or node.metadata.annotations.get(SCALE_DOWN_DISABLED) == "true"
            require(held, "neighbours", f"{name} is switching, and the autoscaler may delete it")
        if node and name in self.protected:
            tainted = any(taint["key"] == FOREIGN_TAINT for taint in node.spec.taints)
            whole = tainted and SCALE_DOWN_DISABLED in node.metadata.annotations
            require(whole, "neighbours", f"{name} lost a person's taint or annotation")
        if node:
            ours = CORDON_ANNOTATION in node.metadata.annotations
            require(slot or not ours, "cordons", f"{name} has our cordon and no slot")
            require(node.spec.unschedulable or name not in self.theirs, "cordons", f"{name} lost a person's")

    def at_rest(self):
        self._trust.at_rest()

    def leftovers(self, node):
        """What a Node must not carry once every run has ended."""
        keys = (*node.metadata.annotations, *(taint["key"] for taint in node.spec.taints))
        found = [key for key in keys if key.startswith(GROUP) and key != MARK_ANNOTATION]
        found += [SCALE_DOWN_DISABLED] * (SCALE_DOWN_DISABLED in keys and node.name not in self.protected)
        found += [NOT_BALANCED] * (node.metadata.labels.get(NOT_BALANCED) == "k0s-agent")
        return found + ["a cordon"] * (node.spec.unschedulable and node.name not in self.theirs)

    # What can only be judged by what the coordinator had read.

    def gates_read(self):
        self._freed = False

    def decided(self, snapshot, writes, fresh):
        for write in writes:
            if write.note and write.note.reason == "SlotGranted":
                self._check_grant(snapshot, snapshot.upgrades[write.note.upgrade], fresh)
                self._trust.granting(snapshot, write, fresh)
            order = write.body.get("spec", {}).get("order", {}) if write.kind is kinds.HOST else {}
            if order.get("closed") is False:
                self._check_order(snapshot, write.name)
        for upgrade in () if writes else snapshot.upgrades.values():
            # A fence or the record of decisions can tell the coordinator that its reading of the Upgrades is
            # stale. It then writes nothing until it has caught up.
            if snapshot.upgrades == self._cluster.api.list(UPGRADE):
                self._check_silence(upgrade, snapshot.now)
        if fresh:
            self._trust.decided_afresh(snapshot, writes)

    def _check_grant(self, snapshot, upgrade, fresh):
        if upgrade.status.run.rollback:
            return
        if upgrade.spec.gates:
            opened = snapshot.gate_readings and not any(each.closed for each in snapshot.gate_readings)
            require(opened, "gates", "a slot is granted with a gate closed or unread")
            require(
                not (fresh and self._freed),
                "gates",
                "a slot is granted on a reading from before the last turn",
            )
        if upgrade.spec.windows == (WINDOW,):
            require(
                WINDOW.start <= f"{snapshot.now:%H:%M}" < WINDOW.end, "windows", f"a slot at {snapshot.now}"
            )

    def _check_silence(self, upgrade, now):
        status = upgrade.status
        ended = status.phase in (Phase.COMPLETE, Phase.HALTED)
        current = status.observed_generation == upgrade.metadata.generation
        require(current and (ended or status.waits), "promise 5", f"{upgrade.name} waits in silence")
        if not ended and any(wait.deadline <= now and wait.code != "Paused" for wait in status.waits):
            stalled = any((each.type, each.status) == ("Stalled", "True") for each in status.conditions)
            require(stalled, "promise 5", f"{upgrade.name} is past a deadline, and not Stalled")

    def _check_order(self, snapshot, name):
        def down(host):
            node = snapshot.nodes.get(host.name)
            # A worker that is silent, or lacks only k0s's socket, still runs its pods, if its Node says so.
            vouched = (host.status.unknown or host.status.starting) and node and not host.spec.controller
            ill = host.status.agent and not host.status.healthy and not vouched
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

    # What is written.

    def _changed(self, kind, name, stored):
        self._trust.changed(kind, name, stored)
        if kind is kinds.LEASE:
            self._due.update(self._cluster.machines)
            before, self._held = self._held, len(self._cluster.slots) if stored else 0
            self._freed |= self._held < before
        elif kind is kinds.NODE:
            self._due.add(name)
        elif kind is UPGRADE and stored is None:
            self._deleted.add(name)
        elif kind is UPGRADE and stored.status.run:
            self._check_status(stored)

    def _check_status(self, upgrade):
        status, run, machines = upgrade.status, upgrade.status.run, self._cluster.machines
        key = (upgrade.name, run.id)
        self._may_restore |= upgrade.spec.on_failure == "Restore"
        self._hosts[key] = frozenset(run.hosts).intersection(self._hosts.get(key, run.hosts))
        self._skipped[key] = self._skipped.get(key, NOBODY).union(requests_for(upgrade).skip)
        self._overruled[key] = self._overruled.get(key, NOBODY).union(*status.decided_by.values())
        dead = {name for name in run.absent if not machines[name].role.controls} if run.absent else NOBODY
        require(len(dead) == len(run.absent), "promise 2", "a controller is passed as absent")
        passed = dead.intersection(run.hosts)
        require(
            len(passed) <= (upgrade.spec.workers.max_absent or 0), "promise 1", f"{sorted(dead)} are passed"
        )
        self._skipped[key] |= dead
        workers = sum(not machines[name].role.controls for name in run.covered if name in machines)
        budget = max(1, workers // 4)
        if upgrade.spec.workers.max_unavailable is not None:
            budget = Workers.budget(upgrade.spec.workers, workers)
            self._budgeted.add(upgrade.name)
        self._budgets[upgrade.name] = max(self._budgets.get(upgrade.name, 0), budget)
        for version, count in status.versions.items():
            ran = sum((name, version) in self._ran for name in (machines if run.rollback else run.covered))
            require(count <= ran, "promise 4", f"{version} is reported on {count} hosts, and ran on {ran}")
        if run.result == "Complete" and run.version:
            behind = {
                name for name in run.hosts if (name, run.back_to.get(name, run.version)) not in self._kept
            }
            behind -= {*status.skipped, *dead, *(run.hosts - machines.keys())}
            behind -= self._overruled[key]
            require(not behind, "promise 4", f"Complete, and {sorted(behind)} never kept {run.version}")
            require(set(status.skipped) <= self._skipped[key], "promise 4", "nobody asked for that skip")
        for wait in status.waits:
            if not (wait.reason and wait.remedy and wait.since and wait.deadline):
                raise Violation(f"promise 5: {wait}")


class Unchecked:
    """In place of the simulation's checks, which take every agent at its word."""

    def __init__(self):
        self.theirs, self.excused = set(), set()

    def __getattr__(self, name):
        return lambda *_, **__: None
