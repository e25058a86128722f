"""One simulated agent. The product answers its orders, decides its switch and writes its status.

Only what the real loop gets from children and from the system is made up: downloads, preflights, hooks and k0s.
"""

import hashlib
from datetime import timedelta

from agent.api import host as api
from agent.api.errors import AgentError
from agent.api.host import Result, State
from agent.api.kinds import HOST
from agent.api.meta import NAMESPACE
from agent.api.waits import Code, Wait
from agent.host import drainhooks
from agent.host.act.placement import Kept
from agent.host.decide import legs, localrollback, orders, records
from agent.host.decide import status as standing
from agent.host.decide.orders import Answer
from agent.host.decide.status import Preparing, Seen
from agent.host.init.service import ServiceState
from agent.host.k0s.commands import Components
from agent.host.k0s.install import Install
from agent.host.observe.health import Baseline
from agent.host.state.journal import EARLY_LEGS, HOOK_POINTS, Before, Journal, Leg
from agent.host.state.switch import Effect, Facts, Move, Trial
from agent.plan.writes import create, patch
from tests.sim.computer import Computer, older

_AGENT = api.AgentInfo("1.0.0")
_K0S_DOWN = AgentError("k0s is not healthy", "See its log.")
_PREFLIGHT_FAILS = Wait(Code.CHECK_FAILED, "disk: it is full", "Free some space.")
_DOWNLOADING = Wait(Code.DOWNLOADING, "downloading", "Use a nearer mirror.")
_CHECKING = Wait(Code.CHECKING, "running the preflight", "Run `agentctl check` here.")
_NO_DIRECTORIES = Wait(Code.DIRECTORIES, "ca.crt is missing", "Put it there.")
_TURN = Wait(Code.TURN, "ready", "None.")
_DEFERRED = api.Finding("worker-config", Result.DEFERRED, "no controller has written it")


class Machine(Computer):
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
        self.start_k0s()
        self.crash_agent()

    @property
    def switching(self):
        """Whether its k0s may be down because of an order."""
        return self.journal.attempt is not None and self.journal.attempt.leg not in EARLY_LEGS

    @property
    def waits_for_time(self):
        """Whether its switch has nothing to do until a deadline."""
        return self.hold is not None and not self._acted

    def crash_agent(self):
        """Nothing but the journal outlives it."""
        self._trial, self.hold, self._wait, self._result = Trial(), None, None, None
        self._acted = False
        self._checked, self._drained, self._read, self._unsent = "", None, None, None

    def power_off(self):
        super().power_off()
        self.crash_agent()

    def roll_back_by_hand(self):
        """`agentctl rollback --local`, in the middle of a switch. Gives whether the host agreed."""
        move = localrollback.give_up_now(self.journal.attempt, self._trial, self._observe(False, True))
        if isinstance(move, Move):
            self._make(move)
        return isinstance(move, Move)

    def work(self, host):
        """One pass of the agent, given its Host as last seen. Gives the write that it would send."""
        if not (self.powered and self.agent_runs):
            return None
        # A pass that reads the same as the last one, which therefore changed nothing, would end the same.
        read = self._inputs(host)
        if read != self._read:
            self.cluster.steps += 1
            self._read, self._unsent = read, self._pass(host)
            self.cluster.promises.touched(self.name)
        return self._unsent

    def _inputs(self, host):
        cluster, journal = self.cluster, self.journal
        return (
            host and host.metadata.resource_version,
            journal.attempt and (cluster.uptime, self._trial, self._result, cluster.ask_etcd()),
            (journal, self._checked, self.process, self.active, self.files, self.boot, self.healthy),
            (self.blocked, self.lacks_directories, self.defers, self.staging_fault, self.other_digest),
            (self.download_hangs, self.drain_hooks, self.switch_hooks, self.skew, self.facts),
            (cluster.etcd_leader, cluster.etcd_members, cluster.migrates_at),
        )

    def _pass(self, host):
        for _ in range(self.cluster.pace):
            attempt = self.journal.attempt
            if attempt is None:
                break
            facts = self._observe(orders.released(host, self.journal), attempt.failure)
            move = legs.decide(attempt, self._trial, facts)
            self._make(move)
            if self.waits_for_time:
                break
        if host is None or self.role.controls > host.spec.controller:
            return self._register(host)
        self.journal = orders.caught_up(host, self.journal)
        self._run_drain_hooks(host)
        seen = self._seen(host)
        reply = None
        if not host.spec.order.closed:
            reply = orders.answer(host, self.journal, standing.state(host, seen)[0])
        if reply in (Answer.BEGIN, Answer.REFUSE):
            self._take_order(host.spec, reply)
            seen = self._seen(host)
        status = standing.status(host, seen, accepting=reply is Answer.ACCEPT)
        self._wait = status.wait
        self.cluster.promises.reporting(self, host.spec.step, status)
        if status.phase is State.STAGING:
            self._stage(host.spec.step)
        return None if status == host.status else patch(HOST, host, {"status": status}, subresource="status")

    def _register(self, host):
        body = {"spec": {"controller": True}}
        if not self.role.controls:
            return None
        return patch(HOST, host, body) if host else create(HOST, NAMESPACE, self.name, body, {})

    def _run_drain_hooks(self, host):
        self._drained = self.drain_hooks and (self._drained or host.status.drain_hooks or api.DrainHooks())
        if self.drain_hooks in ("pass", "fail") and drainhooks.due(host.spec, self._drained.id):
            self._drained = api.DrainHooks(host.spec.draining, "exit status 1" * (self.drain_hooks == "fail"))
            self.cluster.promises.drain_hooks_ended(self, self._drained)

    def _seen(self, host):
        cluster, attempt, runs = self.cluster, self.journal.attempt, self.process is not None
        step = (
            attempt.step if attempt else host.spec.step if standing.may_prepare(host, self.journal) else None
        )
        etcd = api.EtcdStatus(self.name, cluster.etcd_leader == self.name, cluster.etcd_members)
        return Seen(
            now=cluster.api.now + timedelta(seconds=self.skew),
            uptime=cluster.uptime,
            agent=_AGENT,
            journal=self.journal,
            hold=self.hold,
            last_wait=self._wait,
            machine=self.facts,
            version=self.version,
            problem=None if self.healthy else _K0S_DOWN,
            etcd=etcd if self.runs_etcd else None,
            etcd_version=self.etcd_of(self.version) if self.runs_etcd and runs else "",
            kept=self.kept,
            preparing=step and self._preparing(step, host.spec),
            directories=tuple(
                api.DirectoryStatus(each.upgrade, each.hash, not self.lacks_directories)
                for each in host.spec.directories
            ),
            drain_hooks=self._drained,
        )

    # Getting ready.

    def _wanted(self, step):
        """The files that the step asks for. Under dynamic config the file is left alone."""
        config = None if self.facts.dynamic_config else step.config
        return step.version or self.files[0], config or self.files[1]

    def _binaries(self, step):
        """What it must download. An older version is never downloaded."""
        named = (step.version, *(each.version for each in step.spares)) if step.binary else ()
        return frozenset(version for version in named if older(self.version, version))

    def _stage(self, step):
        if not (self.download_hangs and self._binaries(step) - self.staged):
            self._checked, self.staged = step.hash, self._binaries(step)
            self.cluster.promises.staged(self)

    def _fault(self, step):
        if older(step.version, self.version) and (self.kept is None or self.kept.version != step.version):
            return f"{step.version} is a downgrade, and this host has not kept that binary"
        if step.binary is None and older(self.version, step.version):
            return f"the step names no binary for {step.version}"
        return self.staging_fault

    def _preparing(self, step, spec):
        runs, at_rest = self.process is not None, self.journal.attempt is None
        if self._checked != step.hash:
            wait = _DOWNLOADING if self._binaries(step) - self.staged else _CHECKING
            return Preparing(State.STAGING, wait, api.StepStatus(step.hash, step.version), runs)
        done = runs and at_rest and self.loaded == self._wanted(step)
        report = api.StepStatus(step.hash, step.version, done)
        if step.version:
            sha256 = self.other_digest or hashlib.sha256(step.version.encode()).hexdigest()
            found = (self._fault(step) * at_rest, (_DEFERRED,) * self.defers)
            report = api.StepStatus(
                step.hash, step.version, done, sha256, step.version.partition("+")[0], *found
            )
        lacks = self.lacks_directories and any(each.upgrade == step.upgrade for each in spec.directories)
        blocked = (State.BLOCKED, _PREFLIGHT_FAILS) if self.blocked or report.fault else None
        state, wait = (State.IDLE, None) if done else blocked or (State.PREPARED, _TURN)
        return Preparing(state, wait, report, runs, _NO_DIRECTORIES if lacks else None)

    # The switch.

    def _take_order(self, spec, reply):
        if reply is Answer.REFUSE:
            self.journal = records.refused(self.journal, spec.order, "it is not ready")
            return
        hooks = dict.fromkeys(HOOK_POINTS, 20.0) if self.switch_hooks else {}
        clock = (str(self.boot), self.cluster.uptime)
        attempt = records.ordered_attempt(spec.order, spec.step, self.install, None, hooks, *clock)
        self.journal = records.begun(self.journal, spec.order, attempt)
        self._old, self._new = self.files, self._wanted(spec.step)

    def _observe(self, released, going_back):
        return Facts(
            now=self.cluster.uptime,
            boot=str(self.boot),
            service=ServiceState(self.active, pid=self.process and self.process.pid, exit=self.exit),
            process=self.process,
            old_files=self.files == self._old,
            new_files=self.files == self._new,
            datastore=self.cluster.ask_etcd() if going_back else None,
            problem="" if self.healthy else _K0S_DOWN.cause,
            result=self._result,
            released=released,
        )

    def _make(self, move):
        cluster, promises, leg = self.cluster, self.cluster.promises, self.journal.attempt.leg
        if cluster.say and (move.effect or move.outcome or move.attempt.leg is not leg):
            told = (move.attempt.leg, move.effect and move.effect.name, move.outcome, move.attempt.failure)
            cluster.say(f"machine {self.name}: {', '.join(filter(None, told))}")
        self._trial, self.hold = move.trial, move.hold
        self._result = self._do(move.effect, move.attempt) if move.effect else None
        self._acted = move.effect is not None and (
            move.effect is not Effect.HOOKS or self._result is not None
        )
        self.journal = records.moved(self.journal, move)
        if move.outcome:
            promises.ended(self, move.outcome, self._old, self._new)
        elif move.attempt.leg is Leg.STRANDED and leg is not Leg.STRANDED:
            promises.stranding(self, self._old[0], self._new[0])
        promises.touched(self.name)
        promises.check()

    def _do(self, effect, attempt):
        """Gives what the leg's child finds, if it has one."""
        match effect:
            case Effect.CHECK:
                return self._last_check()
            case Effect.HOOKS:
                return {"pass": "hooks", "fail": AgentError("a hook failed")}.get(self.switch_hooks)
            case Effect.SNAPSHOT:
                self.cluster.back_up()
                return "/backups/before"
            case Effect.RESTORE_BACKUP:
                self.cluster.restore(self)
                return "/k0s/etcd.replaced"
            case Effect.STOP | Effect.TERMINATE | Effect.KILL:
                self.cluster.promises.stopping(self)
                self.stop_k0s()
            case Effect.INSTALL | Effect.RESTORE:
                files = self._old if attempt.failure else self._new
                self.cluster.promises.placing(self, files[0])
                self.files = files
            case Effect.START:
                self.cluster.promises.opening_data(self)
                self.start_k0s()
            case _:
                raise NotImplementedError(f"the simulation knows no {effect}")
        return None

    def _last_check(self):
        if self.blocked or self.fails_last_check or not self.healthy:
            return AgentError("the last preflight failed")
        if self._new[0] != self.version:
            self.keep()
        return Before(
            Components(self.version, etcd=self.etcd_of(self.version)),
            self.process,
            Kept("", "/bin/k0s.old"),
            Baseline(),
            migrates=self.migrates(self.version, self._new[0]),
            etcd_peers=self.cluster.etcd_members,
        )
