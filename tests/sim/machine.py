"""One simulated agent: the product's own pass, over a made-up host.

Only what the real loop observes and does is made up here: the looks at k0s, the effects, and the children.
"""

from datetime import timedelta

from msgspec.structs import replace

from agent.api import host as api
from agent.api.errors import AgentError
from agent.api.kinds import HOST
from agent.api.meta import NAMESPACE, replacing_patch, to_json
from agent.host.decide import hooks, orders, preparation
from agent.host.loop import decide_and_save
from agent.host.state.decision import Effect, JobState, Memory, Perform
from agent.host.state.journal import EARLY_STATES, HOOK_POINTS, AttemptState, Journal
from agent.host.state.observation import Child, ClusterFacts, Facts, Files, K0s, Observation, Running
from agent.host.work import reboot_is_due, restart_is_due
from agent.k0s.install import Install
from agent.rollout.cluster.writes import Write, create, patch
from agent.runtime.config import Config
from tests.sim import upkeep
from tests.sim.children import result_of
from tests.sim.computer import ClusterComputer

_CONFIG = Config(hook_timeout="20s")
_K0S_DOWN = AgentError("k0s is not healthy", "See its log.")
_NEVER = float("inf")
# Passes in a row that change nothing outside the agent.
_MOST_IDLE_PASSES = 12


class Machine(ClusterComputer):
    def __init__(self, cluster, name, role, version):
        super().__init__(cluster, name, role, version)
        self.facts = api.Machine(name, "amd64", "systemd", role, endpoint=f"https://{name}" * role.controls)
        self.install = Install("systemd", "k0s", role, "/bin/k0s", (), "/k0s", None, name, name)
        # What may be wrong with it.
        self.agent_runs = True
        self.blocked = self.lacks_directories = self.fails_last_check = self.defers = False
        self.download_hangs = False
        self.staging_fault = self.other_digest = ""
        # How its `before-drain` hooks end, and those of a switch: "pass", "fail" or "hang". None if it has none.
        self.drain_hooks = self.switch_hooks = None
        self.journal = Journal()
        # The files from before the attempt, and those that it is for.
        self.old = self.new = self.files
        self.start_k0s()
        self.crash_agent()

    @property
    def switching(self):
        """Whether its k0s may be down because of an order."""
        attempt = self.journal.attempt
        return attempt is not None and attempt.state not in EARLY_STATES and not attempt.local

    @property
    def hold(self):
        return self.memory.attempt.wait

    @property
    def waits_for_time(self):
        """Whether its switch has nothing to do until a deadline."""
        return self.hold is not None and not self._eager

    def crash_agent(self):
        """Nothing but the journal outlives it."""
        self.memory, self._children, self._host, self._reply = Memory(), {}, None, None
        self._eager = self._asked = False
        self._read = self._unsent = self._flaws = self._status = None
        self._written_at = -_NEVER

    def stop_agent(self):
        """Cleanly. Gives its last write, not yet sent."""
        host, self.agent_runs = self._host, False
        self.crash_agent()
        if host is None or host.status.agent is None:
            return None
        status = api.as_unknown(host.status, "its agent was stopped", self._now)
        change = replacing_patch(to_json(host.status), to_json(status))
        return Write("patch", HOST, NAMESPACE, self.name, {"status": change}, "status")

    def power_off(self):
        super().power_off()
        self.crash_agent()

    def roll_back_by_hand(self):
        """`agentctl rollback --local`, with no word from the cluster meanwhile. Gives whether the host agreed."""
        self._asked, self._host, self._read, self._reply = True, None, None, None
        while self._reply is None:
            self._pass()
        self._asked = False
        return not (self._reply.refused or self._reply.already_there)

    def work(self, host):
        """The agent's passes, given its Host as last seen. Gives the write that it would send."""
        if self.rebooting:
            self.cluster.steps += 1
            self.go_on_rebooting()
        if not (self.powered and self.agent_runs):
            return None
        # Passes that read the same as the last, which had nothing left to do, would end the same.
        if self._eager or self._inputs(host) != self._read:
            self.cluster.steps += 1
            self._unsent = self._passes(host)
            self._read = self._inputs(host)
            self.cluster.promises.touched(self.name)
        return self._unsent or self._heartbeat(host)

    @property
    def _now(self):
        return self.cluster.api.now + timedelta(seconds=self.skew)

    def _heartbeat(self, host):
        cluster = self.cluster
        if not (cluster.heartbeats and host and self._status):
            return None
        due = host.status.seen is None or cluster.uptime >= self._written_at + api.HEARTBEAT
        return self._report(host) if due else None

    def _report(self, host):
        self._written_at = self.cluster.uptime
        status = replace(self._status, seen=self._now) if self.cluster.heartbeats else self._status
        return patch(HOST, host, {"status": status}, subresource="status")

    def _inputs(self, host):
        cluster = self.cluster
        return (
            host and host.metadata.resource_version,
            (self.journal.attempt or self.memory.spec.drain_job.deadline)
            and (cluster.uptime, cluster.ask_etcd()),
            (
                self.journal,
                self.process,
                self.active,
                self.files,
                self.boots,
                self.healthy,
                self._flaws_now(),
            ),
            (
                self.download_hangs,
                self.drain_hooks,
                self.switch_hooks,
                self.skew,
                self.facts,
                self.signal,
                self.expiry,
            ),
            (cluster.etcd_leader, cluster.etcd_members, cluster.migrates_at),
        )

    def _flaws_now(self):
        return self.blocked, self.lacks_directories, self.defers

    def _passes(self, host):
        """As many as follow at once, until `pace` of them have changed something outside the agent."""
        self._host, status, changes = host, None, 0
        if self._flaws not in (None, self._flaws_now()):
            self._look_again()
        self._flaws = self._flaws_now()
        for _ in range(_MOST_IDLE_PASSES * self.cluster.pace):
            decision, changed = self._pass()
            status, changes = decision.status if decision.publish else status, changes + changed
            if not self._eager or changes == self.cluster.pace or (decision.publish and self._downloads):
                break
        else:
            raise AssertionError(f"the agent of {self.name} spins: {decision}")
        if host is None or self.role.controls > host.spec.controller:
            return self._register(host)
        self._status = status
        return None if status in (None, replace(host.status, seen=None)) else self._report(host)

    @property
    def _downloads(self):
        return preparation.STAGING.name in self._children

    def _look_again(self):
        """The repeated checks come round at once, so that no test has to wait for them."""
        ready, directories = self.memory.spec.preparation, self.memory.spec.directories
        self._children.pop("preflight", None)
        spec = replace(
            self.memory.spec,
            preparation=ready and replace(ready, preflight=replace(ready.preflight, ended=None)),
            directories={each: replace(found, job=JobState()) for each, found in directories.items()},
        )
        self.memory = replace(self.memory, spec=spec)

    def _register(self, host):
        body = {"spec": {"controller": True}}
        if not self.role.controls:
            return None
        return patch(HOST, host, body) if host else create(HOST, NAMESPACE, self.name, body, {})

    def _pass(self):
        """Gives the decision, and whether it changed the journal or the host."""
        self._end_children()
        was, hooked = self.journal, self.memory.spec.drain_hooks
        decision = decide_and_save(self, self.memory)
        self.memory, self._reply, promises = decision.memory, decision.reply, self.cluster.promises
        if decision.status and self._host:
            promises.reporting(self, self._host.spec.step, decision.status)
        if self.memory.spec.drain_hooks not in (None, hooked):
            promises.drain_hooks_ended(self, self.memory.spec.drain_hooks)
        effects = [each for each in decision.actions if isinstance(each, Perform)]
        for action in decision.actions:
            self._perform(action) if action in effects else self._tidy(action)
        self._children = {
            name: kept if (kept := self._children.get(name)) and kept.task == task else Child(task)
            for name, task in decision.children.items()
        }
        ended = self._end_children()
        self._eager = decision.delay == 0 or bool(effects) or ended
        changed = bool(effects) or self.journal != was
        if changed:
            self._tell(was.attempt, effects)
        return decision, changed

    def _end_children(self):
        running = ((name, child.task) for name, child in self._children.items() if child.result is None)
        ended = {
            name: Child(task, result)
            for name, task in running
            if (result := result_of(self, task)) is not None
        }
        self._children |= ended
        return bool(ended)

    def _tell(self, before, effects):
        cluster, promises, attempt = self.cluster, self.cluster.promises, self.journal.attempt
        outcome = None
        if before and not attempt:
            outcome = api.Outcome.ROLLED_BACK if before.local else self.journal.outcome.outcome
            promises.ended(self, outcome, self.old, self.new, before.local)
        elif before and attempt.state is AttemptState.STRANDED and before.state is not AttemptState.STRANDED:
            promises.stranding(self, self.old[0], self.new[0])
        if cluster.say and (attempt or outcome):
            told = (
                attempt and attempt.state,
                *(each.effect.name for each in effects),
                outcome,
                self.journal.message,
            )
            cluster.say(f"machine {self.name}: {', '.join(filter(None, told))}")
        promises.touched(self.name)
        promises.check()

    # What the loop asks of its world.

    def observe(self, memory):
        cluster, host, attempt = self.cluster, self._host, self.journal.attempt
        return Observation(
            now=self._now,
            uptime=cluster.uptime,
            boot=str(self.boots),
            config=_CONFIG,
            journal=self.journal,
            k0s=self._k0s(memory.look.number),
            cluster=ClusterFacts(host, current=host is not None),
            files=self._files(host) if host and not attempt else Files(),
            facts=attempt
            and self._facts(orders.released(host, self.journal), attempt.going_back or self._asked),
            children=self._children,
            hooks={hooks.BEFORE_DRAIN: bool(self.drain_hooks)}
            | dict.fromkeys(HOOK_POINTS.values(), bool(self.switch_hooks)),
            rollback_asked=self._asked,
        )

    def save(self, journal):
        attempt = journal.attempt
        if attempt and not self.journal.attempt:
            back = (attempt.before.components.k0s, self.files[1]) if attempt.local else None
            self.old, self.new = (back, self.files) if back else (self.files, self._wanted(attempt.step))
        self.journal = journal

    def _k0s(self, look):
        cluster, runs_etcd = self.cluster, self.runs_etcd
        return K0s(
            look,
            cluster.uptime,
            _NEVER,
            self.install,
            self.facts,
            self.process,
            self.version,
            None if self.healthy else _K0S_DOWN,
            api.EtcdStatus(self.name, cluster.etcd_leader == self.name, cluster.etcd_members)
            if runs_etcd
            else None,
            self.etcd_of(self.version) if runs_etcd and self.process else "",
            kept=next(iter(kept := self.reported_kept), None),
            also_kept=next(iter(kept[1:]), None),
            upkeep=upkeep.upkeep_of(self) if cluster.upkeep else None,
        )

    def _wanted(self, step):
        """The files that the step asks for. Under dynamic config the file is left alone."""
        config = None if self.facts.dynamic_config else step.config
        return step.version or self.files[0], config or self.files[1]

    def _files(self, host):
        step, whole = host.spec.step, not self.lacks_directories
        found = {each: api.DirectoryStatus(each.upgrade, each.hash, whole) for each in host.spec.directories}
        if step is None:
            return Files(directories=found)
        downloaded = frozenset(each.binary for each in (step, *step.spares) if each.version in self.staged)
        done = self.runs == self._wanted(step)
        if not (self.cluster.upkeep and self.process):
            return Files(done, downloaded, directories=found)
        running = Running(self.install, self.process, self.version, upkeep.upkeep_of(self))
        switched = orders.outcome_of_step(host, self.journal) is api.Outcome.SUCCEEDED
        restart, reboot = restart_is_due(step, running, switched), reboot_is_due(step, running, switched)
        restarted, rebooted = (None if due is None else not due for due in (restart, reboot))
        done = done and restarted and rebooted and (switched or not upkeep.lacks_profile(self, step))
        return Files(done, downloaded, directories=found, reboot=not rebooted)

    def _facts(self, released, going_back):
        host, attempt = self._host, self.journal.attempt
        return Facts(
            now=self.cluster.uptime,
            boot=str(self.boots),
            service=self.service,
            process=self.process,
            old_files=self.files == self.old,
            new_files=self.files == self.new,
            datastore=self.cluster.ask_etcd() if going_back else None,
            problem="" if self.healthy else _K0S_DOWN.cause,
            released=released,
            shutting_down=bool(self.rebooting),
            shortfall=upkeep.shortfall(self, attempt) if self.cluster.upkeep and not going_back else "",
            old_profiles=bool(host) and host.spec.old_profiles_for == self.journal.order_id,
        )

    def _tidy(self, action):
        ahead = preparation.binaries_ahead(action.step, action.running) if action.step else ()
        self.staged &= {version for version, _ in ahead}

    def _perform(self, action):
        promises = self.cluster.promises
        if action.effect is Effect.START:
            promises.opening_data(self)
            self.start_k0s()
        elif action.effect in (Effect.INSTALL, Effect.REVERT):
            files = self.old if action.effect is Effect.REVERT else self.new
            promises.placing(self, files[0])
            self.files = files
        else:
            promises.stopping(self)
            self.stop_k0s()
