"""The audit trail."""

from datetime import UTC, datetime, timedelta

import msgspec
from msgspec.structs import replace

from agent.api import kinds
from agent.api.host import Host, HostStatus, Outcome, Turn
from agent.api.meta import NAMESPACE, Metadata
from agent.api.records import HISTORY_KEY, HISTORY_NAME, History, HistoryEntry, read_history
from agent.api.requests import REQUESTER_ANNOTATION
from agent.api.run import Run
from agent.rollout.report import history
from tests.sim.cluster import NEW, NEWER, OLD, SimCluster

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def audited():
    cluster = SimCluster()
    cluster.audited = True
    return cluster


def stored(cluster):
    return read_history(cluster.api.get(kinds.HISTORY, HISTORY_NAME, NAMESPACE))


def turns(entry):
    return sorted((e.host, e.turn.previous, e.turn.target, e.turn.outcome) for e in entry.turns)


def test_it_has_each_run_and_turn_and_outlives_the_upgrade_and_the_host():
    cluster = audited()
    cluster["w1"].bad[NEW] = "crashes"
    cluster.apply(version=NEW).wait(60)
    cluster.api.put(kinds.UPGRADE, "k0s", {"metadata": {"annotations": {REQUESTER_ANNOTATION: "1 ada"}}})
    cluster.request(rollback="*").wait(60)
    cluster.apply(version=NEWER, paused=True).settle().api.remove(kinds.UPGRADE, "k0s")
    cluster.leave("w1")

    third, second, first = stored(cluster.settle()).runs

    assert (first.run.result, first.run.previous, first.run.version) == ("Halted", (OLD,), NEW)
    assert turns(first) == [("c1", OLD, NEW, "Succeeded"), ("w1", OLD, NEW, "RolledBack")]
    assert (second.run.asked_by, turns(second)) == ("ada", [("c1", NEW, OLD, "Succeeded")])
    assert (third.run.result, third.run.message) == ("Superseded", "its Upgrade was deleted")


def test_it_is_not_written_at_every_turn():
    cluster = audited().apply(version=NEW).settle()

    assert sum(write.name == HISTORY_NAME for write in cluster.landed) == 2


def test_a_refused_or_damaged_history_holds_no_run_and_is_left_alone():
    cluster = audited()
    cluster.api.refuses[f"ConfigMap {NAMESPACE}/{HISTORY_NAME}"] = 403
    assert cluster.apply(version=NEW).settle().status.phase == "Complete"

    cluster.api.refuses.clear()
    for text in ("{", '{"format": 2}'):
        cluster.api.put(kinds.HISTORY, HISTORY_NAME, {"data": {HISTORY_KEY: text}}, NAMESPACE)
        cluster.request(retry=True).settle()
        assert cluster.api.get(kinds.HISTORY, HISTORY_NAME, NAMESPACE).data == {HISTORY_KEY: text}


def test_it_is_bounded_and_keeps_the_newest_runs_and_the_failures():
    runs = [Run(n, "", NOW + timedelta(days=n), ended=NOW, result="Complete") for n in range(150)]
    found = History(runs=tuple(HistoryEntry("k0s", f"k0s/{run.id}/x", run) for run in runs))
    for number in range(140, 150):
        hosts = []
        for at in range(2000):
            outcome = Outcome.ROLLED_BACK if at == 0 else Outcome.SUCCEEDED
            turn = Turn(NOW, NOW, outcome, OLD, NEW, 1, f"k0s/{number}/x", message="x" * 5000)
            hosts.append(Host(Metadata(f"w{at:04}"), status=HostStatus(turns=(turn,))))
        found = history._fitted(history.joined(found, [], hosts, NOW, whole=False))

    assert len(msgspec.json.encode(found)) < 1 << 20 and len(found.runs) <= history.MOST_RUNS
    assert found.runs[0].run.id == 149 and found.runs[0].turns[0].turn.outcome is Outcome.ROLLED_BACK


def test_one_host_cannot_push_out_the_local_rollbacks_of_another():
    def host(name, minute):
        turn = replace(Turn(NOW + timedelta(minutes=minute), NOW, Outcome.ROLLED_BACK), local=True)
        return Host(Metadata(name), status=HostStatus(turns=(turn,)))

    found = history.joined(History(), [], [host("w1", 0)], NOW)
    for minute in range(1, 100):
        found = history.joined(found, [], [host("w2", minute)], NOW)

    assert [each.host for each in found.local_rollbacks] == ["w2"] * 6 + ["w1"]
