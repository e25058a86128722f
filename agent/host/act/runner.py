"""Keeps the journal, and does what the legs decide."""

import signal
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from agent.api.errors import AgentError
from agent.api.host import Host, Order, Step
from agent.api.waits import Code
from agent.host.act import dropins, hooks, placement
from agent.host.act.jobs import Job
from agent.host.act.stage import Staged
from agent.host.decide import localrollback, orders, records
from agent.host.decide.legs import decide
from agent.host.init import service_for
from agent.host.k0s.install import Install
from agent.host.k0s.process import kill
from agent.host.observe.clock import this_boot, uptime
from agent.host.observe.switch import Observer
from agent.host.state import tasks
from agent.host.state.journal import (
    EARLY_LEGS,
    HOOK_POINTS,
    Attempt,
    Before,
    Journal,
    Leg,
    load_journal,
    save_journal,
)
from agent.host.state.switch import Effect, Facts, Hold, Move, Trial, give_up
from agent.kube.client import Client

LOG_LINES = 10
# Seconds between looks.
_PACE = {Leg.STOP: 0.05, Leg.START: 0.05, Leg.VERIFY: 0.1, Leg.PROBATION: 1.0, Leg.STRANDED: 3.0}


class Runner:
    def __init__(self, path: Path, wake: Callable[[], None], hook_timeout: float) -> None:
        self.journal = load_journal(path)
        self.hold: Hold | None = None
        # What is on disk. It lags `journal` only while writes fail, and is all that may be reported.
        self.saved = self.journal
        self._path = path
        self._wake = wake
        self._hook_timeout = hook_timeout
        self._observer: Observer | None = None
        self._trial = Trial()
        self._job: Job[Before] | Job[str] | None = None
        self._mishap = ""
        self._write_problem: AgentError | None = None

    def begin(self, order: Order, step: Step, install: Install, staged: Staged | None) -> None:
        attempt = records.ordered_attempt(order, step, install, staged, self._hooks(), this_boot(), uptime())
        self._commit(records.begun(self.journal, order, attempt))

    def refuse(self, order: Order, message: str) -> None:
        self._commit(records.refused(self.journal, order, message))

    def catch_up(self, host: Host) -> None:
        if (journal := orders.caught_up(host, self.journal)) != self.journal:
            self._commit(journal)

    def go_back(self, way: localrollback.WayBack) -> str:
        """Begin a local rollback of a host at rest. Gives what is being done, or raises why not."""
        placement.release_reserve(Path(way.install.data_dir))
        attempt = localrollback.local_attempt(way, self._hooks(), this_boot(), uptime())
        self._commit(records.begun_locally(self.journal, attempt))
        if self._write_problem:
            raise self._write_problem
        begun = f"Going back from {attempt.step.version} to {way.before.components.k0s}."
        return " ".join((begun, *(f"Note: {caveat}." for caveat in way.caveats)))

    def give_up_now(self, client: Client) -> str:
        """The same for the attempt under way."""
        attempt = self.journal.attempt
        assert attempt is not None
        self._observer = self._observer or Observer(client)
        facts = self._observer.facts_for_going_back(attempt)
        move = localrollback.give_up_now(attempt, self._trial, facts)
        if isinstance(move, AgentError):
            raise move
        if not self._make(attempt, move, facts, ()) and self._write_problem:
            raise self._write_problem
        if move.outcome or attempt.before is None:
            return "The switch was called off before k0s was touched."
        return f"Going back to {attempt.before.components.k0s}."

    def close(self) -> None:
        if self._job:
            self._job.kill()
        self._job = None

    @property
    def problem(self) -> AgentError | None:
        return self._write_problem

    def advance(self, client: Client, endpoints: tuple[str, ...], released: bool) -> float | None:
        """One round of observe, decide and act. Gives the time until the next, or None if there is no attempt."""
        attempt = self.journal.attempt
        if attempt is None:
            self._observer = None
            return None if self._commit(self.journal) else 1.0
        self._observer = self._observer or Observer(client)
        try:
            facts = self._observer.facts(attempt, released)
        except AgentError as error:
            deadline = uptime() + attempt.health_timeout if self.hold is None else self.hold.deadline
            self.hold = Hold(Code.K0S_DOWN, error.cause, error.remedy or "Check the init system.", deadline)
            return 1.0
        facts = replace(facts, result=self._job.result() if self._job else None, mishap=self._mishap)
        move = self._make(attempt, decide(attempt, self._trial, facts), facts, endpoints)
        if move is None:
            return 1.0
        return _PACE.get(move.attempt.leg, 1.0) if move.hold else 0.0

    def _hooks(self) -> dict[Leg, float]:
        counts = {leg: hooks.count_hooks(point) for leg, point in HOOK_POINTS.items()}
        return {leg: count * self._hook_timeout for leg, count in counts.items() if count}

    def _make(self, attempt: Attempt, wanted: Move, facts: Facts, endpoints: tuple[str, ...]) -> Move | None:
        """Journal a move, and then act on it. Gives the move that was made, if any."""
        move = self._record(attempt, wanted, facts)
        if move is None:
            return None
        self._trial, self.hold = move.trial, move.hold
        if move.outcome or move.attempt.state != attempt.state or move.attempt.leg != attempt.leg:
            self.close()
            self._mishap = ""
        if move.effect:
            self._do(move.effect, move.attempt, facts, endpoints)
        return move

    def _record(self, attempt: Attempt, move: Move, facts: Facts) -> Move | None:
        """Journal the move. If that fails, what is returned is what may be done all the same."""
        if move.attempt.failure and not attempt.failure:
            # Read now, before the old k0s adds to it. And the old k0s may need the room.
            lines = service_for(attempt.install.init, attempt.install.service).last_log(LOG_LINES)
            move = replace(move, attempt=structs.replace(move.attempt, log=lines))
            placement.release_reserve(Path(attempt.install.data_dir))
        journal = records.moved(self.journal, move)
        if self._commit(journal):
            return move
        # A restore that the journal does not know of could be left half done, or be done again over new writes.
        if attempt.leg in EARLY_LEGS or attempt.restore_pending != move.attempt.restore_pending:
            return None
        if not move.attempt.failure and not move.outcome:
            return self._record(attempt, give_up(attempt, facts, str(self._write_problem)), facts)
        # A failed write stops progress, and never a rollback.
        self.journal = journal
        return move

    def _commit(self, journal: Journal) -> bool:
        try:
            if journal != self.saved or self._write_problem:
                save_journal(self._path, journal)
        except AgentError as error:
            self._write_problem = error
            return False
        self.journal = self.saved = journal
        self._write_problem = None
        return True

    def _do(self, effect: Effect, attempt: Attempt, facts: Facts, endpoints: tuple[str, ...]) -> None:
        install = attempt.install
        service = service_for(install.init, install.service)
        try:
            match effect:
                case Effect.CHECK:
                    self._job = self._job or Job(tasks.LastCheck(attempt, endpoints), Before, self._wake)
                case Effect.SNAPSHOT:
                    self._job = self._job or Job(tasks.Snapshot(install), str, self._wake)
                case Effect.RESTORE_BACKUP:
                    self._job = self._job or Job(
                        tasks.RestoreBackup(install, attempt.backup), str, self._wake
                    )
                case Effect.HOOKS:
                    self._job = self._job or Job(self._hooks_task(attempt), str, self._wake)
                case Effect.STOP:
                    service.stop()
                case Effect.TERMINATE | Effect.KILL:
                    for process in [facts.process] if facts.process else facts.leftovers:
                        kill(process, signal.SIGKILL if effect is Effect.KILL else signal.SIGTERM)
                case Effect.INSTALL | Effect.RESTORE:
                    _place(attempt)
                case Effect.START:
                    service.start(attempt.before.dependents if attempt.before else ())
            self._mishap = ""
        except (AgentError, OSError) as error:
            self._mishap = str(error)

    def _hooks_task(self, attempt: Attempt) -> tasks.Hooks:
        env = hooks.environment(attempt.install.name, attempt.install.role, attempt.step)
        if attempt.failure:
            env["K0S_AGENT_FAILURE"] = attempt.failure.replace("\0", "")
        return tasks.Hooks(HOOK_POINTS[attempt.leg], env, self._hook_timeout)


def _place(attempt: Attempt) -> None:
    install, before = attempt.install, attempt.before
    assert before is not None
    binary = Path(install.binary)
    config = Path(install.config_file) if install.config_file and before.config_text is not None else None
    # After an unclean exit k0s leaves its runtime config, which another version may take for a running k0s.
    (install.run_dir / "k0s.yaml").unlink(missing_ok=True)
    # A power cut may come in between. With the wrong drop-ins the newer k0s refuses to start, and the older
    # would run pods without them, so the older never has them.
    if attempt.failure:
        dropins.restore(swap for swap in before.drop_ins if swap.supplied or attempt.local)
        placement.restore(binary, config, before.kept)
        dropins.restore(before.drop_ins)
    else:
        dropins.install(swap for swap in before.drop_ins if not swap.supplied)
        staged = Path(attempt.staged.path) if attempt.staged else None
        placement.install(binary, staged, config, before.config_text)
        dropins.install(before.drop_ins)
