"""The coordinator's process around `decide`: what it has read, how far that lags, and its replacement."""

import dataclasses

from agent.api import kinds, records
from agent.api.meta import NAMESPACE
from agent.api.slots import LEASE_NAME
from agent.api.upgradekinds import FREEZE, UPGRADE
from agent.rollout import decide
from agent.rollout.cluster.snapshot import Cluster, GateReading, Listing

LIST_URL = "https://mirror.example/index.yaml"
# Each of these has a watch of its own, so each can lag behind the others.
_WATCHES = ("lease", "upgrades", "hosts", "nodes", "freezes", "decisions")


class Coordinator:
    def __init__(self, world, unsteadiness):
        self.world, self.api, self.dice = world, world.api, world.dice
        # The chance, at each decision, that a watch begins to lag. A third as often the Lease moves.
        self.unsteadiness = unsteadiness
        self.decisions = 0
        # The last reading of the list of releases.
        self.listing = None
        # What the watches held at each decision since the cluster was last quiet.
        self._recent = []
        # By watch: the old value that it still holds, and for how many more decisions.
        self._lagging = {}
        self._decided_on = None

    def read_list(self):
        self.listing = Listing(self.api.now, tuple(each.as_listed() for each in self.world.listed))
        self.world.record.list_read(self.world.listed)
        self.wake()

    def wake(self):
        """Makes the next call of `work` decide, though no object has changed."""
        self._decided_on = None

    def caught_up(self):
        """Time passes, so no API server is still behind."""
        self._recent.clear()

    def work(self):
        """Decides once and sends the writes. Returns False if there was nothing new to decide on."""
        if self._decided_on == (self.api.revision, self.api.now):
            return False
        read = self._read()
        stumbles = bool(self._recent) and self.dice.random() < self.unsteadiness
        replaced = stumbles and self.dice.random() < 0.3
        if stumbles and not replaced:
            watch = self.dice.choice(_WATCHES)
            self._lagging.setdefault(watch, (self._recent[-1][watch], self.dice.randint(1, 4)))
        self._decided_on = None if self._lagging or replaced else (self.api.revision, self.api.now)
        seen = read | {watch: old for watch, (old, _) in self._lagging.items()}
        if self._lagging:
            self.world.say(f"the coordinator reads stale {', '.join(self._lagging)}", detail=True)
        self._lagging = {watch: (old, left - 1) for watch, (old, left) in self._lagging.items() if left > 1}
        self._recent.append(seen)
        self.decisions += 1
        writes = decide.decide(self._snapshot(seen))
        for write in writes[: self.dice.randint(0, len(writes))] if replaced else writes:
            self.api.apply(write)
        if replaced:
            self._replace()
        return True

    def _replace(self):
        """The next coordinator may list from an API server that is behind, and has not read the releases."""
        self.world.say("another coordinator takes over")
        self.world.count("coordinator change")
        self.listing = None
        self._lagging = {
            watch: (self.dice.choice(self._recent[-6:])[watch], self.dice.randint(1, 4))
            for watch in self.dice.sample(_WATCHES, 2)
        }

    def _read(self):
        api = self.api
        return {
            "lease": api.get(kinds.LEASE, LEASE_NAME, NAMESPACE),
            "upgrades": api.list(UPGRADE),
            "hosts": api.list(kinds.HOST),
            "nodes": api.list(kinds.NODE),
            "freezes": api.list(FREEZE),
            "decisions": api.get(kinds.DECISIONS, records.DECISIONS_NAME, NAMESPACE),
        }

    def _snapshot(self, seen):
        api, world = self.api, self.world
        snapshot = Cluster(
            api.now,
            **seen,
            roles={each.key: each for each in api.list(kinds.ROLE).values()},
            role_bindings={each.key: each for each in api.list(kinds.ROLE_BINDING).values()},
            heard=world.heard,
            listings={LIST_URL: self.listing} if self.listing else {},
            deleted_freezes=world.deleted_freezes,
        )
        if not (gates := {gate for each in snapshot.upgrades.values() for gate in each.spec.gates}):
            return snapshot
        closed = "the storage is degraded" if world.gate_closed else ""
        readings = tuple(GateReading(gate, snapshot.turns_ended, closed) for gate in gates)
        return dataclasses.replace(snapshot, gate_readings=readings)
