"""Simulates one Upgrade's run by calling `decide` until the run has ended or can go no further."""

import dataclasses
import math
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from msgspec.structs import replace

from agent.api.core import StackWorkload
from agent.api.errors import AgentError
from agent.api.host import Host
from agent.api.meta import Json
from agent.api.units import moment
from agent.api.upgrade import Upgrade
from agent.api.waits import Code, Wait
from agent.k0s.system import KONNECTIVITY_AGENT, KONNECTIVITY_IMAGE, KONNECTIVITY_POD_SECONDS
from agent.k0s.version import Minor
from agent.rollout.cluster.snapshot import Cluster, GateReading, ProofReading
from agent.rollout.decide import decide
from agent.rollout.drain.fates import EVICTIONS
from agent.rollout.executor.drains import drain_of, needs_no_drain
from agent.rollout.executor.gates import worker_budget
from agent.rollout.executor.images import pinned_images
from agent.rollout.executor.profiles import SERVED_WITHIN
from agent.rollout.executor.rollout import Rollout
from agent.rollout.forecast import standins
from agent.rollout.intent.goal import Goal
from agent.rollout.queue import WAITS_BEFORE_GIVING_WAY, queue_of
from agent.rollout.slots.protocol import watch_ends
from agent.rollout.slots.turns import MOST_SLOTS
from agent.rollout.system import widening
from agent.rollout.system.parts import PROVEN_BY, STEADY
from agent.rollout.triggers.table import goal_of, intent_of

# The cost of a decision and the number of turns both grow with the number of hosts. To stay fast, the
# simulation of a run with more hosts than this lets many workers go at once after the canary, in the real
# order.
ONE_BY_ONE = 20
# The limit on consecutive decisions without a restart. One host's turn takes about ten.
_MOST_PASSES = 2000


@dataclass
class Play:
    """The state and the results of one simulated run of the Upgrade called `name`."""

    name: str
    snapshot: Cluster
    configs: standins.Configs
    gates: tuple[GateReading, ...]
    one_by_one: int
    # Each host that has restarted for this Upgrade, with the version that it started.
    restarts: list[tuple[str, str]] = field(default_factory=list)
    # The waits that the simulation went through, by code. They end by themselves, or the spec asks for them.
    skipped_waits: dict[str, Wait] = field(default_factory=dict)
    # The seconds spent in probation, and in waiting for the system pods.
    seconds: float = 0.0
    # How many workers would go at once in the real run. It is None until the simulation lets more go.
    _real_max_unavailable: int | None = None
    # Whether the watch of the system pods has been skipped since the last turn.
    _watched: bool = False
    # The value of `seconds` when the first controller started each new minor, which begins a rollout of system pods.
    _minor_began: dict[Minor, float] = field(default_factory=dict)
    _gave_way: bool = False
    # Whether the run goes wide by itself. Finding out examines every pod, and the answer holds as hosts finish.
    _widens: bool = False
    reboots: list[str] = field(default_factory=list)
    # The worker profiles that do not have the spec's values yet.
    changing: set[str] = field(default_factory=set)

    @property
    def upgrade(self) -> Upgrade:
        return self.snapshot.upgrades[self.name]

    @property
    def stuck(self) -> tuple[Wait, ...]:
        """The waits that remain when the simulation stops, which only a person can end.

        Waits for Helm charts are left out, as are those of hosts that only the simulation let go so early.
        """
        early = (
            {slot.host for slot in self.snapshot.ledger.slots[self._real_max_unavailable :]}
            if self._real_max_unavailable
            else set()
        )
        waits = self.upgrade.status.waits
        return tuple(wait for wait in waits if wait.code != Code.CHART and wait.host not in early)

    @property
    def _change(self) -> Json:
        return config.change if (config := self.upgrade.spec.config) else {}

    def run(self) -> None:
        """Simulate the run, by finishing restarts and skipping waits until neither is possible."""
        self.changing = standins.changing_profiles(self._change, self.snapshot, self.configs)
        self._settle()
        while self._end_turns() or self._skip_one_wait():
            self._settle()
        self._wait_for_slow_pods(self.slow_rounds)
        # k0s applies Helm charts, and the simulation has no stand-in for that, so assume that these waits end.
        self.skipped_waits |= {
            wait.code: wait for wait in self.upgrade.status.waits if wait.code == Code.CHART
        }

    def _settle(self) -> None:
        """Let the agents and the coordinator act alternately, with the clock stopped, until nothing changes."""
        for _ in range(_MOST_PASSES):
            self._let_agents_report()
            if self._whole_wave_may_restart:
                return
            before = standins.with_gates_read(self.snapshot, self.gates)
            self.snapshot = standins.written(before, decide(before))
            if self.snapshot is before:
                return
        raise AgentError("the forecast does not come to an end", "This is a bug. Please report it.")

    @property
    def _whole_wave_may_restart(self) -> bool:
        """Whether a large run has ordered every slot's host to restart. More decisions would only report that."""
        slots = self.snapshot.ledger.slots
        is_large = self._widens or self._real_max_unavailable is not None
        return is_large and bool(slots) and len(self._hosts_restarting_now()) == len(slots)

    def _let_agents_report(self) -> None:
        """Give each Host the status that its agent would report for its present spec."""
        answers = (
            (host, standins.reported_status(host, self.configs, self.changing))
            for host in self.snapshot.hosts.values()
        )
        if new := {
            host.name: replace(host, status=said) for host, said in answers if said is not host.status
        }:
            self.snapshot = dataclasses.replace(self.snapshot, hosts=self.snapshot.hosts | new)

    def _end_turns(self) -> bool:
        """Finish the turn of each host that may restart now. Return whether there was such a host."""
        snapshot = self.snapshot
        if not (going := self._hosts_restarting_now()):
            return False
        done = {host.name: standins.switched(host) for host in going}
        nodes = {
            name: standins.with_kubelet(snapshot.nodes[name], host.status.version)
            for name, host in done.items()
            if name in snapshot.nodes
        }
        self.snapshot = dataclasses.replace(
            snapshot, hosts=snapshot.hosts | done, nodes=snapshot.nodes | nodes
        )
        ours = [each for each in going if each.spec.step and each.spec.step.upgrade == self.name]
        self._count_turns(ours, len(going))
        self._watched = False
        self._record_passed_wait(Code.OTHER_RUN)
        if any(not each.spec.controller for each in ours):
            self._raise_max_unavailable()
        return True

    def _count_turns(self, ours: list[Host], at_once: int) -> None:
        """Add the restarts that have just ended to the forecast, with the time that their probation takes.

        `ours` are this Upgrade's Hosts as they were before. `at_once` is how many hosts the simulation restarted
        together.
        """
        for host in ours:
            if not host.status.phase.in_flight:
                self.restarts.append((host.name, self.snapshot.hosts[host.name].status.version))
            if minor := self._new_minor(host):
                self._minor_began.setdefault(minor, self.seconds)
            if host.spec.step and standins.needs_reboot(host, host.spec.step):
                self.reboots.append(host.name)
        rounds = math.ceil(at_once / self._real_max_unavailable) if self._real_max_unavailable else 1
        self.seconds += rounds * max((each.spec.order.probation for each in ours), default=0)

    def _new_minor(self, before: Host) -> Minor | None:
        """Return the minor that this controller runs after its turn, or None if it has not changed."""
        minor = Minor.of(self.snapshot.hosts[before.name].status.version)
        return minor if before.spec.controller and minor != Minor.of(before.status.version) else None

    @property
    def slow_daemon_set(self) -> StackWorkload | None:
        """konnectivity-agent, if k0s replaces its pods because the run changes the controllers' minor."""
        if not self._minor_began or _konnectivity_is_pinned(self.upgrade, self.snapshot):
            return None
        return next(
            (each for each in self.snapshot.system.daemon_sets if each.name == KONNECTIVITY_AGENT), None
        )

    @property
    def slow_rounds(self) -> int:
        """How many rounds of replacements the pods of `slow_daemon_set` need."""
        return widening.rounds_to_replace(daemon_set) if (daemon_set := self.slow_daemon_set) else 0

    def _wait_for_slow_pods(self, rounds: int) -> None:
        """Count the time until the newest rollout has made this many rounds, and its pods have stayed up."""
        if rounds:
            replaced = max(self._minor_began.values()) + rounds * KONNECTIVITY_POD_SECONDS
            self.seconds = max(self.seconds, replaced + STEADY.total_seconds())

    def _hosts_restarting_now(self) -> list[Host]:
        """Return the hosts that may restart now in the simulation.

        Once as many hosts are stuck as the real `workers.maxUnavailable` allows, those behind them are left out.
        """
        going, stuck = [], 0
        for slot in self.snapshot.ledger.slots:
            if (host := self.snapshot.hosts.get(slot.host)) and standins.has_turn(host):
                going.append(host)
            elif (stuck := stuck + 1) == self._real_max_unavailable:
                break
        return going

    def _raise_max_unavailable(self) -> None:
        """In a large run, raise `workers.maxUnavailable` so that the simulation needs fewer decisions."""
        if self._real_max_unavailable or self._widens:
            return
        goal = goal_of(self.upgrade, self.snapshot)
        if goal.run is None or len(goal.run.hosts) <= self.one_by_one:
            return
        rollout = Rollout(goal, goal.run, self.snapshot)
        if goal.spec.workers.max_unavailable is None and self._mostly_undrained(rollout):
            self._widens = True
            return
        self._real_max_unavailable = min(max(worker_budget(rollout) - len(rollout.strays), 1), MOST_SLOTS)
        room = MOST_SLOTS // self._real_max_unavailable * self._real_max_unavailable
        # The new limit is a multiple of the real one, so that the real number of rounds can still be counted.
        if worker_budget(rollout) < MOST_SLOTS:
            self._edit(workers=replace(goal.spec.workers, max_unavailable=room + len(rollout.strays)))

    def _mostly_undrained(self, rollout: Rollout) -> bool:
        """Whether few of the remaining hosts move pods. The others soon go many at a time, as they are."""
        drains = (
            dataclasses.replace(drain_of(rollout, each), in_place=needs_no_drain(rollout, each))
            for each in rollout.pending
        )
        return sum(not each.in_place or bool(each.pods(*EVICTIONS)) for each in drains) <= self.one_by_one

    def _skip_container_watch(self, goal: Goal, codes: set[str]) -> bool:
        """Skip the seconds for which the containers of undrained Nodes are watched, and add them to the total."""
        if Code.CONTAINERS not in codes:
            return False
        snapshot = self.snapshot
        held = (slot for slot in snapshot.ledger.slots if slot.watch and slot.host in snapshot.hosts)
        end = max((watch_ends(slot, snapshot.hosts[slot.host]) for slot in held), default=snapshot.now)
        if goal.name == self.name:
            self.seconds += max((end - snapshot.stamp).total_seconds(), 0)
        return self._skip_to(end)

    def _skip_one_wait(self) -> bool:
        """Skip past one wait of the run that is first in the queue, and return whether there was a wait to skip.

        A wait is skipped only if time would end it, or if the spec itself asks for it.
        """
        goal = self._first_goal()
        codes = {wait.code for wait in goal.upgrade.status.waits}
        skips = (
            self._skip_container_watch,
            self._skip_schedule,
            self._skip_running_work,
            self._skip_system_watch,
            self._skip_profiles,
        )
        if any(skip(goal, codes) for skip in skips):
            return True
        if not goal.unfinished and (times := goal_of(self.upgrade, self.snapshot).awaited.values()):
            return self._skip_to(min(map(moment, times)), Code.NOT_YET)
        return any(skip(goal, codes) for skip in (self._skip_soak, self._skip_other_run, self._skip_pause))

    def _skip_to(self, end: datetime | None, *codes: Code) -> bool:
        """Advance the clock to `end` if that is in the future, and record the waits with these codes as skipped."""
        if end is None or end <= self.snapshot.now:
            return False
        for code in codes:
            self._record_passed_wait(code)
        self._tick(end - self.snapshot.now)
        return True

    def _skip_schedule(self, goal: Goal, codes: set[str]) -> bool:
        if codes.isdisjoint({Code.WINDOW, Code.PAUSED}):
            return False
        return self._skip_to(goal.schedule(self.snapshot).next_turn, Code.WINDOW, Code.PAUSED)

    def _skip_running_work(self, goal: Goal, codes: set[str]) -> bool:
        finished = standins.with_work_finished(self.snapshot, goal.upgrade.status.waits, goal.spec.drain)
        if finished:
            self._record_passed_wait(Code.RUNNING_WORK)
            self.snapshot = finished
        return finished is not None

    def _skip_system_watch(self, goal: Goal, codes: set[str]) -> bool:
        """Skip the time for which k0s's system pods must stay up, at most once between restarts, and add it to the
        total.
        """
        if Code.SYSTEM not in codes or self._watched:
            return False
        self._watched = True
        self.seconds += STEADY.total_seconds() if goal.name == self.name else 0
        if len({each.version for each in self.snapshot.controllers}) == 1:
            self._wait_for_slow_pods(min(self.slow_rounds, PROVEN_BY))
        self._tick(STEADY)
        return True

    def _skip_profiles(self, goal: Goal, codes: set[str]) -> bool:
        """Skip the wait for k0s to write a config change into the workers' ConfigMaps, by simulating that write."""
        if Code.PROFILE not in codes:
            return False
        if serving := standins.with_profiles(self.snapshot, self._change):
            self.snapshot = serving
            return True
        written = goal.run.config_written if goal.run else None
        return self._skip_to(written and written + SERVED_WITHIN)

    def _skip_soak(self, goal: Goal, codes: set[str]) -> bool:
        """Skip to the time when the next release of `spec.follow` is due."""
        due = goal.following.due if goal.following else None
        return Code.NOT_YET in codes and self._skip_to(due, Code.NOT_YET)

    def _skip_other_run(self, goal: Goal, codes: set[str]) -> bool:
        """If another Upgrade's run goes first but waits for a person, skip to when it makes way for this one."""
        if Code.OTHER_RUN not in self._own_waits or goal.name == self.name or self._gave_way:
            return False
        self._gave_way = True
        self._tick(WAITS_BEFORE_GIVING_WAY)
        return True

    def _skip_pause(self, goal: Goal, codes: set[str]) -> bool:
        """Remove `spec.paused` or `spec.restartOnly`, as the operator will."""
        if Code.PAUSED not in codes or goal.name != self.name:
            return False
        if goal.spec.paused:
            self._record_passed_wait(Code.PAUSED)
            self._edit(paused=False)
            return True
        if goal.spec.restart_only is not None:
            self._edit(restart_only=None)
            return True
        return False

    def _first_goal(self) -> Goal:
        """Return the goal of the run that is first in the queue, or else the goal of the Upgrade being forecast."""
        entries = queue_of(intent_of(self.snapshot).goals, self.snapshot).entries
        return entries[0].goal if entries else goal_of(self.upgrade, self.snapshot)

    @property
    def _own_waits(self) -> set[str]:
        return {wait.code for wait in self.upgrade.status.waits}

    def _record_passed_wait(self, code: Code) -> None:
        """Note that the run goes through its present wait with this code. Only the first of each code is kept."""
        self.skipped_waits = {
            wait.code: wait for wait in self.upgrade.status.waits if wait.code == code
        } | self.skipped_waits

    def _tick(self, length: timedelta) -> None:
        """Advance the simulated clock. Agents that were alive are assumed to keep reporting meanwhile."""
        now = self.snapshot.now + length
        heard, listings = dict.fromkeys(self.snapshot.hosts, now), self.snapshot.listings
        if self._first_goal().release_wait:
            listings = {url: dataclasses.replace(each, at=now) for url, each in listings.items()}
        proofs = {url: _read_later(each, length) for url, each in self.snapshot.proofs.items()}
        self.snapshot = dataclasses.replace(
            self.snapshot, now=now, heard=heard, listings=listings, proofs=proofs
        )

    def _edit(self, **fields: object) -> None:
        edited = replace(self.upgrade, spec=replace(self.upgrade.spec, **fields))
        self.snapshot = standins.with_upgrade(self.snapshot, edited)


def _read_later(reading: ProofReading, length: timedelta) -> ProofReading:
    """Return the `provenBy` reading as if made `length` later, assuming that it would list the same releases."""
    proven = reading.proven and replace(reading.proven, made=reading.proven.made + length)
    return ProofReading(reading.at + length, proven, reading.problem)


def _konnectivity_is_pinned(upgrade: Upgrade, snapshot: Cluster) -> bool:
    goal = goal_of(upgrade, snapshot)
    pins = pinned_images(Rollout(goal, goal.run, snapshot)) if goal.run else {}
    return any(pinned == f"{KONNECTIVITY_IMAGE}.version" for pinned, _ in pins)


def play(name: str, snapshot: Cluster, configs: standins.Configs, one_by_one: int = ONE_BY_ONE) -> Play:
    """Simulate the run of the Upgrade called `name`, which must already be in the snapshot."""
    played = Play(
        name, standins.with_rollouts_finished(snapshot), configs, snapshot.gate_readings, one_by_one
    )
    played.run()
    return played
