"""The faults of one schedule.

Two coordinators both believe that they lead. Each object is read at a version of its own. A write may land late,
twice, or never, and its writer is not told which.
"""

from collections import Counter

from agent.api import kinds
from agent.host.state.journal import Leg
from tests.sim.cluster import NEW, NEWER
from tests.sim.promises import Violation
from tests.sim.scenario import draw_spec, versions_of

_JUMPS = (-86400, -600, 0, 600, 86400)


class Storm:
    def __init__(self, cluster, scenario, dice):
        self.cluster, self.scenario, self.dice = cluster, scenario, dice
        self.faults = Counter()
        self.staleness = dice.choice((0.05, 0.2, 0.5))
        self.lateness = dice.choice((0.03, 0.1, 0.3))
        self.mishaps = dice.choice((0.04, 0.08, 0.16))
        # Of the two coordinators' clocks.
        self.skews = [0, 0]
        self.in_flight = []
        # By name, the hosts that reach no API server, and their Host as they last saw it.
        self.cut_off = {}
        # What the last decision rested on, if it was fresh and all that came of it was sent.
        self._decided = None

    def blow(self, turns):
        dice, cluster = self.dice, self.cluster
        if dice.random() < 0.3:
            self._befall(Storm._bad_release)
        self._befall(dice.choice(self._MISHAPS))
        idle = 0
        for _ in range(turns):
            steps = cluster.steps
            dice.choice(self._TURNS)(self)
            idle = idle + 1 if cluster.steps == steps else 0
            if idle == 3:
                self._befall(
                    dice.choice((Storm._pass_time, Storm._pass_time, Storm.mend, *self._MISHAPS[-3:]))
                )
            opening = cluster.opening
            # The races are in the short time between a grant and its acceptance, so mishaps gather there.
            if dice.random() < self.mishaps * (1 + 2 * opening):
                self._befall(dice.choice(self._MISHAPS + self._RACES * opening))
            elif cluster.busy and dice.random() < 2 * self.mishaps:
                self._befall(dice.choice(self._MID_SWITCH))
            cluster.promises.check()

    def _befall(self, mishap):
        """A mishap gives what it did, or nothing if it found nothing to do."""
        if told := mishap(self):
            self._count(mishap.__name__.strip("_").replace("_", " "), told)

    def _count(self, fault, told):
        self.faults[fault] += 1
        if self.cluster.say:
            self.cluster.say(f"FAULT {fault}: {told}")

    # Everyone's turns, over a bad network.

    def _pick(self, versions):
        if len(versions) == 1 or self.dice.random() < 0.6:
            return versions[-1]
        back = self.dice.randrange(1, min(len(versions), self.dice.choice((2, 4, len(versions)))))
        if seen := versions[-1 - back]:
            self._count("stale read", f"{type(seen).__name__} {seen.name} @{seen.metadata.resource_version}")
        return seen

    def _reader(self):
        return self._pick if self.dice.random() < self.staleness else None

    def _coordinate(self):
        cluster, pick, skew = self.cluster, self._reader(), self.dice.choice(self.skews)
        basis = None if pick else (cluster.api.revision, cluster.readings, cluster.uptime // 30, skew)
        if basis is None or basis != self._decided:
            self._decided = basis
            for write in cluster.decide(pick, skew):
                self._post(write)

    def _agents(self):
        cluster, dice = self.cluster, self.dice
        cluster.pace = dice.choice((1, 2, 4, 8))
        for name in cluster.machines:
            if name in self.cut_off:
                cluster.run_agent(name, lambda versions, name=name: self.cut_off[name])
            elif dice.random() < 0.9:
                # An agent at rest seldom reads at all.
                pick = self._reader() if dice.random() < 0.4 else None
                if write := cluster.run_agent(name, pick):
                    self._post(write)
        cluster.run_kubernetes()
        cluster.tick(dice.choice((0, 0, 1, 5)))

    def _post(self, write):
        if self.dice.random() >= self.lateness:
            self.cluster.send(write)
            return
        self._decided = None
        fault = self.dice.choice(("late write", "late write", "lost write", "lost reply"))
        self._count(fault, write.key)
        if fault == "lost reply":
            # It has landed, and the client tries the next API server with it.
            self.cluster.send(write)
        if fault != "lost write":
            self.in_flight.append(write)

    def deliver(self):
        if self.in_flight:
            write = self.in_flight.pop(self.dice.randrange(len(self.in_flight)))
            if self.cluster.say:
                self.cluster.say(f"a late write arrives: {write.key}")
            self.cluster.send(write)

    _TURNS = (*[_coordinate] * 4, *[_agents] * 4, deliver)

    # What befalls coordinators and hosts.

    def _machine(self):
        """More often than not, one that holds a slot."""
        held = [slot.host for slot in self.cluster.slots] if self.dice.random() < 0.6 else ()
        return self.cluster[self.dice.choice(held or tuple(self.cluster.machines))]

    def _coordinator_crash(self):
        writes, self._decided = self.cluster.decide(), None
        sent = writes[: self.dice.randrange(len(writes) + 1)]
        for write in sent:
            self.cluster.send(write)
        return f"after {len(sent)} of {len(writes)} writes"

    def _coordinator_freeze(self):
        writes = self.cluster.decide()
        self.in_flight += writes
        return [write.key for write in writes]

    def _agent_crash(self):
        (machine := self._machine()).crash_agent()
        return machine.name

    def _power_cut(self):
        (machine := self._machine()).power_off()
        if self.dice.random() < 0.8:
            machine.power_on()
        return f"{machine.name}, which {'boots' if machine.powered else 'stays off'}"

    def _partition(self):
        name = self._machine().name
        self.cut_off.setdefault(name, self.cluster.host(name))
        return name

    def _api_outage(self):
        """With no API server at all, each host must finish its switch, undo it, or stop and say so."""
        cluster = self.cluster
        for _ in range(60):
            busy = [
                each for each in cluster.busy if each.powered and each.journal.attempt.leg is not Leg.STRANDED
            ]
            if not busy:
                return "it has lasted until every switch was over"
            for machine in busy:
                cluster.run_agent(machine.name, lambda versions: None)
            if all(each.waits_for_time for each in busy):
                cluster.tick(max(0, min(each.hold.deadline for each in busy) - cluster.uptime))
        raise Violation(f"promise 3: with no API server, the switch of {busy[0].name} never ends")

    def _bad_release(self):
        """Of a version that it has yet to prove, so that there is always a good one to go back to."""
        machine = self._machine()
        step = (
            machine.journal.attempt.step
            if machine.journal.attempt
            else self.cluster.host(machine.name).spec.step
        )
        version = step.version if step and step.version else NEW
        if self.cluster.promises.has_kept(machine.name, version):
            return None
        machine.bad[version] = self.dice.choice(("crashes", "ails"))
        return f"{version} {machine.bad[version]} on {machine.name}"

    def _sick_host(self):
        machine = self._machine()
        flaw = self.dice.choice(("ill", "blocked", "blocked", "lacks_directories", "download_hangs"))
        setattr(machine, flaw, True)
        return f"{machine.name}: {flaw}"

    def _bad_hook(self):
        machine, hooks = self._machine(), self.dice.choice(("drain_hooks", "switch_hooks"))
        if not getattr(machine, hooks):
            return None
        setattr(machine, hooks, self.dice.choice(("fail", "hang")))
        return f"{machine.name}: {hooks} {getattr(machine, hooks)}"

    def _second_failure(self):
        free = sorted(self.cluster.machines.keys() - {slot.host for slot in self.cluster.slots})
        if not free:
            return None
        self.cluster[name := self.dice.choice(free)].ill = True
        return name

    def _closed_gate(self):
        self.cluster.gate_closed = "a volume is degraded" * bool(self.cluster.readings)
        return self.cluster.gate_closed

    def mend(self):
        self.cut_off.clear()
        self.cluster.gate_closed = ""
        for machine in self.cluster.machines.values():
            machine.ill = machine.blocked = machine.lacks_directories = machine.download_hangs = False
            machine.drain_hooks, machine.switch_hooks = (
                machine.drain_hooks and "pass",
                machine.switch_hooks and "pass",
            )
            machine.power_on()
        if self.cluster.say:
            self.cluster.say("every host is mended")

    def _clock_jump(self):
        jump, whose = self.dice.choice(_JUMPS), self.dice.randrange(3)
        if whose < len(self.skews):
            self.skews[whose] = jump
            return f"{jump} s on coordinator {whose}"
        (machine := self._machine()).skew = jump
        return f"{jump} s on {machine.name}"

    def _pass_time(self):
        self.cluster.tick(self.dice.choice((self.cluster.next_event() or 30, 30, 700)))

    # What people do.

    def _foreign_cordon(self):
        # Never the first of several, so that evicted pods have somewhere to go.
        nodes = sorted(self.cluster.api.list(kinds.NODE))
        name = self.dice.choice(nodes[1:] or nodes)
        if self.cluster.node(name).spec.unschedulable:
            return None
        self.cluster.cordon(name)
        return name

    def _local_rollback(self):
        machine = self._machine()
        at_rest = machine.journal.attempt is None
        if not (machine.powered and machine.roll_back_by_hand()):
            return None
        if at_rest:
            # It takes no slot, and asks nobody about skew.
            self.cluster.promises.excused.add(machine.name)
            self.cluster.promises.by_hand.add(machine.name)
        return f"{machine.name}{', at rest' * at_rest}"

    def _brief_pause(self):
        names = list(self.cluster.api.list(kinds.UPGRADE))
        for name in names:
            self.cluster.request(name, pause=True)
            self._coordinate()
            self.cluster.request(name, pause=False)
        return names

    def _request(self):
        name = self._machine().name
        flags = ({"pause": True}, {"pause": False}, {"abort": True}, {"retry": True})
        asked = self.dice.choice((*flags, {"skip": (name,)}, {"rollback": name}))
        return self.cluster.upgrade() and self.cluster.request(**asked) and asked

    def _edit(self):
        versions = ({"version": version} for version in versions_of(self.scenario))
        change = self.dice.choice((*versions, {"paused": True}, {"paused": False}))
        return self.cluster.upgrade() and self.cluster.apply(**change) and change

    def _upgrade_deleted_or_added(self):
        name = self.dice.choice(("k0s", "other"))
        if self.cluster.upgrade(name):
            self.cluster.api.remove(kinds.UPGRADE, name)
            if self.dice.random() < 0.5:
                return f"{name} is deleted"
        spec = draw_spec(self.dice, NEW if name == "k0s" else NEWER)
        self.cluster.apply(name, **spec)
        return f"{name} is made anew, with {spec}"

    _MISHAPS = (
        *(_coordinator_crash, _coordinator_freeze, _agent_crash, _power_cut, _power_cut, _partition),
        *(_sick_host, _sick_host, _bad_hook, _bad_release, mend, _clock_jump, _pass_time),
        *(_closed_gate, _foreign_cordon, _upgrade_deleted_or_added, _edit, _request, _request),
        _local_rollback,
    )
    _MID_SWITCH = (
        _api_outage,
        _api_outage,
        _agent_crash,
        _power_cut,
        _power_cut,
        _bad_release,
        _local_rollback,
    )
    _RACES = (_brief_pause, _brief_pause, _partition, _second_failure, _coordinator_freeze, mend) * 4
