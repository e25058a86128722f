"""`k0s backup` and `k0s restore`."""

import base64
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from . import config, etcd, status
from .common import Failure, log, require_lab_host, require_root
from .flags import Flags
from .layout import Layout
from .supervisor import tool

_FOLDERS = ("pki", "manifests", "images")
_SNAPSHOT = "etcd-snapshot.db"


def _now() -> str:
    return time.strftime("%Y-%m-%dT%H_%M_%S_000Z", time.gmtime())


def backup(flags: Flags) -> None:
    require_root()
    folder = flags["save-path"]
    if folder != "-" and not os.path.isdir(folder):
        raise Failure(f"the save-path directory ({folder}) does not exist")
    if status.fetch(Layout(flags))["Role"] != "controller":
        raise Failure("backup command must be run on the controller node, have `worker`")
    layout, _ = config.running(flags)

    with tempfile.TemporaryDirectory() as scratch:
        snapshot, bundle = Path(scratch, _SNAPSHOT), Path(scratch, f"k0s_backup_{_now()}.tar.gz")
        with snapshot.open("wb") as out:
            for message in etcd.client(layout).stream("POST", "/v3/maintenance/snapshot", 60):
                if "result" not in message:
                    raise Failure(f"failed to take an etcd snapshot: {message}")
                out.write(base64.b64decode(message["result"].get("blob", "")))
        if not os.path.exists(layout.config):
            raise Failure(f"failed to create archive: open {layout.config}: no such file or directory")
        # k0s takes any path that contains the data directory's for one inside it.
        inside = str(layout.data) in str(snapshot)
        stored_as = os.path.relpath(snapshot, layout.data) if inside else _SNAPSHOT
        members = {stored_as: snapshot, os.path.basename(layout.config): Path(layout.config)}
        members |= {name: layout.data / name for name in _FOLDERS}
        with tarfile.open(bundle, "w:gz", compresslevel=1) as archive:
            for name, path in members.items():
                if path.exists():
                    archive.add(path, name)
        if folder == "-":
            sys.stdout.buffer.write(bundle.read_bytes())
        else:
            log(f"archive {shutil.move(bundle, Path(folder, bundle.name))} created successfully")


def restore(flags: Flags) -> None:
    require_lab_host()
    if len(flags.words) != 1:
        raise Failure("path to backup archive expected")
    layout = Layout(flags)
    try:
        status.fetch(layout)
    except Failure:
        pass
    else:
        raise Failure("k0s seems to be running! k0s must be down during the restore operation")
    if layout.etcd.exists() and any(layout.etcd.iterdir()):
        raise Failure(f'data-dir "{layout.etcd}" not empty or could not be read')

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        try:
            with tarfile.open(flags.words[0]) as archive:
                archive.extractall(scratch, filter="data")
        except tarfile.TarError as error:
            raise Failure(f"failed to unpack backup archive: {error}") from None
        saved = scratch / "k0s.yaml"
        if not saved.exists():
            raise Failure(f"failed to parse backed-up configuration file: open {saved}: no such file")
        _restore_etcd(layout, config.parse(saved.read_text())["spec"], scratch)
        for folder in _FOLDERS:
            if (scratch / folder).exists():
                shutil.copytree(scratch / folder, layout.data / folder, dirs_exist_ok=True)
        shutil.copy(saved, flags["config-out"] or f"k0s_{_now()}.yaml")


def _restore_etcd(layout: Layout, spec: dict, scratch: Path) -> None:
    name, url = config.etcd_name(spec), etcd.peer_url(spec)
    argv = [shutil.which("etcdutl") or tool("etcdctl"), "snapshot", "restore", scratch / _SNAPSHOT]
    argv += [f"--data-dir={layout.etcd}", f"--name={name}"]
    argv += [f"--initial-cluster={name}={url}", f"--initial-advertise-peer-urls={url}"]
    done = subprocess.run(argv, capture_output=True, text=True)
    if done.returncode:
        raise Failure(f"failed to restore the etcd snapshot: {done.stderr.strip()}")
