"""What a person must be able to trust: that a request holds, that Ready is true, and that a failure is remembered."""

from typing import NamedTuple

import msgspec

from agent.api import kinds
from agent.api.freeze import FreezePhase
from agent.api.host import Outcome
from agent.api.slots import SLOTS_ANNOTATION, Ledger
from agent.api.upgrade import UpgradeStatus
from agent.api.upgradekinds import FREEZE, UPGRADE
from tests.sim.api import merge
from tests.sim.forks import fork
from tests.sim.upkeep import check_in_effect
from tests.sim.violation import require
from tests.sim.wishes import ABORT, PAUSE, ROLLBACK, Wishes, holding, revision


class Failure(NamedTuple):
    uid: str
    run: int
    version: str
    # The host, and the id of its order.
    order: tuple[str, int]


class Trust:
    def __init__(self, cluster):
        self._cluster = cluster
        # By the uid of each Upgrade that exists.
        self._wishes = {}
        # The Upgrade's uid and its run: by the key that a slot has for them, and by each order that had a slot.
        self._runs, self._orders = {}, {}
        self._failures = []
        # Orders: whose slot a person gave up, and whose failure has stood in the Host's status.
        self._released, self._reported = set(), set()
        # Orders that a halt did not wait for. Their hosts had accepted them and were overdue, and the halt said so.
        self._overdue = set()

    def fork(self, cluster):
        return fork(self, _cluster=cluster)

    # What a person does.

    def requested(self, upgrade, asked):
        uid = upgrade.metadata.uid
        self._wishes[uid] = self._wishes[uid].after_request(asked)

    def released(self, slot):
        self._released.add((slot.host, slot.id))

    def restored(self):
        """What was asked since the backup is lost with it."""
        for uid, wishes in self._wishes.items():
            self._wishes[uid] = Wishes(wishes.upgrade, ever_skipped=wishes.ever_skipped)

    # What is written.

    def changed(self, kind, name, stored):
        if kind is UPGRADE:
            self._upgrade_changed(name, stored)
        elif kind is FREEZE:
            self._wishes = {uid: each.under(self._freezes) for uid, each in self._wishes.items()}
        elif kind is kinds.LEASE and stored:
            known = [slot for slot in self._cluster.slots if slot.run in self._runs]
            self._check_not_frozen(each for each in known if (each.host, each.id) not in self._orders)
            self._orders |= {(slot.host, slot.id): self._runs[slot.run] for slot in known}
        elif kind is kinds.HOST and stored:
            said = stored.status.order
            if said and (said.was_stranded or said.outcome in (Outcome.ROLLED_BACK, Outcome.STRANDED)):
                self._reported.add((name, said.id))

    @property
    def _freezes(self):
        """Those that are acknowledged, and have no end. The scenarios of the whole product play the others."""
        stored = self._cluster.api.list(FREEZE).values()
        active = (each for each in stored if each.acknowledged and each.status.phase is FreezePhase.ACTIVE)
        return [each for each in active if each.spec.until is None]

    def _check_not_frozen(self, granted):
        for slot in granted:
            frozen = any(each.spec.covers(slot.upgrade) for each in self._freezes)
            exempt = self._runs[slot.run][1].rollback
            require(exempt or not frozen, "pause", f"{slot.host} gets a slot under an acknowledged Freeze")

    def _upgrade_changed(self, name, upgrade):
        if upgrade is None:
            self._wishes = {uid: each for uid, each in self._wishes.items() if each.upgrade.name != name}
            return
        before = self._wishes.get(upgrade.metadata.uid) or Wishes(upgrade).under(self._freezes)
        now = self._wishes[upgrade.metadata.uid] = before.after_change(upgrade)
        if now.run_id > before.run_id:
            _check_handed_on(now, upgrade.status.run)
        if ABORT in now.acknowledged - before.acknowledged:
            named = {wait.host for wait in upgrade.status.waits}
            self._overdue |= {(slot.host, slot.id) for slot in self._cluster.slots if slot.host in named}

    # What hosts do.

    def failed(self, machine, old, new):
        order = (machine.name, machine.journal.order_id)
        uid, run = self._orders.get(order, ("", None))
        if run and not run.rollback and old != new:
            self._failures.append(Failure(uid, run.id, new, order))

    def stopping(self, machine):
        name, order = machine.name, (machine.name, machine.journal.order_id)
        uid, run = self._orders.get(order, ("", None))
        if uid not in self._wishes or order in self._released:
            return
        if order not in self._overdue and (holds := holding(self._wishes[uid].acknowledged, run)):
            require(False, "pause", f"{name} stops k0s, though the status has acknowledged {holds[0]}")
        # The failure of a host that was given up may have reached the cluster only after this order.
        certain = (each for each in self._unforgiven(uid) if each.order not in self._released)
        self._check_not_again(certain, run, name, machine.journal.attempt.step.version)

    def _unforgiven(self, uid):
        return [
            each for each in self._failures if each.uid == uid and not self._wishes[uid].forgives(each.run)
        ]

    def _check_not_again(self, failures, run, host, version):
        for each in () if run.rollback else failures:
            again = each.version == version and each.run < run.id
            told = f"run {run.id} gives {host} {version}, which failed on {each.order[0]} in run {each.run}"
            require(not again, "failed release", told)

    # What can only be judged by what the coordinator had read.

    def granting(self, snapshot, write, fresh):
        upgrade = snapshot.upgrades[write.note.upgrade]
        uid, run, read = upgrade.metadata.uid, upgrade.status.run, revision(upgrade)
        ledger = msgspec.json.decode(write.body["metadata"]["annotations"][SLOTS_ANNOTATION], type=Ledger)
        granted = [slot for slot in ledger.slots if slot not in snapshot.ledger.slots]
        self._runs |= {slot.run: (uid, run) for slot in granted}
        if (wishes := self._wishes.get(uid)) is None:
            return
        # A Freeze is another object, so it is judged when the grant lands.
        holds = holding([hold for hold, at in wishes.holds.items() if at <= read and hold != PAUSE], run)
        require(not holds, "requests", f"run {run.id} grants a slot, and nobody has ended {holds}")
        reported = [each for each in self._unforgiven(uid) if fresh and each.order in self._reported]
        for slot in granted:
            skipped = wishes.skips.get(slot.host, read + 1) <= read
            require(not skipped, "requests", f"run {run.id} grants a slot to {slot.host}, which is skipped")
            if step := snapshot.hosts[slot.host].spec.step:
                self._check_not_again(reported, run, slot.host, step.version)

    def decided_afresh(self, snapshot, writes):
        """Each status as that decision leaves it, against what the hosts have reported."""
        written = {
            each.name: each.body["status"] for each in writes if each.kind is UPGRADE and each.subresource
        }
        for name, upgrade in snapshot.upgrades.items():
            if name in written and any(_is_ready(**each) for each in written[name].get("conditions", ())):
                status = msgspec.convert(merge({}, written[name]), UpgradeStatus)
            elif not writes and _says_ready(upgrade.status):
                status = upgrade.status
            else:
                continue
            running = {name: host.status.version for name, host in snapshot.hosts.items()}
            failures = self._unforgiven(upgrade.metadata.uid)
            self._check_ready(upgrade, status, running, (e for e in failures if e.order in self._reported))

    def at_rest(self):
        """Every host has had its say, so each status must be true of the machines themselves."""
        running = {name: machine.version for name, machine in self._cluster.machines.items()}
        for uid, wishes in self._wishes.items():
            if _says_ready(wishes.upgrade.status):
                self._check_ready(wishes.upgrade, wishes.upgrade.status, running, self._unforgiven(uid))
                status = wishes.upgrade.status
                for name in set(status.run.hosts) - set(status.skipped):
                    check_in_effect(wishes.upgrade.spec, self._cluster[name])

    def _check_ready(self, upgrade, status, running, failures):
        if not (target := status.run.version and upgrade.target):
            return
        skipped = self._wishes[upgrade.metadata.uid].ever_skipped.intersection(status.skipped)
        skipped |= {name for name in status.absent if not self._cluster.node(name).ready}
        skipped |= {name for hosts in status.decided_by.values() for name in hosts}
        target = f"v{target.removeprefix('v')}"
        off = [
            name for name in status.run.covered if name not in skipped and running.get(name, target) != target
        ]
        require(not off, "ready", f"{upgrade.name} is Ready, and {off} do not run {target}")
        failed = [each.order[0] for each in failures if each.version == target]
        require(not failed, "ready", f"{upgrade.name} is Ready, and {target} has failed on {failed}")


def _check_handed_on(wishes, run):
    """A new run must show what is still in force. That finds a loss long before a host restarts for it."""
    shown = {ABORT: run.ended, ROLLBACK: run.rollback}
    lost = [hold for hold in wishes.holds if not shown.get(hold, True)]
    lost += [f"the skip of {host}" for host in wishes.skips if host not in run.skip]
    require(not lost, "requests", f"run {run.id} starts without {lost}, which nobody has ended")


def _is_ready(type, status, **_):
    return (type, status) == ("Ready", "True")


def _says_ready(status):
    return any(_is_ready(each.type, each.status) for each in status.conditions)
