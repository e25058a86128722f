"""Image bundles, with a script for `k0s ctr`. The lab's tests have the real containerd."""

import errno
import gzip
import io
import json
import os
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from agent.api.errors import AgentError, BadInput
from agent.api.host import Source
from agent.host.downloads import bundles
from agent.host.downloads.bundles import images_in
from agent.host.downloads.kept import tidy
from agent.host.downloads.names import Placed, obsolete, placed_in, places_for
from agent.k0s.settings import this_arch
from agent.runtime.config import Config
from tests.staging import sha256
from tests.unit.host.kit import INSTALL

NAME, ARCH = "quay.io/k0sproject/pause:3.10", this_arch()
OLD, NEW = "v1.33.4+k0s.0", "v1.34.3+k0s.0"


def tar(files):
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as written:
        for name, content in files.items():
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            written.addfile(entry, io.BytesIO(data))
    return output.getvalue()


def oci(arch=ARCH, without="", **more):
    """As k0s's own are: the image lists two platforms, of which one is there."""
    files = {
        "oci-layout": {},
        "./index.json": {
            "manifests": [{"digest": "sha256:i", "annotations": {"io.containerd.image.name": NAME}}]
        },
        "blobs/sha256/i": {"manifests": [{"digest": "sha256:absent"}, {"digest": "sha256:m"}]},
        "blobs/sha256/m": {"config": {"digest": "sha256:c"}, "layers": [{"digest": "sha256:l"}]},
        "blobs/sha256/c": {"architecture": arch},
        "blobs/sha256/l": b"layer",
        **more,
    }
    return tar({name: content for name, content in files.items() if name != without})


def listed(folder, data):
    (folder / "archive").write_bytes(data)
    return images_in(folder / "archive", "it", ARCH)


def test_images_are_named_as_containerd_names_them(tmp_path):
    tags = ["busybox:1", "lab/a:1", "localhost/a:1", "reg:5000/a:1", "docker.io/a:1"]
    saved = tar({"manifest.json": [{"Config": "c", "RepoTags": tags, "Layers": ["l"]}], "c": {}, "l": b""})

    assert listed(tmp_path, oci()) == {NAME: "sha256:i"}
    assert list(listed(tmp_path, saved)) == [
        "docker.io/library/busybox:1",
        "docker.io/lab/a:1",
        "localhost/a:1",
        "reg:5000/a:1",
        "docker.io/library/a:1",
    ]


def huge_header():
    entry = tarfile.TarInfo("header")
    entry.type, entry.size = tarfile.XHDTYPE, 1 << 32
    return entry.tobuf(tarfile.GNU_FORMAT)


many = [{"digest": "sha256:i", "annotations": {"io.containerd.image.name": str(n)}} for n in range(1001)]
UNFIT = {
    "compressed": (gzip.compress(oci()), "uncompressed tar"),
    "truncated": (oci()[:1600], "not a whole"),
    "no images": (tar({"a": b""}), "not an image archive"),
    "no index": (oci(without="./index.json"), "has no index.json"),
    "no names": (oci(**{"index.json": {"manifests": [{"digest": "sha256:i"}]}}), "names no image"),
    "malformed": (oci(**{"index.json": {"manifests": 1}}), "malformed index.json"),
    "deep JSON": (oci(**{"index.json": b'{"a":' + b"[" * 100_000}), "malformed index.json"),
    "large index": (oci(**{"index.json": bytes((4 << 20) + 1)}), "larger than 4 MiB"),
    "large header": (huge_header(), "larger than 4 MiB"),
    "many images": (oci(**{"index.json": {"manifests": many}}), "more than 1000 images"),
    "loop": (oci(**{"blobs/sha256/i": {"manifests": [{"digest": "sha256:i"}]}}), "more than 4 deep"),
    "foreign": (oci("s390x"), f"does not hold all of {NAME} for this host's architecture"),
    "no layer": (oci(without="blobs/sha256/l"), "does not hold all"),
}


@pytest.mark.parametrize(("data", "words"), UNFIT.values(), ids=UNFIT)
def test_an_unfit_archive_is_refused(tmp_path, data, words):
    with pytest.raises(BadInput, match=words):
        listed(tmp_path, data)


def test_an_archive_has_a_limit_on_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(bundles, "MOST_FILES", 5)
    with pytest.raises(BadInput, match="more than 5 files"):
        listed(tmp_path, oci())


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.dictionaries(st.integers(0, 6143), st.integers(0, 255), max_size=4), st.integers(0, 10240))
def test_a_damaged_archive_is_read_or_refused(tmp_path_factory, changes, cut):
    data = bytes(changes.get(at, byte) for at, byte in enumerate(oci()))[: len(oci()) - cut]
    try:
        assert listed(tmp_path_factory.getbasetemp(), data)
    except BadInput as error:
        assert error.cause.startswith("it ") and error.remedy


class Node:
    def __init__(self, folder, mirror):
        self.folder, self.mirror, self.images = folder, mirror, folder / "data/images"
        self.images.mkdir(parents=True)
        self.install = replace(INSTALL, binary=str(folder / "bin/k0s"), data_dir=str(folder / "data"))
        self.k0s = folder / "k0s"
        self.k0s.write_text(f'#!/bin/sh\ncd {folder}\necho "$6 $7 $(ls data/images)" >>calls\ncat table\n')
        self.k0s.chmod(0o755)
        self.holds()

    def holds(self, *rows):
        (self.folder / "table").write_text("\n".join(["REF TYPE DIGEST STATUS SIZE UNPACKED", *rows]))

    def fetch(self, data, **config):
        self.mirror.files["/bundle"] = data
        source = Source(f"{self.mirror.url}/bundle", sha256(data))
        return bundles.fetch_bundle(source, self.install, Config(**config), lambda *_: None, "k0s/1")

    def load(self, bundle, version=NEW, running=OLD):
        return bundles.import_bundles([bundle], version, self.install, self.k0s, running)

    def files(self):
        return sorted(str(path.relative_to(self.images.parent)) for path in self.images.parent.glob("*/*"))


@pytest.fixture
def node(tmp_path, mirror, monkeypatch):
    monkeypatch.setattr(bundles, "IMPORT_TIMEOUT", 0)
    return Node(tmp_path, mirror)


WHOLE = f"{NAME} index sha256:i complete (2/2) 1 KiB/1 KiB false"


def test_a_bundle_resumes_outside_the_images_folder_and_moves_in_whole_and_synced(node, mirror, disk_calls):
    digest, mirror.cut_at = sha256(oci()), 1000
    with pytest.raises(AgentError, match="cannot download"):
        node.fetch(oci())
    assert node.files() == [f".k0s-agent/bundle-{digest}.partial"]
    disk_calls.clear()

    node.holds(WHOLE)
    assert node.load(node.fetch(oci()))

    placed = f"k0s-agent-000001-{NEW}-{digest}.tar"
    assert node.files() == [f"images/{placed}"]
    assert disk_calls == [
        ("fsync", f"bundle-{digest}.partial"),
        ("rename", f"bundle-{digest}"),
        ("fsync", ".k0s-agent"),
        ("rename", placed),
        ("fsync", "images"),
    ]
    assert node.load(node.fetch(oci()), "")
    assert (node.files(), mirror.requests[1:]) == ([f"images/{placed}"], [("/bundle", "bytes=1000-")])


@pytest.mark.parametrize(
    "row", ["", WHOLE.replace("sha256:i", "sha256:old"), WHOLE.replace("complete", "incomplete")]
)
def test_an_image_counts_only_when_whole_and_of_its_digest_and_a_retry_prods_k0s(node, row):
    bundle = node.fetch(oci())
    node.holds(row)
    with pytest.raises(AgentError, match=f"containerd still lacks {NAME}"):
        node.load(bundle)
    (placed,) = node.images.iterdir()
    os.utime(placed, (1, 1))
    with pytest.raises(AgentError, match="still lacks"):
        node.load(bundle)
    assert placed.stat().st_mtime > 1


@pytest.mark.parametrize(("running", "imports"), [("v1.29.4+k0s.0", True), ("v1.29.5+k0s.0", False)])
def test_for_a_k0s_that_does_not_watch_the_agent_imports_before_it_places(node, running, imports):
    with pytest.raises(AgentError, match="still lacks"):
        node.load(node.fetch(oci()), running=running)

    assert ("images import " in (node.folder / "calls").read_text().splitlines()) == imports


def test_an_images_folder_on_another_mount_gets_a_whole_copy(node, monkeypatch):
    def cross_device(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    bundle = node.fetch(oci())
    node.holds(WHOLE)
    monkeypatch.setattr(os, "replace", cross_device)
    node.load(bundle)

    assert [path.read_bytes() for path in node.images.iterdir()] == [oci()]
    assert not Path(bundle.path).exists()


def test_a_refused_bundle_leaves_nothing(node, mirror):
    with pytest.raises(BadInput, match="does not hold all"):
        node.fetch(oci("s390x"))
    mirror.requests.clear()
    with pytest.raises(BadInput, match="not among this host's allowed URLs"):
        node.fetch(oci(), allowed_urls=(f"{mirror.url}/other/",))
    node.install = replace(node.install, args=("worker", "--cri-socket=remote:unix:///run/crio.sock"))
    with pytest.raises(BadInput, match="has its own container runtime"):
        node.fetch(oci())

    assert (node.files(), mirror.requests) == ([], [])


def test_a_bundle_needs_room_for_containerds_copy_too(node, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=(16 << 20) + 2 * len(oci()) - 1))
    with pytest.raises(AgentError, match="of disk in"):
        node.fetch(oci())


@pytest.mark.parametrize(
    ("wanted", "generations"), [("bc", [2, 2]), ("b", [2]), ("bcd", [2, 2, 2]), ("ab", [3, 3]), ("d", [3])]
)
def test_a_new_set_of_bundles_is_a_new_generation(wanted, generations):
    placed = [Placed(1, "", "a"), Placed(2, "", "b"), Placed(2, "", "c")]
    assert [each.generation for each in places_for(wanted, "", placed).values()] == generations


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sets(st.sampled_from("abcde"), min_size=1), max_size=6))
def test_placing_can_be_cut_after_any_file_and_goes_on_the_same(steps):
    placed = {}
    for wanted in steps:
        places = places_for(wanted, NEW, placed.values())
        for digest, place in places.items():
            placed[digest] = place
            assert places_for(wanted, NEW, placed.values()) == places


@pytest.mark.parametrize(
    ("brought_by", "versions", "gone"),
    [
        (["", "", ""], [NEW], []),
        ([OLD, NEW], [NEW], []),
        ([OLD, NEW, "", "", ""], [NEW, OLD], []),
        ([OLD, NEW, "", ""], [NEW, ""], [1]),
        ([OLD, "v1.34.1+k0s.0", "v1.34.2+k0s.0", NEW], ["v1.33.9+k0s.0"], [2]),
    ],
)
def test_an_applications_bundles_stay_and_so_do_those_of_the_running_and_the_kept_k0s(
    brought_by, versions, gone
):
    placed = [Placed(at, version, "a") for at, version in enumerate(brought_by, 1)]
    assert [each.generation for each in obsolete(placed, versions)] == gone


def test_tidying_removes_only_our_own_old_bundles_and_only_while_k0s_runs(node):
    ours = [Placed(number, OLD, str(number) * 64) for number in (1, 2, 3)]
    for name in ("k0s-agent-theirs.tar", "bundle", *(each.name for each in ours)):
        (node.images / name).touch()
    node.fetch(oci())

    tidy(node.install, None, "")
    assert placed_in(node.images) == ours
    tidy(node.install, None, NEW)
    assert (placed_in(node.images), len(node.files())) == (ours[1:], 4)
