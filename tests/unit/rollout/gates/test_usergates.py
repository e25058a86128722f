"""The gates of a spec."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.api.upgrade import ResourceGate
from agent.rollout.executor.usergates import gates_to_read, judge_answer, judge_objects
from tests.sim.cluster import NEW, OLD, SimCluster

GATE = {"name": "slo", "timeout": "1h", "prometheus": {"url": "http://prometheus.example", "query": "up"}}
VOLUME = {
    "metadata": {"name": "a", "namespace": "n", "generation": 2, "labels": {"example.com/tier": "gold"}},
    "spec": {"password": "hunter2"},
    "status": {
        "state": "degraded",
        "from": "https://me:hunter2@backup.example/a?token=hunter2",
        "disks": [{"free": 0, "ok": True}],
        "conditions": [
            {"type": "Ready", "status": "True", "observedGeneration": 2},
            {"type": "Full", "status": "False"},
            {"type": "Old", "status": "True", "observedGeneration": 1},
        ],
    },
}


def judged(asked, *objects):
    return judge_objects(
        msgspec.convert({"apiVersion": "v1", "kind": "Volume"} | asked, ResourceGate), objects
    )


@pytest.mark.parametrize(
    ("asked", "fault"),
    [
        ({"condition": "Ready"}, ""),
        ({"condition": "Full"}, "Full is False"),
        ({"condition": "Full", "equals": "False"}, ""),
        ({"condition": "Old"}, "Old is out of date"),
        ({"condition": "Redy", "notEquals": "False"}, "Redy is absent"),
        ({"field": ".status.state", "in": ["healthy", "degraded"]}, ""),
        ({"field": "status.state", "notEquals": "degraded"}, "status.state is degraded"),
        ({"field": "status.stat", "notEquals": "degraded"}, "status.stat is absent"),
        ({"field": "status.state.more[3]", "equals": ""}, ""),
        ({"field": "status.disks[0].free", "equals": "0"}, ""),
        ({"field": "status.disks[0].ok", "equals": "true"}, ""),
        ({"field": "status.disks", "notEquals": "x"}, "status.disks is not a single value"),
        ({"field": r"metadata.labels.example\.com/tier", "equals": "gold"}, ""),
        ({"field": "spec.password", "equals": "x"}, "spec.password does not pass"),
        ({"field": "status.from", "equals": "x"}, "status.from is https://***@backup.example/a?***"),
    ],
)
def test_what_an_object_must_show(asked, fault):
    assert judged(asked, VOLUME) == (fault and f"Volume n/a ({fault})")


def test_every_match_must_pass_and_only_matches_count():
    ill = [{"metadata": {"name": f"v{number}"}} for number in range(5)]

    assert judged({"condition": "Ready"}, VOLUME, *ill).endswith("v2 (Ready is absent) and 2 more")
    assert judged({"condition": "Ready", "name": "a"}, VOLUME, *ill) == ""
    gold = {"matchExpressions": [{"key": "example.com/tier", "operator": "Exists"}]}
    assert judged({"condition": "Ready", "selector": gold}, VOLUME, *ill) == ""


def test_no_match_closes_the_gate_unless_that_is_allowed():
    assert judged({"condition": "Ready", "name": "b"}, VOLUME).startswith("no Volume matches")
    assert judged({"condition": "Ready", "name": "b", "allowEmpty": True}, VOLUME) == ""


def answer(kind, result, **more):
    return {"status": "success", "data": {"resultType": kind, "result": result}} | more


def vector(*values, **more):
    return answer(
        "vector", [{"metric": {"n": str(n)}, "value": [1.5, each]} for n, each in enumerate(values)], **more
    )


@pytest.mark.parametrize(
    ("status", "body", "said"),
    [
        (200, vector("1", "1"), ""),
        (200, answer("scalar", [1, "1"]), ""),
        (200, vector(), "the query returns no sample"),
        (200, vector("1", "0"), "returns 0 for n=1"),
        (200, vector("2"), "returns 2 for n=0"),
        (200, vector("NaN"), "returns NaN"),
        (200, vector("one"), "not an answer"),
        (200, vector("1", warnings=["store 2 is down"]), "may be incomplete: store 2 is down"),
        (200, answer("matrix", []), "returns a matrix"),
        (400, {"status": "error", "error": "parse error\n\x1b[2J"}, "Prometheus says: parse error  [2J"),
        (503, vector("1"), "HTTP 503"),
        (302, "", "redirects"),
    ],
)
def test_a_query_opens_the_gate_only_with_a_one_for_every_sample(status, body, said):
    closed = judge_answer(status, json.dumps(body).encode())

    assert said in closed
    assert bool(closed) == bool(said)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.integers(0, 80), st.binary(max_size=8))
def test_no_damaged_answer_of_zero_raises_or_opens_the_gate(at, noise):
    body = json.dumps(vector("0")).encode()

    assert judge_answer(200, body[:at] + noise + body[at + 1 :])


class Gated(SimCluster):
    """Its gates are read only when the test says so."""

    def read(self, closed=""):
        self.gate_closed = closed
        super()._read_gates()
        return self

    def _read_gates(self):
        pass


@pytest.fixture
def cluster():
    return Gated(c1=NEW).apply(version=NEW, gates=[GATE]).settle()


def test_each_turn_needs_a_reading_from_after_the_last(cluster):
    assert (cluster.status.message, cluster.restarts) == ("reading gate slo", [])

    cluster.read().settle()
    assert (cluster.status.message, cluster.restarts) == ("reading gate slo", ["w1"])
    assert cluster.read().settle().status.phase == "Complete"


def test_a_reading_from_the_last_moment_of_a_slot_is_too_old(cluster):
    cluster.read().until(lambda: cluster.restarts and not cluster.node("w1").spec.unschedulable)
    assert cluster.slots

    assert cluster.read().settle().restarts == ["w1"]


def test_a_reading_of_a_gate_that_has_been_edited_counts_for_nothing(cluster):
    cluster.read().apply(gates=[GATE | {"prometheus": GATE["prometheus"] | {"query": "down"}}]).settle()

    assert cluster.restarts == []


def test_a_closed_gate_says_why_and_stalls_at_its_own_timeout(cluster):
    cluster.read("it is raining").wait(3599)
    assert (cluster.status.message, cluster.holding) == ("gate slo is closed: it is raining", {"Reconciling"})

    assert (cluster.wait(1).holding, cluster.restarts) == ({"Stalled"}, [])


def test_a_gate_that_closes_during_a_turn_does_not_withdraw_it(cluster):
    cluster.read().until(lambda: cluster.slots).read("degraded").settle()

    assert (cluster.restarts, cluster.waits) == (["w1"], [("Gate", "")])


def test_a_person_who_takes_a_host_back_waits_for_no_gate_or_window(cluster):
    cluster.read().settle().read("degraded").apply(windows=[{"start": "12:00", "end": "13:00"}])
    cluster.request(abort=True).settle().request(rollback="w1").settle()

    assert (cluster.restarts, cluster["w1"].version) == (["w1", "w1"], OLD)


def test_a_gate_that_validation_refuses_is_never_read(cluster):
    secret = {"apiVersion": "v1", "kind": "Secret", "field": "data.key", "equals": "x"}
    cluster.apply(gates=[{"name": "a", "resource": secret}])

    assert gates_to_read(cluster.snapshot()) == []
