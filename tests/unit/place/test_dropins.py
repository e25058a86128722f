"""containerd's drop-ins, on their way to version 3 and back."""

import itertools
import os
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from agent.api.errors import AgentError
from agent.api.host import Role
from agent.host.files import dropins
from agent.runtime import paths
from tests.unit.host.kit import INSTALL

OLD, NEW = "v1.35.4+k0s.0", "v1.36.3+k0s.2"
V2, V3 = "version = 2\r\n", "version = 3\n"


def make_host(root, monkeypatch):
    for name, folder in (("DROP_INS_DIR", "containerd.d"), ("REPLACEMENTS_DIR", "v3.d")):
        (root / folder).mkdir(parents=True)
        monkeypatch.setattr(paths, name, root / folder)
    host = SimpleNamespace(file=root / "containerd.d/gpu.toml", supplied=root / "v3.d/gpu.toml")
    host.file.write_text(V2)
    host.file.chmod(0o640)
    host.supplied.write_text(V3)
    return host


@pytest.fixture
def host(tmp_path, monkeypatch):
    return make_host(tmp_path, monkeypatch)


def in_use():
    return {path.name: path.read_bytes().decode() for path in dropins.files_in(paths.DROP_INS_DIR)}


def set_aside():
    return sorted(path.read_bytes().decode() for path in (paths.DROP_INS_DIR / ".k0s-agent").iterdir())


def cross(running=OLD, target=NEW):
    swaps = dropins.swaps_for(INSTALL, running, target)
    dropins.install(swaps)
    assert all(map(dropins.is_new, swaps)) and not any(map(dropins.is_old, swaps))
    return swaps


def test_planning_writes_nothing_where_k0s_watches(host):
    assert dropins.swaps_for(INSTALL, OLD, NEW)
    assert os.listdir(paths.DROP_INS_DIR) == ["gpu.toml"]


@pytest.mark.parametrize(
    ("role", "running", "target"),
    [
        (Role.CONTROLLER, OLD, NEW),
        (Role.WORKER, "v1.34.3+k0s.0", OLD),
        (Role.WORKER, NEW, "v1.37.0+k0s.0"),
        (Role.WORKER, NEW, OLD),
    ],
)
def test_nothing_is_swapped_without_a_crossing_or_an_original(host, role, running, target):
    assert dropins.swaps_for(replace(INSTALL, role=role), running, target) == ()


def test_the_replacement_gets_the_mode_of_the_file_and_a_rollback_returns_that_very_file(host):
    inode = host.file.stat().st_ino
    swaps = cross()
    assert (in_use(), host.file.stat().st_mode & 0o777) == ({"gpu.toml": V3}, 0o640)

    host.supplied.unlink()
    dropins.restore(swaps)

    assert (in_use(), host.file.stat().st_ino) == ({"gpu.toml": V2}, inode)


def test_a_symlink_comes_back_and_its_target_is_never_written(host, tmp_path):
    host.file.rename(tmp_path / "vendor.toml")
    host.file.symlink_to("../vendor.toml")
    cross()
    assert (in_use(), (tmp_path / "vendor.toml").read_bytes()) == ({"gpu.toml": V3}, V2.encode())

    cross(NEW, OLD)

    assert os.readlink(host.file) == "../vendor.toml"


def test_a_revert_that_fails_can_be_tried_again(host):
    cross()
    dropins.restore(cross(NEW, OLD))
    assert in_use() == {"gpu.toml": V3}

    dropins.restore(dropins.as_if_made(dropins.swaps_for(INSTALL, NEW, OLD)))

    assert in_use() == {"gpu.toml": V2}


@pytest.mark.parametrize("way", ["rollback", "revert"])
def test_an_edit_of_the_new_file_is_set_aside_and_survives_the_next_crossing(host, way):
    swaps = cross()
    host.file.write_text("edited")
    dropins.restore(swaps) if way == "rollback" else cross(NEW, OLD)
    assert in_use() == {"gpu.toml": V2}

    cross()

    assert set_aside() == ["edited", V2]


def test_a_drop_in_that_was_removed_since_stays_away(host):
    cross()
    host.file.unlink()
    assert cross(NEW, OLD) == ()


@pytest.mark.parametrize("changed", ["file", "supplied"])
def test_a_change_after_the_check_stops_the_swap_and_is_left_alone(host, changed):
    swaps = dropins.swaps_for(INSTALL, OLD, NEW)
    getattr(host, changed).write_text("edited")

    with pytest.raises(AgentError, match=str(getattr(host, changed))):
        dropins.install(swaps)
    dropins.restore(swaps)

    assert all(map(dropins.is_old, swaps))
    assert in_use() == {"gpu.toml": "edited" if changed == "file" else V2}


class Cut(BaseException):
    pass


@pytest.mark.parametrize("then", [dropins.install, dropins.restore])
@pytest.mark.parametrize("during", [dropins.install, dropins.restore])
def test_a_cut_at_any_write_leaves_a_whole_file_and_both_ways_open(tmp_path, monkeypatch, during, then):
    for cut_at in itertools.count():
        make_host(tmp_path / str(cut_at), monkeypatch)
        swaps = cross() if during is dropins.restore else dropins.swaps_for(INSTALL, OLD, NEW)
        calls = itertools.count()

        def cutting(real, calls=calls, cut_at=cut_at):
            def call(*args, **options):
                if next(calls) == cut_at:
                    raise Cut
                return real(*args, **options)

            return call

        with monkeypatch.context() as patch:
            for name in ("link", "replace", "unlink", "fsync", "mkdir"):
                patch.setattr(os, name, cutting(getattr(os, name)))
            try:
                during(swaps)
                break
            except Cut:
                assert in_use() in ({"gpu.toml": V2}, {"gpu.toml": V3})
        then(swaps)
        assert in_use() == {"gpu.toml": V3 if then is dropins.install else V2}
    assert cut_at > 4
