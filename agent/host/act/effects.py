"""Carries out a decision's actions on k0s's service and files."""

import signal
from pathlib import Path

from agent.api.errors import AgentError
from agent.host.act import placement
from agent.host.act.stage.tidy import tidy
from agent.host.init import service_for
from agent.host.k0s.process import kill
from agent.host.state.decision import Action, Perform, Tidy
from agent.host.state.journal import Journal, save_journal
from agent.host.state.switch import Effect
from agent.host.work import KINDS


def store(path: Path, journal: Journal) -> AgentError | None:
    """Gives why it could not be written."""
    if journal.attempt and journal.attempt.going_back:
        # The room that was held for this is given back first, since the journal too may need it.
        placement.release_reserve(Path(journal.attempt.install.data_dir))
    try:
        save_journal(path, journal)
    except AgentError as error:
        return error
    return None


def carry_out(actions: tuple[Action, ...]) -> str | None:
    """Gives why an effect failed: empty if it did not, and None if there was none."""
    mishap = None
    for action in actions:
        if isinstance(action, Tidy):
            tidy(action.install, action.step, action.running)
            if action.finished:
                placement.release_reserve(Path(action.install.data_dir))
            continue
        try:
            _perform(action)
            mishap = ""
        except (AgentError, OSError) as error:
            mishap = str(error)
    return mishap


def _perform(action: Perform) -> None:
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
        # After an unclean exit k0s leaves its runtime config, which another version may take for a running k0s.
        (install.run_dir / "k0s.yaml").unlink(missing_ok=True)
        for kind in KINDS:
            (kind.undo if effect is Effect.RESTORE else kind.apply)(attempt, before)
