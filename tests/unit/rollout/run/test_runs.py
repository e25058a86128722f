"""How runs start, end and are steered."""

import dataclasses
import json

import pytest

from agent.api.meta import to_json
from agent.api.upgradekinds import UPGRADE
from agent.rollout.decide import decide_turns
from tests.sim.cluster import NEW, NEWER, OLD, SimCluster


def switching(name, **spec):
    cluster = SimCluster().apply(version=NEW, **spec)
    return cluster.until(lambda: cluster[name].switching)


def versions(cluster):
    return [machine.version for machine in cluster.machines.values()]


def test_a_run_upgrades_every_host_once_and_leaves_nothing_behind():
    cluster = SimCluster().apply(version=NEW).settle()

    status = cluster.status
    assert (status.phase, status.message, status.progress) == ("Complete", f"{NEW} runs on 3 hosts", "3/3")
    assert (status.version, status.versions, status.behind) == (NEW, {NEW: 3}, ())
    assert cluster.restarts == ["c1", "w1", "w2"]
    assert cluster.at_rest
    assert cluster.host("w1").spec.step is None
    assert cluster.node("w1").metadata.annotations == {"k0s-agent.dev/mark": "closed 1"}


def test_nothing_is_written_at_rest_however_much_time_passes():
    cluster = SimCluster().apply(version=NEW, directories=[{"path": "/opt/a"}]).settle()
    cluster.tick(10**6)

    assert cluster.decide() == []


def test_hosts_that_run_the_version_are_not_restarted():
    cluster = SimCluster(c1=NEW, w1=NEW).apply(version=NEW).settle()

    assert (cluster.status.phase, cluster.restarts) == ("Complete", ["w2"])


@pytest.mark.parametrize(
    ("flaw", "code"),
    [("blocked", "CheckFailed"), ("ill", "HostUnhealthy"), ("lacks_directories", "Directories")],
)
def test_nothing_restarts_until_every_host_is_ready_and_mending_is_enough(flaw, code):
    cluster = SimCluster()
    setattr(cluster["w2"], flaw, True)
    cluster.apply(version=NEW, directories=[{"path": "/opt/a"}]).settle()
    assert (cluster.status.phase, cluster.waits, cluster.restarts) == ("Preparing", [(code, "w2")], [])

    setattr(cluster["w2"], flaw, False)
    assert cluster.settle().status.phase == "Complete"


def test_a_host_that_falls_behind_later_holds_up_only_itself():
    cluster = switching("c1")
    cluster["w1"].blocked = True
    cluster.settle()

    assert (cluster.status.phase, cluster.waits) == ("Rolling", [("CheckFailed", "w1")])
    assert cluster.restarts == ["c1", "w2"]


ARM = [{"arch": "arm64", "url": "https://mirror.example/k0s", "sha256": "0" * 64}]


@pytest.mark.parametrize(
    ("spec", "flaw", "said"),
    [
        ({"version": "v1.33.1+k0s.0"}, {}, "is a downgrade"),
        ({"version": "v1.34"}, {}, "spec.version must be"),
        ({"version": NEW, "binaries": ARM}, {}, "spec.binaries has no amd64 binary of"),
        ({"version": NEW}, {"staging_fault": "404 Not Found"}, "w2: 404 Not Found"),
        ({"version": NEW}, {"other_digest": "f" * 64}, f"w2 downloaded a binary with SHA-256 {'f' * 64}"),
    ],
)
def test_a_fault_in_the_upgrade_halts_before_any_restart(spec, flaw, said):
    cluster = SimCluster()
    vars(cluster["w2"]).update(flaw)
    cluster.apply(**spec).settle()

    assert (cluster.status.phase, cluster.restarts) == ("Halted", [])
    assert said in cluster.status.message


@pytest.mark.parametrize("how", ["crashes", "ails"])
def test_the_first_failure_halts_and_a_retry_goes_on_from_there(how):
    cluster = SimCluster()
    cluster["w1"].bad[NEW] = how
    cluster.apply(version=NEW).settle().wait(300)
    assert (cluster.status.phase, cluster.status.behind) == ("Halted", ("w1", "w2"))
    assert cluster.status.message.startswith("w1 rolled back: ")
    assert (versions(cluster), cluster.at_rest) == ([NEW, OLD, OLD], True)

    cluster["w1"].bad.clear()
    assert cluster.wait(3600).status.phase == "Halted"
    cluster.request(retry=True).settle()
    assert (cluster.status.phase, cluster.status.run.id) == ("Complete", 2)
    assert cluster.restarts == ["c1", "w1", "w1", "w2"]
    assert [(run.id, run.result, run.hosts) for run in cluster.status.history] == [(1, "Halted", ())]


def test_one_run_goes_at_a_time_and_the_other_says_whom_it_waits_for():
    cluster = switching("c1")
    cluster.apply("a", directories=[{"path": "/etc/kubernetes/a"}]).until(lambda: cluster["w1"].switching)
    second = cluster.upgrade("a").status
    assert (second.phase, second.message) == ("Pending", "waiting for the run of Upgrade k0s")

    assert cluster.settle().upgrade("a").status.phase == "Complete"
    assert cluster.restarts == ["c1", "w1", "w2"]


def test_an_edit_lets_the_host_in_flight_finish_and_starts_a_new_run():
    cluster = switching("w1").apply(version=NEWER)
    cluster.coordinate()
    assert (cluster.status.phase, cluster.waits) == ("Pending", [("SlotHeld", "w1")])

    cluster.settle()
    assert (cluster.status.phase, versions(cluster)) == ("Complete", [NEWER] * 3)
    assert cluster.restarts == ["c1", "w1", "c1", "w1", "w2"]
    assert [(run.version, run.result) for run in cluster.status.history] == [(NEW, "Superseded")]


@pytest.mark.parametrize(
    ("change", "run"),
    [
        ({"healthTimeout": "9m"}, 1),
        ({"workers": {"maxUnavailable": 2}}, 1),
        ({"paused": True}, 1),
        ({"version": NEW[1:]}, 1),
        ({"version": NEWER}, 2),
        ({"hosts": {"names": ["w1"]}}, 2),
        ({"hosts": {"selector": {}}}, 2),
        ({"directories": [{"path": "/opt/a"}]}, 2),
        ({"config": {"spec": {"telemetry": {"enabled": False}}}}, 2),
    ],
)
def test_only_a_change_of_what_is_asked_for_starts_a_run(change, run):
    cluster = SimCluster("s1", NEW).apply(version=NEW).settle().apply(**change).settle()

    assert cluster.status.run.id == run


def test_a_deletion_lets_the_host_in_flight_finish_and_touches_no_other():
    cluster = switching("w1")
    cluster.api.remove(UPGRADE, "k0s")
    cluster.settle()

    assert (versions(cluster), cluster.at_rest) == ([NEW, NEW, OLD], True)
    assert cluster.host("w2").spec.step is None


def test_an_upgrade_made_again_tries_the_release_that_failed_only_after_a_retry():
    cluster = SimCluster("s1")
    cluster["s1"].bad[NEW] = "crashes"
    cluster.apply(version=NEW).settle().api.remove(UPGRADE, "k0s")
    cluster["s1"].bad.clear()

    assert cluster.apply(version=NEW).settle().status.run.reason == "ReleaseFailed"
    assert cluster.request(retry=True).settle().status.phase == "Complete"


def test_abort_is_announced_once_the_host_in_flight_is_done():
    cluster = switching("w1").request(abort=True)
    cluster.until(lambda: cluster.status.phase == "Halted")

    assert cluster.status.message.startswith("Aborted on request.")
    assert (versions(cluster), cluster.at_rest) == ([NEW, NEW, OLD], True)
    assert cluster.request(retry=True).settle().status.phase == "Complete"


def test_pause_lets_the_host_in_flight_finish_and_never_stalls():
    cluster = switching("w1").freeze().settle().wait(10**6)
    assert (cluster.status.phase, cluster.holding, cluster.at_rest) == ("Paused", set(), True)
    assert cluster.status.waits[0].remedy == "Run `kubectl delete freeze pause`."
    assert versions(cluster) == [NEW, NEW, OLD]

    cluster.thaw().settle()
    assert (cluster.status.phase, cluster.status.run.id) == ("Complete", 1)


def test_a_paused_spec_stages_everywhere_and_restarts_nothing():
    cluster = SimCluster().apply(version=NEW, paused=True).settle()

    assert (cluster.status.phase, cluster.restarts) == ("Paused", [])
    assert {cluster.host(name).status.phase for name in cluster.machines} == {"Prepared"}


def test_a_skipped_host_stays_named_and_the_next_run_includes_it():
    cluster = SimCluster()
    cluster["w1"].blocked = True
    cluster.apply(version=NEW).settle().request(skip=("w1",)).settle()
    status = cluster.status
    assert (status.phase, status.message) == ("Complete", f"{NEW} runs on 2 hosts; skipped: w1")
    assert (status.skipped, status.progress, status.version, status.drift) == (("w1",), "2/3", "", ())

    cluster["w1"].blocked = False
    cluster.request(retry=True).settle()
    assert (cluster.status.skipped, cluster.status.version) == ((), NEW)


def test_history_keeps_the_last_ten_runs_newest_first():
    cluster = SimCluster("s1", NEW).apply(version=NEW).settle()
    for _ in range(12):
        cluster.request(retry=True).settle()

    assert [run.id for run in cluster.status.history] == list(range(12, 2, -1))


def test_a_run_in_a_phase_of_a_newer_agent_stops_and_keeps_that_phase():
    cluster = SimCluster().apply(version=NEW, paused=True).settle()
    stored = to_json(cluster.upgrade())
    stored["status"]["run"]["phase"] = "Soaking"
    newer = UPGRADE.decode(json.dumps(stored).encode())

    writes, _ = decide_turns(dataclasses.replace(cluster.snapshot(), upgrades={"k0s": newer}))

    (status,) = (write.body["status"] for write in writes if write.kind is UPGRADE)
    assert (status["phase"], "run" in status) == ("Halted", False)
    assert "does not know the value 'Soaking' of status.run.phase" in status["message"]
