"""The binary to go back to, and the tidying that must spare it and the spares."""

import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from agent.api.errors import AgentError, BadInput
from agent.api.host import KeptStatus, Role, Source, Spare, Step
from agent.host.downloads.kept import (
    all_kept,
    kept_status,
    record_file,
    remember,
    reported_kept,
    stage_kept,
    tidy,
)
from agent.host.files import placement
from agent.k0s.install import Components
from tests.staging import VERSION, sha256
from tests.unit.host.kit import INSTALL

A, B, C = "v1.32.3+k0s.0", "v1.33.4+k0s.0", "v1.34.3+k0s.0"
ETCD = {A: "3.5.21", B: "3.5.27", C: "3.6.5", "v1.35.0+k0s.0": "3.6.5"}


class Box:
    """Its binaries hold nothing but their version, and could not be run."""

    def __init__(self, folder):
        self.binary = folder / "bin/k0s"
        self.binary.parent.mkdir()
        self.binary.write_text(A)
        self.install = replace(INSTALL, binary=str(self.binary), data_dir=str(folder / "data"))

    @property
    def running(self):
        return self.binary.read_text()

    @property
    def kept(self):
        return kept_status(self.install, self.running)

    def switch(self, version, staged=None, fails=False, good=""):
        kept = placement.keep_binary(self.binary, self.binary)
        old, new = (
            each and Components(each, etcd=ETCD.get(each, "3.5.27")) for each in (self.running, version)
        )
        remember(self.binary, kept, old, new, good)
        if version and not staged:
            staged = placement.staging_folder(self.binary) / "k0s-new"
            staged.write_text(version)
        if staged:
            placement.install_binary(self.binary, staged)
        if fails:
            placement.restore_binary(self.binary, kept)
        tidy(self.install, None, self.running)

    def held(self):
        return sorted(path.read_text() for path in placement.staging_folder(self.binary).glob("kept-*"))


@pytest.fixture
def box(tmp_path):
    return Box(tmp_path)


def test_only_the_newest_previous_binary_is_kept(box):
    assert box.kept is None
    box.switch(B)
    assert (box.kept, box.held()) == (KeptStatus(A), [A])
    box.switch(C)
    assert (box.kept, box.held()) == (KeptStatus(B), [B])


def test_the_last_good_binary_stays_through_any_number_of_switches_until_another_is_named(box):
    builds = [f"v1.32.3+k0s.{number}" for number in range(1, 6)]
    for version in builds[:4]:
        box.switch(version, good=A)
    assert (all_kept(box.install, box.running), box.held()) == (
        [KeptStatus(builds[2]), KeptStatus(A)],
        [A, builds[2]],
    )
    assert Path(stage_kept(box.binary, box.running, A).path).read_text() == A

    box.switch(builds[4], good=builds[3])
    assert box.held() == [builds[3]]


@pytest.mark.parametrize(
    ("target", "said"), [(C, "etcd has moved from 3.5 to 3.6"), ("v1.34.0+k0s.0", "one minor at a time")]
)
def test_a_controller_says_why_it_cannot_go_all_the_way_back(box, target, said):
    box.switch(B, good=A)
    box.switch(target, good=A)

    assert said in kept_status(replace(box.install, role=Role.CONTROLLER), target, A).danger


def test_it_outlasts_a_config_change_a_failed_switch_and_a_tidying_with_k0s_down(box):
    box.switch(B)
    box.switch(None)
    box.switch(C, fails=True)
    tidy(box.install, None, "")

    assert box.kept == KeptStatus(A)
    assert Path(stage_kept(box.binary, B).path).read_text() == A


def test_after_going_back_there_is_nothing_older_to_go_to(box):
    box.switch(B)
    box.switch(C)
    staged = stage_kept(box.binary, C, B, sha256(B.encode()).upper())
    assert (staged.components.etcd, staged.size) == (ETCD[B], len(B))
    box.switch(B, Path(staged.path), fails=True)
    assert box.kept == KeptStatus(B)

    box.switch(B, Path(stage_kept(box.binary, C).path))
    assert (box.running, box.kept) == (B, None)


def test_another_version_another_checksum_and_a_changed_file_are_faults(box):
    with pytest.raises(BadInput, match="has kept no older binary"):
        stage_kept(box.binary, A)
    box.switch(B)
    with pytest.raises(BadInput, match=r"is a downgrade, and this host has kept only v1\.32\.3"):
        stage_kept(box.binary, B, "v1.31.1+k0s.0")
    with pytest.raises(BadInput, match=f"{sha256(A.encode())}, but the Upgrade asks for {'f' * 64}"):
        stage_kept(box.binary, B, A, "f" * 64)
    Path(stage_kept(box.binary, B).path).write_text("changed")
    with pytest.raises(BadInput, match=f"was changed: .* {sha256(b'changed')}, not {sha256(A.encode())}"):
        stage_kept(box.binary, B)


def test_a_symlinks_target_is_copied_and_never_touched(box):
    target = box.binary.rename(box.binary.with_name("k0s-a"))
    box.binary.symlink_to("k0s-a")
    box.switch(B)

    staged = Path(stage_kept(box.binary, B).path)
    assert (staged.read_text(), staged.samefile(target), target.stat().st_nlink) == (A, False, 1)


@pytest.mark.parametrize(
    ("role", "spec", "running", "danger"),
    [
        (Role.CONTROLLER, "{}", C, "etcd has moved from 3.5 to 3.6"),
        (Role.CONTROLLER, "{}", "v1.34.9+k0s.0", "it is not known"),
        (Role.CONTROLLER, "[unreadable", C, "etcd has moved"),
        (Role.CONTROLLER, "{storage: {type: kine}}", C, ""),
        (Role.SINGLE, "{}", C, ""),
        (Role.WORKER, "{}", C, ""),
    ],
)
def test_going_back_is_a_danger_only_to_an_etcd_that_has_moved(box, tmp_path, role, spec, running, danger):
    (tmp_path / "k0s.yaml").write_text(f"spec: {spec}")
    box.install = replace(box.install, role=role, config_file=str(tmp_path / "k0s.yaml"))
    box.switch(B)
    assert box.kept == KeptStatus(A)
    box.switch(C)

    found = kept_status(box.install, running).danger
    assert found.startswith(danger) and bool(found) == bool(danger)


def test_the_binary_is_durable_before_the_record_that_names_it(box, disk_calls):
    kept = placement.keep_binary(box.binary, box.binary)
    disk_calls.clear()
    remember(box.binary, kept, Components(A), Components(B))

    assert disk_calls[:2] == [("rename", f"kept-{kept.sha256}"), ("fsync", ".k0s-agent")]
    assert disk_calls[2][0] == "fsync" and disk_calls[2][1].startswith(".kept.json")
    assert disk_calls[3:] == [("rename", "kept.json"), ("fsync", ".k0s-agent")]


def test_a_record_of_a_newer_format_is_not_used_and_its_files_stay(box):
    box.switch(B)
    record = record_file(box.binary)
    record.write_text(record.read_text().replace('"format":1', '"format":2'))
    tidy(box.install, None, B)

    assert (box.kept, box.held()) == (None, [A])


def test_a_record_of_a_newer_format_is_not_overwritten(box):
    box.switch(B)
    record, newer = record_file(box.binary), '{"format":2,"entries":"of another shape"}'
    record.write_text(newer)

    with pytest.raises(AgentError, match=r"kept.json has format 2.*Upgrade k0s-agent"):
        box.switch(C)
    assert (record.read_text(), box.running) == (newer, B)


def test_a_spare_outlasts_the_hop_before_it_and_then_needs_no_mirror(machine, mirror, k0s, tmp_path):
    install = replace(INSTALL, binary=str(machine.binary), data_dir=str(tmp_path / "data"))
    mirror.files["/sums"] = f"{sha256(k0s.data)} *k0s\n".encode()
    source = Source(machine.url, checksums_url=f"{mirror.url}/sums")
    hop = Step("1", "k0s", 7, B, Source("https://mirror.example/b", "b" * 64), (Spare(VERSION, source),))
    staged = machine.stage(checksums_url=source.checksums_url, run="k0s/7")
    folder = Path(staged.path).parent
    for name in (f"k0s-{'b' * 64}.partial", f"k0s-{'e' * 64}", f"k0s-{'e' * 64}.partial"):
        (folder / name).touch()
    mirror.requests.clear()

    tidy(install, replace(hop, run=8), A)
    assert len(os.listdir(folder)) == 5
    tidy(install, hop, A)
    assert {path.name[:10] for path in folder.glob("k0s-*")} == {"k0s-bbbbbb", f"k0s-{staged.sha256[:6]}"}
    tidy(install, hop, B)
    assert list(folder.glob("k0s-*")) == [Path(staged.path)]
    assert machine.stage(checksums_url=source.checksums_url, run="k0s/7") == staged
    assert mirror.requests == []

    tidy(install, None, B)
    assert not folder.exists()


@pytest.mark.parametrize("named", ["last good", "none", "running"])
def test_a_controller_goes_back_two_minors_in_two_steps_and_loses_no_binary_between_them(box, named):
    controller, newest = replace(box.install, role=Role.CONTROLLER), "v1.34.0+k0s.0"
    box.switch(B, good=A)
    box.switch(newest, good=A)
    assert reported_kept(controller, newest) == [KeptStatus(B), KeptStatus(A)]

    good = {"last good": A, "none": "", "running": newest}[named]
    box.switch(B, Path(stage_kept(box.binary, newest, B).path), good=good)
    assert reported_kept(controller, B) == [KeptStatus(A)]

    box.switch(A, Path(stage_kept(box.binary, B, A).path), good=A)
    assert box.running == A


def test_two_steps_back_do_not_hide_a_migration_of_etcd_in_either(box):
    controller, newest = replace(box.install, role=Role.CONTROLLER), "v1.35.0+k0s.0"
    box.switch(B)
    box.switch(C, good=B)
    box.switch(newest, good=B)

    between, last = reported_kept(controller, newest)
    assert (between.danger, "etcd has moved" in last.danger) == ("", True)
