"""Machines, an API server and a coordinator, with the verbs of an operator. The promises are checked throughout."""

import dataclasses
from datetime import timedelta
from itertools import chain

import msgspec

from agent.api import kinds, records
from agent.api.core import Lease
from agent.api.host import Role
from agent.api.meta import NAMESPACE
from agent.api.requests import RELEASED_ANNOTATION, REQUESTS_ANNOTATION, asked
from agent.api.slots import LEASE_NAME, read_ledger
from agent.api.upgradekinds import FREEZE, UPGRADE
from agent.rollout.cluster.inventory import bounded
from agent.rollout.cluster.snapshot import Cluster, GateReading, Refusal, Workloads
from agent.rollout.decide import decide_turns, needs_workloads
from agent.rollout.executor.usergates import gates_to_read
from agent.rollout.intent.goal import Goal
from agent.rollout.slots.protocol import watch_ends
from tests.sim import focus
from tests.sim.api import Api
from tests.sim.computer import NEW_ETCD, OLD_ETCD
from tests.sim.forks import fork
from tests.sim.machine import Machine
from tests.sim.pods import Apps
from tests.sim.promises import FOREIGN_TAINT, SCALE_DOWN_DISABLED, Promises
from tests.sim.upkeep import publish_profile
from tests.sim.violation import Violation

OLD, NEW, NEWER = "v1.33.4+k0s.0", "v1.34.1+k0s.0", "v1.34.3+k0s.0"
# A machine's role follows from the first letter of its name. `b` is for both.
ROLES = {"c": Role.CONTROLLER, "b": Role.CONTROLLER_WORKER, "s": Role.SINGLE, "w": Role.WORKER}
MOST_ROUNDS = 400
_ONLY_IN_A_RUN = (
    kinds.POD,
    kinds.ATTACHMENT,
    kinds.DAEMON_SET,
    kinds.BUDGET,
    kinds.CLUSTER_CONFIG,
    kinds.CHART,
    kinds.AUTOPILOT_PLAN,
)


class SimCluster:
    def __init__(self, names="c1 w1 w2", version=OLD, **versions):
        self.api = Api()
        self.apps = Apps(self.api)
        self.promises = Promises(self)
        self.machines = {}
        self.uptime = 0.0
        self.etcd_members = tuple(name for name in names.split() if ROLES[name[0]].controls)
        self.etcd_leader = ""
        # The first k0s with the newer etcd, if there is one, and the etcd that the data is fit for.
        self.migrates_at, self.datastore, self._backup = "", OLD_ETCD, None
        # The k0s whose start restarts the containers of its host, if there is one.
        self.restarts_containers = ""
        # The parts of a snapshot that are not objects.
        self.live_controllers, self.hosted = (), None
        # Why every gate of a spec is closed, if they are, and what the coordinator's readers last found.
        self.gate_closed, self.readings = "", ()
        # The coordinator's writes that landed.
        self.landed = []
        # How many legs of a switch an agent may take before it writes its status.
        self.pace = 1
        # How many decisions the product has made, and who is told of each event.
        self.steps, self.say = 0, None
        # Whether agents date their status and repeat it, so that one which falls silent becomes Unknown.
        self.heartbeats = False
        # Whether hosts tell of their starts, boots and profiles, and k0s serves a worker profile.
        self.upkeep = False
        # What each controller's k0s.yaml has before any run, and whether k0s writes the workers' ConfigMaps.
        self.k0s_yaml, self.serves = {}, True
        # By host: when its status last changed, and to what.
        self._heard = {}
        # By URL, what the coordinator has read of a list of releases. And whether it keeps a history.
        self.listings, self.audited = {}, False
        # By URL, what it has read of the releases that another cluster has proven.
        self.proofs = {}
        # What the last decision left for a focused one.
        self.focus = None
        self.deleted_freezes = frozenset()
        self._refusals = {}
        self._ledger = (None, ())
        self.api.put(kinds.LEASE, LEASE_NAME, {}, NAMESPACE)
        for name in names.split():
            self.join(name, versions.get(name, version))
        self.settle()

    def __getitem__(self, name):
        return self.machines[name]

    def fork(self):
        """A copy that goes its own way from here."""
        twin = fork(self, api=self.api.fork(), landed=[], steps=0, say=None)
        twin.apps = self.apps.fork(twin.api)
        twin.machines = {name: fork(machine, cluster=twin) for name, machine in self.machines.items()}
        twin.promises = self.promises.fork(twin)
        return twin

    # What there is to see.

    def host(self, name):
        return self.api.get(kinds.HOST, name, NAMESPACE)

    def node(self, name):
        return self.api.get(kinds.NODE, name)

    def upgrade(self, name="k0s"):
        return self.api.get(UPGRADE, name)

    @property
    def status(self):
        return self.upgrade().status

    @property
    def waits(self):
        return [(wait.code, wait.host) for wait in self.status.waits]

    @property
    def holding(self):
        """The conditions that are True."""
        return {each.type for each in self.status.conditions if each.status == "True"}

    @property
    def slots(self):
        lease = self.api.get(kinds.LEASE, LEASE_NAME, NAMESPACE)
        if lease is not self._ledger[0]:
            self._ledger = (lease, read_ledger(lease).slots)
        return self._ledger[1]

    @property
    def opening(self):
        """Whether a slot has been granted, whose host has not begun yet."""
        return any(slot.id > self[slot.host].journal.order_id for slot in self.slots)

    @property
    def busy(self):
        return [machine for machine in self.machines.values() if machine.journal.attempt]

    @property
    def restarts(self):
        return self.promises.restarts

    @property
    def at_rest(self):
        """Whether no slot or open order is left, and no cordon, taint or autoscaler annotation of ours."""
        nodes, hosts = self.api.list(kinds.NODE).values(), self.api.list(kinds.HOST).values()
        return (
            not self.slots
            and all(host.spec.order.closed for host in hosts)
            and not any(map(self.promises.leftovers, nodes))
        )

    # What an operator does.

    def join(self, name, version=OLD):
        machine = self.machines[name] = Machine(self, name, ROLES[name[0]], version)
        if machine.role.runs_kubelet:
            self.api.put(kinds.NODE, name, {})
        self.run_kubernetes()
        return machine

    def leave(self, name):
        """Switch it off for good, and delete its Node."""
        self.machines.pop(name)
        self.promises.excused.add(name)
        self.api.remove(kinds.NODE, name)

    def apply(self, name="k0s", **spec):
        """Create an Upgrade or change those fields of it. With no probation, a run needs no time to pass."""
        first = {} if self.upgrade(name) else {"probation": "0s"}
        self.api.put(UPGRADE, name, {"spec": first | spec})
        return self

    def in_force(self, name="k0s", **changes):
        """The requests as agentctl would store them."""
        upgrade = self.upgrade(name)
        return asked(upgrade, Goal.of(upgrade, Cluster(self.api.now, Lease())).inputs, **changes)

    def request(self, name="k0s", **changes):
        requests = msgspec.json.encode(self.in_force(name, **changes)).decode()
        self.api.put(UPGRADE, name, {"metadata": {"annotations": {REQUESTS_ANNOTATION: requests}}})
        self.promises.requested(self.upgrade(name), changes)
        return self

    def freeze(self, name="pause", **spec):
        self.api.put(FREEZE, name, {"spec": spec})
        return self

    def thaw(self):
        """Deletes every Freeze."""
        for freeze in list(self.api.list(FREEZE).values()):
            self.deleted_freezes |= {freeze.metadata.uid}
            self.api.remove(FREEZE, freeze.name)
        return self

    def release(self, name):
        (slot,) = (each for each in self.slots if each.host == name)
        self.promises.released(slot)
        annotations = {RELEASED_ANNOTATION: str(slot.id)}
        self.api.put(kinds.HOST, name, {"metadata": {"annotations": annotations}}, NAMESPACE)
        return self

    def cordon(self, name):
        self.api.put(kinds.NODE, name, {"spec": {"unschedulable": True}})
        self.promises.theirs.add(name)

    def lift_cordons(self):
        """Those that a person has set, on Nodes that are not in their turn."""
        for name in sorted(self.promises.theirs - {slot.host for slot in self.slots}):
            self.promises.theirs.remove(name)
            self.api.put(kinds.NODE, name, {"spec": {"unschedulable": None}})

    def protect(self, name):
        """Keep cluster-autoscaler off that Node for good, and give it a taint that is not ours."""
        taints = [*self.node(name).spec.taints, {"key": FOREIGN_TAINT, "effect": "NoSchedule"}]
        change = {"metadata": {"annotations": {SCALE_DOWN_DISABLED: "true"}}, "spec": {"taints": taints}}
        self.api.put(kinds.NODE, name, change)
        self.promises.protected.add(name)

    def label(self, name, labels):
        self.api.put(kinds.NODE, name, {"metadata": {"labels": labels}})

    # How it moves.

    def started(self):
        """etcd migrates its data once every member runs the newer minor."""
        members = [each for each in self.machines.values() if each.runs_etcd]
        if members and all(each.process and each.etcd_of(each.version) == NEW_ETCD for each in members):
            self.datastore = NEW_ETCD

    def back_up(self):
        self._backup = (self.api.fork(), self.datastore)

    def restore(self, machine):
        self.promises.restoring(machine)
        backup, self.datastore = self._backup
        self.api.restore(backup)
        self.promises.restored()
        # The cordons that people have set since the backup are lost with it.
        self.promises.theirs = {name for name in self.promises.theirs if self.node(name).spec.unschedulable}

    def ask_etcd(self):
        return (
            self.datastore
            if any(each.runs_etcd and each.process for each in self.machines.values())
            else None
        )

    def snapshot(self, pick=None, skew=0.0):
        """As the coordinator's view makes it. `pick` chooses among the versions of each object."""
        api, now = self.api, self.api.now + timedelta(seconds=skew)
        hosts = api.list(kinds.HOST, pick)
        # It is costly, and changes an honest status only if a clock is wrong.
        if skew or any(machine.skew for machine in self.machines.values()):
            hosts = {name: bounded(host, now) for name, host in hosts.items()}
        snapshot = Cluster(
            now,
            api.get(kinds.LEASE, LEASE_NAME, NAMESPACE, pick),
            upgrades=api.list(UPGRADE, pick),
            hosts=hosts,
            nodes=api.list(kinds.NODE, pick),
            roles={each.key: each for each in api.list(kinds.ROLE, pick).values()},
            role_bindings={each.key: each for each in api.list(kinds.ROLE_BINDING, pick).values()},
            worker_configs={
                name: each
                for name, each in api.list(kinds.CONFIG_MAP, pick).items()
                if each.metadata.namespace != NAMESPACE
            },
            daemon_sets=tuple(api.list(kinds.DAEMON_SET, pick).values()),
            live_controllers=self.live_controllers,
            hosted=self.hosted,
            gate_readings=self.readings,
            refusals=self._refusals,
            listings=self.listings,
            proofs=self.proofs,
            freezes=api.list(FREEZE, pick),
            deleted_freezes=self.deleted_freezes,
            decisions=api.get(kinds.DECISIONS, records.DECISIONS_NAME, NAMESPACE, pick),
            history=tuple(filter(None, [api.get(kinds.HISTORY, "history", NAMESPACE, pick)]))
            if self.audited
            else None,
            cluster_config=api.list(kinds.CLUSTER_CONFIG).get("k0s"),
            heard=self._last_heard(skew) if self.heartbeats else {},
        )
        if not (any(map(api.list, _ONLY_IN_A_RUN)) and needs_workloads(snapshot)):
            return snapshot
        owners = (each for kind in (kinds.REPLICA_SET, kinds.DAEMON_SET) for each in api.list(kind).values())
        workloads = Workloads(
            tuple(api.list(kinds.POD, pick).values()),
            {owner.metadata.uid: owner for owner in owners},
            tuple(api.list(kinds.BUDGET, pick).values()),
            {each.key: each for each in api.list(kinds.VOLUME_CLAIM).values()},
            tuple(api.list(kinds.ATTACHMENT, pick).values()),
        )
        return dataclasses.replace(
            snapshot,
            workloads=workloads,
            charts=api.list(kinds.CHART),
            autopilot_plan=api.get(kinds.AUTOPILOT_PLAN, "autopilot"),
        )

    def _last_heard(self, skew):
        return {name: at + timedelta(seconds=skew) for name, (at, _) in self._heard.items()}

    def decide(self, pick=None, skew=0.0):
        self.steps += 1
        snapshot = self.snapshot(pick, skew)
        writes, turns = decide_turns(snapshot)
        self.promises.decided(snapshot, writes, fresh=pick is None)
        self.focus = focus.checked(self.focus, snapshot, writes, turns)
        return writes

    def send(self, write):
        status = self.api.apply(write)
        if self.say and status != 200:
            self.say(f"refused with {status}: {write.verb} {write.key} {write.subresource}")
        host = self.heartbeats and write.kind is kinds.HOST and self.host(write.name)
        if host and host.status != self._heard.get(host.name, (None, None))[1]:
            self._heard[host.name] = (self.api.now, host.status)
        self.promises.check()
        return status

    def coordinate(self):
        answers = [(write, self.send(write)) for write in self.decide()]
        self.landed += [write for write, status in answers if status == 200]
        self._refusals = {
            write.key: Refusal(status, f"refused with {status}")
            for write, status in answers
            if status not in (200, 404, 409, 429)
        }

    def run_agent(self, name, pick=None):
        """Gives its write, not yet sent."""
        write = self[name].work(self.api.get(kinds.HOST, name, NAMESPACE, pick))
        self.promises.check()
        return write

    def run_kubernetes(self):
        nodes = self.api.list(kinds.NODE)
        for name, machine in self.machines.items():
            node = nodes.get(name)
            if node is None or machine.posted == (node, machine.process, machine.healthy):
                continue
            machine.posted, kubelet = (
                (node, machine.process, machine.healthy),
                machine.version.rpartition(".")[0],
            )
            if node.ready != machine.healthy or kubelet not in ("", node.status.node_info.kubelet_version):
                ready = "Unknown" if self.heartbeats and not machine.powered else str(machine.healthy)
                status = {"conditions": [{"type": "Ready", "status": ready}]}
                status |= {"nodeInfo": {"kubeletVersion": kubelet}} if kubelet else {}
                self.api.put(kinds.NODE, name, {"status": status})
        if self.upkeep:
            publish_profile(self)
        self.apps.reconcile()
        self._read_gates()

    def _read_gates(self):
        upgrades, self.readings = self.api.list(UPGRADE), ()
        if any(upgrade.spec.gates for upgrade in upgrades.values()):
            lease = self.api.get(kinds.LEASE, LEASE_NAME, NAMESPACE)
            seen = Cluster(self.api.now, lease, upgrades, self.api.list(kinds.HOST))
            self.readings = tuple(
                GateReading(gate, seen.turns_ended, self.gate_closed) for gate in gates_to_read(seen)
            )
            self.promises.gates_read()

    def until(self, reached):
        """Let everyone work in turn, with no time passing, and stop the moment that `reached()` holds."""
        if not any(reached() for _ in self.turns()):
            raise AssertionError(f"it came to rest first: {self.status.phase}: {self.status.message}")
        return self

    def settle(self):
        """Let everyone work, with no time passing, until nothing changes any more."""
        for _ in self.turns():
            pass
        return self

    def wait(self, seconds):
        self.tick(seconds)
        return self.settle()

    def tick(self, seconds):
        self.api.now += timedelta(seconds=seconds)
        self.uptime += seconds

    def next_event(self):
        """Seconds until a host acts by itself, or else until a wait grows overdue. None if neither will."""
        holds = (each.hold.deadline - self.uptime for each in self.machines.values() if each.waits_for_time)
        waits = (wait for upgrade in self.api.list(UPGRADE).values() for wait in upgrade.status.waits)
        deadlines = ((wait.deadline - self.api.now).total_seconds() for wait in waits)
        watched = (slot for slot in self.slots if slot.watch and self.host(slot.host))
        watches = (
            (watch_ends(slot, self.host(slot.host)) - self.api.now).total_seconds() for slot in watched
        )
        soonest = (chain(holds, watches), deadlines)
        return next((min(ahead) for each in soonest if (ahead := [s for s in each if s > 0])), None)

    def turns(self):
        """Lets everyone work in turn until nothing changes any more, and yields after each."""
        decided = None
        for _ in range(MOST_ROUNDS):
            before = (self.api.revision, self.steps)
            for name in self.machines:
                if write := self.run_agent(name):
                    self.send(write)
                yield
            self.run_kubernetes()
            # With nothing new to read, the coordinator would decide the same again.
            if decided != (self.api.revision, self._refusals, self.readings):
                decided = (self.api.revision, self._refusals, self.readings)
                self.coordinate()
            yield
            if (self.api.revision, self.steps) == before:
                return
        raise Violation(f"rest: the writes never end: {[write.key for write in self.landed[-6:]]}")
