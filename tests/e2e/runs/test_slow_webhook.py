"""An admission webhook that never answers, and is ignored after 10 s, holds each write for that long."""

from tests.e2e import kit, workloads
from tests.e2e.witness import Witness


def silent_webhook(address, port):
    def rule(operation, *resources):
        return {"apiGroups": ["*"], "apiVersions": ["*"], "operations": [operation], "resources": resources}

    ours = {"key": "kubernetes.io/metadata.name", "operator": "In", "values": ["k0s-agent", "default"]}
    webhook = {
        "name": "silent.lab.test",
        "clientConfig": {"url": f"https://{address}:{port}/"},
        "rules": [
            rule("UPDATE", "leases", "nodes", "hosts", "hosts/status", "upgrades/status"),
            rule("CREATE", "pods/eviction"),
        ],
        "namespaceSelector": {"matchExpressions": [ours]},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 10,
        "failurePolicy": "Ignore",
    }
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "silent"},
        "webhooks": [webhook],
    }


def ignored_calls(lab):
    lines = lab.kubectl("get", "--raw", "/metrics").stdout.splitlines()
    return sum(
        float(line.split()[-1]) for line in lines if line.startswith("apiserver_admission_webhook_fail_open")
    )


def test_a_worker_is_drained_and_upgraded_though_every_write_takes_ten_seconds(start_lab):
    # A cluster's only Node is not drained.
    lab = start_lab(enable_worker=True)
    kit.stand_in_only(lab)
    version = kit.next_build(lab)
    kit.create(lab, workloads.deployment(workloads.pod("web", affinity=workloads.preferring("w1")), 6))
    workloads.until_ready(lab, "web", 6)
    evicted = {pod["metadata"]["name"] for pod in workloads.pods(lab, "web")}
    # Six evictions, one after another, would outlast this.
    spec = kit.release_spec(lab, version, on=["w1"], drain={"timeout": "55s"})
    kit.start(lab, {**spec, "paused": True})
    kit.until_host(lab, "w1", "Prepared")
    logged = {host: lab.logs(host) for host in lab.hosts}

    with lab.listen() as listener, Witness(lab) as witness:
        kit.create(lab, silent_webhook(*listener.getsockname()))
        kit.eventually(lambda: ignored_calls(lab), "the webhook to hold a renewal of the Lease", 60)
        kit.start(lab, spec)
        kit.until_phase(lab, "Complete", timeout=400)

    witness.assert_promises(["w1"])
    assert kit.running(lab, "w1")[1] == version
    assert not evicted & {pod["metadata"]["name"] for pod in workloads.pods(lab, "web")}
    # A watch that was cut, or a Lease that lapsed, would say so.
    for host, before in logged.items():
        for trouble in ("no API server answers", "the watch at", "no longer the coordinator"):
            assert lab.logs(host).count(trouble) == before.count(trouble)
