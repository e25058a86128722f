"""A host in a temporary folder: real files and processes, a status socket, and API servers on loopback.

Its k0s is a copy of the shell, which takes `version`, `config` or `worker` for the name of a script.
"""

import base64
import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import msgspec
import pytest

from agent.api.host import Role
from agent.host import health
from agent.host.checks import cluster, context, hazards, machine, preflight
from agent.host.health import controller
from agent.host.state.tasks import Subject
from agent.host.state.values import Staged
from agent.k0s import selinux
from agent.k0s.commands import components
from agent.k0s.etcd import EtcdView
from agent.k0s.init.service import ServiceState
from agent.k0s.install import Install
from agent.k0s.process import child, command_line, find_process
from agent.k0s.system import ELECTED
from agent.runtime import paths
from agent.runtime.files import sha256_of
from tests.server import Reply, Server, self_signed, server_tls, unix_listener

SCRIPTS = {
    "version": "tail -n 1 /proc/$$/exe",
    "sysinfo": "! cat rejections 2>/dev/null",
    # A line such as `# unknown to v1.34` stands for a field that this release rejects.
    # And `sans` is the one field of `api` whose type it checks.
    "config": 'if grep -q -e "sans.: ..true" -e "unknown to $(tail -n 1 /proc/$$/exe | cut -c 10-14)"; '
    'then echo "Error: unknown field" >&2; exit 1; fi',
    # SIGUSR1 makes k0s run the commands in the file `more`.
    "worker": "trap '. ./more' USR1; while :; do ./kubelet 600 & echo $! >run/kubelet.pid; "
    "kubelet=$!; while kill -0 $kubelet 2>/dev/null; do wait $kubelet; done; done",
    "controller": "for name in kube-scheduler kube-controller-manager; do "
    '(while :; do [ -e $name.broken ] || ./$name idle "$(cat $name.flag)" & echo $! >run/$name.pid; wait; sleep 0.02; '
    "done) & done; . ./worker",
    "idle": "sleep 600; :",
}
ARGS = {
    Role.WORKER: ("worker",),
    Role.CONTROLLER: ("controller",),
    Role.CONTROLLER_WORKER: ("controller", "--enable-worker"),
    Role.SINGLE: ("controller", "--single"),
}


SERVER_PEM, SERVER_KEY = self_signed(name="api", days_left=300)


class Answering(Server):
    """Answers from `answers`, where a number is an HTTP status. It refuses the tokens in `refused`."""

    def __init__(self, listener=None, tls=None):
        self.answers, self.asked, self.refused = {}, [], set()
        super().__init__(self._answer, listener, tls)

    def add_worker_config(self, minor, profile="default", **data):
        path = f"/api/v1/namespaces/kube-system/configmaps/worker-config-{profile}-{minor}"
        self.answers[path] = {"data": data}

    def _answer(self, request):
        self.asked.append(request.target)
        answer = self.answers.get(request.path, 403 if "/configmaps/" in request.path else 404)
        if request.headers.get("Authorization", "").removeprefix("Bearer ") in self.refused:
            answer = 401
        return Reply(answer, {"message": "no"}) if isinstance(answer, int) else Reply(200, answer)


class FakeHost:
    tied = ()

    def __init__(self, folder, cleanup, role, version, flags, etcd):
        self.folder, self._cleanup = folder, cleanup
        self.etcd = EtcdView("node-1", healthy=True)
        self.silent_peers = []
        for name in ("run", "data/pki", "data/bin", "bin", "containerd.d", "cgroup"):
            (folder / name).mkdir(parents=True)
        for name, text in SCRIPTS.items():
            (folder / name).write_text(text)
        shutil.copy(shutil.which("sleep"), folder / "kubelet")
        self._tls = server_tls(folder / "server.pem", SERVER_PEM + SERVER_KEY)
        self.config = folder / "k0s.yaml"
        self.config.write_text("apiVersion: k0s.k0sproject.io/v1beta1\nkind: ClusterConfig\nspec: {}\n")
        self.binary = self.write_binary(folder / "bin/k0s", version, etcd)
        self.install = Install(
            init="systemd",
            service="k0sworker" if role is Role.WORKER else "k0scontroller",
            role=role,
            binary=str(self.binary),
            args=(*ARGS[role], f"--data-dir={folder}/data", *flags),
            data_dir=f"{folder}/data",
            config_file=str(self.config) if role.controls else None,
            hostname="node-1",
            node_name="node-1" if role.runs_kubelet else None,
            run_directory=f"{folder}/run",
        )
        self.api = self.add_api_server(version)
        self.log, self.healthz = (), {name: self.add_api_server(version) for name in ELECTED}
        for name, server in self.healthz.items():
            server.answers["/healthz"] = "ok"
            shutil.copy("/bin/sh", folder / name)
            (folder / f"{name}.flag").write_text(f"--secure-port={server.address[1]}")
        self.write_kubeconfig(self.install.admin_kubeconfig, "admin", self.api)
        self.write_kubeconfig(self.install.kubelet_kubeconfig, "kubelet", self.api)
        self.issue_certificate("node-1")
        self._k0s = subprocess.Popen([self.binary, *self.install.args], start_new_session=True)
        cleanup.callback(self.stop)
        self.service = ServiceState(active=True, changing=False, pid=self._k0s.pid, exit="")
        # Popen returns a moment before the kernel shows the new program's arguments.
        while (process := find_process(self.install, self._k0s.pid)) is None:
            assert self._k0s.poll() is None
            time.sleep(0.005)
        self.process = process
        self.kubelet = self.await_kubelet()
        for name in ELECTED if role.controls else ():
            self.await_child(name)
        self.socket = cleanup.enter_context(Answering(unix_listener("run/status.sock")))
        self.socket.answers["/status"] = {"Version": version, "Pid": self._k0s.pid}

    def dependents(self):
        return self.tied

    def state(self):
        return self.service

    def stop(self):
        if self._k0s.poll() is None:
            os.killpg(self._k0s.pid, signal.SIGKILL)
            self._k0s.wait()
            # A child that has forked and not yet died looks just like k0s.
            while find_process(self.install, None):
                time.sleep(0.005)
        self.service = ServiceState(active=False, changing=False, pid=None, exit="exit status 1")

    def last_log(self, lines):
        return self.log[-lines:]

    def start_child(self, name, pid_file):
        """Have k0s supervise one more program."""
        shutil.copy(shutil.which("sleep"), self.folder / name)
        (self.folder / "more").write_text(
            f"(while :; do ./{name} 600 & echo $! >run/{pid_file}; wait; done) &"
        )
        self._k0s.send_signal(signal.SIGUSR1)

    def await_kubelet(self, other_than=None):
        return self.await_child("kubelet", other_than)

    def await_child(self, name, other_than=None):
        for _ in range(2000):
            if (
                (found := child(self.install, self.process, name))
                and found != other_than
                and command_line(found)
            ):
                return found
            time.sleep(0.005)
        raise AssertionError(f"no {name} started")

    def edit_install(self, **fields):
        self.install = msgspec.structs.replace(self.install, **fields)

    def write_binary(self, path, version, etcd="3.5.33"):
        names = {"k0s": version, "kubernetes": version.partition("+")[0], "etcd": etcd}
        path.unlink(missing_ok=True)
        path.write_bytes(Path("/bin/sh").read_bytes() + b"\n" + json.dumps(names).encode())
        path.chmod(0o755)
        return path

    def issue_certificate(self, node, days_left=300):
        certificate, key = self_signed(name=f"system:node:{node}", days_left=days_left)
        (self.folder / "kubelet.pem").write_bytes(certificate + key)

    def kubeconfig(self, user, credentials, server):
        authority = base64.b64encode(SERVER_PEM).decode()
        reached = {"server": server.url, "certificate-authority-data": authority}
        return json.dumps(
            {
                "current-context": "k0s",
                "contexts": [{"name": "k0s", "context": {"cluster": "k0s", "user": user}}],
                "clusters": [{"name": "k0s", "cluster": reached}],
                "users": [{"name": user, "user": credentials}],
            }
        )

    def write_kubeconfig(self, path, user, server):
        # The token tells the servers who asks.
        credentials = {"token": user}
        if user == "kubelet":
            credentials |= dict.fromkeys(("client-certificate", "client-key"), f"{self.folder}/kubelet.pem")
        path.write_text(self.kubeconfig(user, credentials, server))

    def add_api_server(self, version):
        server = self._cleanup.enter_context(Answering(tls=self._tls))
        server.answers = {
            "/version": {"gitVersion": version},
            "/readyz": "ok",
            "/api/v1/nodes/node-1": {},
            "/api/v1/pods": {"items": []},
        }
        server.add_worker_config(version[1:5])
        return server

    def preflight(self, version="", *, stage=True, etcd="3.5.33", config=None, others=()):
        staged = None
        if version and stage:
            path = self.write_binary(self.folder / "bin/staged", version, etcd)
            staged = Staged(str(path), sha256_of(path), path.stat().st_size, components(path))
        endpoints = tuple(server.url for server in (self.api, *others))
        return preflight(Subject(self.install, version, staged, config, endpoints))

    def findings(self, *args, **options):
        return {finding.name: finding for finding in self.preflight(*args, **options).findings}


@pytest.fixture
def make_host(tmp_path_factory, monkeypatch):
    # Short, as the path of a socket must be.
    folder = tmp_path_factory.mktemp("h")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(paths, "DROP_INS_DIR", folder / "containerd.d")
    monkeypatch.setattr(paths, "CONTAINERD_CONFIG", folder / "containerd.toml")
    monkeypatch.setattr(paths, "REPLACEMENTS_DIR", folder / "containerd-v3.d")
    monkeypatch.setattr(paths, "JOURNAL_FILE", folder / "state/journal.json")
    monkeypatch.setattr(hazards, "CGROUP_ROOT", folder / "cgroup")
    monkeypatch.setattr(machine, "BACKUPS_DIR", folder / "state/backups")
    monkeypatch.setattr(selinux, "_ENFORCE", folder / "enforce")
    with ExitStack() as cleanup:

        def make(role=Role.WORKER, version="v1.33.4+k0s.0", flags=(), etcd="3.5.33"):
            host = FakeHost(folder, cleanup, role, version, flags, etcd)
            monkeypatch.setattr(context, "service_for", lambda *_: host)
            monkeypatch.setattr(controller, "service_for", lambda *_: host)
            controller._last_errors.cache_clear()
            monkeypatch.setattr(cluster, "etcd_view", lambda _: host.etcd)
            monkeypatch.setattr(health, "etcd_view", lambda _: host.etcd)
            monkeypatch.setattr(cluster, "silent_peers", lambda *_: host.silent_peers)
            return host

        yield make
