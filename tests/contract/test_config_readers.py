"""Which process reads a field of the config, and when. `agent/k0s/readers.py` relies on this."""

import json
from collections.abc import Callable

from ruamel.yaml import YAML

from tests.contract.observe import DATA, await_object, await_status, minor, pids, read, service
from tests.lab.base import wait_for
from tests.lab.cluster import Lab

GATE = "ContextualLogging"
PAUSE = {"image": "example.org/pause", "version": "1"}
K0S_YAML = "/etc/k0s/k0s.yaml"


def arguments(lab: Lab, host: str, program: str) -> str:
    (pid,) = wait_for(f"{program} on {host}", lambda: pids(lab, host, program), 300, every=1)
    return read(lab, host, f"/proc/{pid}/cmdline")


def restart(lab: Lab, host: str) -> None:
    service(lab, host, "restart")
    await_status(lab, host)


def loaded(lab: Lab) -> dict:
    return YAML(typ="safe").load(read(lab, "w1", f"{DATA}/worker-profile.yaml"))["data"]


def gates(data: dict) -> dict:
    return json.loads(data["kubeletConfiguration"]).get("featureGates", {})


def test_with_dynamic_config_workers_and_api_servers_read_their_fields_only_at_start(
    start_module_lab: Callable[..., Lab], new: str
):
    with start_module_lab(version=new, dynamic_config=True, no_agent="all") as lab:
        listed = [
            {"name": GATE, "enabled": False},
            {"name": "LoggingBetaOptions", "enabled": True, "components": ["kube-scheduler"]},
        ]
        change = {"spec": {"featureGates": listed, "images": {"pause": PAUSE}}}
        before = loaded(lab)

        lab.kubectl(
            "patch", "-nkube-system", "clusterconfig", "k0s", "--type=merge", "-p", json.dumps(change)
        )

        def served() -> dict:
            return await_object(lab, "-nkube-system", "cm", f"worker-config-default-{minor(new)}")["data"]

        wait_for("the new ConfigMap", lambda: json.loads(served()["pauseImage"]) == PAUSE, every=1)
        # The gates are added to those of the worker profile.
        assert gates(served()) == gates(before) | {GATE: False}
        assert loaded(lab) == before

        restart(lab, "w1")
        arguments(lab, "w1", "kubelet")
        assert loaded(lab) == served()

        restart(lab, "c1")
        assert GATE not in arguments(lab, "c1", "kube-apiserver")

        file = YAML(typ="safe").load(read(lab, "c1", K0S_YAML))
        file["spec"]["featureGates"] = listed
        lab.on("c1", "tee", K0S_YAML, input=json.dumps(file))
        restart(lab, "c1")
        assert f"{GATE}=false" in arguments(lab, "c1", "kube-apiserver")
