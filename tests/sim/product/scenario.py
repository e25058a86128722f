"""One scenario from its seed: a cluster, a few themes, a series of acts, and then rest."""

import random
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta

from tests.sim.product.acts import Acts
from tests.sim.product.releases import NEXT_MINOR, PATCHES, Build, Flaw
from tests.sim.product.world import World

# Every scenario has these acts, by weight.
COMMON = {Acts.create: 3, Acts.edit_version: 3, Acts.edit_hosts: 1, Acts.edit_timeout: 0.5, Acts.retry: 2}
# A scenario has only a few themes, so that their acts meet often.
THEMES = {
    "follow": {Acts.publish: 9, Acts.withdraw: 6, Acts.rebuild: 1},
    "upkeep": {Acts.signal_reboot: 5, Acts.age_certificates: 2, Acts.ask_for_reboot: 1},
    "converge": {Acts.join: 3},
    "absence": {Acts.power_off: 2, Acts.stop_k0s: 3, Acts.revive: 2, Acts.join: 1},
    "windows": {Acts.edit_windows: 1},
    "gates": {Acts.flip_gate: 3},
    "freezes": {Acts.freeze: 5, Acts.thaw: 2, Acts.pause_with_old_agentctl: 1},
    "rollbacks": {Acts.roll_back_host: 4, Acts.roll_back_all: 4, Acts.roll_back_locally: 2, Acts.replace: 2},
    "requests": {Acts.abort: 4, Acts.skip: 4, Acts.replace: 4},
    "deletions": {Acts.delete: 3},
    "failures": {},
    "late crashes": {},
    "minors": {},
}
# Half of the scenarios begin with themes that are known to get in each other's way.
_MEETINGS = (
    ("follow", "windows"),
    ("follow", "gates"),
    ("follow", "failures"),
    ("follow", "rollbacks"),
    ("upkeep", "absence", "converge"),
    ("rollbacks", "upkeep", "windows"),
    ("rollbacks", "converge", "freezes"),
    ("rollbacks", "late crashes"),
    ("failures", "deletions"),
    ("requests", "windows"),
)
_FLAWS = {
    "failures": (Flaw.FAILS, Flaw.FAILS_ON_WORKERS, Flaw.FAILS_ONCE),
    "late crashes": (Flaw.CRASHES_LATE, Flaw.CRASHES_LATE_ANYWHERE),
}
_CLUSTERS = ("c1 w1", "c1 w1", "c1 w1 w2", "c1 w1 w2", "c1 w1 w2", "c1 w1 w2 w3", "c1 c2 w1")
_PAUSES = tuple(timedelta(seconds=each) for each in (20, 120, 900, 900, 3 * 3600, 15 * 3600))
# Longer than any wait for a time, a soak, a Freeze and a window in a row.
_REST = timedelta(days=3)


@dataclass
class Played:
    counts: Counter
    decisions: int
    # What ended the scenario early: a Violation, or an exception in the product.
    error: Exception | None


def _draw_themes(dice):
    themes = dice.sample(list(THEMES), dice.randint(2, 5))
    return list(dict.fromkeys([*dice.choice(_MEETINGS), themes[0]])) if dice.random() < 0.5 else themes


def play(seed, story=None, themes=None):
    dice = random.Random(seed)
    themes = _draw_themes(dice) if themes is None else themes
    flaws = {
        Build(version): dice.choice(_FLAWS[theme])
        for theme in themes
        if theme in _FLAWS
        for version in (dice.choice(PATCHES[1:3]), dice.choice(PATCHES[1:] + NEXT_MINOR))
    }
    names = dice.choice(_CLUSTERS).split()
    world = World(dice, names, flaws, dice.choice((0, 0, 0.03, 0.12)), story)
    world.say(f"seed {seed}: {', '.join(names)} run {Build(PATCHES[0])}. Themes: {', '.join(themes)}")
    for build, flaw in flaws.items():
        world.say(f"{build} {flaw.value}")
    try:
        _act(world, Acts(world, themes))
        _come_to_rest(world, Acts(world, themes))
    except Exception as error:
        return Played(world.counts, world.coordinator.decisions, error)
    return Played(world.counts, world.coordinator.decisions, None)


def _act(world, acts):
    dice, weights = world.dice, Counter(COMMON)
    for theme in acts.themes:
        weights.update(THEMES[theme])
    _perform(acts, Acts.create)
    for _ in range(dice.randint(3, 12)):
        pace = dice.random()
        if pace < 0.35:
            world.run_rounds(dice.randint(0, 25))
        else:
            world.run_for(dice.choice(_PAUSES))
        any(_perform(acts, act) for act in dice.choices(list(weights), list(weights.values()), k=6))


def _perform(acts, act):
    world = acts.world
    if told := act(acts):
        world.say(f"* {told}")
        world.count(act.__name__.replace("_", " "))
        world.record.inputs += 1
        world.stir()
    return bool(told)


def _come_to_rest(world, acts):
    """First as things stand, and then again once every obstacle is gone."""
    world.run_for(_REST)
    mended = world.gate_closed and _perform(acts, Acts.flip_gate)
    while _perform(acts, Acts.revive) or _perform(acts, Acts.thaw):
        mended = True
    if mended:
        world.run_for(_REST)
    world.rules.at_the_end()
