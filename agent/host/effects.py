"""Carries out a decision's actions on k0s's service and files."""

import signal
from pathlib import Path

from agent.api.errors import AgentError
from agent.host.downloads.kept import tidy
from agent.host.files import placement, swap
from agent.host.files.journal import save_journal
from agent.host.state.decision import Action, Effect, Perform, Tidy
from agent.host.state.journal import Journal
from agent.host.state.observation import EffectResult
from agent.k0s.init.manager import service_for
from agent.k0s.process import kill


def store(path: Path, journal: Journal) -> AgentError | None:
    """Write the journal. Returns the error if that fails, and otherwise None."""
    if journal.attempt and journal.attempt.going_back:
        # Release the disk space reserved for a rollback first, since writing the journal may need it too.
        placement.release_reserve(Path(journal.attempt.install.data_dir))
    try:
        save_journal(path, journal)
    except AgentError as error:
        return error
    return None


def carry_out(actions: tuple[Action, ...]) -> EffectResult | None:
    """Perform the actions, and return the result of the last `Perform` among them, if there is one."""
    result = None
    for action in actions:
        if isinstance(action, Tidy):
            tidy(action.install, action.step, action.running)
            if action.finished:
                placement.release_reserve(Path(action.install.data_dir))
            continue
        try:
            _perform(action)
            result = EffectResult()
        except (AgentError, OSError) as error:
            result = EffectResult(str(error))
    return result


def _perform(action: Perform) -> None:
    """Stop, start or signal k0s, or swap its files forward or back, as the action says."""
    attempt, effect = action.attempt, action.effect
    install, before = attempt.install, attempt.before
    if effect is Effect.STOP:
        service_for(install.init, install.service).stop()
    elif effect is Effect.START:
        service_for(install.init, install.service).start(before.dependents if before else ())
    elif effect in (Effect.TERMINATE, Effect.KILL):
        for process in action.processes:
            kill(process, signal.SIGKILL if effect is Effect.KILL else signal.SIGTERM)
    else:
        assert before is not None
        # After an unclean exit k0s leaves its runtime config behind, and another version may conclude from it
        # that k0s is still running.
        (install.run_dir / "k0s.yaml").unlink(missing_ok=True)
        if effect is Effect.REVERT:
            swap.restore(attempt, before)
        else:
            swap.install(attempt, before)
