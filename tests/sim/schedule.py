"""One seeded schedule: a storm of faults, then a calm in which everything must come to rest.

Two coordinators both believe that they lead. Each object is read at a version of its own, and a write may land
late, or never. No reply is used, and a coordinator keeps no state, which covers lost replies and its crashes.
"""

import random
from collections import Counter

from agent.api import kinds
from agent.api.upgrade import Phase
from tests.sim.cluster import NEW, NEWER, OLD, Cluster
from tests.sim.promises import require

LAYOUTS = ("s1", "c1 w1 w2", "b1 w1 w2 w3", "c1 c2 b3", "c1 c2 b3 w1", "c1 w1 w2 w3 w4")
DIRECTORIES = [{"path": "/opt/a"}]


class Schedule:
    def __init__(self, seed, trace=lambda line: None):
        self.random = dice = random.Random(seed)
        self.trace = trace
        names = dice.choice(LAYOUTS)
        # Some begin with the controllers done, so that the storm reaches the workers.
        ahead = {name: NEW for name in names.split() if name[0] in "cb"} if dice.random() < 0.4 else {}
        self.cluster = cluster = Cluster(names, **ahead)
        cluster.api.forget_history()
        cluster.etcd_leader = dice.choice(cluster.etcd_members)
        self.nodes = sorted(cluster.api.list(kinds.NODE))
        if len(self.nodes) > 1 and dice.random() < 0.4:
            cluster.apps.deploy("web", self.nodes[-2:], min_available=dice.choice((1, 1, 2)))
        if dice.random() < 0.3:
            self._machine().bad[NEW] = dice.choice(("crashes", "ails"))
        for machine in cluster.machines.values():
            machine.bad.pop(machine.version, None)
            machine.blocked = dice.random() < 0.04
        self.staleness = dice.choice((0.02, 0.1, 0.3))
        self.lateness = dice.choice((0.02, 0.1, 0.3))
        self.skews = [0, 0]
        self.in_flight = []
        # By name, the hosts that reach no API server, and their Host as they last saw it.
        self.cut_off = {}
        self._apply("k0s")
        self.mishaps = dice.choice((0.02, 0.05, 0.1))

    def run(self):
        """Gives what happened, in counts. Raises a Violation."""
        dice = self.random
        # A head start in fair weather, so that the storm may break at any point of the run.
        self.cluster.work(dice.choice((0, dice.randrange(25 * len(self.cluster.machines)))))
        fair = len(self.cluster.restarts)
        for _ in range(dice.randrange(40, 160)):
            dice.choices((self._coordinate, self._agents, self._deliver), (4, 7, 1))[0]()
            opening = any(slot.id > self.cluster[slot.host].journal.order_id for slot in self.cluster.slots)
            # The races are in the short time between a grant and its acceptance, so mishaps gather there.
            if dice.random() < self.mishaps * (1 + 2 * opening):
                mishap = dice.choice(self._MISHAPS + self._RACES * opening)
                self.trace(f"{mishap.__name__[1:]}: {mishap(self)}")
            self.cluster.promises.check()
        stormy = len(self.cluster.restarts) - fair
        self._calm()
        outcomes = Counter(str(each.status.phase) for each in self.cluster.api.list(kinds.UPGRADE).values())
        return outcomes + Counter({"restarts": len(self.cluster.restarts), "restarts in a storm": stormy})

    def _pick(self, versions):
        if len(versions) == 1 or self.random.random() >= self.staleness:
            return versions[-1]
        return self.random.choice(versions[-self.random.choice((2, 4, len(versions))) :])

    def _coordinate(self):
        for write in self.cluster.decide(self._pick, self.random.choice(self.skews)):
            self._post(write)

    def _agents(self):
        for name in self.cluster.machines:
            if name in self.cut_off:
                self.cluster.run_agent(name, lambda versions, name=name: self.cut_off[name])
            elif self.random.random() < 0.8 and (write := self.cluster.run_agent(name, self._pick)):
                self._post(write)
        self.cluster.run_kubernetes()
        self.cluster.tick(self.random.choice((0, 0, 1, 5)))

    def _post(self, write):
        if self.random.random() >= self.lateness:
            self._send(write)
        elif self.random.random() < 0.7:
            self.in_flight.append(write)

    def _deliver(self):
        if self.in_flight:
            self._send(self.in_flight.pop(self.random.randrange(len(self.in_flight))))

    def _send(self, write):
        status = self.cluster.send(write)
        self.trace(f"{status} {write.verb} {write.key} {write.body}")

    def _machine(self):
        return self.random.choice(list(self.cluster.machines.values()))

    def _apply(self, name):
        dice = self.random
        spec = {
            "version": NEW if name == "k0s" else NEWER,
            "workers": {"maxUnavailable": dice.choice((1, 2, "50%"))},
            "probation": dice.choice(("0s", "0s", "5s")),
            "healthTimeout": "30s",
            "directories": dice.choice(([], DIRECTORIES)),
        }
        self.cluster.apply(name, **spec)
        return spec

    def _crash_agent(self):
        (machine := self._machine()).crash_agent()
        return machine.name

    def _cut_power(self):
        (machine := self._machine()).power_off()
        if self.random.random() < 0.8:
            machine.power_on()
        return machine.name, machine.powered

    def _partition(self):
        name = self.random.choice([slot.host for slot in self.cluster.slots] or [self._machine().name])
        self.cut_off.setdefault(name, self.cluster.host(name))
        return name

    def _sicken(self):
        flaw = self.random.choice(("ill", "blocked", "lacks_directories"))
        setattr(machine := self._machine(), flaw, True)
        return machine.name, flaw

    def _mend(self):
        self.cut_off.clear()
        for machine in self.cluster.machines.values():
            machine.ill = machine.blocked = machine.lacks_directories = False
            machine.power_on()

    def _jump_clock(self):
        self.skews[self.random.randrange(2)] = self.random.choice((-86400, -600, 0, 600, 86400))
        return self.skews

    def _pass_time(self):
        self.cluster.tick(self.random.choice((30, 700)))

    def _cordon(self):
        # Never the first of several, so that evicted pods have somewhere to go.
        name = self.random.choice(self.nodes[1:] or self.nodes)
        if not self.cluster.node(name).spec.unschedulable:
            self.cluster.cordon(name)
        return name

    def _fail_another(self):
        holders = {slot.host for slot in self.cluster.slots}
        machine = self._machine()
        machine.ill = machine.name not in holders
        return machine.name, machine.ill

    def _pause_briefly(self):
        for name in self.cluster.api.list(kinds.UPGRADE):
            self.cluster.request(name, pause=True)
            self._coordinate()
            self.cluster.request(name, pause=False)

    def _steer(self):
        skip = {"skip": (self._machine().name,)}
        asked = self.random.choice(
            ({"pause": True}, {"pause": False}, {"abort": True}, {"retry": True}, skip)
        )
        if self.cluster.upgrade():
            self.cluster.request(**asked)
        return asked

    def _edit(self):
        change = self.random.choice(
            ({"version": NEWER}, {"version": NEW}, {"version": OLD}, {"paused": True}, {"paused": False})
        )
        if not self.cluster.upgrade():
            return self._apply("k0s")
        self.cluster.apply(**change)
        return change

    def _replace(self):
        """Delete an Upgrade, or add one."""
        name = self.random.choice(("k0s", "other"))
        if not self.cluster.upgrade(name):
            return name, self._apply(name)
        self.cluster.api.remove(kinds.UPGRADE, name)
        return name, "deleted"

    _MISHAPS = (
        *(_crash_agent, _cut_power, _sicken, _mend, _mend, _jump_clock, _pass_time),
        *(_partition, _cordon, _steer, _steer, _edit, _replace),
    )
    _RACES = (_pause_briefly, _pause_briefly, _partition, _fail_another, _mend) * 4

    def _calm(self):
        cluster = self.cluster
        self.trace("the calm begins")
        # First with the damage still in place, which the gates must respect.
        cluster.settle()
        self._mend()
        for name in cluster.api.list(kinds.UPGRADE):
            cluster.apply(name, paused=False).request(name, pause=False)
        for turn in range(60):
            cluster.settle()
            if self._ended() and not self.in_flight:
                break
            while self.in_flight:
                self._deliver()
            self._abort_what_cannot_end()
            # A deadline that was set by a wrong clock may be a day away.
            cluster.tick(120 if turn < 10 else 86400)
        said = [(each.status.phase, each.status.message) for each in cluster.api.list(kinds.UPGRADE).values()]
        require(self._ended(), "rest", f"{said}, with slots for {[slot.host for slot in cluster.slots]}")
        for name, machine in cluster.machines.items():
            require(machine.healthy, "promise 3", f"{name} is left on {machine.files[0]}, not healthy")

    def _abort_what_cannot_end(self):
        """Once a controller was skipped, the workers wait for it, rightly, until a person steps in."""
        for name, upgrade in self.cluster.api.list(kinds.UPGRADE).items():
            if upgrade.status.skipped and any(wait.code == "VersionSkew" for wait in upgrade.status.waits):
                self.cluster.request(name, abort=True)

    def _ended(self):
        phases = {each.status.phase for each in self.cluster.api.list(kinds.UPGRADE).values()}
        return phases <= {Phase.COMPLETE, Phase.HALTED} and self.cluster.at_rest
