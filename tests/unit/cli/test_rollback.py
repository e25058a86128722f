"""`agentctl rollback`, through the cluster and on the host."""

import io
import json
from types import SimpleNamespace

import pytest

from agent.api.errors import AgentError
from agent.api.host import State
from agent.api.requests import REQUESTS_ANNOTATION
from agent.cli.host import rollback, status
from agent.host import local

OLD, NEW = "v1.33.4+k0s.0", "v1.34.3+k0s.0"
BACK = {"id": 2, "rollback": True, "hosts": ["w1"], "version": OLD}
GOOD = {"lastGood": {"version": OLD}}
AHEAD = {"spec": GOOD, "version": NEW, "kept": {"version": OLD}}


@pytest.fixture
def api(api):
    api.host("w1", **AHEAD)
    api.upgrade("Complete")
    return api


def requests(api, name="k0s"):
    """What was asked, without the note of the spec that it was asked of."""
    stored = json.loads(api.objects["upgrades"][name]["metadata"]["annotations"][REQUESTS_ANNOTATION])
    return {key: value for key, value in stored.items() if key != "seen"}


@pytest.mark.parametrize(
    ("result", "exit_status", "said"),
    [("Complete", 0, "To go forward again"), ("Halted", 1, "agentctl retry")],
)
def test_it_succeeds_when_the_host_is_back_though_the_upgrade_is_halted(
    api, agentctl, result, exit_status, said
):
    api.script = [
        lambda: api.status("Rolling", run=BACK),
        lambda: api.status("Halted", run=BACK | {"result": result}),
    ]

    done = agentctl("rollback", "W1")

    assert (done.status, requests(api)) == (exit_status, {"run": 1, "rollback": "w1"})
    assert f"run 2: back to {OLD}" in done.out and said in done.out
    assert [each["reason"] for each in api.events] == ["RollbackRequested"]


def test_another_hosts_rollback_is_no_success(api, agentctl):
    api.script = [lambda: api.status("Halted", run=BACK | {"hosts": ["c1"], "result": "Complete"})]

    assert agentctl("rollback", "w1").status == 1


@pytest.mark.parametrize(
    ("words", "exit_status", "said"),
    [
        ("w2", 1, "etcd has migrated"),
        ("w9", 2, "The closest"),
        ("", 2, "either HOST or --local"),
        ("w1 --local", 2, "either HOST or --local"),
        ("--local --upgrade k0s", 2, "takes no --upgrade"),
    ],
)
def test_it_refuses_early_with_the_reason(api, agentctl, words, exit_status, said):
    api.host("w2", spec=GOOD, version=NEW, kept={"version": OLD, "danger": "etcd has migrated"})

    done = agentctl("rollback", *words.split())

    assert (done.status, api.writes, api.events) == (exit_status, [], [])
    assert said in done.err


def test_a_controller_does_not_go_back_under_a_newer_kubelet(api, agentctl):
    api.host("c1", **AHEAD)
    api.put("nodes", "w1", {"status": {"nodeInfo": {"kubeletVersion": "v1.34.3+k0s"}}})

    done = agentctl("rollback", "c1")

    assert (done.status, api.writes) == (1, []) and "Take the workers back first" in done.err


@pytest.mark.parametrize("begun", [False, True])
def test_it_does_not_displace_another_hosts_rollback(api, agentctl, begun):
    api.host("w2", **AHEAD)
    agentctl("rollback", "w1", "--no-wait")
    if begun:
        api.status("Rolling", run=BACK)

    done = agentctl("rollback", "w2")

    assert (done.status, len(api.writes)) == (1, 1) and "w1 is being rolled back" in done.err


def test_an_aborted_run_does_not_stand_in_the_way(api, agentctl):
    api.upgrade("Rolling")
    agentctl("abort")

    assert agentctl("rollback", "w1", "--no-wait").status == 0


def test_it_asks_the_upgrade_that_brought_the_version(api, agentctl):
    api.upgrade("Complete", name="earlier", version=OLD)

    assert agentctl("rollback", "w1", "--no-wait", "-o", "json").json()["upgrade"] == "k0s"


def test_status_and_history_show_stops_rollbacks_and_the_kept_version(api, agentctl):
    earlier = {
        "id": 1,
        "inputs": "a",
        "started": "2024-01-01T10:00:00Z",
        "version": NEW,
        "path": ["v1.33.8+k0s.1"],
    }
    api.status("Halted", run=BACK, history=[earlier | {"result": "Complete"}])

    history, overview = agentctl("history").out, agentctl("status", "--cluster").out

    assert f"back to {OLD}" in history and f"{NEW} via v1.33.8+k0s.1" in history
    assert f"rollback:  w1 back to {OLD}" in overview
    assert [each["kept"] for each in agentctl("status", "--cluster", "-o", "json").json()["hosts"]] == [
        "",
        OLD,
    ]


@pytest.fixture
def daemon(monkeypatch):
    """It answers each look with the next of `seen`, and then with the last for ever."""
    daemon = SimpleNamespace(seen=[], asked=0, clock=0, already_there=False)

    def roll_back():
        daemon.asked += 1
        return local.Reply(f"going back to {OLD}", already_there=daemon.already_there)

    def sleep(_):
        daemon.clock += 10

    monkeypatch.setattr(local, "roll_back", roll_back)
    monkeypatch.setattr(status, "look", lambda: daemon.seen.pop(0) if daemon.seen[1:] else daemon.seen[0])
    monkeypatch.setattr(rollback, "time", SimpleNamespace(monotonic=lambda: daemon.clock, sleep=sleep))
    return daemon


def seen(phase, **more):
    return status.Summary(name="w1", phase=phase, **more)


@pytest.mark.parametrize(
    ("end", "exit_status"), [(State.ROLLED_BACK, 0), (State.STRANDED, 1), (State.IDLE, 1)]
)
def test_a_local_rollback_is_followed_past_a_restart_of_the_daemon(daemon, agentctl, end, exit_status):
    daemon.seen = [seen(State.ROLLING_BACK), seen(State.NO_AGENT, daemon="down"), seen(end, healthy=True)]

    done = agentctl("rollback", "--local", "--yes", "-o", "json")

    assert (done.status, done.json()["ok"], done.json()["phase"]) == (exit_status, not exit_status, end)


def test_a_daemon_that_stays_away_ends_the_wait(daemon, agentctl):
    daemon.seen = [seen(State.ROLLING_BACK, daemon="down", daemon_remedy="Start it.")]

    done = agentctl("rollback", "--local", "--yes")

    assert done.status == 1 and "goes on when it starts. Start it." in done.err


def test_the_daemons_refusal_is_passed_on(agentctl, monkeypatch):
    def refuse():
        raise AgentError("no binary is kept")

    monkeypatch.setattr(local, "roll_back", refuse)

    done = agentctl("rollback", "--local", "--yes")

    assert (done.status, done.err) == (1, "agentctl: no binary is kept\n")


@pytest.mark.parametrize(("typed", "asked"), [("y\n", 1), ("\n", 0)])
def test_a_local_rollback_asks_on_a_terminal(daemon, agentctl, monkeypatch, typed, asked):
    class Keyboard(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stdin", Keyboard(typed))
    daemon.seen = [seen(State.ROLLED_BACK, healthy=True)]

    assert (agentctl("rollback", "--local").status, daemon.asked) == (1 - asked, asked)


def test_all_asks_first_and_then_for_every_host(api, agentctl, monkeypatch):
    monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True, readline=lambda: "n\n"))
    monkeypatch.setattr("builtins.input", lambda *_: "n")
    declined = agentctl("rollback", "--all")
    assert (declined.status, api.writes) == (1, []) and f"Back to {OLD}: w1." in declined.err

    assert agentctl("rollback", "--all", "--yes", "--no-wait").status == 0
    assert requests(api) == {"run": 1, "rollback": "*"}


def test_a_host_that_has_rolled_itself_back_goes_no_further(api, agentctl):
    api.host("w1", "RolledBack", spec=GOOD, version=OLD, kept={"version": "v1.32.9+k0s.0"})
    api.upgrade("Halted")

    for words in ("w1", "--all"):
        done = agentctl("rollback", words)

        assert (done.status, api.writes) == (0, []) and "Nothing was rolled back" in done.out


def test_a_host_goes_past_its_previous_binary_to_its_last_good_version(api, agentctl):
    api.host("w1", **AHEAD | {"kept": {"version": "v1.34.1+k0s.0"}, "alsoKept": {"version": OLD}})

    assert f"takes w1 back to {OLD}" in agentctl("rollback", "w1", "--no-wait").out


def test_a_host_in_its_turn_is_not_said_to_be_on_its_last_good_version(api, agentctl):
    api.host("w1", "Switching", spec=GOOD, version=OLD)

    done = agentctl("rollback", "w1")

    assert (done.status, api.writes) == (1, []) and "w1 is Switching" in done.err


def test_rolling_all_back_before_the_first_turn_stops_the_run(api, agentctl):
    api.host("w1", spec=GOOD, version=OLD)
    api.upgrade("Preparing")

    assert (agentctl("rollback", "--all").status, requests(api)) == (0, {"run": 1, "abort": True})


def test_a_local_rollback_of_a_host_that_is_there_already_succeeds(daemon, agentctl):
    daemon.seen, daemon.already_there = [seen(State.IDLE)], True

    assert agentctl("rollback", "--local", "--yes").status == 0


@pytest.mark.parametrize(
    ("role", "api_is", "exit_status"), [("controller", "down", 1), ("worker", "up", 1), ("worker", "down", 0)]
)
def test_a_local_rollback_to_an_unhealthy_k0s_fails_unless_a_worker_is_cut_off(
    daemon, agentctl, role, api_is, exit_status
):
    daemon.seen = [seen(State.ROLLED_BACK, role=role, api=api_is, healthy=False)]

    assert agentctl("rollback", "--local", "--yes").status == exit_status


def test_the_question_before_a_hosts_rollback_says_what_it_costs(api, agentctl, monkeypatch):
    api.host("w1", **AHEAD | {"kept": {"version": OLD, "caveat": "its containers are killed"}})
    monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True, readline=lambda: "n\n"))

    assert "its containers are killed" in agentctl("rollback", "w1").err


def test_the_question_names_the_fields_that_go_back_in_an_upgrade_with_no_version(api, agentctl, monkeypatch):
    said = {"upgrade": "k0s", "hash": "h", "series": "one", "changed": ["api.sans"]}
    api.host("c1", spec={"controller": True}, configs=[said])
    api.upgrade(version=None, config={"remove": ["api.sans"]})
    api.status("Complete", run={"configSeries": {"id": "one"}})
    monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True, readline=lambda: "n\n"))

    declined = agentctl("rollback", "--all")

    assert "Back to the old values: api.sans in k0s.yaml on c1." in declined.err
    assert "Back to v" not in declined.err and api.writes == []
