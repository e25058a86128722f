"""A model of one machine and its agent. It does what its Host asks, and reports what happened.

The storms cover the real agent's decision. This model is far cheaper, so that long stories can be played.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta

from agent.api.host import (
    AgentInfo,
    HostStatus,
    KeptStatus,
    LateCrash,
    Machine,
    Order,
    OrderStatus,
    Outcome,
    Role,
    State,
    Step,
    StepStatus,
    Turn,
    Upkeep,
)
from agent.api.waits import Code, Wait
from agent.host.decide.preparation import CAPABILITIES
from tests.sim.product.releases import ARCH, TYPO, Build, Flaw, build_at, rank

TURN_LENGTH = timedelta(seconds=15)
CERTIFICATE_LIFE = timedelta(days=365)
_AGENT = AgentInfo("model", tuple(each for each in CAPABILITIES if each != "images"))
_LOCAL = "`agentctl rollback --local` was run on the host"


@dataclass(frozen=True)
class Attempt:
    order: Order
    step: Step
    before: Build
    target: Build
    reboots: bool
    began: datetime


class Agent:
    def __init__(self, world, name, build):
        self.world, self.name, self.build = world, name, build
        self.controller = name.startswith("c")
        # A host whose k0s has stopped still has its agent. One that is crashing restarts k0s over and over.
        self.powered, self.stopped, self.crashing = True, False, False
        self.booted = self.started = world.now - timedelta(days=1)
        self.certificates_expire = world.now + CERTIFICATE_LIFE
        self.wants_reboot = False
        # The binaries that ran before this one, newest first, and the binary of the last good version.
        self._previous, self._good = [], None
        self.attempt, self._journal, self._outcome, self._turns = None, 0, None, ()
        self._rolled_back = False
        # After `rollback --local`: the Upgrade and run whose step the host will not prepare for again.
        self._undone = None
        # When the running k0s is going to crash, and the report that the agent will then make.
        self._doom, self.late_crash = None, None
        role = Role.CONTROLLER if self.controller else Role.WORKER
        self._machine = Machine(name, ARCH, role=role)

    @property
    def version(self):
        return self.build.version

    @property
    def running(self):
        return self.powered and not self.stopped

    @property
    def up(self):
        return self.running and not self.crashing and not self.attempt

    @property
    def in_turn(self):
        """From the moment at which it has accepted an order."""
        said = (host := self.world.host(self.name)) and host.status.order
        return bool(self.attempt or (said and said.id > self._journal))

    @property
    def kept(self):
        """The binaries that the host can go back to: the previous one, then the last good one."""
        previous = next((each for each in self._previous if each.version != self.version), None)
        older = (each for each in (previous, self._good) if each and rank(each.version) < rank(self.version))
        return list({each.version: each for each in older}.values())

    @property
    def upkeep(self):
        expire = self.certificates_expire if self.controller else None
        return Upkeep(self.started, self.booted, expire, "/run/reboot-required" if self.wants_reboot else "")

    @property
    def next_event(self):
        if not self.powered:
            return None
        return self.attempt.began + TURN_LENGTH if self.attempt else self._doom and self._doom[0]

    def power_off(self):
        self.powered, self._doom = False, None

    def stop_k0s(self):
        self.stopped, self._doom = True, None

    def revive(self):
        if not self.powered:
            self.booted, self.wants_reboot = self.world.now, False
        self.powered, self.stopped, self.started = True, False, self.world.now

    def roll_back_locally(self, host):
        good = host.spec.last_good
        target = next((each for each in self.kept if good and each.version == good.version), self.kept[0])
        now = self.world.now
        turn = Turn(now, now, Outcome.ROLLED_BACK, self.version, target.version, local=True, message=_LOCAL)
        self._turns = (*self._turns, turn)[-3:]
        self._start(target)
        self._rolled_back, self._undone = True, _run_of(host.spec.step)

    def work(self, host):
        """Acts on the Host as it is stored, and returns the status to store."""
        self._follow_the_clock()
        step, order, stored = host.spec.step, host.spec.order, host.status.order
        self._forget_rollback(step)
        phase, report = self._prepare(step)
        answer = stored if stored and stored.id > self._journal else self._outcome
        if not order.closed and order.id > self._journal and not self.attempt:
            ready = phase is State.PREPARED and step.hash == order.step
            if stored and stored.id == order.id:
                self._begin(host, ready)
                (phase, report), answer = self._prepare(step), self._outcome
            elif ready:
                answer = OrderStatus(order.id, Outcome.ACCEPTED, order.step)
        return self._status(phase, report, answer)

    def _follow_the_clock(self):
        if (due := self.next_event) is None or self.world.now < due:
            return
        if self.attempt:
            self._end(self.attempt)
        else:
            self.late_crash, self._doom = self._doom[1], None
            # The init system restarts k0s, which stays up, or crashes on and on, or is given up.
            self.crashing, self.stopped = self.world.dice.choice(
                ((False, False), (True, False), (True, True))
            )
            self.world.crashed(self)

    def _forget_rollback(self, step):
        if self._undone is not None and step is None:
            self._undone = ()
        elif step and self._undone != _run_of(step) and not self._has_failed(step):
            self._undone, self._rolled_back = None, False

    def _has_failed(self, step):
        said = self._outcome
        return said is not None and (said.step, said.outcome) == (step.hash, Outcome.ROLLED_BACK)

    def _prepare(self, step):
        """The host's phase, and its report on the step."""
        if self.attempt:
            return State.SWITCHING, StepStatus(self.attempt.step.hash, self.attempt.step.version)
        if step is None:
            return State.ROLLED_BACK if self._rolled_back else State.IDLE, None
        if self._rolled_back:
            return State.ROLLED_BACK, StepStatus(
                step.hash, step.version, fault=_LOCAL if self._undone else ""
            )
        if self.stopped and not (step.repair and rank(step.version) < rank(self.version)):
            return State.BLOCKED, StepStatus(step.hash, step.version)
        target = self._target(step)
        if target is None:
            fault = "" if step.version == TYPO else f"no binary of {step.version} is kept"
            return State.BLOCKED, StepStatus(step.hash, step.version, fault=fault)
        if target == self.build and not self._restart_due(step) and not self._reboot_due(step):
            return State.IDLE, StepStatus(step.hash, step.version, done=True)
        report = StepStatus(step.hash, step.version, sha256=target.sha256 if target != self.build else "")
        return State.BLOCKED if self.crashing and not step.repair else State.PREPARED, report

    def _target(self, step):
        """The binary that the step asks for. None if the host cannot get it."""
        if step.version in ("", self.version):
            return self.build
        if rank(step.version) < rank(self.version):
            return next((each for each in self.kept if each.version == step.version), None)
        return build_at(step.binary.url) if step.binary and step.version != TYPO else None

    def _restart_due(self, step):
        return bool(step.restart and step.restart.due(self.upkeep))

    def _reboot_due(self, step):
        return bool(step.reboot and step.reboot.due(self.upkeep))

    def _begin(self, host, ready):
        step, order = host.spec.step, host.spec.order
        self._journal = order.id
        if not ready:
            self._outcome = OrderStatus(order.id, Outcome.REFUSED, order.step, "it is no longer ready")
            return
        attempt = Attempt(order, step, self.build, self._target(step), self._reboot_due(step), self.world.now)
        self.world.turn_begins(self, attempt)
        self.attempt, self._outcome = attempt, OrderStatus(order.id, Outcome.ACCEPTED, order.step)
        self._doom = self.late_crash = None
        if attempt.target != self.build:
            self._previous = [self.build, *(each for each in self._previous if each != self.build)][:2]
            good = host.spec.last_good and host.spec.last_good.version
            self._good = next((each for each in self._previous if each.version == good), self._good)

    def _end(self, attempt):
        order, now = attempt.order, self.world.now
        forward = rank(attempt.target.version) > rank(attempt.before.version)
        flaw = self.world.flaw_met(self, attempt.target) if forward else None
        failed = flaw in (Flaw.FAILS, Flaw.FAILS_ON_WORKERS, Flaw.FAILS_ONCE)
        outcome, message = (Outcome.ROLLED_BACK, "k0s exited") if failed else (Outcome.SUCCEEDED, "")
        self.attempt, self._rolled_back = None, failed
        self._outcome = OrderStatus(order.id, outcome, order.step, message)
        versions = (attempt.before.version, attempt.target.version)
        self._turns = (*self._turns, Turn(attempt.began, now, outcome, *versions, order.id, order.run))[-3:]
        self._start(attempt.before if failed else attempt.target)
        if attempt.reboots:
            self.booted, self.wants_reboot = now, False
        if flaw and not failed:
            report = LateCrash(order.id, order.run, order.release, self.version, "k0s exited with status 2")
            self._doom = (now + timedelta(seconds=self.world.dice.choice((10, 40, 200, 550))), report)
        self.world.turn_ended(self, attempt, failed)

    def _start(self, build):
        now = self.world.now
        self.build, self.started, self.certificates_expire = build, now, now + CERTIFICATE_LIFE
        self.stopped, self.crashing, self._doom, self.late_crash = False, False, None, None

    def _status(self, phase, report, answer):
        kept = [KeptStatus(each.version) for each in self.kept]
        problem = "k0s keeps exiting" if self.crashing else "k0s is restarting" if self.attempt else ""
        problem, wait = "k0s is not running" if self.stopped else problem, None
        if phase is State.BLOCKED and not problem:
            wait = Wait(Code.STAGING_FAILED, "the binary cannot be had", "Correct the Upgrade.")
        elif problem:
            wait = Wait(Code.VERIFYING if self.attempt else Code.K0S_DOWN, problem, "See the log of k0s.")
        return HostStatus(
            phase=phase,
            wait=wait,
            agent=_AGENT,
            machine=self._machine,
            version="" if self.attempt or self.stopped else self.version,
            healthy=not problem,
            problem=problem,
            step=report,
            order=answer,
            journal=self._journal,
            kept=kept[0] if kept else None,
            also_kept=kept[1] if kept[1:] else None,
            upkeep=self.upkeep,
            turns=self._turns,
            late_crash=self.late_crash,
        )


def _run_of(step):
    return (step.upgrade, step.run) if step else ()
