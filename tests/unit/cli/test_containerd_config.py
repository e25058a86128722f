"""`agentctl containerd-config`."""

import json
import tomllib

import pytest

from agent.cli.main import main
from agent.runtime import paths

CRI = 'plugins."io.containerd.grpc.v1.cri"'
IMAGES, RUNTIME = 'plugins."io.containerd.cri.v1.images"', 'plugins."io.containerd.cri.v1.runtime"'


@pytest.fixture
def drop_in(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "DROP_INS_DIR", tmp_path)
    monkeypatch.setattr(paths, "REPLACEMENTS_DIR", tmp_path / "agent/v3.d")
    return tmp_path / "a.toml"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (f'{CRI}.sandbox_image = "p"', f'{IMAGES}.pinned_images.sandbox = "p"'),
        (f'{CRI}.containerd.snapshotter = "zfs"', f'{IMAGES}.snapshotter = "zfs"'),
        (f'{CRI}.cni.bin_dir = "/b"', f'{RUNTIME}.cni.bin_dirs = ["/b"]'),
        (f"{CRI}.enable_cdi = false", f"{RUNTIME}.enable_cdi = false"),
        *(
            (f"{CRI}.{setting}", f"{IMAGES}.{setting}")
            for setting in (
                'registry.mirrors."docker.io".endpoint = ["https://m"]',
                'registry.configs."r:5000".auth.password = "a\\"\\\\é"',
            )
        ),
        (
            f'[{CRI}.containerd.runtimes.gpu]\nsandbox_mode = "shim"\noptions.BinaryName = "/n"',
            f'[{RUNTIME}.containerd.runtimes.gpu]\nsandboxer = "shim"\noptions.BinaryName = "/n"',
        ),
        ('\ufeffversion = 2\r\n[metrics]\r\naddress = ":1338"\r\n', 'metrics.address = ":1338"'),
        # As in the output of `containerd config default`.
        (f'[{CRI}]\ndisable_cgroup = false\nstream_server_port = "0"\n[{CRI}.registry]', ""),
    ],
)
def test_what_is_printed_is_the_same_settings_in_version_3(drop_in, capsys, old, new):
    drop_in.write_text(old)

    assert main(["containerd-config"]) == 0

    assert tomllib.loads(capsys.readouterr().out) == tomllib.loads(f"version = 3\n{new}")
    assert not paths.REPLACEMENTS_DIR.exists()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (f"{CRI}.disable_cgroup", "true"),
        (f"{CRI}.disable_tcp_service", "false"),
        (f"{CRI}.stream_server_port", '"10010"'),
        (f"{CRI}.misspelt", "1"),
        (f'{CRI}.registry.configs."r.example".tls.insecure_skip_verify', "true"),
        (f"{CRI}.containerd.runtimes.old.runtime_type", '"io.containerd.runc.v1"'),
        ('plugins."io.containerd.runtime.v1.linux".no_shim', "true"),
    ],
)
def test_a_setting_with_no_counterpart_is_named_and_its_file_is_not_written(drop_in, capsys, key, value):
    drop_in.write_text(f"version = 2\n{key} = {value}")
    drop_in.with_name("b.toml").write_text("version = 2")

    assert main(["containerd-config", "--write"]) == 1

    assert f"cannot convert {key} in {drop_in}" in capsys.readouterr().err
    assert [path.name for path in paths.REPLACEMENTS_DIR.iterdir()] == ["b.toml"]


def test_write_saves_what_was_shown_for_root_alone_and_overwrites_nothing(drop_in, capsys):
    drop_in.write_text(f"{CRI}.enable_cdi = true")
    main(["containerd-config", "-o", "json"])
    [shown] = json.loads(capsys.readouterr().out)["files"]
    saved = paths.REPLACEMENTS_DIR / "a.toml"

    assert main(["containerd-config", "--write"]) == 0
    assert (saved.read_text(), saved.stat().st_mode & 0o777) == (shown["text"], 0o600)
    saved.write_text("version = 2 # mine")

    assert main(["containerd-config", "--write"]) == 1
    assert (saved.read_text(), drop_in.read_text()) == ("version = 2 # mine", f"{CRI}.enable_cdi = true")


@pytest.mark.parametrize(("data", "said"), [(b"[a", "is not TOML"), (b"version = 2 # \xe9", "not in UTF-8")])
def test_a_file_that_cannot_be_read_is_named(drop_in, capsys, data, said):
    drop_in.write_bytes(data)
    assert main(["containerd-config", str(drop_in)]) == 1
    assert f"{drop_in} is {said.removeprefix('is ')}" in capsys.readouterr().err
