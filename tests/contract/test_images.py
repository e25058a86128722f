"""How k0s takes in image bundles, and how `k0s ctr` tells of them."""

import io
import json
import tarfile
from collections.abc import Callable

import pytest

from tests.contract.observe import DATA, K0S, RUN
from tests.lab import images
from tests.lab.base import wait_for
from tests.lab.cluster import Lab

PINNED = "io.cri-containerd.pinned=pinned"


@pytest.fixture(scope="module")
def lab(start_module_lab: Callable[..., Lab]) -> Lab:
    return start_module_lab(single=True, version="v1.33.4+k0s.0", no_agent="all")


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
