"""The released classes that each drove one part of the host's loop. Each now drives that part of `decide`."""

from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.host import (
    DirectorySet,
    DirectoryStatus,
    DrainHooks,
    Finding,
    Host,
    HostSpec,
    Order,
    State,
    Step,
    StepStatus,
)
from agent.api.waits import Wait
from agent.config import Config
from agent.host.act import effects, hooks
from agent.host.act.children import Children
from agent.host.act.directories import in_place
from agent.host.decide import (
    directories,
    drainhooks,
    localrollback,
    orders,
    preparation,
    records,
    staging,
    switching,
)
from agent.host.decide.draft import Draft
from agent.host.local.client import Reply
from agent.host.local.requests import Requests
from agent.host.observe import files
from agent.host.observe.clock import this_boot, uptime
from agent.host.observe.link import Link
from agent.host.observe.switch import Observer
from agent.host.state import memory
from agent.host.state.journal import HOOK_POINTS, Journal, load_journal
from agent.host.state.observation import Cluster, Files, Observation, Running
from agent.host.state.switch import Facts, Hold, WayBack
from agent.host.state.values import Install, Staged
from agent.host.work import KINDS
from agent.kube.client import Client

T = TypeVar("T")
Wake = Callable[[], None]

# How many moves a caller of `Runner.advance` made in a row.
MOST_MOVES = 8


class _Part:
    def __init__(self, config: Config, wake: Wake) -> None:
        self.config, self.wake = config, wake
        self._memory, self._children = memory.Memory(), Children(wake)

    def close(self) -> None:
        self._children.kill_all_but({})

    def _draft(self, **seen: Any) -> Draft:
        counts = {point: hooks.count_hooks(point) for point in (drainhooks.POINT, *HOOK_POINTS.values())}
        now = Observation(datetime.now(UTC), uptime(), this_boot(), self.config, hooks=counts)
        return Draft(replace(now, children=self._children.observe(), **seen), self._memory)

    def _act(self, draft: Draft) -> float:
        self._children.kill_all_but(draft.children)
        if (mishap := effects.carry_out(tuple(draft.actions))) is not None:
            draft.remember(switch=replace(draft.memory.switch, mishap=mishap))
        self._children.start(draft.children)
        self._memory = draft.memory
        return draft.delay


def _with_hook_timeout(seconds: float) -> Config:
    return Config(hook_timeout=f"{max(round(seconds), 1)}s")


class Keeper(_Part):
    @property
    def statuses(self) -> dict[DirectorySet, DirectoryStatus]:
        return {each: found.status for each, found in self._memory.directories.items()}

    def keep(self, wanted: list[DirectorySet], data_dir: str) -> float:
        found = {each: in_place(each, self.config, Path(data_dir)) for each in wanted}
        draft = self._draft(files=Files(directories=found))
        directories.advance(draft, wanted, data_dir)
        return self._act(draft)

    def missing(self, upgrade: str | None = None) -> Wait | None:
        return directories.missing(self._memory, upgrade)


class BeforeDrain(_Part):
    def __init__(self, timeout: float, wake: Wake) -> None:
        super().__init__(_with_hook_timeout(timeout), wake)

    @property
    def status(self) -> DrainHooks | None:
        return self._memory.drain_hooks

    @property
    def hold(self) -> Hold | None:
        return self._memory.drain_hold

    def advance(self, host: Host, role: str, may_start: bool) -> None:
        drainhooks.advance(draft := self._draft(), host, role, may_start)
        self._act(draft)


class Supplies(_Part):
    _staging = memory.Staging()

    @property
    def error(self) -> AgentError | None:
        return self._staging.error

    @property
    def complete(self) -> bool:
        return not self._staging.missing

    @property
    def fault(self) -> str:
        return self._staging.fault

    def staged(self, version: str) -> Staged | None:
        return self._staging.staged(version)

    def advance(self, step: Step, running: Running, needs: list[memory.Need]) -> float | None:
        draft = self._draft(
            files=Files(False, files.downloaded(step, running.install), files.gone(self._staging))
        )
        self._staging = staging.advance(draft, self._staging, step, running, needs)
        delay = self._act(draft)
        return None if self.complete or self.fault else delay

    def state(self) -> tuple[State, Wait]:
        return staging.state(self._staging, self._children.observe().get(staging.CHILD))


class Preparation(_Part):
    def __init__(self, step: Step, config: Config, wake: Wake) -> None:
        super().__init__(config, wake)
        self.step = step
        self._now = memory.Preparation(step)

    @property
    def staged(self) -> Staged | None:
        return self._now.staging.staged(self.step.version)

    @property
    def findings(self) -> tuple[Finding, ...] | None:
        return self._now.findings

    @property
    def satisfied(self) -> bool | None:
        return self._now.satisfied

    @property
    def checks(self) -> bool:
        return preparation.checks_to_come(self._now)

    @property
    def done(self) -> bool:
        return preparation.done(self._now)

    def advance(self, running: Running | None, spec: HostSpec, switched: bool) -> float:
        step, found = spec.step if spec.step and spec.step.hash == self.step.hash else self.step, Files()
        if running:
            in_effect = all(kind.in_effect(step, running, switched) for kind in KINDS)
            found = Files(in_effect, files.downloaded(step, running.install), files.gone(self._now.staging))
        draft = self._draft(files=found)
        self.step = step
        self._now = preparation.advance(draft, replace(self._now, step=step), running, spec, switched)
        return self._act(draft)

    def recheck(self) -> None:
        seen = self._children.observe()
        self._children.kill_all_but(
            {name: each.task for name, each in seen.items() if name != preparation.CHILD}
        )
        self._now = replace(self._now, findings=None, basis=None)

    def status(self) -> StepStatus:
        return preparation.report(self._now)

    def state(self) -> tuple[State, Wait | None]:
        return preparation.state(self._now, self._children.observe().get(staging.CHILD))


class Runner(_Part):
    def __init__(self, path: Path, wake: Wake, hook_timeout: float) -> None:
        super().__init__(_with_hook_timeout(hook_timeout), wake)
        self.journal = self.saved = load_journal(path)
        self._path = path
        self._problem: AgentError | None = None
        self._observer: Observer | None = None
        self._delay = 0.0

    @property
    def hold(self) -> Hold | None:
        return self._memory.switch.hold

    @property
    def problem(self) -> AgentError | None:
        return self._problem

    def begin(self, order: Order, step: Step, install: Install, staged: Staged | None) -> None:
        self._pass(lambda draft: switching.begin(draft, order, step, install, staged))

    def refuse(self, order: Order, message: str) -> None:
        self._record(records.refused(self.journal, order, message))

    def catch_up(self, host: Host) -> None:
        self._record(orders.caught_up(host, self.journal))

    def go_back(self, way: WayBack) -> str:
        said = self._pass(lambda draft: localrollback.begin(draft, way))
        if isinstance(said, AgentError):
            raise said
        return said

    def give_up_now(self, client: Client) -> str:
        assert self.journal.attempt is not None
        reply = self.ask(Observer(client).facts_for_going_back(self.journal.attempt))
        assert reply is not None
        if reply.refused:
            raise AgentError(reply.message, reply.remedy)
        return reply.message

    def ask(self, facts: Facts | None) -> Reply | None:
        """One pass of a local rollback."""

        def answer(draft: Draft) -> Reply | None:
            localrollback.answer(draft)
            return draft.reply

        return self._pass(answer, facts=facts)

    def advance(self, client: Client, endpoints: tuple[str, ...], released: bool) -> float | None:
        if (attempt := self.journal.attempt) is None:
            self._observer = None
            self._record(self.journal)
            return 1.0 if self._problem else None
        self._observer = self._observer or Observer(client, self.wake)
        facts: Facts | AgentError
        try:
            facts = self._observer.facts(attempt, released)
        except AgentError as error:
            facts = error
        self._pass(
            lambda draft: switching.advance(draft, attempt), facts=facts, cluster=Cluster(endpoints=endpoints)
        )
        return self._delay

    def _record(self, journal: Journal) -> None:
        self._pass(lambda draft: draft.record(journal))

    def _pass(self, part: Callable[[Draft], T], **seen: Any) -> T:
        self._memory = replace(self._memory, unsaved=self.journal)
        result = part(draft := self._draft(journal=self.saved, **seen))
        if draft.journal != self.saved or self._problem:
            self._problem = effects.store(self._path, draft.journal)
        if self._problem:
            result = part(draft := self._draft(journal=self.saved, unwritable=self._problem, **seen))
        self.journal, self.saved = draft.journal, draft.recorded
        if child := draft.memory.switch.child:
            draft.children[switching.CHILD] = child
        if draft.memory.way_back_due:
            draft.leave_running(localrollback.CHILD)
        self._delay = self._act(draft)
        return result


class LocalRollback(Requests):
    _reply: Reply | None = None
    _runner: Runner | None = None

    @property
    def pending(self) -> bool:
        return bool(self._asking)

    def advance(self, runner: Runner | AgentError, link: Link | None) -> None:
        if not self.take() or self._reply:
            return
        try:
            if isinstance(runner, AgentError):
                raise runner
            if link is None:
                raise AgentError(
                    "no k0s is installed on this host", "`agentctl inspect` says what is missing."
                )
            self._runner = None if runner.journal.attempt else runner
            self._reply = runner.ask(None) if self._runner else Reply(runner.give_up_now(link.client))
        except AgentError as error:
            self._reply = Reply(error.cause, True, error.remedy)

    def deliver(self) -> None:
        if reply := self._reply:
            self._reply = self._runner = None
            self.reply(reply)

    def close(self) -> None:
        if self._runner and not self._runner.journal.attempt:
            self._runner.close()
