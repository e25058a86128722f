"""What becomes of containerd's drop-ins on either side of 1.36. The lab's own holds the only way to its registry.

The tests share one worker and run in order.
"""

import itertools
import json
from collections.abc import Callable

import pytest

from tests.contract.observe import (
    K0S,
    await_object,
    await_status,
    pids,
    read,
    service,
    switch,
)
from tests.lab import runtime
from tests.lab.base import wait_for
from tests.lab.cluster import Lab
from tests.lab.runtime import has_containerd_2

_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def lab(start_module_lab: Callable[..., Lab], old: str, new: str) -> Lab:
    if has_containerd_2(old) or not has_containerd_2(new):
        pytest.skip("it needs releases of 1.35 and 1.36")
    return start_module_lab(version=old, no_agent="all")


def starts_a_pod(lab: Lab) -> bool:
    """Of an image that the host has yet to pull. It waits until the pod runs, or the kubelet warns."""
    name = f"pulled-{next(_NUMBERS)}"
    lab.add_image(f"registry.example/{name}:1", "pause")
    placed = json.dumps({"spec": {"nodeName": "w1"}})
    lab.kubectl("run", name, f"--image=registry.example/{name}:1", f"--overrides={placed}")

    def outcome() -> str:
        if await_object(lab, "pod", name)["status"]["phase"] == "Running":
            return "runs"
        events = await_object(lab, "events", f"--field-selector=involvedObject.name={name}")["items"]
        failures = {"Failed", "FailedCreatePodSandBox", "NetworkNotReady"}
        return "fails" * any(event["reason"] in failures for event in events)

    return wait_for(f"pod {name}", outcome, timeout=120, every=0.5) == "runs"


def edit(lab: Lab, text: str) -> None:
    """Rewrite the drop-in under a running k0s, and wait until it has restarted containerd."""
    before = wait_for("containerd", lambda: pids(lab, "w1", "containerd"))
    lab.on("w1", "tee", runtime.DROP_IN, input=text)
    wait_for("another containerd", lambda: pids(lab, "w1", "containerd") - before)


def rejected(lab: Lab) -> list[str]:
    probes = json.loads(lab.on("w1", K0S, "sysinfo", "-o", "json", check=False).stdout)
    own = [probe for probe in probes if probe["path"][0] == "containerd:configSnippets"]
    return [probe["prop"] for probe in own if probe["category"] == "rejected"]


def test_hosts_come_with_the_version_2_file_in_use_and_the_version_3_file_supplied(lab: Lab):
    assert read(lab, "w1", runtime.DROP_IN).startswith("version = 2\n")
    assert read(lab, "w1", runtime.SUPPLIED).startswith("version = 3\n")
    assert read(lab, "w1", "/etc/k0s/containerd.toml").startswith("# k0s_managed=true\n")
    assert starts_a_pod(lab)


def test_before_1_36_an_edit_is_loaded_at_once_and_version_3_tables_are_dropped(lab: Lab):
    k0s = await_status(lab, "w1")["Pid"]

    edit(lab, runtime.VERSION_3)

    assert not starts_a_pod(lab)
    assert (await_status(lab, "w1")["Pid"], rejected(lab)) == (k0s, [])
    edit(lab, runtime.VERSION_2)


def test_from_1_36_containerd_imports_the_folder_and_version_3_tables_count(lab: Lab, new: str):
    switch(lab, "c1", new)
    await_status(lab, "c1")
    switch(lab, "w1", new)
    await_status(lab, "w1")

    assert "/etc/k0s/containerd.d/*.toml" in read(lab, "w1", "/etc/k0s/containerd.toml")
    assert rejected(lab) == []
    assert starts_a_pod(lab)


def test_from_1_36_only_the_pre_flight_check_refuses_a_version_2_file(lab: Lab):
    service(lab, "w1", "stop")
    lab.on("w1", "tee", runtime.DROP_IN, input=runtime.VERSION_2)

    assert rejected(lab) == [runtime.DROP_IN]
    checked = lab.on("w1", K0S, "worker", check=False, timeout=60)
    assert checked.returncode == 1
    assert "pre-flight checks failed" in checked.stderr

    # The lab's service ignores those checks.
    service(lab, "w1", "start")
    await_status(lab, "w1")
    assert starts_a_pod(lab)
