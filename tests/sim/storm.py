"""The faults of one schedule.

Two coordinators both believe that they lead. Each object is read at a version of its own. A write may land late,
twice, or never, and its writer is not told which.
"""

from collections import Counter

from agent.api import kinds
from agent.api.freeze import Freeze
from agent.api.upgradekinds import UPGRADE
from agent.host.state.journal import AttemptState
from agent.rollout.cluster.inventory import SILENT_AFTER
from tests.sim.cluster import NEW, NEWER
from tests.sim.forks import fork
from tests.sim.person import Person
from tests.sim.scenario import draw_spec
from tests.sim.upkeep import BAD_PROFILE, USUAL
from tests.sim.violation import Violation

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

    @property
    def person(self):
        return Person(self)

    def fork(self, dice=None):
        """A copy that goes its own way from here, once it has dice."""
        return fork(self, cluster=self.cluster.fork(), dice=dice, faults=Counter())

    def break_out(self):
        if self.dice.random() < 0.3:
            self._befall(Storm._bad_release)
        if self.cluster.upkeep:
            self._befall(self.dice.choice(self._OF_UPKEEP))
        self._befall(self.dice.choice(self._MISHAPS + self._RACES * self.cluster.opening))

    def blow(self, turns):
        dice, cluster = self.dice, self.cluster
        idle = 0
        for _ in range(turns):
            steps = cluster.steps
            dice.choice(self._TURNS)(self)
            idle = idle + 1 if cluster.steps == steps else 0
            if idle == 3:
                self._befall(
                    dice.choice(
                        (
                            Storm._pass_time,
                            Storm._pass_time,
                            Storm.mend,
                            Storm._step_in,
                            Storm._step_in,
                            Storm._local_rollback,
                        )
                    )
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
            self.count(mishap.__name__.strip("_").replace("_", " "), told)

    def count(self, fault, told):
        self.faults[fault] += 1
        if self.cluster.say:
            self.cluster.say(f"FAULT {fault}: {told}")

    # Everyone's turns, over a bad network.

    def _pick(self, versions):
        if len(versions) == 1 or self.dice.random() < 0.6:
            return versions[-1]
        back = self.dice.randrange(1, min(len(versions), self.dice.choice((2, 4, len(versions)))))
        if seen := versions[-1 - back]:
            self.count("stale read", f"{type(seen).__name__} {seen.name} @{seen.metadata.resource_version}")
        return seen

    def _reader(self):
        return self._pick if self.dice.random() < self.staleness else None

    def coordinate(self):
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
        self.count(fault, write.key)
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

    _TURNS = (*[coordinate] * 4, *[_agents] * 4, deliver)

    # What befalls coordinators and hosts.

    def some_machine(self):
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

    def _stuck_watch(self):
        """One coordinator acknowledges a request. The other goes on, and hears of all but that request."""
        cluster, old = self.cluster, self.cluster.api.list(UPGRADE)
        if not old:
            return None

        def pick(versions):
            if request == "Freeze":
                return None if isinstance(versions[-1], Freeze) else versions[-1]
            return next((each for each in old.values() if any(each is it for it in versions)), versions[-1])

        name, request = self.dice.choice(tuple(old)), self.dice.choice(("Freeze", "spec.paused", "abort"))
        if request == "Freeze":
            cluster.freeze()
        elif request == "abort":
            cluster.request(name, abort=True)
        else:
            cluster.apply(name, paused=True)
        for _ in range(5):
            cluster.coordinate()
        for _ in range(5):
            for write in cluster.decide(pick):
                cluster.send(write)
            self._agents()
        return f"since before the {request}"

    def _agent_crash(self):
        (machine := self.some_machine()).crash_agent()
        return machine.name

    def _agent_stop(self):
        machine = self.some_machine()
        if not (machine.powered and machine.agent_runs):
            return None
        if (write := machine.stop_agent()) and machine.name not in self.cut_off:
            self._post(write)
        machine.agent_runs = self.dice.random() < 0.5
        return f"{machine.name}, which {'starts again' if machine.agent_runs else 'stays stopped'}"

    def _long_silence(self):
        if not self.cluster.heartbeats:
            return None
        self.cut(name := self.some_machine().name)
        self.cluster.tick(SILENT_AFTER.total_seconds())
        self._agents()
        return name

    def _power_cut(self):
        (machine := self.some_machine()).power_off()
        if self.dice.random() < 0.8:
            machine.power_on()
        return f"{machine.name}, which {'boots' if machine.powered else 'stays off'}"

    def cut(self, name):
        self.cut_off.setdefault(name, self.cluster.host(name))

    def _partition(self):
        self.cut(name := self.some_machine().name)
        return name

    def _api_outage(self):
        """With no API server at all, each host must finish its switch, undo it, or stop and say so."""
        cluster = self.cluster
        for _ in range(60):
            busy = [
                each
                for each in cluster.busy
                if each.powered
                and each.agent_runs
                and each.journal.attempt.state is not AttemptState.STRANDED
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
        machine = self.some_machine()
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

    def _reboot_signal(self):
        machine = self.some_machine()
        machine.signal, machine.signal_sticks = True, self.dice.random() < 0.3
        return f"{machine.name}{', for good' * machine.signal_sticks}"

    def _reboot_inhibited(self):
        (machine := self.some_machine()).inhibited = True
        return machine.name

    def _bad_profile(self):
        machine = self.some_machine()
        if machine.kubelet != USUAL or self.scenario.spec.get("config") is None:
            return None
        machine.bad[BAD_PROFILE] = "ails"
        return machine.name

    def _sick_host(self):
        machine = self.some_machine()
        flaw = self.dice.choice(("ill", "blocked", "blocked", "lacks_directories", "download_hangs"))
        setattr(machine, flaw, True)
        return f"{machine.name}: {flaw}"

    def _bad_hook(self):
        machine, hooks = self.some_machine(), self.dice.choice(("drain_hooks", "switch_hooks"))
        if not getattr(machine, hooks):
            return None
        setattr(machine, hooks, self.dice.choice(("fail", "hang")))
        return f"{machine.name}: {hooks} {getattr(machine, hooks)}"

    def _second_failure(self):
        """Of a host that holds no slot. While a controller holds one, of another controller if there is one."""
        cluster, held = self.cluster, {slot.host for slot in self.cluster.slots}
        free = sorted(cluster.machines.keys() - held)
        if held.intersection(cluster.etcd_members):
            free = [name for name in free if name in cluster.etcd_members] or free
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
            machine.agent_runs, machine.inhibited = True, False
            machine.power_on()
        if self.cluster.say:
            self.cluster.say("every host is mended")

    def _clock_jump(self):
        jump, whose = self.dice.choice(_JUMPS), self.dice.randrange(3)
        if whose < len(self.skews):
            self.skews[whose] = jump
            return f"{jump} s on coordinator {whose}"
        machine = self.some_machine()
        machine.skew, machine.clock_jumped = jump, True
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
        machine = self.some_machine()
        at_rest = machine.journal.attempt is None
        if not (machine.powered and machine.agent_runs and machine.roll_back_by_hand()):
            return None
        if at_rest:
            # It takes no slot, and asks nobody about skew.
            self.cluster.promises.excused.add(machine.name)
            self.cluster.promises.by_hand.add(machine.name)
        return f"{machine.name}{', at rest' * at_rest}"

    def _brief_pause(self):
        self.cluster.freeze()
        self.coordinate()
        self.cluster.thaw()
        return "a Freeze comes and goes"

    def _step_in(self):
        self.person.step_in()

    def _upgrade_deleted_or_added(self):
        name = self.dice.choice(("k0s", "other"))
        if self.cluster.upgrade(name):
            self.cluster.api.remove(UPGRADE, name)
            if self.dice.random() < 0.5:
                return f"{name} is deleted"
        spec = draw_spec(self.dice, NEW if name == "k0s" else NEWER)
        self.cluster.apply(name, **spec)
        return f"{name} is made anew, with {spec}"

    _MISHAPS = (
        *(_coordinator_crash, _coordinator_freeze, _agent_crash, _power_cut, _power_cut, _partition),
        *(_sick_host, _sick_host, _bad_hook, _bad_release, mend, _clock_jump, _pass_time),
        *(_closed_gate, _foreign_cordon, _upgrade_deleted_or_added, _step_in, _step_in),
        *(_local_rollback, _agent_stop, _long_silence, _stuck_watch),
    )
    _MID_SWITCH = (
        _api_outage,
        _api_outage,
        _agent_crash,
        _agent_stop,
        _power_cut,
        _power_cut,
        _bad_release,
        _local_rollback,
    )
    _OF_UPKEEP = (_reboot_signal, _reboot_inhibited, _bad_profile, _bad_profile)
    _RACES = (_brief_pause, _brief_pause, _partition, _second_failure, _coordinator_freeze, mend) * 4
