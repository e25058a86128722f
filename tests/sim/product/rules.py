"""The ten rules, checked against the record of what the operator did and against the machines themselves."""

from dataclasses import dataclass

import msgspec

from agent.api import kinds
from agent.api.slots import read_ledger
from agent.api.upgrade import Phase
from agent.api.upgradekinds import FREEZE, UPGRADE
from tests.sim.product.record import CERTIFICATE_MARGIN, CLOSES, OPENS, SOAK, Cause, Freeze
from tests.sim.product.releases import TYPO, Build, build_at, minor, rank, short
from tests.sim.violation import Violation


def broken(rule, message):
    return Violation(f"rule {rule}: {message}")


@dataclass(frozen=True)
class Grant:
    """What forbade a slot when it was granted. Only the turn shows whether it was for a rollback, which is exempt."""

    freeze: str | None
    closed: str | None


class Rules:
    def __init__(self, world):
        self.world, self.record = world, world.record
        # By host and slot id.
        self._grants = {}
        # By the uid of an Upgrade: its last status. By its name, if its run started by itself and no host
        # has had a turn since: how many inputs there had been.
        self._statuses, self._unprompted = {}, {}
        # Whether the gate has been open since the coordinator last read everything.
        self.gate_was_open = True

    # As objects change.

    def object_changed(self, kind, name, stored):
        if kind is kinds.LEASE:
            for slot in read_ledger(stored).slots:
                if (slot.host, slot.id) not in self._grants:
                    self._grants[slot.host, slot.id] = Grant(self._binding_freeze(slot), self._closed(slot))
        elif kind is UPGRADE and stored:
            before, self._statuses[stored.metadata.uid] = (
                self._statuses.get(stored.metadata.uid),
                stored.status,
            )
            if before is not None and before is not stored.status:
                self._status_changed(self.record.policies[name], before, stored.status)
        elif kind is FREEZE:
            self._freeze_changed(name, stored)

    def _freeze_changed(self, name, stored):
        if stored is None and name in self.record.freezes:
            raise broken(10, f"the coordinator deleted Freeze {name}")
        if stored and name not in self.record.freezes:
            if not all(each in self.record.ever_paused for each in stored.spec.upgrades or [None]):
                raise broken(10, f"the coordinator made Freeze {name}, which nobody has asked for")
            self.record.freezes[name] = Freeze(None, None, stored.spec.upgrades)

    def _binding_freeze(self, slot):
        stored = self.world.api.list(FREEZE)
        holding = (
            name for name, each in self.record.freezes.items() if each.holds(slot.upgrade, self.world.now)
        )
        return next((name for name in holding if stored[name].acknowledged), None)

    def _closed(self, slot):
        specs = [spec for policy in self.record.named(slot.upgrade) for spec in policy.recent_specs]
        if specs and all("windows" in spec for spec in specs) and not OPENS <= self.world.now.hour < CLOSES:
            return "window"
        return "gate" if specs and all("gates" in spec for spec in specs) and not self.gate_was_open else None

    def _status_changed(self, policy, before, status):
        if "follow" in policy.spec and (chosen := _chosen(status)) != _chosen(before):
            self.record.took(policy.name, chosen)
        if (run := status.run) is None:
            return
        if before.run is None or before.run.id != run.id:
            timed = policy.after("restart") or policy.after("reboot")
            inputs = None if policy.prompted or timed else self.record.inputs
            self._unprompted[policy.name], policy.prompted = inputs, bool(policy.touches)
            policy.rollback_pending &= bool(policy.touches) and not run.rollback
            policy.retry_pending &= bool(policy.touches) and not run.retried
            self.world.count("run")
        if run.result == "Complete" and self._unprompted.get(policy.name) == self.record.inputs:
            raise broken(4, f"run {run.id} of {policy.name} started by itself, and had nothing to do")

    # When a host goes down.

    def turn_begins(self, agent, attempt):
        name = attempt.step.upgrade
        policies = self.record.named(name)
        # Another Upgrade's turn may do the work that a waiting run had started for.
        self._unprompted.clear()
        if attempt.target == attempt.before:
            self._check_upkeep(agent, attempt, policies)
            claims = []
        else:
            claims = self._claims_for(agent, attempt, policies)
        self._check_budget(agent)
        if any(each.goes_back for each in claims):
            self.world.count("turn of a rollback")
            return
        self._check_holds(agent, attempt, policies)
        if claims and rank(attempt.target.version) > rank(attempt.before.version):
            self._check_release(agent, attempt, claims)

    def _check_upkeep(self, agent, attempt, policies):
        specs = [spec for policy in policies for spec in policy.recent_specs]
        if not any(_upkeep_due(spec, agent, self.world.now) for spec in specs):
            raise broken(4, f"{agent.name} restarts for {attempt.step.upgrade}, which has no work due there")

    def _claims_for(self, agent, attempt, policies):
        """The decisions that ask for this change of version. There must be one."""
        host, target, name = agent.name, attempt.target, attempt.step.upgrade
        lowers = rank(target.version) < rank(attempt.before.version)
        possible = self.record.possible_claims(host)
        claims = [each for each in possible if _asks_for(each, target, lowers, policies)]
        if claims and all(each.goes_back for each in claims) and host in self.record.left:
            self._check_second_step_back(agent, attempt)
        if claims:
            return claims
        change = f"{name} takes {host} from {attempt.before} to {target}"
        if any(each.goes_back for each in possible) and not lowers:
            replaced = any(each.replaced for each in policies)
            raise broken(10 if replaced else 3, f"{change}, which undoes a rollback")
        latest = " or ".join(map(_described, self.record.claims.get(host, ()))) or "nothing"
        raise broken(3 if lowers else 2, f"{change}, but its version is set by {latest}")

    def _check_second_step_back(self, agent, attempt):
        good = self.world.host(agent.name).spec.last_good
        if good is None or good.version != attempt.target.version:
            raise broken(
                5, f"{agent.name} had gone back already, and a rollback takes it to {attempt.target}"
            )

    def _check_budget(self, agent):
        peers = (each for each in self.world.agents.values() if each.controller == agent.controller)
        busy = [each.name for each in peers if each.attempt]
        everyone = (*self.record.policies.values(), *self.record.departed)
        budgets = (_budget(spec) for policy in everyone for spec in policy.recent_specs)
        if len(busy) >= (1 if agent.controller else max(budgets, default=1)):
            raise broken(5, f"{agent.name} goes down while {' and '.join(busy)} is in its turn")

    def _check_holds(self, agent, attempt, policies):
        grant, turn = self._grants[agent.name, attempt.order.id], f"{agent.name} has a turn"
        turn += f" for {attempt.step.upgrade}"
        if grant.freeze:
            raise broken(10, f"{turn}, whose slot was granted under Freeze {grant.freeze}")
        if grant.closed:
            raise broken(2, f"{turn}, whose {grant.closed} was closed")
        for hold, what in (("abort", "is aborted"), (agent.name, "skips it")):
            if policies and all(each.holds.get(hold) for each in policies):
                raise broken(10, f"{turn}, which {what}")

    def _check_release(self, agent, attempt, claims):
        record, target = self.record, attempt.target
        if record.failed.get(target):
            rule = 9 if target in record.crashed_late else 7
            raise broken(rule, f"{attempt.step.upgrade} gives {agent.name} {target}, which has failed")
        in_use = any(each.version == target.version for each in self.world.agents.values())
        if not in_use and all(e.cause is Cause.FOLLOW and target not in e.policy.begun for e in claims):
            if target not in record.recently_listed:
                raise broken(8, f"{agent.name} is the first to get {target}, which the list has withdrawn")
            if self.world.now < record.first_listed[target] + SOAK and target.version not in record.ever_run:
                raise broken(8, f"{agent.name} gets {target} before its soak has ended")
        for claim in claims:
            claim.policy.begun.add(target)

    # When nobody has anything to do.

    def when_quiet(self, long):
        """`long`: nothing has changed for over five minutes, so no run is about to move."""
        world = self.world
        self.gate_was_open = not world.gate_closed
        for name in self.record.freezes:
            if not world.api.get(FREEZE, name).acknowledged:
                raise broken(10, f"the coordinator has not acknowledged Freeze {name}")
        for policy in self.record.policies.values():
            self._check_ready(policy, world.upgrade(policy.name).status)
            if policy.awaits_freeze and not self._is_frozen(policy):
                raise broken(10, f"the pause of {policy.name} has not become a Freeze")
            policy.awaits_freeze = False
        if not long or world.slots:
            return
        for agent in world.agents.values():
            self._check_gone_back(agent)
        for policy in self.record.policies.values():
            self._check_account(policy, world.upgrade(policy.name).status)
            self._check_progress(policy, world.upgrade(policy.name).status)

    def _check_ready(self, policy, status):
        if not any((each.type, each.status) == ("Ready", "True") for each in status.conditions):
            return
        for agent in self.record.selected(policy):
            claim = self.record.sole_claim(agent.name)
            if claim is None or claim.policy is not policy or not agent.powered or agent.attempt:
                continue
            if claim.cause is Cause.LATE_CRASH and claim.owed and agent.late_crash:
                raise broken(9, f"{policy.name} is Ready, though {agent.build} has crashed on {agent.name}")
            named = agent.name in (*status.drift, *status.skipped, *status.absent)
            behind = agent.running and claim.build and rank(agent.version) < rank(claim.build.version)
            if behind and not named and not claim.goes_back:
                raise broken(
                    1, f"{policy.name} is Ready, and does not say that {agent.name} runs {agent.build}"
                )

    def _check_account(self, policy, status):
        """What the status says of hosts that are as the latest decision asks."""
        for agent in self.record.selected(policy) if policy.build else ():
            claim = self.record.sole_claim(agent.name)
            if not (
                claim and claim.policy and claim.build and agent.up and claim.build.version == agent.version
            ):
                continue
            # A host that this Upgrade has rolled back does differ from its spec.
            differs = claim.policy is policy and claim.goes_back
            if agent.name in status.drift and not (
                differs or _upkeep_due(policy.spec, agent, self.world.now)
            ):
                raise broken(
                    1, f"{policy.name} shows drift on {agent.name}, which is as {_described(claim)} asks"
                )
            overruled = claim.policy is not policy and agent.version != policy.build.version
            # A retry takes a host over only when its run starts.
            if (
                overruled
                and not claim.policy.prompted
                and claim.policy.name.encode() not in msgspec.json.encode(status)
            ):
                raise broken(
                    2, f"{policy.name} does not say that {claim.policy.name} sets {agent.name}'s version"
                )

    def _check_gone_back(self, agent):
        claim = self.record.sole_claim(agent.name)
        if not (claim and claim.goes_back and claim.owed and agent.powered):
            return
        back = agent.version == claim.build.version if claim.build else agent.late_crash is None
        run = self.world.upgrade(claim.policy.name).status.run
        # agentctl refuses a rollback that would leave a dead worker's kubelet ahead of the controllers.
        refused = run.reason == "NoWayBack" and any(map(_would_lose_a_minor, self.world.agents.values()))
        passed = agent.name in (*run.absent, *claim.policy.holds)
        if back or passed or refused or "abort" in claim.policy.holds or not self._may_go_back(agent, claim):
            return
        rule = 5 if claim.cause is Cause.ROLLBACK else 9
        raise broken(rule, f"{agent.name} still runs {agent.build}, minutes after {_described(claim)}")

    def _may_go_back(self, agent, claim):
        """Whether the kept binaries, the skew policy, quorum and the budget of healthy hosts all allow it."""
        kept = [each.version for each in agent.kept]
        good = self.world.host(agent.name).spec.last_good
        version = claim.build.version if claim.build else good and good.version
        if version not in kept or (agent.controller and minor(version) != minor(agent.version)):
            return False
        down = [each for each in self.world.agents.values() if each is not agent and not each.up]
        if agent.controller:
            # Workers go back first, and a worker that is down may use up their budget.
            workers = (each for each in self.world.agents.values() if each.up and not each.controller)
            held_up = down and any(each.kept for each in workers)
            return not (held_up or any(each.controller for each in down))
        return not down or (not agent.up and all(each.powered and not each.controller for each in down))

    def _check_progress(self, policy, status):
        if policy.excuses or not self._is_free_to_move(policy):
            return
        if work := next(
            filter(None, (self._work(policy, each) for each in self.record.selected(policy))), None
        ):
            rule, what = work
            others = (
                self.world.upgrade(name).status.run for name in self.record.policies if name != policy.name
            )
            if status.phase is not Phase.HALTED and any(run and not run.ended for run in others):
                rule = 6
            raise broken(
                rule, f"nothing holds {policy.name}, but {what}. It is {status.phase}: {status.message}"
            )

    def _is_frozen(self, policy):
        return any(each.holds(policy.name, self.world.now) for each in self.record.freezes.values())

    def _is_free_to_move(self, policy):
        world, spec = self.world, policy.spec
        frozen = self._is_frozen(policy)
        closed = ("windows" in spec and not OPENS <= world.now.hour < CLOSES) or (
            "gates" in spec and world.gate_closed
        )
        down = [each for each in world.agents.values() if not each.up]
        in_the_way = any(each.controller or policy.selects(each.name) for each in down)
        only_controllers = all(each.controller for each in self.record.selected(policy))
        over_budget = len(down) >= _budget(spec) and not only_controllers
        return not (frozen or closed or in_the_way or over_budget or self._cannot_arrive(policy))

    def _cannot_arrive(self, policy):
        """Whether its release cannot be had, or would put a kubelet ahead of a controller that stays behind."""
        if policy.build is None:
            # Nothing runs until the list has supplied a first release.
            return "follow" in policy.spec
        if policy.build.version == TYPO:
            return policy.build in self.world.listed
        staying = (
            each
            for each in self.world.agents.values()
            if each.controller and minor(each.version) < minor(policy.build.version)
        )
        return any(not self._owes_version(policy, each) for each in staying)

    def _owes_version(self, policy, agent):
        claim = self.record.sole_claim(agent.name)
        if not claim or claim.policy is not policy or claim.goes_back or agent.name in policy.ever_skipped:
            return False
        passable = any("maxAbsent" in spec.get("workers", {}) for spec in policy.recent_specs)
        owed = policy.spec.get("converge") or (claim.owed and not passable)
        withdrawn = claim.cause is Cause.FOLLOW and claim.build not in self.world.listed
        return bool(owed) and not withdrawn and rank(agent.version) < rank(claim.build.version)

    def _work(self, policy, agent):
        """The rule that asks for a turn of this host now, and what is due. None if nothing is."""
        if self._owes_version(policy, agent):
            return 1, f"{agent.name} still runs {agent.build}"
        if agent.name in policy.ever_skipped:
            return None
        standing = {work: _without_after(policy.spec.get(work, {})) for work in ("restart", "reboot")}
        if _upkeep_due(standing, agent, self.world.now):
            return 3, f"{agent.name} is still due for a {'reboot' if agent.wants_reboot else 'restart'}"
        return None

    def at_the_end(self):
        """Days after the last input, every list that is followed has had its effect."""
        for policy in self.record.policies.values():
            if "follow" not in policy.spec or policy.excuses or self._cannot_arrive(policy):
                continue
            running = max((rank(each.version) for each in self.record.selected(policy)), default=None)
            failed = {each.version for each in self.record.ever_failed}
            offered = [each.version for each in self.world.listed if each.version not in failed]
            newest = max(offered, key=rank, default=None)
            taken = policy.build and policy.build in policy.begun and rank(policy.build.version)
            floor = max(filter(None, (running, taken)), default=None)
            due = newest and floor and rank(newest) > floor and minor(newest) == floor.minor
            listed = policy.build in self.world.listed
            if due and not (listed and rank(policy.build.version) >= rank(newest)):
                raise broken(8, f"{policy.name} has not taken {short(newest)}, the newest in the list")


def _chosen(status):
    if not (release := status.follow and status.follow.chosen):
        return None
    return build_at(release.binaries[0].url) if release.binaries else Build(release.version)


def _asks_for(claim, target, lowers, policies):
    if claim.cause is Cause.ORPHANED or (lowers and not claim.may_lower):
        return False
    if claim.cause is Cause.LATE_CRASH:
        return lowers
    if claim.policy not in policies:
        return False
    if lowers:
        return claim.build is None or claim.build.version == target.version
    return claim.build == target and not claim.goes_back


def _would_lose_a_minor(agent):
    return agent.controller and any(minor(each.version) < minor(agent.version) for each in agent.kept)


def _upkeep_due(spec, agent, now):
    restart, reboot = spec.get("restart", {}), spec.get("reboot", {})
    stamp = f"{now:%Y-%m-%dT%H:%M:%SZ}"
    times = ((restart.get("after"), agent.started), (reboot.get("after"), agent.booted))
    expiring = agent.controller and agent.certificates_expire < now + CERTIFICATE_MARGIN
    return (
        any(after and f"{last:%Y-%m-%dT%H:%M:%SZ}" < after <= stamp for after, last in times)
        or ("whenNeeded" in reboot and agent.wants_reboot)
        or ("certificatesExpireWithin" in restart and expiring)
    )


def _without_after(part):
    return {key: value for key, value in part.items() if key != "after"}


def _budget(spec):
    return spec.get("workers", {}).get("maxUnavailable", 1)


def _described(claim):
    whose = f" of {claim.policy.name}" if claim.policy else ""
    return claim.cause.value + whose + (f" ({claim.build})" if claim.build else "")
