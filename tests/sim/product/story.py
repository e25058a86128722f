"""Tells a scenario as it happens. A line with a star is an input, and the others are what came of it."""

from agent.api import kinds, records
from agent.api.slots import read_ledger
from agent.api.upgradekinds import FREEZE, UPGRADE
from tests.sim.product.releases import short


def _upgrade(upgrade):
    status = upgrade.status
    run = f" run {status.run.id}" if status.run else ""
    chosen = (
        f" [has taken {short(status.follow.chosen.version)}]"
        if status.follow and status.follow.chosen
        else ""
    )
    return status.phase and f"  {upgrade.name}{run}{chosen} is {status.phase}: {status.message}"


def _host(host):
    spec, status = host.spec, host.status
    step = spec.step and f"{spec.step.upgrade}/{spec.step.run} {short(spec.step.version)}"
    good = spec.last_good and short(spec.last_good.version)
    return f"    Host {host.name}: step {step}, order {spec.order.mark}, last good {good}, {status.state}"


def _lease(lease):
    return f"    slots: {[f'{each.host} for {each.upgrade}' for each in read_ledger(lease).slots]}"


def _freeze(freeze):
    return freeze.status.phase and f"  Freeze {freeze.name} is {freeze.status.phase}"


def _config_map(stored):
    return stored.name == records.DECISIONS_NAME and f"    decisions: {stored.data}"


# By kind: how an object is told, and whether that is a detail.
_TELLERS = {
    UPGRADE.name: (_upgrade, False),
    FREEZE.name: (_freeze, False),
    kinds.HOST.name: (_host, True),
    kinds.LEASE.name: (_lease, True),
    kinds.DECISIONS.name: (_config_map, True),
}
# These messages of a run change at each step of a turn.
_ROUTINE = ("continuing the run", "waiting for its agent", "k0s is restarting")


class Story:
    def __init__(self, out=print, details=False):
        self._out, self._details, self._told = out, details, {}

    def tell(self, now, line, detail=False):
        if self._details or not detail:
            self._out(f"day {now.day} {now:%H:%M:%S}  {line}")

    def follow(self, world):
        def changed(kind, name, stored):
            teller, detail = _TELLERS.get(kind.name, (None, True))
            line = teller and stored and teller(stored)
            if line and self._told.get((kind.name, name)) != line:
                self._told[kind.name, name] = line
                self.tell(world.now, line, detail or any(each in line for each in _ROUTINE))

        # First, so that the write which breaks a rule is told before it is judged.
        world.api.watchers.insert(0, changed)
