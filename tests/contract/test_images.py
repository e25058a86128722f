"""Which images a release names, how k0s takes in bundles of them, and how `k0s ctr` tells of them."""

import io
import json
import tarfile
from collections.abc import Callable

import pytest

from tests.contract.observe import DATA, K0S, RUN, await_status, switch
from tests.e2e import services
from tests.lab import images
from tests.lab.base import wait_for
from tests.lab.cluster import Lab
from tests.lab.runtime import has_containerd_2

PINNED = "io.cri-containerd.pinned=pinned"


@pytest.fixture(scope="module")
def lab(start_module_lab: Callable[..., Lab], new: str) -> Lab:
    return start_module_lab(single=True, version=new, system_pods=True, no_agent="all")


def ctr(lab: Lab, *words: str) -> dict[str, list[str]]:
    """The rows of the table that it prints, by their first word."""
    options = ("--address", f"{RUN}/containerd.sock", "--namespace", "k8s.io")
    lines = lab.on("c1", K0S, "ctr", *options, *words).stdout.splitlines()
    return {line.split()[0]: line.split()[1:] for line in lines}


def labels(lab: Lab, name: str) -> str:
    return ctr(lab, "images", "list").get(name, [""])[-1]


def move_in(lab: Lab, name: str, content: bytes) -> None:
    lab.on("c1", "curl", "-fso", f"{DATA}/{name}", lab.serve(name, content))
    lab.on("c1", "mv", f"{DATA}/{name}", f"{DATA}/images/{name}")


def test_a_bundle_is_imported_with_no_restart_and_despite_a_bad_one_and_is_pinned_while_it_stays(lab: Lab):
    name, content = "docker.io/lab/contract:1", images.archive("lab/contract:1")
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        digest = json.load(archive.extractfile("index.json"))["manifests"][0]["digest"]

    move_in(lab, "a-bad.tar", b"not an archive")
    move_in(lab, "good.tar", content)
    wait_for("the image to be pinned", lambda: PINNED in labels(lab, name), every=0.5)

    checked = ctr(lab, "images", "check")
    assert checked["REF"][:3] == ["TYPE", "DIGEST", "STATUS"]
    assert checked[name][1:3] == [digest, "complete"]

    lab.on("c1", "rm", f"{DATA}/images/good.tar")
    wait_for("the image to be unpinned", lambda: PINNED not in labels(lab, name), every=0.5)
    assert ctr(lab, "images", "check")[name][2] == "complete"
    assert PINNED in labels(lab, f"docker.io/{images.PAUSE}")


def listed(lab: Lab, version: str, spec: dict, *flags: str) -> list[str]:
    """What a release that is not installed lists for a config."""
    program = f"/var/tmp/k0s-{version}"
    lab.on(
        "c1",
        "sh",
        "-ec",
        f"[ -x {program} ] || curl -fso {program} $0; chmod +x {program}",
        lab.release(version)["url"],
    )
    config = json.dumps({"apiVersion": "k0s.k0sproject.io/v1beta1", "kind": "ClusterConfig", "spec": spec})
    nobody = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
    words = ("airgap", "list-images", "--config", "-", "--data-dir", "/nonexistent", *flags)
    return lab.on("c1", *nobody, program, *words, input=config).stdout.split()


def short(names: list[str]) -> list[str]:
    return [name.rpartition("/")[2].partition(":")[0] for name in names]


@pytest.fixture(params=["old", "new"])
def version(request, old: str, new: str) -> str:
    return old if request.param == "old" else new


def test_the_list_has_disabled_components_and_before_1_36_every_network_provider(lab: Lab, version: str):
    spec = {"network": {"provider": "custom", "kubeProxy": {"disabled": True}}}
    always = {"apiserver-network-proxy-agent", "coredns", "kube-proxy", "metrics-server", "pause"}
    providers = {"calico-cni", "calico-kube-controllers", "calico-node", "cni-node", "kube-router"}

    assert set(short(listed(lab, version, spec))) == (
        always if has_containerd_2(version) else always | providers
    )
    assert {"cni-node", "kube-router"} <= set(short(listed(lab, version, {})))
    assert always | providers | {"pushgateway-ttl"} <= set(short(listed(lab, version, spec, "--all")))


def test_the_list_follows_pins_and_a_repository_replaces_the_registry_of_each(lab: Lab, version: str):
    pins = {"kubeproxy": {"version": "v1.26.2"}, "coredns": {"image": "example.org/dns/core", "version": "9"}}

    pinned = listed(lab, version, {"images": pins})
    moved = listed(lab, version, {"images": {**pins, "repository": "mirror.example/k8s"}})

    assert {"quay.io/k0sproject/kube-proxy:v1.26.2", "example.org/dns/core:9"} <= set(pinned)
    assert moved == [f"mirror.example/k8s/{name.partition('/')[2]}" for name in pinned]


def test_for_root_a_running_controller_s_own_file_wins_over_the_one_that_is_given(lab: Lab, new: str):
    other = json.dumps({"spec": {"images": {"pause": {"image": "example.org/pause", "version": "1"}}}})

    own = lab.on("c1", K0S, "airgap", "list-images").stdout.split()

    assert lab.images(new)["pause"] in own
    assert lab.on("c1", K0S, "airgap", "list-images", "--config", "-", input=other).stdout.split() == own


def test_a_withheld_image_cannot_be_pulled_and_a_bundle_brings_it_and_the_bad_one_crashes(lab: Lab, new: str):
    bad = lab.images(new, "bad-kube-proxy")["kube-proxy"]
    lab.withhold(bad)

    def states() -> list[dict]:
        pods = services.system_pods(lab, "kube-proxy")
        return [s for pod in pods for s in pod["status"].get("containerStatuses", ()) if s["image"] == bad]

    switch(lab, "c1", new, "bad-kube-proxy")
    await_status(lab, "c1")
    wait_for("a failed pull", lambda: "not found" in str(states()), timeout=120, every=0.5)

    lab.on("c1", "curl", "-fso", f"{DATA}/release.tar", lab.bundle(new, "bad-kube-proxy")["url"])
    lab.on("c1", "mv", f"{DATA}/release.tar", f"{DATA}/images/")
    wait_for("a crash", lambda: any(each["restartCount"] for each in states()), timeout=120, every=0.5)
    assert bad != lab.images(new)["kube-proxy"]
