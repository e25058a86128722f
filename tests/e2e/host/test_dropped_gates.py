"""A feature gate that works today, and that a release on the way has dropped."""

import pytest

from tests.e2e import kit
from tests.lab.base import ARCH

PROGRAMS = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet")


@pytest.fixture
def case(k0s_dir):
    """The releases from the first to the target, and a gate that only the first has."""
    if not k0s_dir:
        # The stand-in carries its programs from 1.36, so the refusal is that of the last step.
        return [kit.OLD, kit.NEW, "v1.35.4+k0s.0", "v1.36.3+k0s.2"], "PodDisruptionConditions"
    found = [next(k0s_dir.glob(f"k0s-v{minor}.*-{ARCH}"), None) for minor in ("1.35", "1.36")]
    if not all(found):
        pytest.skip("it needs real releases of 1.35 and 1.36")
    return [each.name.removeprefix("k0s-").removesuffix(f"-{ARCH}") for each in found], "HonorPVReclaimPolicy"


def test_it_holds_the_run_before_any_restart_until_spec_config_removes_it(start_lab, case):
    (first, *stops, target), gate = case
    config = {"spec": {"featureGates": [{"name": gate, "enabled": True}]}}
    lab = start_lab(workers=0, enable_worker=True, version=first, config=config)
    spec = kit.release_spec(lab, target)
    spec["binaries"] += [{**lab.release(each), "version": each} for each in stops]
    before = kit.running(lab, "c1")

    kit.start(lab, spec)

    def each_program_refuses():
        found = next(
            each for each in kit.host_status(lab, "c1")["step"]["checks"] if each["name"] == "arguments"
        )
        refusal = f"of {target} refuses spec.featureGates: unrecognized feature gate: {gate}"
        assert all(f"{program} {refusal}" in found["finding"] for program in PROGRAMS), found
        return found

    assert kit.eventually(each_program_refuses, "the check", 300)["result"] == "Fail"
    assert kit.host_status(lab, "c1")["phase"] == "Blocked"

    kit.start(lab, {**spec, "paused": True, "config": {"spec": {"featureGates": []}}})

    kit.until_host(lab, "c1", "Prepared", timeout=300)
    assert kit.running(lab, "c1") == before
