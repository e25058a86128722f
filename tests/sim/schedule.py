"""One seeded schedule: fair weather up to some moment of a run, a storm, and a calm in which all must come to rest."""

import random
from itertools import islice

from agent.api import kinds
from agent.api.requests import requests_for
from agent.api.upgrade import Phase
from agent.api.waits import Code
from agent.host.state.journal import Leg
from tests.sim.promises import Violation, require
from tests.sim.scenario import scenario
from tests.sim.storm import Storm

# So many seeds in a row share a scenario, whose fair weather is then played only once.
SEEDS_PER_SCENARIO = 50
# The share of calms in which runs go on to their end. In the others a person aborts them, which costs far less.
SEEN_THROUGH = 0.12


class Schedule:
    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        self.scenario = scenario(seed // SEEDS_PER_SCENARIO)
        moments = self.scenario.moments
        (self.moment,) = dice.choices(range(len(moments)), self.scenario.weights)
        self.cluster = moments[self.moment].fork()
        self.storm = Storm(self.cluster, self.scenario, dice)

    def run(self):
        """Gives what came of it, as a list of words. Raises a Violation."""
        cluster, dice = self.cluster, self.dice
        fair = len(cluster.restarts)
        self.storm.blow(dice.randrange(8, 32))
        outcomes = ["restart in a storm"] * (len(cluster.restarts) - fair)
        cluster.pace = 8
        # The gates must respect the damage, even when every read is fresh.
        for _ in islice(cluster.turns(), 2 * (len(cluster.machines) + 1)):
            pass
        self._calm(abort=dice.random() >= SEEN_THROUGH)
        phases = (f"Upgrade {each.status.phase}" for each in cluster.api.list(kinds.UPGRADE).values())
        return [f"scenario {self.scenario.kind}", *outcomes, *cluster.promises.outcomes, *phases]

    def _calm(self, abort):
        cluster, storm = self.cluster, self.storm
        storm.mend()
        for name, upgrade in () if abort else cluster.api.list(kinds.UPGRADE).items():
            if upgrade.spec.paused or requests_for(upgrade).pause:
                cluster.apply(name, paused=False).request(name, pause=False)
        for _ in range(100):
            self._step_in(abort)
            for _ in cluster.turns():
                if abort:
                    self._step_in(abort)
            revision = cluster.api.revision
            while storm.in_flight:
                storm.deliver()
            if cluster.api.revision == revision:
                if self._ended():
                    break
                cluster.tick(cluster.next_event() or 600)
        else:
            said = [each.status.message for each in cluster.api.list(kinds.UPGRADE).values()]
            left = {
                name: cluster.promises.leftovers(node) for name, node in cluster.api.list(kinds.NODE).items()
            }
            raise Violation(
                f"rest: {said}, with slots for {[slot.host for slot in cluster.slots]}, and {left}"
            )
        for name, machine in cluster.machines.items():
            require(machine.healthy, "promise 3", f"{name} is left on {machine.files[0]}, not healthy")

    def _step_in(self, abort):
        """A person does only what a remedy asks for, unless they are to abort."""
        cluster = self.cluster
        for name, upgrade in cluster.api.list(kinds.UPGRADE).items():
            status = upgrade.status
            # Once a controller was skipped the workers wait for it, and one host cannot go back past all others.
            partial = status.skipped or (status.run and status.run.rollback)
            stuck = partial and any(wait.code == Code.VERSION_SKEW for wait in status.waits)
            if (abort or stuck) and status.run and not status.run.ended and not requests_for(upgrade).abort:
                cluster.request(name, abort=True)
        for machine in cluster.machines.values():
            if machine.bad and machine.journal.attempt and machine.journal.attempt.leg is Leg.STRANDED:
                machine.bad.clear()
                machine.start_k0s()

    def _ended(self):
        cluster = self.cluster
        phases = {each.status.phase for each in cluster.api.list(kinds.UPGRADE).values()}
        return phases <= {Phase.COMPLETE, Phase.HALTED} and cluster.at_rest and not cluster.busy
