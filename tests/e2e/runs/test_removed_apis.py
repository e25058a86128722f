"""A write to an API that the target removes holds the run, whichever API server took it."""

import json

from tests.e2e import kit

FROM, TO = "v1.31.5+k0s.0", "v1.32.3+k0s.0"
OLD_API = "flowcontrol.apiserver.k8s.io/v1beta3"
FLOW_SCHEMA = {
    "apiVersion": OLD_API,
    "kind": "FlowSchema",
    "metadata": {"name": "legacy"},
    "spec": {"priorityLevelConfiguration": {"name": "catch-all"}},
}


def kubectl_on(lab, host, *words, **options):
    """Against that controller's own API server."""
    return lab.on(host, "k0s", "kubectl", *words, **options)


def forecast(lab, spec):
    words = ("apply", "-f", "-", "--dry-run", "-o", "json")
    done = lab.agentctl(*words, input=json.dumps(kit.manifest(spec)), check=False)
    return done.returncode, json.loads(done.stdout)


def test_a_write_to_a_removed_api_holds_a_run_from_git_until_it_is_waived(start_lab):
    lab = start_lab(controllers=2, workers=1, version=FROM)
    kit.stand_in_only(lab)
    spec, before = kit.release_spec(lab, TO), {host: kit.running(lab, host) for host in lab.hosts}
    other = "c2" if kit.eventually(lambda: kit.coordinator(lab), "a coordinator") == "c1" else "c1"

    # Neither a read nor what Kubernetes and k0s do by themselves is in the way.
    kubectl_on(lab, other, "get", "--raw", f"/apis/{OLD_API}/prioritylevelconfigurations")
    kit.eventually(lambda: forecast(lab, spec)[0] == 0, "a clean forecast", 60)

    kubectl_on(lab, other, "apply", "-f", "-", input=json.dumps(FLOW_SCHEMA))
    status, found = forecast(lab, spec)
    assert (status, [each["code"] for each in found["blockers"]]) == (1, ["RemovedApi"])

    kit.create(lab, kit.manifest(spec))
    wait = kit.until_wait(lab, "RemovedApi")
    assert f"flowschemas of {OLD_API}" in wait["reason"] and '"1.32"' in wait["remedy"]
    for host in lab.hosts:
        kit.until_host(lab, host, "Prepared")
    kit.create(lab, kit.manifest(spec | {"allowRemovedApis": "1.31"}))
    kit.throughout(lambda: not kit.slots(lab), "no host has a slot", 10)
    assert {host: kit.running(lab, host) for host in lab.hosts} == before

    kit.create(lab, kit.manifest(spec | {"allowRemovedApis": "1.32"}))
    ended = kit.until_phase(lab, "Complete")
    assert set(kit.versions(lab).values()) == {TO}
    assert any(f"has read prioritylevelconfigurations of {OLD_API}" in each for each in ended["warnings"])
