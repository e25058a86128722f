"""What the operator has decided and asked for, kept apart from anything that the product stores.

The coordinator needs a moment to read a change. So what an act allows counts at once, and what it forbids counts
from `settle`, when the coordinator has read everything. Where the rules allow two readings, both are kept.
"""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from enum import Enum

from agent.api.units import moment
from tests.sim.product.releases import Build, rank

CERTIFICATE_MARGIN = timedelta(hours=720)
SOAK = timedelta(hours=2)
# Every window opens and closes at these hours of each day.
OPENS, CLOSES = 2, 4


class Cause(Enum):
    EDIT = "an edit"
    FOLLOW = "a followed release"
    ROLLBACK = "a rollback"
    LATE_CRASH = "a late crash"
    # The Upgrade that decided has been deleted, or no longer selects the host.
    ORPHANED = "a decision whose Upgrade has let go of it"


@dataclass(eq=False)
class Policy:
    """One Upgrade, from its creation to its deletion."""

    name: str
    spec: dict
    # The release that it names or has taken, and the number of that decision.
    build: Build | None = None
    decided: int = 0
    # Each spec that the coordinator may still be acting on.
    recent_specs: list = field(default_factory=list)
    # How often the operator has touched it since the coordinator last read everything.
    touches: int = 0
    # Why it may stand still. With no excuse, it must do the work that is due.
    excuses: set = field(default_factory=set)
    # The requests that stand, as "abort" or a skipped host's name. The value says whether one binds yet.
    holds: dict = field(default_factory=dict)
    ever_skipped: set = field(default_factory=set)
    # The releases for which a host has restarted.
    begun: set = field(default_factory=set)
    replaced: bool = False
    # Whether it has a pause as k0s-agent 0.2.0 stored it, which the coordinator must turn into a Freeze.
    awaits_freeze: bool = False
    # A rollback counts as a decision from the start of its run, which may have to wait for a slot.
    rollback_pending: bool = False
    # So does a retry, which therefore forgives what fails while it waits.
    retry_pending: bool = False
    # Whether its next run has a cause that may turn out to need no restart.
    prompted: bool = True

    def selects(self, host):
        return "hosts" not in self.spec or host in self.spec["hosts"]["names"]

    def after(self, work):
        text = self.spec.get(work, {}).get("after")
        return moment(text) if text else None


@dataclass(frozen=True)
class Claim:
    """What a decision says about one host."""

    cause: Cause
    policy: Policy | None = None
    # The release to run. A host that goes back takes whichever build it has kept.
    build: Build | None = None
    may_lower: bool = False
    # Whether a run must bring the host there. One that joined later needs `converge`.
    owed: bool = False

    @property
    def goes_back(self):
        return self.cause in (Cause.ROLLBACK, Cause.LATE_CRASH)


@dataclass(frozen=True)
class Freeze:
    start: datetime | None
    until: datetime | None
    upgrades: tuple | None

    def holds(self, upgrade, now):
        begun, over = self.start is None or self.start <= now, self.until is not None and self.until <= now
        return begun and not over and (self.upgrades is None or upgrade in self.upgrades)


class Record:
    def __init__(self, world):
        self.world = world
        self.policies, self.freezes = {}, {}
        # The Upgrades for which the coordinator may make a Freeze of its own.
        self.ever_paused = set()
        # By host: the claims of which one is the latest, and earlier ones that the coordinator may still act on.
        self.claims, self.outgoing = {}, {}
        # By host: rollbacks that a later decision has overtaken. A rollback goes first, so its run may finish.
        self._finishing = {}
        # The deleted Upgrades that the coordinator may still act on.
        self.departed = []
        # By host: the Upgrade that brought its version, and the version that it has gone back from.
        self.brought_by, self.left = {}, {}
        # By failed release: whether the failure binds yet. Then those that crashed late, and all that ever failed.
        self.failed, self.crashed_late, self.ever_failed = {}, set(), set()
        # The versions that some host has run. A list offers such a version with no soak.
        self.ever_run = set()
        # When each listed release was first read, and those that the coordinator may still take as listed.
        self.first_listed, self.recently_listed, self._listed = {}, set(), set()
        # Counts the operator's acts and the machines' mishaps.
        self.inputs = 0
        self._decisions = 0
        self._blurred = False

    def sole_claim(self, host):
        claims = self.claims.get(host, ())
        return claims[0] if len(claims) == 1 else None

    def possible_claims(self, host):
        claims = [*self.claims.get(host, ()), *self.outgoing.get(host, ()), *self._finishing.get(host, ())]
        # No edit cancels the repair of a host that is still on the release that crashed there.
        crashed = (agent := self.world.agents.get(host)) and agent.late_crash
        repairs = [Claim(Cause.LATE_CRASH, self.brought_by.get(host), may_lower=True)] if crashed else []
        return claims + repairs

    def selected(self, policy):
        return [agent for name, agent in self.world.agents.items() if policy.selects(name)]

    def named(self, name):
        return [each for each in (self.policies.get(name), *self.departed) if each and each.name == name]

    def appointments(self):
        now = self.world.now
        for freeze in self.freezes.values():
            yield from (freeze.start, freeze.until)
        for policy in self.policies.values():
            yield from (policy.after("restart"), policy.after("reboot"))
            if "windows" in policy.spec:
                opens = now.replace(hour=OPENS, minute=0, second=0)
                yield opens if opens > now else opens + timedelta(days=1)
        for agent in self.world.agents.values():
            yield agent.certificates_expire - CERTIFICATE_MARGIN + timedelta(seconds=1)

    def settle(self):
        """The coordinator has read everything. What it may have read in another order stays possible."""
        for host, outgoing in self.outgoing.items() if self._blurred else ():
            self._also(host, *outgoing)
        for host in self.world.agents:
            earlier = (*self._finishing.get(host, ()), *self.outgoing.get(host, ()))
            self._finishing[host] = [each for each in earlier if self._is_under_way(each)]
        self.outgoing, self.departed, self._blurred = {}, [], False
        self.failed = dict.fromkeys(self.failed, True)
        self.recently_listed = set(self._listed)
        for policy in self.policies.values():
            policy.touches, policy.recent_specs = 0, [policy.spec]
            policy.holds = dict.fromkeys(policy.holds, True)

    def _is_under_way(self, claim):
        if not (claim.goes_back and claim.policy in self.policies.values()):
            return False
        run = self.world.upgrade(claim.policy.name).status.run
        return run is not None and run.rollback and not run.ended

    # What the operator does to an Upgrade.

    def applied(self, name, spec, build):
        """`build` is the release that the spec names, if it names one."""
        policy = self.policies.get(name) or self.policies.setdefault(name, Policy(name, {}))
        changed = {key for key in policy.spec.keys() | spec.keys() if policy.spec.get(key) != spec.get(key)}
        self._touch(policy)
        policy.spec = spec
        policy.recent_specs.append(spec)
        if changed & {"version", "follow"}:
            policy.build = build
            self._start_afresh(policy)
        elif changed & {"binaries", "hosts", "restart", "reboot"}:
            policy.build = build or policy.build
            policy.holds.pop("abort", None)
            self._may_go_forward(policy)
        self._let_go(policy)
        if policy.build and changed & {"version", "hosts"}:
            self._decide(policy)
        elif "binaries" in changed:
            self._rebuilt(policy)

    def deleted(self, name):
        policy = self.policies.pop(name)
        self._touch(policy)
        self.departed.append(policy)
        self._let_go(policy)

    def replaced(self, name):
        """`kubectl replace` has dropped the annotations. A request that no coordinator had read is lost."""
        policy = self.policies[name]
        self._touch(policy)
        policy.replaced = True
        policy.holds = {hold: binds for hold, binds in policy.holds.items() if binds}

    def held(self, name, hold):
        policy = self.policies[name]
        self._touch(policy)
        policy.holds.setdefault(hold, False)
        (policy.excuses if hold == "abort" else policy.ever_skipped).add(hold)

    def paused_by_old_agentctl(self, name):
        self._touch(self.policies[name])
        self.policies[name].awaits_freeze = True
        self.ever_paused.add(name)

    def retried(self, name):
        policy = self.policies[name]
        self._touch(policy)
        self._start_afresh(policy)
        policy.retry_pending = True
        if policy.build is None:
            return
        self.failed.pop(policy.build, None)
        for agent in self.selected(policy):
            forward, claims = self._forward(policy), self.claims.get(agent.name) or [Claim(Cause.ORPHANED)]
            taken = [each.policy is policy or each.cause is Cause.ORPHANED for each in claims]
            if all(taken):
                self._claim(agent.name, forward)
            elif any(taken) or any(each.policy is None for each in claims):
                self._also(agent.name, forward)
            if any(each.cause is Cause.ORPHANED for each in claims):
                self._also(agent.name, *self._later_claims(agent.name, policy))
        self._excuse_downgrade(policy)

    def rolled_back(self, name, versions, ends_skips=False):
        """`versions` has the last good version of each host that is ahead of it, and None for the others."""
        policy = self.policies[name]
        self._touch(policy)
        policy.excuses.add("a rollback")
        policy.rollback_pending = True
        policy.holds.pop("abort", None)
        for host, claims in self.claims.items():
            # The run of an earlier rollback may be replaced by this one.
            if host not in versions and any(each.goes_back and each.policy is policy for each in claims):
                self.claims[host] = [replace(each, owed=False) for each in claims]
        for host, version in versions.items():
            agent, claim = self.world.agents[host], self.sole_claim(host)
            if ends_skips:
                policy.holds.pop(host, None)
            ours = claim is not None and claim.policy is policy and self.brought_by.get(host) is policy
            if ours and version and not agent.attempt:
                self._claim(host, Claim(Cause.ROLLBACK, policy, Build(version), may_lower=True, owed=True))
            else:
                self._also(host, Claim(Cause.ROLLBACK, policy, may_lower=True))
                self._excuse_all(host, "another Upgrade's rollback")

    # What happens elsewhere.

    def rolled_back_locally(self, agent, left):
        self.left[agent.name], earlier = left, self.possible_claims(agent.name)
        self._excuse_all(agent.name, "a local rollback")
        # It halts any run that the host is in, even a rollback of other hosts.
        for host, claims in self.claims.items():
            self.claims[host] = [replace(each, owed=each.owed and not each.goes_back) for each in claims]
        claim = self.sole_claim(agent.name)
        owner = claim.policy if claim and claim.policy is self.brought_by.get(agent.name) else None
        # An edit that the coordinator has yet to read may count as the later of the two.
        self._blurred |= any(each.touches for each in self.policies.values())
        self._claim(agent.name, Claim(Cause.ROLLBACK, owner, agent.build))
        # An edit or a retry goes ahead of the rollback if its run starts later.
        self._also(agent.name, *(each for each in earlier if each.policy and each.policy.prompted))
        for policy in self.policies.values():
            policy.prompted = True

    def joined(self, agent):
        deciders = [each for each in self.policies.values() if each.build and each.selects(agent.name)]
        for policy in deciders:
            if rank(agent.version) > rank(policy.build.version) and self._run_may_start(policy):
                policy.excuses.add("a host is ahead of the version that a person asks for")
        if latest := max(deciders, key=lambda each: each.decided, default=None):
            self._claim(agent.name, replace(self._forward(latest), may_lower=False, owed=False))
            if self._decisions != latest.decided or any(each.touches for each in deciders):
                others = (replace(self._forward(each), owed=False) for each in deciders)
                self._also(agent.name, Claim(Cause.ORPHANED), *others)

    def list_read(self, builds):
        self._listed = set(builds)
        self.recently_listed |= self._listed
        for build in builds:
            self.first_listed.setdefault(build, self.world.now)

    def took(self, name, build):
        """The status of an Upgrade that follows a list shows another release as chosen."""
        policy = self.policies[name]
        before, policy.build, policy.prompted = policy.build, build, True
        if build is None:
            return
        policy.holds = {hold: binds for hold, binds in policy.holds.items() if hold == "abort"}
        newer = all(rank(build.version) > rank(each.version) for each in self.selected(policy))
        fell_back = before is not None and rank(build.version) <= rank(before.version)
        # Two decisions in the same instant have no order that an operator could know.
        contested = (
            any(each.touches for each in self.policies.values() if each is not policy) or self.outgoing
        )
        # A release that follows another is taken by nobody's act, so it undoes no other Upgrade's rollback.
        spared = [host for host in self.claims if before and self._is_rolled_back(host, policy)]
        self._decide(policy, newer and not fell_back and not contested, spared)

    def turn_ended(self, agent, attempt, failed):
        policies = self.named(attempt.step.upgrade)
        self.ever_run.add(agent.version)
        if failed:
            self._fail(attempt.target, policies)
            self.left[agent.name] = attempt.target.version
        elif rank(attempt.target.version) > rank(attempt.before.version):
            self.brought_by[agent.name] = policies[0] if policies else None
            self.left.pop(agent.name, None)
        elif attempt.target != attempt.before:
            self.left[agent.name] = attempt.before.version
        for policy in self.policies.values():
            self._excuse_downgrade(policy)

    def crashed(self, agent):
        policy, claim = self.brought_by.get(agent.name), self.sole_claim(agent.name)
        self._fail(agent.build, [policy] if policy else [])
        self.crashed_late.add(agent.build)
        self._excuse_all(agent.name, "a late crash")
        repair = Claim(Cause.LATE_CRASH, policy, may_lower=True)
        brought = policy and claim and claim.policy is policy and claim.build == agent.build
        if brought and not policy.touches and not self._is_retried(agent.build):
            self._claim(agent.name, replace(repair, owed=agent.name not in policy.ever_skipped))
        else:
            self._also(agent.name, repair)
        for each in self.policies.values():
            each.prompted = True
        if policy:
            policy.rollback_pending = True

    # How claims change.

    def _touch(self, policy):
        policy.touches += 1
        policy.awaits_freeze = False
        policy.prompted = True
        if policy.touches > 1:
            self._blurred = True
            policy.excuses.add("two acts that the coordinator may have read as one")

    def _start_afresh(self, policy):
        policy.holds = {}
        if policy.touches == 1:
            policy.excuses.clear()

    def _run_may_start(self, policy):
        stored = self.world.upgrade(policy.name)
        return policy.prompted or not (stored.status.run and stored.status.run.ended)

    def _is_retried(self, build):
        return any(each.retry_pending and each.build == build for each in self.policies.values())

    def _fail(self, build, policies):
        self.inputs += 1
        if not self._is_retried(build):
            self.failed.setdefault(build, False)
        self.ever_failed.add(build)
        for policy in (*policies, *(each for each in self.policies.values() if each.build == build)):
            policy.excuses.add("a failed release")

    def _excuse_all(self, host, excuse):
        for policy in self.policies.values():
            if policy.selects(host):
                policy.excuses.add(excuse)

    def _excuse_downgrade(self, policy):
        for agent in self.selected(policy) if policy.build else ():
            if agent.late_crash:
                policy.excuses.add("a host must first go back from a late crash")
            version = agent.attempt.target.version if agent.attempt else agent.version
            claims = self.possible_claims(agent.name)
            asked = any(each.policy is policy and each.may_lower for each in claims)
            if asked and rank(version) > rank(policy.build.version):
                policy.excuses.add("a host is ahead of the version that a person asks for")

    def _forward(self, policy):
        follows = "follow" in policy.spec
        return Claim(Cause.FOLLOW if follows else Cause.EDIT, policy, policy.build, not follows, owed=True)

    def _is_rolled_back(self, host, apart_from):
        claim = self.sole_claim(host)
        if not (claim and claim.cause is Cause.ROLLBACK and claim.owed and claim.policy is not apart_from):
            return False
        return self.world.agents[host].version == claim.build.version and not apart_from.touches

    def _decide(self, policy, certain=True, spared=()):
        self._decisions += 1
        policy.decided = self._decisions
        for agent in (each for each in self.selected(policy) if each.name not in spared):
            claims = self.claims.get(agent.name, ())
            follows_back = "follow" in policy.spec and any(each.policy is not policy for each in claims)
            doubtful = follows_back and (agent.name in self.left or any(each.goes_back for each in claims))
            if (certain and not doubtful) or all(
                each.policy is policy and not each.goes_back for each in claims
            ):
                self._claim(agent.name, self._forward(policy))
            else:
                self._also(agent.name, self._forward(policy))
        self._excuse_downgrade(policy)
        if policy.build in self.ever_failed:
            policy.excuses.add("a failed release")

    def _later_claims(self, host, policy):
        """When a retry takes up a host that was let go of, a later decision that selects the host may win."""
        later = (each for each in self.policies.values() if each.build and each.decided > policy.decided)
        return [self._forward(each) for each in later if each.selects(host)]

    def _rebuilt(self, policy):
        for host, claims in self.claims.items():
            if any(each.policy is policy and not each.goes_back for each in claims):
                self._also(host, self._forward(policy))

    def _may_go_forward(self, policy):
        """An edit that starts a run ends the Upgrade's rollbacks, though it is no decision about versions."""
        for agent in self.selected(policy) if policy.build else ():
            claims = self.claims.get(agent.name, ())
            if any(each.goes_back and each.policy in (policy, None) for each in claims):
                self._also(agent.name, self._forward(policy))
            if rank(agent.version) > rank(policy.build.version) and any(e.policy is policy for e in claims):
                policy.excuses.add("a host is ahead of the version that a person asks for")

    def _let_go(self, policy):
        """Of the hosts that the Upgrade no longer selects, or no longer has a version for."""
        decides = self.policies.get(policy.name) is policy and policy.build is not None
        for host, claims in list(self.claims.items()):
            if not (decides and policy.selects(host)) and any(each.policy is policy for each in claims):
                self._claim(host, Claim(Cause.ORPHANED))
                self._also(host, *(each for each in claims if each.policy is not policy))

    def _claim(self, host, claim):
        before = self.claims.get(host) or [Claim(Cause.ORPHANED)]
        self.outgoing.setdefault(host, []).extend(before)
        others = (each for each in before if each.goes_back and each.policy not in (None, claim.policy))
        pending = (each for each in others if each.policy.rollback_pending and claim.policy)
        self.claims[host] = [claim, *pending]

    def _also(self, host, *claims):
        self.claims[host] = list(
            dict.fromkeys([*(self.claims.get(host) or [Claim(Cause.ORPHANED)]), *claims])
        )
