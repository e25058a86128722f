import os
from contextlib import ExitStack
from pathlib import Path

import msgspec
import pytest

from agent.api.host import Role
from agent.k0s.discovery import find_install
from agent.k0s.install import Install
from tests.server import Reply, Server


@pytest.fixture
def write(tmp_path):
    """Writes files under tmp_path. A Path stands for a symlink to it."""

    def write(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                path.symlink_to(content)
            else:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())

    return write


@pytest.fixture
def inspect(tmp_path, write):
    def inspect(files):
        write({"etc/hostname": "Ctl-1\n", **files})
        return find_install(tmp_path)

    return inspect


@pytest.fixture
def make_install(tmp_path):
    plain = Install(
        init="systemd",
        service="k0scontroller",
        role=Role.CONTROLLER,
        binary=str(tmp_path / "k0s"),
        args=("controller",),
        data_dir=str(tmp_path / "data"),
        config_file=str(tmp_path / "k0s.yaml"),
        hostname="ctl-1",
        node_name=None,
        run_directory=str(tmp_path / "run"),
    )
    return lambda **changes: msgspec.structs.replace(plain, **changes)


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Writes a shell script into the only folder on PATH, so that no real init system can be reached."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))

    def program(name, body):
        (folder / name).write_text(f"#!/bin/sh\nPATH={os.defpath}\ncd {tmp_path}\n{body}\n")
        (folder / name).chmod(0o755)
        return folder / name

    return program


@pytest.fixture
def serve():
    """Serves a dict from path to (status, JSON value), which the test may change as it goes."""
    with ExitStack() as servers:

        def serve(answers, listener=None, tls=None):
            def answer(request):
                return Reply(*answers.get(request.target, (404, None)))

            return servers.enter_context(Server(answer, listener, tls))

        yield serve
