"""containerd, and the folders that k0s watches for it."""

import socket
from contextlib import ExitStack

from . import bundles, dropins, supervisor
from .common import Failure, background, fingerprint, log, pause, wait_for
from .layout import Layout


def _listens(layout: Layout) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(layout.containerd_socket)) == 0


def start(stack: ExitStack, layout: Layout, profile: dict) -> None:
    for folder in (dropins.FOLDER, layout.images):
        folder.mkdir(parents=True, exist_ok=True)
    drop_ins = fingerprint(dropins.files())
    options = {
        "root": layout.data / "containerd",
        "state": layout.run / "containerd",
        "address": layout.containerd_socket,
        "log-level": "warn",
        "config": dropins.configure(layout, profile),
    }
    child = stack.enter_context(
        supervisor.Child(layout, "containerd", supervisor.command("containerd", options))
    )
    wait_for("containerd is not ready", lambda: _listens(layout), interval=0.02)
    archives = bundles.load_all(layout, None)

    def follow_folders(seen: list, archives: list) -> None:
        while True:
            pause(2)
            try:
                if bundles.WATCHED:
                    archives = bundles.load_all(layout, archives)
                if (current := fingerprint(dropins.files())) != seen:
                    seen = current
                    dropins.configure(layout, profile)
                    child.restart()
            except (Failure, OSError) as error:
                log(str(error), "error")

    background(follow_folders, drop_ins, archives)
