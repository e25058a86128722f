"""A run leaves the hosts alone while a newer agent's field, kured or system-upgrade-controller is in the way."""

import json

import pytest

from agent.rollout.cluster.neighbours import KURED_LOCK
from tests.e2e import kit, workloads

CRD = "upgrades.k0s-agent.dev"


@pytest.fixture(scope="module")
def lab(start_module_lab):
    return start_module_lab(workers=1)


def assert_waits_then_completes(lab, spec, said, clear_the_way):
    before = kit.running(lab, "w1")
    kit.create(lab, kit.manifest(spec))

    kit.eventually(lambda: said in kit.status(lab)["message"], said)
    kit.throughout(lambda: not kit.slots(lab), "no host has a slot", 5)
    assert kit.running(lab, "w1") == before

    clear_the_way()
    kit.until_phase(lab, "Complete")
    assert kit.running(lab, "w1")[1] == spec["version"]


def test_a_forecast_sees_kureds_lock(lab):
    def forecast():
        words = ("apply", "-f", "-", "--dry-run", "-o", "json")
        done = lab.agentctl(*words, input=json.dumps(kit.manifest(spec)), check=False)
        return done.returncode, [each["code"] for each in json.loads(done.stdout)["blockers"]]

    spec = kit.release_spec(lab, kit.next_build(lab), on=["w1"])
    kit.create(
        lab, workloads.daemon_set(workloads.pod("kured", nodeSelector={"example.com/nowhere": "true"}))
    )
    kit.eventually(lambda: forecast() == (0, []), "a clean forecast beside an idle kured", 60)

    lab.kubectl("annotate", "daemonset", "kured", f'{KURED_LOCK}={{"nodeID": "w1"}}')

    assert forecast() == (1, ["Kured"])
    lab.kubectl("delete", "daemonset", "kured")


def test_no_turn_begins_while_system_upgrade_controller_applies_a_plan(lab):
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    names = {"kind": "Plan", "plural": "plans"}
    crd = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "plans.upgrade.cattle.io"},
        "spec": {"group": "upgrade.cattle.io", "scope": "Namespaced", "names": names, "versions": [version]},
    }
    plan = {"apiVersion": "upgrade.cattle.io/v1", "kind": "Plan", "metadata": {"name": "os"}}
    kit.create(lab, crd)
    kit.eventually(lambda: not kit.create(lab, plan | {"status": {"applying": ["c1"]}}), "the kind")
    spec = kit.release_spec(lab, kit.next_build(lab), on=["w1"])

    assert_waits_then_completes(lab, spec, "Plan default/os to c1", lambda: kit.create(lab, plan))


def test_an_upgrade_with_a_field_of_a_newer_agent_is_not_acted_on(lab):
    drain = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/drain/properties"
    newer = [
        {"op": "add", "path": f"{drain}/approval", "value": {"type": "string"}},
        {"op": "add", "path": "/metadata/annotations/k0s-agent.dev~1agent-version", "value": "99.0.0"},
    ]
    lab.kubectl("patch", "crd", CRD, "--type=json", "-p", json.dumps(newer))
    known = kit.release_spec(lab, kit.next_build(lab), on=["w1"])
    spec = known | {"drain": {"approval": "Manual"}}
    words = ("apply", "--dry-run=server", "-f", "-")
    kit.eventually(lambda: lab.kubectl(*words, input=json.dumps(kit.manifest(spec))), "the new schema")

    assert_waits_then_completes(
        lab, spec, "does not know spec.drain.approval", lambda: kit.create(lab, kit.manifest(known))
    )
