"""One simulated machine. The product answers its orders and decides its switch; k0s and the files are made up."""

import hashlib
from datetime import timedelta

from msgspec.structs import replace

from agent.api import host as api
from agent.api.errors import AgentError
from agent.api.host import OrderStatus, Outcome, Result, Role, State
from agent.api.kinds import HOST
from agent.api.meta import NAMESPACE, replacing_patch, to_json
from agent.api.waits import Code, Wait
from agent.host import orders
from agent.host.health import Baseline
from agent.host.init.service import ServiceState
from agent.host.journal import Attempt, Before, Journal, Leg
from agent.host.k0s.commands import Components
from agent.host.k0s.install import Install
from agent.host.k0s.process import Process
from agent.host.orders import Answer
from agent.host.placement import Kept
from agent.host.switch import legs
from agent.host.switch.moves import Effect, Facts, Trial
from agent.plan.writes import create, patch

_PREFLIGHT_FAILS = Wait(Code.CHECK_FAILED, "disk: it is full", "Free some space.")
_K0S_DOWN = Wait(Code.K0S_DOWN, "k0s is not healthy", "See its log.")
_NO_DIRECTORIES = Wait(Code.DIRECTORIES, "ca.crt is missing", "Put it there.")


class Machine:
    def __init__(self, cluster, name, role, version):
        self.cluster, self.name, self.role = cluster, name, role
        self.facts = api.Machine(name, "amd64", "systemd", role, endpoint=f"https://{name}" * role.controls)
        self.install = Install("systemd", "k0s", role, "/bin/k0s", (), "/k0s", None, name, name)
        # What may be wrong with it.
        self.powered = self.agent_runs = True
        self.blocked = self.ill = self.lacks_directories = self.fails_last_check = self.defers = False
        self.staging_fault = self.other_digest = ""
        # By version: "crashes", or "ails", which is to run and never be healthy.
        self.bad = {}
        # Its disk: a version, and the config that was written.
        self.files = (version, None)
        self.journal = Journal()
        # Its init system and k0s.
        self.process = self.loaded = None
        self.active, self.exit, self.boot, self.starts = False, "", 0, 0
        self.start_k0s()
        self.crash_agent()

    @property
    def version(self):
        return self.loaded[0] if self.process else ""

    @property
    def healthy(self):
        return bool(self.process) and not self.ill and self.version not in self.bad

    def start_k0s(self):
        if self.process is None:
            crashes = self.bad.get(self.files[0]) == "crashes"
            self.starts += 1
            self.active, self.loaded, self.exit = True, self.files, "exit status 1" * crashes
            self.process = None if crashes else Process(self.starts, str(self.boot), 0)

    def stop_k0s(self):
        self.process, self.active, self.exit = None, False, ""

    def crash_agent(self):
        """Nothing but the journal outlives it."""
        self._trial, self._hold, self._wait, self._staged, self._checked = Trial(), None, None, "", None

    def power_off(self):
        self.powered = False
        self.stop_k0s()
        self.crash_agent()

    def power_on(self):
        if not self.powered:
            self.powered, self.boot = True, self.boot + 1
            self.start_k0s()

    def work(self, host):
        """One pass of the agent, given its Host as last seen. Gives the write that it would send."""
        if not (self.powered and self.agent_runs):
            return None
        if self.journal.attempt:
            self._switch(orders.released(host, self.journal))
        if host is None or self.role.controls > host.spec.controller:
            return self._register(host)
        state, wait = self._state(host.spec)
        reply = orders.answer(host, self.journal, state)
        order, step = host.spec.order, host.spec.step
        if reply is Answer.BEGIN:
            timing = (order.health_timeout, order.probation)
            attempt = Attempt(step, *timing, self.install, None, str(self.boot), self.cluster.uptime)
            self.journal = Journal(order_id=order.id, attempt=attempt)
            state, wait = self._state(host.spec)
        elif reply is Answer.REFUSE:
            refusal = OrderStatus(order.id, Outcome.REFUSED, order.step, "it is not ready")
            self.journal = Journal(order_id=order.id, outcome=refusal)
        status = self._status(host, state, wait, accepting=reply is Answer.ACCEPT)
        if not self.journal.attempt and step and state is State.STAGING:
            self._staged = step.hash
        if status == host.status:
            return None
        change = replacing_patch(to_json(host.status), to_json(status))
        return patch(HOST, host, {"status": change}, subresource="status")

    def _register(self, host):
        body = {"spec": {"controller": True}}
        if not self.role.controls:
            return None
        return patch(HOST, host, body) if host else create(HOST, NAMESPACE, self.name, body, {})

    def _wanted(self, step):
        """The files that the step asks for. Under dynamic config the file is left alone."""
        config = None if self.facts.dynamic_config else step.config
        return step.version or self.files[0], config or self.files[1]

    def _done(self, step):
        return bool(self.process) and self.loaded == self._wanted(step) and self._staged == step.hash

    def _state(self, spec):
        step, journal, hold = spec.step, self.journal, self._hold
        if journal.attempt:
            if hold is None:
                return journal.state, self._wait if self._wait and self._wait.code != Code.TURN else None
            deadline = self.cluster.api.now + timedelta(seconds=hold.deadline - self.cluster.uptime)
            return journal.state, Wait(hold.code, hold.reason, hold.remedy, deadline=deadline)
        if step and journal.rolled_back and journal.outcome.step != step.hash:
            self.journal = journal = replace(journal, rolled_back=False)
        if step is None or journal.rolled_back:
            return journal.state, None if self.healthy else _K0S_DOWN
        if journal.outcome and (journal.outcome.step, journal.outcome.outcome) == (step.hash, Outcome.FAILED):
            return State.BLOCKED, Wait(Code.CHECK_FAILED, journal.outcome.message, "Mend that.")
        if self.process is None:
            return State.BLOCKED, _K0S_DOWN
        if self._staged != step.hash:
            return State.STAGING, Wait(Code.DOWNLOADING, "downloading", "Use a nearer mirror.")
        if self.lacks_directories and any(each.upgrade == step.upgrade for each in spec.directories):
            return State.BLOCKED, _NO_DIRECTORIES
        if not self._done(step) and (self.blocked or self.staging_fault):
            return State.BLOCKED, _PREFLIGHT_FAILS
        self.cluster.promises.ready(self, step)
        return (State.IDLE, None) if self._done(step) else (State.PREPARED, Wait(Code.TURN, "ready", "None."))

    def _status(self, host, state, wait, accepting):
        cluster, attempt = self.cluster, self.journal.attempt
        self._wait = wait and wait.dated(self._wait, cluster.api.now, 600)
        step = attempt.step if attempt else host.spec.step
        etcd = api.EtcdStatus(self.name, cluster.etcd_leader == self.name, cluster.etcd_members)
        return api.HostStatus(
            phase=state,
            message=wait.reason if wait else "at rest",
            wait=self._wait,
            agent=api.AgentInfo("1.0.0"),
            machine=self.facts,
            version=self.version,
            healthy=self.healthy,
            problem="" if self.healthy else _K0S_DOWN.reason,
            etcd=etcd if self.role.controls and self.role is not Role.SINGLE else None,
            step=step and self._report(step),
            order=orders.order_status(host, self.journal, accepting),
            journal=self.journal.order_id,
            directories=tuple(
                api.DirectoryStatus(each.upgrade, each.hash, not self.lacks_directories)
                for each in host.spec.directories
            ),
        )

    def _report(self, step):
        report = api.StepStatus(step.hash, step.version, self._done(step) and not self.journal.attempt)
        if self._staged != step.hash or not step.binary:
            return report
        deferred = api.Finding("worker-config", Result.DEFERRED, "no controller has written it")
        return replace(
            report,
            sha256=self.other_digest or hashlib.sha256(step.version.encode()).hexdigest(),
            kubernetes=step.version.partition("+")[0],
            fault=self.staging_fault,
            checks=(deferred,) * self.defers,
        )

    def _switch(self, released):
        attempt, promises = self.journal.attempt, self.cluster.promises
        if attempt.before is None:
            self._old, self._new = self.files, self._wanted(attempt.step)
        facts = Facts(
            now=self.cluster.uptime,
            boot=str(self.boot),
            service=ServiceState(self.active, pid=self.process and self.process.pid, exit=self.exit),
            process=self.process,
            old_files=self.files == self._old,
            new_files=self.files == self._new,
            problem="" if self.healthy else _K0S_DOWN.reason,
            result=self._checked,
            released=released,
        )
        move = legs.decide(attempt, self._trial, facts)
        self._trial, self._hold, self._checked = move.trial, move.hold, None
        self.journal = replace(self.journal, attempt=move.attempt)
        match move.effect:
            case Effect.CHECK:
                self._checked = self._last_check()
            case Effect.STOP | Effect.TERMINATE | Effect.KILL:
                promises.stopping(self)
                self.stop_k0s()
            case Effect.INSTALL | Effect.RESTORE:
                promises.placing(self)
                self.files = self._old if move.attempt.failure else self._new
            case Effect.START:
                self.start_k0s()
        if move.outcome:
            order_id = self.journal.order_id
            outcome = OrderStatus(order_id, move.outcome, attempt.step.hash, move.message)
            rolled_back = move.outcome is Outcome.ROLLED_BACK
            self.journal = Journal(order_id=order_id, outcome=outcome, rolled_back=rolled_back)
            promises.ended(self, move.outcome, self._old, self._new)

    def _last_check(self):
        if self.blocked or self.fails_last_check or not self.healthy:
            return AgentError("the last preflight failed")
        return Before(Components(self.version), self.process, Kept("", "/bin/k0s.old"), Baseline())

    @property
    def switching(self):
        """Whether its k0s may be down because of an order."""
        return bool(self.journal.attempt) and self.journal.attempt.leg is not Leg.CHECK
