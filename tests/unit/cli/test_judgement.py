"""Nothing is called well unless it is known to be, and no two parts of an answer disagree."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from agent.api.host import State
from agent.api.upgrade import Phase

LONG_AGO = "2025-01-01T10:00:00Z"
BAD_STATES = {"Unknown", "NoAgent", "Blocked", "RollingBack", "RolledBack", "Stranded"}


def mostly(usual, others):
    return st.one_of(st.just(usual), st.just(usual), others)


WELL = {"phase": "Idle", "healthy": True, "silent": False, "slot": False}
HOST = st.fixed_dictionaries(
    {
        "phase": mostly("Idle", st.sampled_from([each.value for each in State if each is not State.UNKNOWN])),
        "healthy": mostly(True, st.booleans()),
        "silent": mostly(False, st.booleans()),
        "slot": st.booleans(),
    }
)


def table(out):
    """The state and the health of each host."""
    rows = (line.split() for line in out.splitlines() if re.match(r"[cw]\d ", line))
    return {row[0]: (row[4], row[5]) for row in rows}


@settings(
    derandomize=True,
    max_examples=120,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    hosts=st.fixed_dictionaries({"c1": HOST, "w1": HOST}),
    phase=mostly("Complete", st.sampled_from([each.value for each in Phase])),
    ready=mostly(True, st.booleans()),
    observed=mostly(True, st.booleans()),
    led=mostly(True, st.booleans()),
)
@example(hosts={"c1": WELL, "w1": WELL}, phase="Complete", ready=True, observed=True, led=True)
@example(hosts={"c1": WELL, "w1": WELL}, phase="Complete", ready=True, observed=True, led=False)
def test_headline_rows_and_exit_statuses_agree(api, agentctl, hosts, phase, ready, observed, led):
    api.clock = 0
    api.objects["hosts"].clear()
    api.objects["upgrades"].clear()
    for name, host in hosts.items():
        api.host(name, host["phase"], healthy=host["healthy"])
        if host["silent"]:
            api.unknown(name)
    api.lease(*(name for name in hosts if hosts[name]["slot"]), renewed=None if led else LONG_AGO)
    api.upgrade()
    api.status(phase, ready=ready and phase == "Complete")
    if not observed:
        api.upgrade(probation="1s")
    silent = {name for name in hosts if hosts[name]["silent"]}
    truly_ready = phase == "Complete" and ready and observed and led and not silent

    text, data, why = (
        agentctl("status", "--cluster"),
        agentctl("status", "--cluster", "-o", "json"),
        agentctl("why"),
    )

    headline, rows, found = text.out.splitlines()[0], table(text.out), data.json()
    assert ("nothing is wrong" in headline) == (text.status == 0) == (data.status == 0) == found["ok"]
    assert rows.keys() == hosts.keys()
    for row in found["hosts"]:
        name, (state, health) = row["name"], rows[row["name"]]
        assert (state == "Unknown") == (name in silent) == (f"{name} is Unknown" in why.out)
        assert state == row["phase"]
        assert bool(row["healthy"]) == (hosts[name]["healthy"] and led and name not in silent)
        assert health != "yes" or row["healthy"]
        assert (name in headline) == (state in BAD_STATES or (health == "no" and not hosts[name]["slot"]))
    (upgrade,) = found["upgrades"]
    assert upgrade["ready"] == (upgrade["conditions"][0]["status"] == "True") == truly_ready
    assert (
        ("every run is Complete" in why.out) == bool(re.search(": Complete$", text.out, re.M)) == truly_ready
    )
    going_well = led and observed and (truly_ready or phase not in ("Complete", "Halted"))
    assert found["ok"] == (going_well and not any(name in headline for name in hosts))
    assert (why.status == 0) == (led and observed and not silent and (phase != "Complete" or ready))
    if observed and phase in ("Complete", "Halted"):
        assert (agentctl("watch").status == 0) == truly_ready


def ago(seconds):
    return (datetime.now(UTC) - timedelta(seconds=seconds)).isoformat()


def test_with_no_coordinator_the_command_notices_silence_itself(api, agentctl):
    api.lease(renewed=LONG_AGO)
    for name, age in {"c1": 120, "c2": 120, "w1": 3600, "w2": 120, "w3": 120}.items():
        api.host(name, seen=ago(age))
    for name, age in {"c1": 0, "c2": 120}.items():
        api.put("leases", f"k0s-ctrl-{name}", {"spec": {"holderIdentity": name, "renewTime": ago(age)}})
    api.put("nodes", "w2", {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}})

    rows = table(agentctl("status", "--cluster").out)

    assert [name for name, (state, _) in rows.items() if state == "Unknown"] == ["c2", "w1", "w2"]
    assert {health for _, health in rows.values()} == {"unknown"}


def test_a_host_that_fell_silent_in_its_turn_is_unknown_and_says_what_it_was_doing(api, agentctl):
    api.host("w1", "Probation")
    api.unknown("w1", "its agent was stopped")
    api.lease("w1")

    done = agentctl("status", "--cluster")

    assert (done.status, table(done.out)["w1"]) == (1, ("Unknown", "unknown"))
    assert "its agent was stopped; it was last seen Probation" in done.out


@pytest.mark.parametrize("words", ["why", "status --cluster"])
def test_a_live_coordinator_is_given_a_moment_to_pick_a_new_spec_up(api, agentctl, words):
    api.upgrade()
    assert agentctl(*words.split()).status == 1

    api.script = [lambda: api.status("Preparing")]
    assert agentctl(*words.split()).status == 0


def test_an_upgrade_that_a_finalizer_holds_is_not_being_looked_after(api, agentctl):
    api.upgrade("Rolling")
    api.put("upgrades", "k0s", {"metadata": {"deletionTimestamp": LONG_AGO}})

    assert agentctl("why").status == 1


def test_a_fault_of_a_healthy_host_is_in_the_headline(api, agentctl):
    api.host("w1", "Probation", wait={"code": "JournalFault", "reason": "the disk is full", "remedy": ""})
    api.lease("w1")

    done = agentctl("status", "--cluster")

    assert (done.status, "w1 has a fault (the disk is full" in done.out.splitlines()[0]) == (1, True)


def test_a_cluster_in_which_no_host_is_known_is_not_called_well(api, agentctl):
    api.objects["hosts"].clear()
    api.objects["nodes"].clear()

    done = agentctl("status", "--cluster")

    assert (done.status, done.out.splitlines()[0].split(None, 1)[1]) == (1, "no host is known")


def test_a_machine_that_has_no_host_yet_counts_as_one_with_no_agent(api, agentctl):
    api.host("c1", etcd={"member": "c1", "leader": True, "members": ["c1", "c9"]})
    api.put("nodes", "w9", {})
    api.put("nodes", "windows", {"metadata": {"labels": {"kubernetes.io/os": "windows"}}})

    done = agentctl("status", "--cluster", "-o", "json")

    assert (done.status, done.json()["troubles"]) == (1, ["c9 has no agent", "w9 has no agent"])
    assert {row["name"]: row["role"] for row in done.json()["hosts"]}["c9"] == "controller"


def test_a_reader_who_may_not_list_nodes_is_told_of_the_hosts(api, agentctl):
    api.forbidden.add("nodes")

    assert agentctl("status", "--cluster").status == 0
