"""Seeded schedules. They come in families, which pay only once for what they share.

The first of a family is long: fair weather up to some moment of a run, a storm, and a calm in which all must come
to rest. Each of the others is the same up to some moment of that, where a person steps in and it goes its own way.
"""

import random
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

from agent.api.upgradekinds import UPGRADE
from tests.sim.calm import calm
from tests.sim.scenario import scenario
from tests.sim.storm import Storm

SEEDS_PER_FAMILY = 40
# So many seeds in a row share a scenario, whose fair weather is then played only once.
SEEDS_PER_SCENARIO = 25 * SEEDS_PER_FAMILY
# The share of calms in which runs go on to their end. In the others a person aborts them.
SEEN_THROUGH = 0.12
# The shares of short schedules in which the person steps in a second time, and that end in a calm too.
TWICE, CALMED = 0.15, 0.01


@dataclass(frozen=True)
class Played:
    """What a schedule has added to the one that it branched from."""

    outcomes: list[str]
    faults: Counter
    steps: int
    # A hash of the objects at its end. Schedules that differ in this are certainly not the same.
    end: int
    # The storm as it stood at each point from which another schedule may branch.
    moments: tuple[Storm, ...] = ()


def play(seed, watch=None):
    """Raises a Violation. `watch` is called with the cluster, and a heading, where the schedule's own part begins."""
    first = seed - seed % SEEDS_PER_FAMILY
    if seed == first:
        return _long(seed, watch)
    return _short(seed, _long(first, None).moments, watch)


def forget():
    """Nothing that was played is shared with what follows."""
    scenario.cache_clear()
    _long.cache_clear()


@lru_cache(maxsize=1)
def _long(seed, watch):
    dice, fair = random.Random(seed), scenario(seed // SEEDS_PER_SCENARIO)
    (moment,) = dice.choices(range(len(fair.moments)), fair.weights)
    cluster = fair.moments[moment].fork()
    if watch:
        watch(cluster, f"{fair}. The storm breaks at moment {moment} of {len(fair.moments)}")
    storm, before = Storm(cluster, fair, dice), len(cluster.restarts)
    moments = [storm.fork()]
    storm.break_out()
    storm.blow(dice.randrange(4, 16))
    moments.append(storm.fork())
    storm.blow(dice.randrange(4, 16))
    outcomes = ["restart in a storm"] * (len(cluster.restarts) - before)
    _lull(cluster, rounds=2)
    moments.append(storm.fork())
    calm(storm, abort=dice.random() >= SEEN_THROUGH)
    moments.append(storm.fork())
    outcomes += [f"scenario {fair.kind}", *_ending(cluster), *cluster.promises.outcomes]
    return Played(outcomes, storm.faults, cluster.steps, cluster.api.fingerprint(), tuple(moments))


def _short(seed, moments, watch):
    dice = random.Random(seed)
    (moment,) = dice.choices(range(len(moments)), (3, 3, 3, 1))
    storm = moments[moment].fork(dice)
    cluster, outcomes = storm.cluster, []
    if watch:
        first, point = seed - seed % SEEDS_PER_FAMILY, ("start", "middle", "end", "calm")[moment]
        watch(cluster, f"It branches from seed {first}, at the {point} of its storm")
    for _ in range(1 + (dice.random() < TWICE)):
        storm.person.step_in()
        storm.coordinate()
        storm.blow(dice.randrange(1, 4))
    _lull(cluster, rounds=dice.choice((0, 0, 0, 1)))
    if dice.random() < CALMED:
        calm(storm, abort=False)
        outcomes = _ending(cluster)
    outcomes += cluster.promises.outcomes
    return Played(outcomes, storm.faults, cluster.steps, cluster.api.fingerprint())


def _lull(cluster, rounds):
    """The gates must respect the damage, even when every read is fresh."""
    cluster.pace = 8
    for _ in islice(cluster.turns(), rounds * (len(cluster.machines) + 1)):
        pass


def _ending(cluster):
    return ["calm", *(f"Upgrade {each.status.phase}" for each in cluster.api.list(UPGRADE).values())]
