"""Under dynamic config, a chart's version lands or the run says why it does not."""

import copy
import json

import pytest

from tests.e2e import charts, kit

CONFIG = ("clusterconfig", "-n", "kube-system", "k0s")


@pytest.fixture(scope="module")
def lab(start_module_lab):
    lab = start_module_lab(controllers=1, workers=0, dynamic_config=True)
    both = charts.helm(
        repositories=[charts.serve_repository(lab)], charts=[charts.chart(name, "1.0.0") for name in "ab"]
    )
    kit.eventually(
        lambda: lab.kubectl("patch", *CONFIG, "--type=merge", "-p", json.dumps(both)), "the ClusterConfig"
    )
    kit.eventually(lambda: _installed(lab) == {"a": "1.0.0", "b": "1.0.0"}, "the charts")
    return lab


def _installed(lab):
    return {
        each["spec"]["releaseName"]: each["status"]["version"]
        for each in kit.get(lab, "charts", "-A")["items"]
    }


def _declare(lab, manager, body, *flags):
    whole = {"apiVersion": "k0s.k0sproject.io/v1beta1", "kind": "ClusterConfig", **body}
    whole["metadata"] = {"name": "k0s", "namespace": "kube-system"}
    arguments = ("apply", "--server-side", f"--field-manager={manager}", *flags, "-f", "-")
    return lab.kubectl(*arguments, input=json.dumps(whole), check=False)


def _managed(lab):
    entries = kit.get(lab, *CONFIG, "--show-managed-fields")["metadata"]["managedFields"]
    return {entry["manager"]: entry["fieldsV1"] for entry in entries}


@pytest.mark.telling
def test_a_chart_is_raised_past_a_field_that_another_manager_holds(lab):
    template = {"spec": kit.get(lab, *CONFIG)["spec"]}
    assert _declare(lab, "platform", charts.helm(concurrencyLevel=3), "--force-conflicts").returncode == 0
    template["spec"]["extensions"]["helm"]["charts"][0]["version"] = "1.1.0"
    failure = _declare(lab, "control-plane-provider", template)
    assert failure.returncode == 1 and "concurrencyLevel" in failure.stderr
    before, process = kit.get(lab, *CONFIG)["spec"], kit.running(lab, "c1")
    file = lab.on("c1", "cat", "/etc/k0s/k0s.yaml").stdout

    kit.run(lab, {"config": charts.helm(charts=[{"name": "a", "version": "1.1.0"}])})

    assert _installed(lab) == {"a": "1.1.0", "b": "1.0.0"}
    expected = copy.deepcopy(before)
    expected["extensions"]["helm"]["charts"][0]["version"] = "1.1.0"
    assert kit.get(lab, *CONFIG)["spec"] == expected
    assert _managed(lab)["k0s-agent"]["f:spec"] == {"f:extensions": {"f:helm": {"f:charts": {}}}}
    assert (kit.running(lab, "c1"), lab.on("c1", "cat", "/etc/k0s/k0s.yaml").stdout) == (process, file)


@pytest.mark.telling
def test_a_real_conflict_names_the_field_and_its_manager(lab):
    _declare(lab, "platform", charts.helm(concurrencyLevel=3), "--force-conflicts")

    ended = kit.run(lab, {"config": charts.helm(concurrencyLevel=4)}, expect=1)

    assert "spec.extensions.helm.concurrencyLevel" in ended["message"] and "'platform'" in ended["message"]
    assert kit.get(lab, *CONFIG)["spec"]["extensions"]["helm"]["concurrencyLevel"] == 3


def test_a_change_that_k0s_rejects_never_reaches_the_cluster_config(lab):
    before = kit.get(lab, *CONFIG)["spec"]

    kit.start(lab, {"config": {"spec": {"network": {"kubeProxi": {"disabled": True}}}}})

    assert "kubeProxi" in kit.until_wait(lab, "CheckFailed")["reason"]
    assert kit.get(lab, *CONFIG)["spec"] == before


def test_a_chart_that_reports_an_error_keeps_the_run_from_completing(lab):
    change = charts.helm(charts=[{**charts.chart("c", "1.0.0"), "chartname": "/no/such/chart"}])

    kit.start(lab, {"config": change, "prepareTimeout": "5s"})

    found = kit.eventually(
        lambda: "reports an error" in (now := kit.status(lab))["message"] and now, "the error"
    )
    assert not kit.conditions(found)["Complete"]
    kit.eventually(lambda: kit.conditions(kit.status(lab))["Stalled"], "Stalled")
