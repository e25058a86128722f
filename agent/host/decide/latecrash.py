"""Watches a new k0s for ten minutes after its attempt has ended.

The host only reports a crash. It does not roll back, because that needs the coordinator's permission to be
down (a slot).
"""

from datetime import datetime, timedelta

from msgspec.structs import replace

from agent.api.host import LateCrash
from agent.api.units import spoken
from agent.host.decide.draft import Draft
from agent.host.state.journal import Attempt, Journal, Watch
from agent.host.state.observation import WatchFacts

WATCH_FOR = timedelta(minutes=10)
# Seconds between passes while the init system has not yet reported how k0s ended.
_WHILE_UNDECIDED = 0.5


def new_watch(order: int, attempt: Attempt, respawns: int, now: datetime) -> Watch:
    release = (order, attempt.run, attempt.release, attempt.step.version)
    return Watch(*release, began=now, boot=attempt.boot, process=attempt.incoming, respawns=respawns)


def advance(draft: Draft) -> None:
    """Update the watch and the crash report in the journal. Call this only when no attempt is under way."""
    if draft.awaits_look:
        return
    journal, running = draft.journal, draft.k0s.version
    if journal.late_crash and running not in ("", journal.late_crash.version):
        journal = replace(journal, late_crash=None)
    if watch := journal.watch:
        ended = not watch.began <= draft.seen.now < watch.began + WATCH_FOR
        over = ended or running not in ("", watch.version)
        journal = replace(journal, watch=None) if over else _watched(draft, journal, watch)
    if journal != draft.journal:
        draft.record(journal)


def _watched(draft: Draft, journal: Journal, watch: Watch) -> Journal:
    """The journal with the watch resumed, suspended or unchanged, or with a crash recorded."""
    k0s, facts = draft.k0s, draft.seen.watch
    if watch.process is None:
        # Resume only once k0s is healthy. A k0s that never starts may have been misconfigured since the upgrade.
        if facts and k0s.process and k0s.process.pid == facts.service.pid and k0s.version and not k0s.problem:
            watch = replace(watch, boot=draft.seen.boot, process=k0s.process, respawns=facts.service.respawns)
        return replace(journal, watch=watch)
    suspended = replace(journal, watch=replace(watch, process=None))
    if watch.boot != draft.seen.boot or (k0s.process == watch.process and k0s.cut_off):
        return suspended
    if facts is None:
        return journal
    if _undecided(watch, facts):
        draft.within(_WHILE_UNDECIDED)
        return journal
    by_itself = facts.service.crashed or facts.service.respawns > watch.respawns
    if not by_itself or facts.shutting_down or not facts.api_answers:
        return suspended
    return replace(journal, watch=None, late_crash=_crash(watch, facts, draft.seen.now))


def _undecided(watch: Watch, facts: WatchFacts) -> bool:
    """Whether the init system has yet to notice the exit, or is still acting on it."""
    service = facts.service
    unnoticed = watch.process is not None and service.pid == watch.process.pid
    respawning = service.active and service.pid is None and not service.exit
    return not facts.shutting_down and (unnoticed or respawning or service.changing)


def _crash(watch: Watch, facts: WatchFacts, now: datetime) -> LateCrash:
    how = f" ({facts.service.exit})" if facts.service.exit else ""
    within = spoken((now - watch.began).total_seconds())
    message = f"k0s {watch.version} exited by itself{how}, within {within} of the end of its turn"
    return LateCrash(watch.order, watch.run, watch.release, watch.version, message)
