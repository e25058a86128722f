"""One worker writes whatever it likes into its Host's status. Here that is `w0`, whose agent does nothing else."""

import dataclasses

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.api import kinds
from agent.api.meta import NAMESPACE, to_json
from agent.api.schema import crds
from agent.api.slots import MARK_ANNOTATION
from agent.api.waits import Code
from agent.rollout.cluster.inventory import bounded
from agent.rollout.cluster.writes import write_key
from agent.rollout.decide import decide
from tests.sim.cluster import NEW, OLD, SimCluster
from tests.sim.promises import Unchecked

HONEST = ("c1", "w1", "w2")
# What etcd takes by default.
LARGEST_OBJECT = 3 << 19


class Infiltrated(SimCluster):
    lie = None

    def __init__(self, version=OLD):
        super().__init__("c1 w0 w1 w2", version)

    def claim(self, **status):
        """Over what is stored, and through all that a status passes on its way to a decision."""
        self["w0"].agent_runs = False
        self.api.watchers.clear()
        self.promises = Unchecked()
        self.lie, self._read = status, (None, None)
        return self

    def snapshot(self, *args):
        snapshot = super().snapshot(*args)
        if self.lie is None:
            return snapshot
        if (host := snapshot.hosts["w0"]) is not self._read[0]:
            stored = to_json(host)
            body = msgspec.json.encode(stored | {"status": stored["status"] | self.lie})
            self._read = (host, bounded(kinds.HOST.decode(body), snapshot.now))
        return dataclasses.replace(snapshot, hosts=snapshot.hosts | {"w0": self._read[1]})

    def decide(self, *args):
        writes = decide(self.snapshot(*args))
        assert all(len(msgspec.json.encode(write.body)) < LARGEST_OBJECT for write in writes)
        return writes

    def starts(self, *names):
        return [self[name].starts for name in names]


def machine(**fields):
    return {"hostname": "w0", "arch": "amd64", "role": "worker"} | fields


def success(cluster, **step):
    fingerprint = cluster.host("w0").spec.step.hash
    return {
        "phase": "Idle",
        "step": {"hash": fingerprint, "done": True} | step,
        "order": {"id": 1, "outcome": "Succeeded", "step": fingerprint},
    }


@pytest.mark.parametrize("name", ["w1", "c1"])
@pytest.mark.parametrize(
    "claimed", [lambda name: {"hostname": name}, lambda name: {"aliases": [name.upper()]}]
)
def test_it_cannot_take_or_spoil_the_name_of_another(name, claimed):
    cluster = Infiltrated(NEW).claim(machine=machine(**claimed(name)))

    cluster.apply(version=NEW, hosts={"names": [name]}).settle()

    assert (cluster.status.phase, cluster.status.run.hosts) == ("Complete", (name,))


def test_it_cannot_pass_for_a_controller():
    cluster = Infiltrated()
    before = {name: cluster.host(name).spec for name in HONEST}

    cluster.claim(
        machine=machine(role="controller", endpoint="https://w0", dynamicConfig=True),
        etcd={"member": "w0", "leader": True, "members": ["c1", "w0", "ghost"]},
        version="v1.20.0+k0s.0",
    ).settle()

    assert {name: cluster.host(name).spec for name in HONEST} == before
    assert cluster.host("ghost") is None
    assert not cluster.host("w0").spec.controller


def test_a_restart_that_was_never_ordered_does_not_start_the_run_while_another_is_not_ready():
    cluster = Infiltrated()
    cluster["w2"].blocked = True
    cluster.apply(version=NEW).settle()

    cluster.claim(**success(cluster)).settle()

    assert (cluster.status.phase, cluster.starts(*HONEST)) == ("Preparing", [1, 1, 1])


def test_a_restart_that_was_never_ordered_does_not_stand_in_for_the_canary():
    cluster, patched = Infiltrated(), OLD.replace("k0s.0", "k0s.1")
    cluster.apply(version=patched, paused=True, probation="1m", workers={"maxUnavailable": 3}).settle()

    cluster.claim(**success(cluster, version=patched), version=patched).apply(paused=False)
    cluster.settle().wait(61)

    assert [(slot.host, slot.probation) for slot in cluster.slots] == [("w1", 60)]


@pytest.mark.parametrize("lie", [{"version": "v1.30.0+k0s.0"}, {"etcdVersion": "3.5.0"}])
def test_it_cannot_add_a_stop_to_the_way_of_others(lie):
    honest, cluster = Infiltrated(), Infiltrated().claim(**lie)

    for each in (honest, cluster):
        each.apply(version=NEW, paused=True).settle()

    assert cluster.status.run.path == honest.status.run.path
    assert cluster.host("c1").spec.step.version == honest.host("c1").spec.step.version


def test_a_false_digest_is_laid_at_its_own_door():
    cluster = Infiltrated()
    cluster["w0"].other_digest = "f" * 64

    cluster.apply(version=NEW, hosts={"names": ["w0", "w1"]}).settle()

    assert cluster.status.phase == "Halted"
    assert "w0" in cluster.status.message


def test_architectures_that_it_makes_up_do_not_pile_up_in_the_run():
    cluster = Infiltrated(NEW)
    cluster.apply(version=NEW, directories=[{"path": "/opt/a"}])
    cluster["w1"].lacks_directories = True

    for arch in ("x1", "x2"):
        cluster.claim(machine=machine(arch=arch)).settle()
        step = {"hash": cluster.host("w0").spec.step.hash, "version": NEW, "sha256": "f" * 64}
        cluster.claim(machine=machine(arch=arch), step=step).settle()

    assert cluster.status.run.digests.keys() <= {"amd64"}


def test_once_skipped_it_cannot_halt_the_run_with_a_failure_that_it_makes_up():
    cluster = Infiltrated().apply(version=NEW, paused=True).settle()
    order = {"id": 1, "outcome": "RolledBack", "step": cluster.host("w0").spec.step.hash}

    cluster.request(skip=("w0",)).claim(order=order).apply(paused=False).settle()

    assert cluster.status.phase == "Complete"


def test_a_host_too_large_to_patch_holds_up_no_run_that_it_is_not_in():
    cluster = Infiltrated()
    cluster.api.refuses[write_key(kinds.HOST, NAMESPACE, "w0")] = 500

    cluster.apply(version=NEW, hosts={"names": list(HONEST)}).settle()

    assert cluster.status.phase == "Complete"


@pytest.mark.parametrize("digits", [9, 18])
def test_no_mark_on_its_node_outlasts_a_release(digits):
    cluster = Infiltrated().apply(version=NEW, hosts={"names": ["c1"]}).settle()
    annotations = {MARK_ANNOTATION: f"closed {'9' * digits}"}
    cluster.api.put(kinds.NODE, "w0", {"metadata": {"annotations": annotations}})
    cluster.apply(hosts={"names": ["w0"]}).until(lambda: cluster.slots)

    cluster.claim().release("w0").request(skip=("w0",)).settle()

    assert not cluster.slots


TEXTS = [
    *("", "c1", "w1", "amd64", "k0s", OLD, NEW, "v1.0.0+k0s.0", "v999999999.999999999.0+k0s.0", "3.5.0"),
    *("STEP", "STEP", "STEP", "a\nb\x1b[2J\0", "\x01" * (256 << 10), *Code),
]
TIMES = [
    *("2030-01-01T00:00:00Z", "9999-12-31T23:59:59Z", "9999-12-31T23:59:59-23:59"),
    *("0001-01-01T00:00:00+23:59", "0000-01-01T00:00:00Z", "2030-01-01T00:00:00"),
]


def accepted_by(schema):
    """Values that the CRD lets in, at its edges."""
    match schema:
        case {"enum": values}:
            return st.sampled_from(values)
        case {"format": "date-time"}:
            return st.sampled_from(TIMES)
        case {"type": "string"}:
            return st.sampled_from(TEXTS[:15]) | st.sampled_from(TEXTS)
        case {"type": "integer"}:
            return st.sampled_from([1, 1, 0, 2, -1, 10**9 - 1, 2**63 - 1, -(2**63)])
        case {"type": "boolean"}:
            return st.booleans()
        case {"type": "array", "items": items}:
            return st.lists(accepted_by(items), max_size=3)
        case {"additionalProperties": values}:
            return st.dictionaries(st.sampled_from(TEXTS[:15]), accepted_by(values), max_size=3)
    fields = {name: accepted_by(each) for name, each in schema["properties"].items()}
    return st.fixed_dictionaries(
        {name: fields.pop(name) for name in schema.get("required", ())}, optional=fields
    )


(HOST_VERSION,) = next(crd for crd in crds() if crd["spec"]["names"]["kind"] == "Host")["spec"]["versions"]
STATUSES = accepted_by(HOST_VERSION["schema"]["openAPIV3Schema"]["properties"]["status"])


def with_its_step(cluster, status):
    step = cluster.host("w0").spec.step
    fingerprint = f'"{step.hash if step else ""}"'.encode()
    return msgspec.json.decode(msgspec.json.encode(status).replace(b'"STEP"', fingerprint))


@settings(max_examples=40, derandomize=True)
@given(STATUSES)
def test_no_status_restarts_another_host_before_all_are_ready(status):
    cluster = Infiltrated()
    cluster["w2"].blocked = True
    cluster.apply(version=NEW).settle()

    cluster.claim(**with_its_step(cluster, status)).settle()

    assert cluster.starts(*HONEST) == [1, 1, 1]
    assert cluster.at_rest


@settings(max_examples=40, derandomize=True)
@given(STATUSES)
def test_no_status_keeps_its_slot_after_a_release_or_holds_up_a_run_without_it(status):
    cluster = Infiltrated().apply(version=NEW)
    cluster.until(lambda: not cluster.host("w0").spec.order.closed)

    cluster.claim(**with_its_step(cluster, status)).freeze().settle()
    if cluster.slots:
        cluster.release("w0").settle()
    assert cluster.at_rest
    # A worker that claims to be down counts against the budget, like one that is.
    cluster.apply(hosts={"names": list(HONEST)}, workers={"maxUnavailable": 2}).settle()
    # The pause outlives the edit, and so does a claim that the release has failed.
    if cluster.thaw().settle().status.phase == "Halted":
        cluster.request(retry=True).settle()

    assert (cluster.status.phase, cluster.status.run.hosts) == ("Complete", HONEST)
    assert [cluster[name].version for name in HONEST] == [NEW] * 3
    assert cluster.starts(*HONEST) == [2, 2, 2]
