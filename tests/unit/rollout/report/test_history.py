"""The audit trail."""

import re
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from msgspec.structs import replace

from agent.api import kinds
from agent.api.core import FieldManager, ManagedMetadata
from agent.api.freeze import Freeze
from agent.api.host import Host, HostStatus, Outcome, Turn
from agent.api.meta import NAMESPACE, Metadata
from agent.api.records import HISTORY_KEY, HISTORY_NAME, History, HistoryEntry, HostTurn, read_history
from agent.api.requests import REQUESTER_ANNOTATION
from agent.api.run import Run
from agent.api.upgradekinds import UPGRADE
from agent.rollout.report import history
from agent.rollout.report.changes import MOST_EDITS
from agent.rollout.report.freezelog import MOST_ENTRIES, freeze_entries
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
    cluster.api.put(UPGRADE, "k0s", {"metadata": {"annotations": {REQUESTER_ANNOTATION: "1 ada"}}})
    cluster.request(rollback="*").wait(60)
    cluster.apply(version=NEWER, paused=True).settle().api.remove(UPGRADE, "k0s")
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


def test_a_restart_that_an_older_agent_stored_is_not_listed_twice():
    turn = Turn(NOW, NOW, Outcome.SUCCEEDED, OLD, NEW, 1, "k0s/1/x")
    run = Run(1, "", NOW, ended=NOW, result="Complete")
    was = History(runs=(HistoryEntry("k0s", turn.run, run, (HostTurn("w1", turn),)),))
    host = Host(Metadata("w1"), status=HostStatus(turns=(replace(turn, rebooted=True, new_config=False),)))

    (entry,) = history.joined(was, [], [host], NOW, whole=False).runs

    assert (len(entry.turns), entry.rebooted) == (1, True)


def dynamic(spec):
    cluster = audited()
    cluster["c1"].facts = replace(cluster["c1"].facts, dynamic_config=True)
    cluster.api.put(kinds.CLUSTER_CONFIG, "k0s", {"spec": spec}, "kube-system")
    return cluster.settle()


def test_a_run_records_only_the_config_fields_that_it_changes_and_no_secret():
    cluster = dynamic({"scheduler": {"extraArgs": {"v": "old-value", "same": "1", "gone": "old-value"}}})
    helm = {"charts": [{"name": "db", "chartname": "r/db", "values": "licence: hunter2"}]}
    spec = {
        "scheduler": {"extraArgs": {"v": "4", "same": "1", "token": "hunter2"}},
        "extensions": {"helm": helm},
    }
    cluster.apply(config={"spec": spec, "remove": ["scheduler.extraArgs.gone"]}).settle()
    cluster.apply(version=NEW).settle()

    second, first = stored(cluster).runs

    assert {each.field: each.value for each in first.run.config_edits} == {
        "scheduler.extraArgs.v": '"4"',
        "scheduler.extraArgs.gone": None,
        "scheduler.extraArgs.token": "(hidden)",
        "extensions.helm.charts.db.chartname": '"r/db"',
        "extensions.helm.charts.db.values": "(hidden)",
    }
    assert second.run.config_edits == ()
    assert not re.search("hunter2|old-value", str(stored(cluster)))


def test_a_huge_config_change_is_recorded_in_part_and_says_so():
    flags = {f"flag-{number}": "x " * 500 for number in range(100)}
    cluster = dynamic({}).apply(config={"spec": {"scheduler": {"extraArgs": flags}}}).settle()

    run = stored(cluster).runs[0].run

    assert (run.result, len(run.config_edits), run.more_config_edits) == ("Complete", MOST_EDITS, True)
    assert len(msgspec.json.encode(run.config_edits)) < 16 << 10


def test_a_freeze_is_recorded_with_each_change_and_outlives_its_deletion():
    cluster = audited().freeze("holidays", reason="year end").wait(60)
    cluster.freeze("holidays", reason="audit").wait(60)

    changed, created = stored(cluster.thaw().wait(60)).freezes

    assert (created.spec.reason, created.deleted) == ("year end", None)
    assert (changed.spec.reason, changed.deleted) == ("audit", cluster.api.now)


def freeze(generation, *writers, name="f"):
    """A Freeze that ada made with agentctl. Each writer is a client and the minute of its last write."""
    managers = tuple(
        FieldManager(client, fields_v1={"f:spec": {}}, time=f"2030-01-01T00:{minute:02}:00Z")
        for client, minute in (("agentctl", 0), *writers)
    )
    annotations = {REQUESTER_ANNOTATION: "ada"}
    return Freeze(
        ManagedMetadata(name, "", name, "", generation, annotations=annotations, managed_fields=managers)
    )


@pytest.mark.parametrize(
    ("writers", "person", "client"),
    [
        ([("kubectl-edit", 5)], None, "kubectl-edit"),
        ([("agentctl", 5)], "ada", "agentctl"),
        # The change only removed a field, which leaves no writer.
        ([], None, None),
    ],
)
def test_a_change_of_a_freeze_is_not_blamed_on_its_creator(writers, person, client):
    later = NOW + timedelta(hours=1)

    changed, created = freeze_entries(freeze_entries((), [freeze(1)], NOW), [freeze(2, *writers)], later)

    assert (created.person, changed.person, changed.client) == ("ada", person, client)


def test_a_lagging_watch_leaves_no_false_deletion_or_change():
    found = freeze_entries(freeze_entries((), [freeze(1)], NOW), [freeze(2, ("kubectl-edit", 5))], NOW)

    assert freeze_entries(freeze_entries(found, [], NOW), [freeze(1)], NOW) == found


def test_many_pauses_do_not_push_out_a_freeze_that_still_exists():
    found = ()
    for number in range(150):
        pause = freeze(1, ("agentctl", 1), name=f"pause-{number}")
        found = freeze_entries(found, [freeze(1), pause], NOW + timedelta(hours=number))

    assert len(found) == MOST_ENTRIES and {"f", "pause-149", "pause-148"} <= {each.name for each in found}
    assert freeze_entries(found, [freeze(1), pause], NOW + timedelta(days=99)) == found
