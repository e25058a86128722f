"""The audit trail: what is stored, joined with what the Upgrades and the Hosts say now."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime

import msgspec
from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.history import KEY, NAME, Entry, History, HostTurn, read_history
from agent.api.host import TURNS_TOLD, Host, Outcome
from agent.api.kinds import HISTORY
from agent.api.meta import NAMESPACE
from agent.api.upgrade import Run, RunPhase, Upgrade
from agent.rollout.cluster.snapshot import Snapshot
from agent.rollout.cluster.writes import Write, create, patch
from agent.rollout.intent.failures import run_key

MOST_RUNS = 100
MOST_TURNS = 500
MOST_LOCAL = 50
# A ConfigMap holds 1 MiB.
MOST_BYTES = 700 << 10
_LONGEST_MESSAGE = 1000
_DELETED = "its Upgrade was deleted"


def summary(run: Run) -> Run:
    """Without what grows with the cluster."""
    run = replace(run, config_series=None)
    return replace(
        run, hosts=(), skip=(), system=None, images=None, settled=(), back_to={}, retries=(), halt=None
    )


def history_writes(snapshot: Snapshot) -> Iterator[Write]:
    """A run is written when it starts and when it ends, and not at every turn."""
    if snapshot.history is None:
        return
    stored = next(iter(snapshot.history), None)
    try:
        was = read_history(stored)
    except AgentError:
        # `agentctl history` says why.
        return
    now = joined(was, snapshot.upgrades.values(), snapshot.hosts.values(), snapshot.stamp, whole=False)
    if now != was:
        body = {"data": {KEY: msgspec.json.encode(_fitted(now)).decode()}}
        if stored is None:
            yield create(HISTORY, NAMESPACE, NAME, body)
        elif body["data"][KEY] != stored.data.get(KEY):
            yield patch(HISTORY, stored, body)


def joined(
    stored: History, upgrades: Iterable[Upgrade], hosts: Iterable[Host], now: datetime, whole: bool = True
) -> History:
    """`whole`: with all that is known of a run that is going."""
    entries = {each.key: _orphaned(each, now) for each in stored.runs}
    earlier = {each.key: each for each in stored.runs}
    for upgrade in upgrades:
        for run in filter(None, (upgrade.status.run, *upgrade.status.history)):
            key = run_key(upgrade, run)
            was = earlier.get(key)
            kept = was.run if was and not (was.run.ended or run.ended) else _recorded(run)
            entries[key] = Entry(upgrade.name, key, run if whole else kept, was.turns if was else ())
    told, local = defaultdict(list), set(stored.local_rollbacks)
    ended = None if whole else {key for key, each in entries.items() if each.run.ended}
    for each in _turns(hosts, ended):
        told[each.turn.run].append(each)
        local |= {each} if each.turn.local else set()
    runs = (
        _with_turns(each, told[each.key]) if told.get(each.key) and (whole or each.run.ended) else each
        for each in entries.values()
    )
    newest = sorted(
        runs, key=lambda each: (each.run.started.timestamp(), each.run.id, each.key), reverse=True
    )
    return History(
        runs=tuple(newest if whole else newest[:MOST_RUNS]), local_rollbacks=_latest(local)[:MOST_LOCAL]
    )


def _orphaned(entry: Entry, now: datetime) -> Entry:
    """As it stands if no Upgrade has it any more."""
    if entry.run.ended:
        return entry
    return replace(entry, run=replace(entry.run.ended_as(RunPhase.SUPERSEDED, now), message=_DELETED))


def _recorded(run: Run) -> Run:
    """A worker profile's values may be anything, and nothing is taken back from here."""
    cut = replace(run, message=run.message[:_LONGEST_MESSAGE], cause=run.cause[:_LONGEST_MESSAGE])
    return replace(summary(cut), old_profiles={}, absent=run.absent[:20])


def _turns(hosts: Iterable[Host], runs: set[str] | None) -> Iterator[HostTurn]:
    """Those of these runs, or of any, and the local rollbacks. A worker may say anything, so each text is cut."""
    for host in hosts:
        for turn in host.status.turns[-TURNS_TOLD:]:
            wanted = runs is None or turn.local or turn.run in runs
            if wanted and all(1970 < each.year < 3000 for each in (turn.began, turn.ended)):
                cut = replace(turn, previous=turn.previous[:64], target=turn.target[:64], run=turn.run[:128])
                yield HostTurn(host.name, replace(cut, message=turn.message[:300], backup=turn.backup[:200]))


def _with_turns(entry: Entry, told: list[HostTurn]) -> Entry:
    turns = _latest({*entry.turns, *told})
    if len(turns) > MOST_TURNS:
        turns = tuple(sorted(turns, key=lambda each: each.turn.outcome is Outcome.SUCCEEDED))[:MOST_TURNS]
    return replace(entry, turns=tuple(sorted(turns, key=_in_order)))


def _in_order(each: HostTurn) -> tuple[datetime, str, int, bytes]:
    return each.turn.began, each.host, each.turn.order, msgspec.json.encode(each.turn)


def _latest(turns: set[HostTurn]) -> tuple[HostTurn, ...]:
    """Newest first, and so few of each host that none can push the others out."""
    count, kept = defaultdict[str, int](int), []
    for each in sorted(turns, key=_in_order, reverse=True):
        count[each.host] += 1
        kept += [each] if count[each.host] <= TURNS_TOLD else []
    return tuple(kept)


def _fitted(history: History) -> History:
    """Without the oldest runs, as far as they do not fit."""
    room, runs = MOST_BYTES - len(msgspec.json.encode(history.local_rollbacks)), []
    for entry in history.runs:
        if len(msgspec.json.encode(entry)) > room // 2:
            entry = replace(
                entry, turns=tuple(e for e in entry.turns if e.turn.outcome is not Outcome.SUCCEEDED)[:50]
            )
        if (room := room - len(msgspec.json.encode(entry))) < 0:
            break
        runs.append(entry)
    return replace(history, runs=tuple(runs))
