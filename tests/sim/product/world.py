"""The machines, the API server, the coordinator and the clock of one scenario."""

from collections import Counter
from datetime import timedelta

from agent.api import kinds
from agent.api.meta import NAMESPACE
from agent.api.slots import LEASE_NAME, read_ledger
from agent.api.upgradekinds import UPGRADE
from tests.sim.api import Api
from tests.sim.product.agents import Agent
from tests.sim.product.coordinator import Coordinator
from tests.sim.product.record import Record
from tests.sim.product.releases import FIRST, Build, Flaw
from tests.sim.product.rules import Rules, broken

# After each change the coordinator is asked again at these times, since its own timers are not known here.
_LOOKS = tuple(timedelta(seconds=each) for each in (35, 100, 330))
_LIST_READ_EVERY = timedelta(hours=1)
# Far more than three Upgrades need for all their work.
_MOST_ROUNDS = 700


class World:
    def __init__(self, dice, names, flaws, unsteadiness=0.0, story=None):
        self.dice, self.flaws, self.story = dice, dict(flaws), story
        self.api = Api()
        self.api.now += timedelta(hours=12)
        self.agents, self.counts = {}, Counter()
        # What the list of releases names now, and whether every gate is closed.
        self.listed, self.gate_closed = [Build(FIRST)], False
        # By host, when its agent last wrote its status.
        self.heard = {}
        self.deleted_freezes = frozenset()
        self.record = Record(self)
        self.rules = Rules(self)
        self.coordinator = Coordinator(self, unsteadiness)
        self._changed = self.now
        # By host, the Host and the time at which its agent last had nothing to do.
        self._idle = {}
        self.api.watchers.append(self.rules.object_changed)
        self.api.put(kinds.LEASE, LEASE_NAME, {}, NAMESPACE)
        for name in names:
            self.join(name, Build(FIRST))
        self.run_for(timedelta(0))
        if story:
            story.follow(self)

    @property
    def now(self):
        return self.api.now

    @property
    def slots(self):
        return read_ledger(self.api.get(kinds.LEASE, LEASE_NAME, NAMESPACE)).slots

    def host(self, name):
        return self.api.get(kinds.HOST, name, NAMESPACE)

    def upgrade(self, name):
        return self.api.get(UPGRADE, name)

    def say(self, line, detail=False):
        if self.story:
            self.story.tell(self.now, line, detail)

    def count(self, what):
        self.counts[what] += 1

    def join(self, name, build):
        agent = self.agents[name] = Agent(self, name, build)
        if agent.controller:
            self.api.put(kinds.HOST, name, {"spec": {"controller": True}}, NAMESPACE)
        self._post_node(agent)

    def stir(self):
        """Something has changed that is not an object of the API."""
        self._changed = self.now
        self._idle.clear()
        self.coordinator.wake()

    # What the agents report of their machines.

    def flaw_met(self, agent, build):
        flaw = self.flaws.get(build)
        if flaw is Flaw.FAILS_ONCE:
            del self.flaws[build]
        return None if agent.controller and flaw in (Flaw.FAILS_ON_WORKERS, Flaw.CRASHES_LATE) else flaw

    def turn_begins(self, agent, attempt):
        change = f"goes from {attempt.before} to {attempt.target}" if attempt.target != attempt.before else ""
        work = " and ".join(filter(None, (change, "reboots" * attempt.reboots))) or "restarts k0s"
        self.say(f"{agent.name} {work}, for run {attempt.step.run} of {attempt.step.upgrade}")
        self.count("turn")
        self.rules.turn_begins(agent, attempt)

    def turn_ended(self, agent, attempt, failed):
        if failed:
            self.say(f"{attempt.target} fails on {agent.name}, which goes back to {attempt.before}")
            self.count("failed turn")
        self.record.turn_ended(agent, attempt, failed)

    def crashed(self, agent):
        self.say(
            f"{agent.build} crashes on {agent.name}, and {'stays down' if agent.crashing else 'recovers'}"
        )
        self.count("late crash")
        self.record.crashed(agent)

    # How it moves.

    def run_rounds(self, rounds):
        """Stops in the middle of whatever goes on. The clock moves only while a host has its turn."""
        for _ in range(rounds):
            if self._round():
                continue
            self._quiet()
            if not (
                ends := [each.next_event for each in self.agents.values() if each.attempt and each.powered]
            ):
                return
            self._jump(min(ends))

    def run_for(self, length):
        end = self.now + length
        for _ in range(_MOST_ROUNDS):
            if self._round():
                continue
            self._quiet()
            if self.now >= end:
                return
            self._jump(min(end, self._next_moment()))
        raise broken(4, "the cluster does not come to rest")

    def _round(self):
        """Each agent and the coordinator get one pass. Returns whether any of them had something to do."""
        before = self.api.revision
        for agent in self.agents.values():
            self._run_agent(agent)
        decided = self.coordinator.work()
        if self.api.revision != before:
            self._changed = self.now
        elif not decided and self._list_is_due():
            self.coordinator.read_list()
            return True
        return decided or self.api.revision != before

    def _run_agent(self, agent):
        host, due = self.host(agent.name), agent.next_event
        if host is None or (self._idle.get(agent.name) is host and not (due and due <= self.now)):
            return
        if agent.powered and (status := agent.work(host)) != host.status:
            self.api.put_status(kinds.HOST, agent.name, status, NAMESPACE)
            self.heard = self.heard | {agent.name: self.now}
        else:
            self._idle[agent.name] = host
        self._post_node(agent)

    def _post_node(self, agent):
        """A Node stays Ready through a turn, which is too short for Kubernetes to notice."""
        if agent.controller:
            return
        node, kubelet = self.api.get(kinds.NODE, agent.name), agent.version.rpartition(".")[0]
        ready = str(not agent.crashing) if agent.running else "Unknown"
        shown = node and (node.status.conditions[0].status, node.status.node_info.kubelet_version)
        if shown != (ready, kubelet):
            status = {
                "conditions": [{"type": "Ready", "status": ready}],
                "nodeInfo": {"kubeletVersion": kubelet},
            }
            self.api.put(kinds.NODE, agent.name, {"status": status})

    def _list_is_due(self):
        follows = [each.status.follow for each in self.api.list(UPGRADE).values() if each.spec.follow]
        if not follows or (listing := self.coordinator.listing) is None:
            return bool(follows)
        soaked = any(each and each.due and listing.at < each.due <= self.now for each in follows)
        return soaked or self.now - listing.at >= _LIST_READ_EVERY

    def _quiet(self):
        """The coordinator has read everything, and nobody has anything to do until the clock moves."""
        self.coordinator.caught_up()
        self.api.forget_history()
        self.record.settle()
        self.rules.when_quiet(long=self.now - self._changed >= _LOOKS[-1])

    def _next_moment(self):
        looks = (self._changed + each for each in _LOOKS)
        events = (each.next_event for each in self.agents.values())
        moments = (*looks, *events, *self._appointments())
        return min(
            (each for each in moments if each and each > self.now), default=self.now + timedelta(days=9)
        )

    def _appointments(self):
        """The times at which something becomes due, or allowed."""
        yield from self.record.appointments()
        for upgrade in self.api.list(UPGRADE).values():
            yield upgrade.status.follow and upgrade.status.follow.due
        listing = self.coordinator.listing
        if listing and listing.releases != tuple(each.as_listed() for each in self.listed):
            yield listing.at + _LIST_READ_EVERY

    def _jump(self, moment):
        if any(each and self.now < each <= moment for each in self._appointments()):
            self._changed = moment
        self.api.now = moment
        # Each agent that is alive has sent its heartbeats meanwhile.
        self.heard = self.heard | {name: moment for name, agent in self.agents.items() if agent.powered}
