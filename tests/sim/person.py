"""A person at agentctl and at the manifest, who may do anything at any moment."""

from agent.api.upgradekinds import FREEZE, UPGRADE
from tests.sim.scenario import draw, versions_of
from tests.sim.upkeep import stamp


class Person:
    """Each act gives what it did, or nothing if it found nothing to do."""

    def __init__(self, storm):
        self.storm, self.cluster, self.dice = storm, storm.cluster, storm.dice

    def step_in(self):
        """Up to three acts on one Upgrade, with no pass of the coordinator between them."""
        if not (names := tuple(self.cluster.api.list(UPGRADE))):
            return
        name = self.dice.choice(names)
        left = self.dice.choice((1, 1, 2, 2, 3))
        while left:
            act = draw(self.dice, self._UPKEEP_ACTS if self.cluster.upkeep else self._ACTS)
            if told := act(self, name):
                left -= 1
                self.storm.count(act.__name__.strip("_").replace("_", " "), f"{name}: {told}")

    def _ask(self, name, **asked):
        self.cluster.request(name, **asked)
        return asked

    def _edit(self, name, **fields):
        self.cluster.apply(name, **fields)
        return fields

    def _pause(self, name):
        scope = self.dice.choice((None, [name]))
        self.cluster.freeze(f"pause-{name}" if scope else "pause", upgrades=scope)
        return f"a Freeze of {'this Upgrade' if scope else 'all Upgrades'}"

    def _resume(self, name):
        frozen = self.cluster.api.list(FREEZE)
        self.cluster.thaw()
        return f"deletes {list(frozen)}"

    def _abort(self, name):
        return self._ask(name, abort=True)

    def _retry(self, name):
        """agentctl refuses it until the run has ended."""
        run = self.cluster.upgrade(name).status.run
        return run and run.ended and self._ask(name, retry=True)

    def _rollback(self, name):
        """agentctl refuses it before the first run. Its other checks can be overtaken, so they are left out."""
        run = self.cluster.upgrade(name).status.run
        return run and self._ask(name, rollback=self.storm.some_machine().name)

    def _skip(self, name, host=None):
        skipped = self.cluster.in_force(name).skip
        return self._ask(name, skip=tuple(sorted({*skipped, host or self.storm.some_machine().name})))

    def _release(self, name):
        """Mostly of a host that is off, as agentctl asks. Sometimes it is only cut off, and goes on."""
        cluster = self.cluster
        if not (held := [slot.host for slot in cluster.slots if slot.upgrade == name]):
            return None
        machine = cluster[self.dice.choice(held)]
        if self.dice.random() < 0.7:
            machine.power_off()
        else:
            self.storm.cut(machine.name)
        self._skip(name, machine.name)
        cluster.release(machine.name)
        return f"{machine.name}, which is {'only cut off' if machine.powered else 'off'}"

    def _pause_in_the_spec(self, name):
        return self._edit(name, paused=not self.cluster.upgrade(name).spec.paused)

    def _retry_in_the_spec(self, name):
        return self._edit(name, retry=str(self.cluster.api.revision))

    def _edit_version(self, name):
        return self._edit(name, version=self.dice.choice(versions_of(self.storm.scenario)))

    def _edit_directories(self, name):
        return self._edit(name, directories=[{"path": f"/opt/{self.dice.choice('abc')}"}])

    def _edit_hosts(self, name):
        names = [each for each in self.cluster.machines if self.dice.random() < 0.8]
        return self._edit(name, hosts={"names": names} if names and self.dice.random() < 0.7 else None)

    def _edit_timeouts(self, name):
        length = self.dice.choice(("40s", "2m"))
        changes = ({"healthTimeout": length}, {"prepareTimeout": length}, {"drain": {"timeout": length}})
        return self._edit(name, **self.dice.choice(changes))

    def _ask_for_a_restart_or_reboot(self, name):
        after = stamp(self.cluster, self.dice.choice((0, 0, 20)))
        return self._edit(name, **{self.dice.choice(("restart", "reboot")): {"after": after}})

    _ACTS = {
        _pause: 6,
        _resume: 3,
        _abort: 3,
        _retry: 4,
        _rollback: 1,
        _skip: 3,
        _release: 3,
        _pause_in_the_spec: 1,
        _retry_in_the_spec: 2,
        _edit_version: 3,
        _edit_directories: 3,
        _edit_hosts: 2,
        _edit_timeouts: 1,
    }
    _UPKEEP_ACTS = _ACTS | {_ask_for_a_restart_or_reboot: 5}
