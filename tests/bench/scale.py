"""Runs of 10 to 5,000 simulated hosts, with the real coordinator and a real API server."""

import asyncio
import contextlib
import hashlib
import itertools
import json
import math
import re
import resource
import subprocess
import time
from pathlib import Path

import psutil

from agent.api.upgrade import Workers
from tests.bench.controlplane import control_plane
from tests.bench.fleet import Fleet
from tests.bench.records import Measurement
from tests.bench.tenants import MOVES, STAYING, Tenants
from tests.e2e import kit
from tests.faults.outside import HOSTS, UPGRADES
from tests.lab import agent_build
from tests.lab.base import say
from tests.lab.cluster import LOGS

SIZES = (100, 1000)
LARGE = 5000
SHARE, COUNT, QUEUED = "10%", 10, 100
PATIENCE = 3600
# Every turn drains a Node whose kubelet is this old, so a run on it has the most to do for each host.
DRAINING = "1.34.3"
CURRENT = "1.36.3"


def plan(options):
    for size in SIZES:
        yield _of_shapes(size, [("", {})] * options.samples)


def plan_shapes(options):
    """Once each: a budget that does not grow with the cluster, Upgrades in line, and a coordinator that is killed."""
    shapes = [("_fixed", {"budget": COUNT}), ("_queued", {"queued": QUEUED})]
    yield _of_shapes(min(SIZES), shapes)
    yield _of_shapes(max(SIZES), [*shapes, ("_killed", {"kills": 2})])


def plan_large(options):
    yield _of_shapes(LARGE, [("", {})])


def plan_widening(options):
    """A patch with every default, on a small fleet and a large one by turns."""
    for number in range(1, options.samples + 1):
        for size in (12, 100):
            yield measurement(size, CURRENT, _with_defaults, number, staying=0)


async def _with_defaults(runs):
    seconds = await runs.run(runs.next_build(), {}, most_out=math.ceil(runs.size / 4))
    return [
        (f"defaults_s_{runs.size}", seconds),
        (f"defaults_out_at_once_{runs.size}", runs.fleet.most_out),
        (f"defaults_pods_moved_{runs.size}", runs.tenants.moved),
    ]


def _of_shapes(size, shapes):
    async def one_after_another(runs):
        found = []
        for suffix, shape in shapes:
            measured = await runs.measured(**shape)
            say(f"{size}{suffix}: {measured}")
            found += [(f"{name}_{size}{suffix}", value) for name, value in measured.items()]
        return found

    return measurement(size, DRAINING, one_after_another)


def measurement(size, kubernetes, use, number=1, staying=STAYING, installed=None):
    """Measure a new fleet. `use` is given the fleet's Runs, and returns the samples.

    The workers start on the k0s version `installed`, or else on the first build of `kubernetes`.
    """

    async def on_a_fleet(log):
        names = [f"w{each:04}" for each in range(size)]
        async with control_plane(names, kubernetes, log) as plane, asyncio.TaskGroup() as tasks:
            builds = (f"v{kubernetes}+k0s.{each}" for each in itertools.count())
            fleet = Fleet(plane, tasks, names, installed or next(builds))
            await fleet.join()
            tenants = Tenants(plane, fleet)
            await tenants.move_in(staying)
            with contextlib.closing(Coordinator(plane, log)) as coordinator:
                runs = Runs(plane, fleet, tenants, coordinator, builds)
                await runs.register()
                found = await use(runs)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
        return found

    def take():
        # Each host has two connections.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        LOGS.mkdir(parents=True, exist_ok=True)
        with (LOGS / f"scale-{size}.log").open("w") as log:
            return asyncio.run(on_a_fleet(log))

    return Measurement(f"{size} workers", {"k0s": "simulated", "kubernetes": kubernetes}, take, number)


def release_spec(version):
    binary = {"arch": "amd64", "url": "http://mirror.example/k0s"}
    return {
        "version": version,
        "binaries": [binary | {"sha256": hashlib.sha256(version.encode()).hexdigest()}],
    }


class Coordinator:
    """The installed build, alone, as for a hosted control plane."""

    def __init__(self, plane, log):
        config = plane.folder / "agent.yaml"
        config.write_text('metrics: {address: ""}\n')
        start = agent_build.on_machine(agent_build.venv(), "k0s-agent")
        self._command = [*start, "coordinator", f"--kubeconfig={plane.kubeconfig}", f"--config={config}"]
        self._log = log
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=self._log, stderr=self._log)

    def close(self):
        self._process.kill()
        self._process.wait()

    def cpu_seconds(self):
        return sum(psutil.Process(self._process.pid).cpu_times()[:4])

    def peak_mib(self):
        return (
            int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._process.pid}/status").read_text())[1]) / 1024
        )


class Runs:
    def __init__(self, plane, fleet, tenants, coordinator, builds):
        self.fleet, self.tenants, self.coordinator = fleet, tenants, coordinator
        self.admin, self.kubeconfig = plane.connect(), plane.kubeconfig
        self.size, self._builds = len(fleet.workers), builds

    def next_build(self):
        return next(self._builds)

    async def register(self):
        async def count(path, test):
            status, answer = await self.admin.ask("GET", path)
            return status == 200 and sum(map(test, json.loads(answer)["items"]))

        async with asyncio.timeout(PATIENCE):
            bindings = "/apis/rbac.authorization.k8s.io/v1/namespaces/k0s-agent/rolebindings"
            while await count(bindings, bool) < self.size:
                await asyncio.sleep(2)
            self.fleet.start()
            while await count(HOSTS, lambda host: bool(host.get("status", {}).get("agent"))) < self.size:
                await asyncio.sleep(2)

    async def measured(self, budget=SHARE, **shape):
        settings = {
            "probation": "0s",
            "workers": {"maxUnavailable": budget},
            "drain": {"podSelector": {"matchLabels": MOVES}},
        }
        traffic, cpu = await self._traffic(), self.coordinator.cpu_seconds()
        seconds = await self.run(self.next_build(), settings, Workers(budget).budget(self.size), **shape)
        if shape.get("kills"):
            return {"run_s": seconds}
        return {
            "run_s": seconds,
            "hosts_per_s": self.size / seconds,
            "cpu_per_host_s": (self.coordinator.cpu_seconds() - cpu) / self.size,
            "requests_per_host": (await self._traffic() - traffic) / self.size,
            "coordinator_rss_mib": self.coordinator.peak_mib(),
        }

    async def run(self, version, settings, most_out, queued=0, kills=0):
        """It must end Complete, with every host restarted once and never more than `most_out` hosts out."""
        fleet, workers = self.fleet, self.fleet.workers.values()
        spec = release_spec(version) | settings
        starts, self.tenants.target = [worker.starts for worker in workers], version
        kill_at = [self.size * (number + 1) // (kills + 1) for number in range(kills)]
        await self.admin.must("DELETE", UPGRADES)
        began, status, fleet.most_out = time.monotonic(), {}, 0
        await self.admin.must("POST", UPGRADES, kit.manifest(spec))
        for number in range(queued):
            # With a version of their own, these would take the hosts away from the run that is measured.
            waiting = {"directories": [{"path": f"/opt/queued-{number}"}]}
            await self.admin.must("POST", UPGRADES, kit.manifest(waiting, f"queued-{number}"))
        while status.get("phase") not in ("Complete", "Halted"):
            assert time.monotonic() - began < PATIENCE, status
            await asyncio.sleep(0.5)
            done = sum(worker.version == version for worker in workers)
            if kill_at and done >= kill_at[0]:
                del kill_at[0]
                self.coordinator.close()
                self.coordinator.start()
            status = json.loads(await self.admin.must("GET", f"{UPGRADES}/k0s")).get("status", {})
        assert (status["phase"], status["version"], kill_at) == ("Complete", version, []), status
        assert [worker.starts - 1 for worker in workers] == starts
        assert fleet.most_out <= most_out
        assert not fleet.cordoned
        took = time.monotonic() - began
        if queued:
            await self.admin.must("DELETE", UPGRADES)
        return took

    async def agentctl(self, *words):
        """Run a command to its end. Return the seconds that it took, and those of CPU that it used."""
        command = [*agent_build.on_machine(agent_build.venv(), "agentctl"), *words]
        # In a thread, since the simulated workers live in this one.
        return await asyncio.to_thread(_time, [*command, f"--kubeconfig={self.kubeconfig}"])

    async def _traffic(self):
        """Every request and watch event that the API server has counted, whoever it was for."""
        text = (await self.admin.must("GET", "/metrics")).decode()
        return sum(
            map(float, re.findall(r"^apiserver_(?:request|watch_events)_total\{.* (\S+)$", text, re.M))
        )


def _time(command):
    began, cpu = time.monotonic(), _cpu_of_children()
    done = subprocess.run(command, input="", capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stdout[:3000] + done.stderr[-3000:]
    return time.monotonic() - began, _cpu_of_children() - cpu


def _cpu_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
