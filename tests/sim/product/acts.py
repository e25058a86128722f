"""All that can happen in a scenario: what the operator does, and what befalls the machines and the list."""

from datetime import timedelta

from agent.api.requests import ALL_HOSTS
from agent.api.upgrade import Phase
from tests.sim.product import commands
from tests.sim.product.coordinator import LIST_URL
from tests.sim.product.record import CERTIFICATE_MARGIN, CLOSES, OPENS, SOAK, Freeze
from tests.sim.product.releases import NEXT_MINOR, PATCHES, TYPO, Build, minor, rank, short

NAMES = ("alpha", "beta", "gamma")
MOST_HOSTS = 4
_WINDOWS = [{"start": f"{OPENS:02}:00", "end": f"{CLOSES:02}:00"}]
_GATES = [{"name": "storage", "prometheus": {"url": "https://prometheus.example", "query": "up"}}]


class Acts:
    """Each act returns a sentence that says what happened, or None if it found nothing to do."""

    def __init__(self, world, themes):
        self.world, self.record, self.dice, self.themes = world, world.record, world.dice, themes

    def _often(self, theme, chance=0.6):
        return theme in self.themes and self.dice.random() < chance

    def _one(self, candidates):
        candidates = list(candidates)
        return self.dice.choice(candidates) if candidates else None

    def _policy(self, fits=lambda policy, status: True):
        policies = self.record.policies.values()
        return self._one(each for each in policies if fits(each, self.world.upgrade(each.name).status))

    def _agent(self, fits):
        return self._one(each for each in self.world.agents.values() if fits(each))

    def _stamp(self):
        return (
            f"{self.world.now + timedelta(seconds=self.dice.choice((0, 0, 600, 100_000))):%Y-%m-%dT%H:%M:%SZ}"
        )

    # Upgrades.

    def _some_build(self):
        """Mostly a version just ahead of the cluster."""
        versions = PATCHES + (NEXT_MINOR if "minors" in self.themes else ())
        newest = max(rank(each.version) for each in self.world.agents.values())
        ahead = [each for each in versions if rank(each) > newest]
        if ahead and self.dice.random() < 0.75:
            versions = ahead[:2] + ahead[-2:] * ("minors" in self.themes)
        return Build(self.dice.choice(versions))

    def _some_hosts(self):
        names = list(self.world.agents)
        return {"names": sorted(self.dice.sample(names, self.dice.randint(1, len(names))))}

    def _some_spec(self):
        spec = {"probation": "0s"}
        if self._often("follow"):
            spec["follow"] = {"url": LIST_URL, "soak": f"{SOAK.seconds}s"}
        elif not self._often("upkeep", 0.35):
            spec |= self._some_build().as_spec()
        if self._often("upkeep") or len(spec) == 1:
            margin = f"{CERTIFICATE_MARGIN.days * 24}h"
            spec |= self.dice.choice(
                (
                    {"reboot": {"whenNeeded": True}},
                    {"reboot": {"whenNeeded": True}, "restart": {"certificatesExpireWithin": margin}},
                    {"restart": {"certificatesExpireWithin": margin}},
                    {self.dice.choice(("restart", "reboot")): {"after": self._stamp()}},
                )
            )
        optional = {
            "hosts": self.dice.random() < 0.35 and self._some_hosts(),
            "converge": self._often("converge"),
            "windows": self._often("windows", 0.5) and _WINDOWS,
            "gates": self._often("gates") and _GATES,
            "workers": self._often("absence") and {"maxAbsent": 1, "maxUnavailable": 2},
        }
        return spec | {key: value for key, value in optional.items() if value}

    def _edit(self, policy, **fields):
        spec = {key: value for key, value in (policy.spec | fields).items() if value is not None}
        if spec == policy.spec:
            return None
        commands.apply(self.world, policy.name, spec)
        return f"edit {policy.name}: {_told(fields)}"

    def create(self):
        if (name := self._one(each for each in NAMES if each not in self.record.policies)) is None:
            return None
        spec = self._some_spec()
        commands.apply(self.world, name, spec)
        return f"create {name}: {_told(spec)}"

    def edit_version(self):
        policy = self._policy(lambda policy, _: "follow" not in policy.spec)
        return policy and self._edit(policy, **self._some_build().as_spec())

    def edit_hosts(self):
        policy = self._policy()
        return policy and self._edit(policy, hosts=self.dice.choice((None, self._some_hosts())))

    def edit_timeout(self):
        policy = self._policy()
        return policy and self._edit(policy, healthTimeout=self.dice.choice(("4m", "6m")))

    def edit_windows(self):
        policy = self._policy()
        return policy and self._edit(policy, windows=None if "windows" in policy.spec else _WINDOWS)

    def ask_for_reboot(self):
        policy = self._policy()
        return policy and self._edit(policy, reboot=policy.spec.get("reboot", {}) | {"after": self._stamp()})

    def replace(self):
        if policy := self._policy(lambda policy, _: self.world.upgrade(policy.name).metadata.annotations):
            commands.replace(self.world, policy.name)
        return policy and f"kubectl replace {policy.name}, with the same spec"

    def delete(self):
        if policy := self._policy():
            commands.delete(self.world, policy.name)
        return policy and f"delete {policy.name}"

    # Requests. Each is made only where agentctl would accept it.

    def abort(self):
        if policy := self._policy(_under_way):
            self.record.held(policy.name, "abort")
            commands.request(self.world, policy.name, abort=True)
        return policy and f"agentctl abort --upgrade {policy.name}"

    def skip(self):
        policy = self._policy(_under_way)
        if agent := policy and self._agent(lambda each: not each.controller and policy.selects(each.name)):
            self.record.held(policy.name, agent.name)
            skipped = {*commands.requests(self.world, policy.name).skip, agent.name}
            commands.request(self.world, policy.name, skip=tuple(sorted(skipped)))
        return agent and f"agentctl skip {agent.name} --upgrade {policy.name}"

    def retry(self):
        halted = self._policy(
            lambda _, status: status.phase is Phase.HALTED and status.run and status.run.ended
        )
        if (policy := halted or self._policy(lambda _, status: status.run and status.run.ended)) is None:
            return None
        if self.dice.random() < 0.25:
            commands.retry_in_the_spec(self.world, policy.name)
            return f"edit {policy.name}: retry"
        self.record.retried(policy.name)
        commands.request(self.world, policy.name, retry=True)
        return f"agentctl retry --upgrade {policy.name}"

    def _way_back(self, agent):
        """The host's last good version, as agentctl shows it, if the host has kept that binary."""
        good = (host := self.world.host(agent.name)) and host.spec.last_good
        return good.version if good and any(each.version == good.version for each in agent.kept) else None

    def _may_ask_for_rollback(self, policy, status):
        stored = self.world.upgrade(policy.name)
        return policy.build and status.run and stored.observed and not policy.touches

    def roll_back_host(self):
        agent = self._agent(lambda each: each.running and not each.attempt and self._way_back(each))
        policy = agent and self.record.brought_by.get(agent.name)
        if not (policy and self.record.policies.get(policy.name) is policy and policy.selects(agent.name)):
            return None
        status, version = self.world.upgrade(policy.name).status, self._way_back(agent)
        workers = (each for each in self.world.agents.values() if agent.controller and not each.controller)
        if not self._may_ask_for_rollback(policy, status) or any(
            minor(e.version) > minor(version) for e in workers
        ):
            return None
        self.record.rolled_back(policy.name, {agent.name: version}, ends_skips=True)
        commands.request(self.world, policy.name, rollback=agent.name)
        return f"agentctl rollback {agent.name} --upgrade {policy.name}, to {short(version)}"

    def roll_back_all(self):
        policy = self._policy(self._may_ask_for_rollback)
        versions = (
            {each.name: self._way_back(each) for each in self.record.selected(policy)} if policy else {}
        )
        if not any(versions.values()):
            return None
        self.record.rolled_back(policy.name, versions)
        commands.request(self.world, policy.name, rollback=ALL_HOSTS)
        return f"agentctl rollback --all --upgrade {policy.name}"

    def roll_back_locally(self):
        if agent := self._agent(lambda each: each.running and not each.attempt and self._way_back(each)):
            left = agent.version
            agent.roll_back_locally(self.world.host(agent.name))
            self.record.rolled_back_locally(agent, left)
        return agent and f"agentctl rollback --local on {agent.name}, to {agent.build}"

    # Freezes.

    def freeze(self):
        if (
            name := self._one(each for each in ("audit", "holidays") if each not in self.record.freezes)
        ) is None:
            return None
        now, dice = self.world.now, self.dice
        start = dice.choice((None, None, None, now + timedelta(seconds=dice.choice((20, 7000)))))
        until = dice.choice((None, (start or now) + timedelta(seconds=dice.choice((60, 3600, 90_000)))))
        period = Freeze(start, until, dice.choice((None, None, (dice.choice(NAMES),))))
        commands.freeze(self.world, name, period)
        times = (f"{word} {at:%d %H:%M:%S}" for word, at in (("from", start), ("until", until)) if at)
        return " ".join((f"create Freeze {name} for {' '.join(period.upgrades or ['all'])}", *times))

    def pause_with_old_agentctl(self):
        if policy := self._policy(_under_way):
            self.record.paused_by_old_agentctl(policy.name)
            commands.request(self.world, policy.name, pause=True)
        return policy and f"agentctl 0.2.0 pauses {policy.name}"

    def thaw(self):
        if name := self._one(self.record.freezes):
            commands.thaw(self.world, name)
        return name and f"delete Freeze {name}"

    # Machines and gates.

    def power_off(self):
        if agent := self._agent(lambda each: each.powered and not each.controller and not each.in_turn):
            agent.power_off()
        return agent and f"{agent.name} loses power"

    def stop_k0s(self):
        if agent := self._agent(lambda each: each.up and not each.controller and not each.in_turn):
            agent.stop_k0s()
        return agent and f"k0s stops on {agent.name}, whose agent lives on"

    def revive(self):
        if agent := self._agent(lambda each: not each.running):
            agent.revive()
        return agent and f"{agent.name} is back"

    def join(self):
        if len(self.world.agents) >= MOST_HOSTS:
            return None
        oldest = min(minor(each.version) for each in self.world.agents.values() if each.controller)
        build = Build(self.dice.choice([each for each in PATCHES[:1] * 4 + PATCHES if minor(each) <= oldest]))
        name = f"w{len(self.world.agents) + 1}"
        self.world.join(name, build)
        self.record.joined(self.world.agents[name])
        return f"{name} joins, on {build}"

    def signal_reboot(self):
        if agent := self._agent(lambda each: each.powered and not each.wants_reboot and not each.attempt):
            agent.wants_reboot = True
        return agent and f"the operating system of {agent.name} asks for a reboot"

    def age_certificates(self):
        hours = self.dice.choice((-5, 1))
        if agent := self._agent(lambda each: each.controller and not each.attempt):
            agent.certificates_expire = self.world.now + CERTIFICATE_MARGIN + timedelta(hours=hours)
        return agent and f"the certificates of {agent.name} are due for renewal in {max(hours, 0)} h"

    def flip_gate(self):
        self.world.gate_closed = not self.world.gate_closed
        self.world.rules.gate_was_open |= not self.world.gate_closed
        return f"the gate {'closes' if self.world.gate_closed else 'opens'}"

    # The list of releases.

    def _relist(self, builds):
        self.world.listed = sorted(builds, key=lambda each: rank(each.version))
        if self.world.coordinator.listing and self.dice.random() < 0.7:
            self.world.coordinator.read_list()
        return f"the list names {', '.join(map(str, self.world.listed))}"

    def publish(self):
        listed = self.world.listed
        newest = max(rank(each.version) for each in listed if each.version != TYPO)
        version = TYPO if self.dice.random() < 0.12 else next((e for e in PATCHES if rank(e) > newest), None)
        return version and Build(version) not in listed and self._relist([*listed, Build(version)])

    def withdraw(self):
        return len(self.world.listed) > 1 and self._relist(self.world.listed[:-1])

    def rebuild(self):
        *older, newest = self.world.listed
        return (
            older
            and newest.version != TYPO
            and self._relist([*older, Build(newest.version, 3 - newest.number)])
        )


def _under_way(policy, status):
    return status.run is not None and status.run.ended is None


def _told(fields):
    shown = {key: value for key, value in fields.items() if key not in ("binaries", "probation")}
    brief = {"follow": "the list", "gates": "one", "windows": f"{OPENS}:00 to {CLOSES}:00"}
    return ", ".join(f"{key} {value and brief.get(key, value)}" for key, value in shown.items())
