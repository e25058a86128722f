"""Runs of 100 and 1,000 simulated hosts, with the real coordinator and a real API server."""

import asyncio
import contextlib
import hashlib
import json
import re
import resource
import subprocess
import time
from pathlib import Path

import psutil

from tests.bench.controlplane import KUBERNETES, control_plane
from tests.bench.fleet import Fleet
from tests.bench.tenants import MOVES, Tenants
from tests.e2e import kit
from tests.faults.outside import HOSTS, UPGRADES
from tests.lab import agent_build
from tests.lab.cluster import LOGS

SIZES = (100, 1000)
PERCENT_AT_ONCE = 10
PATIENCE = 1800


def measure(options):
    # Each host has two connections.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    LOGS.mkdir(parents=True, exist_ok=True)
    for size in SIZES:
        with (LOGS / f"scale-{size}.log").open("w") as log:
            found = asyncio.run(_measure(size, options.samples, log))
        yield from ((f"{name}_{size}", value) for name, value in found)


def _build(number):
    return f"v{KUBERNETES}+k0s.{number}"


async def _measure(size, samples, log):
    names, found = [f"w{number:04}" for number in range(size)], []
    async with control_plane(names, log) as plane, asyncio.TaskGroup() as tasks:
        fleet = Fleet(plane, tasks, names, _build(0))
        await fleet.join()
        tenants = Tenants(plane, fleet)
        await tenants.move_in()
        with contextlib.closing(Coordinator(plane, log)) as coordinator:
            runs = Runs(plane.connect(), fleet, tenants, coordinator)
            await runs.register()
            for number in range(1, samples + 1):
                found += await runs.measured(_build(number))
            if size == max(SIZES):
                found.append(("run_with_two_kills_s", await runs.run(_build(samples + 1), kills=2)))
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
    return found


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
    def __init__(self, admin, fleet, tenants, coordinator):
        self.admin, self.fleet, self.tenants, self.coordinator = admin, fleet, tenants, coordinator
        self.size = len(fleet.workers)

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

    async def measured(self, version):
        traffic, cpu = await self._traffic(), self.coordinator.cpu_seconds()
        seconds = await self.run(version)
        return [
            ("run_s", seconds),
            ("cpu_per_host_s", (self.coordinator.cpu_seconds() - cpu) / self.size),
            ("requests_per_host", (await self._traffic() - traffic) / self.size),
            ("coordinator_rss_mib", self.coordinator.peak_mib()),
        ]

    async def run(self, version, kills=0):
        """It must end Complete, with every host restarted once and the budget never passed."""
        fleet, workers = self.fleet, self.fleet.workers.values()
        binary = {"arch": "amd64", "url": "http://mirror.example/k0s"}
        spec = {
            "version": version,
            "binaries": [binary | {"sha256": hashlib.sha256(version.encode()).hexdigest()}],
            "probation": "0s",
            "workers": {"maxUnavailable": f"{PERCENT_AT_ONCE}%"},
            "drain": {"podSelector": {"matchLabels": MOVES}},
        }
        starts, self.tenants.target = [worker.starts for worker in workers], version
        kill_at = [self.size * (number + 1) // (kills + 1) for number in range(kills)]
        await self.admin.must("DELETE", UPGRADES)
        began, status = time.monotonic(), {}
        await self.admin.must("POST", UPGRADES, kit.manifest(spec))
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
        assert fleet.most_out <= self.size * PERCENT_AT_ONCE // 100
        assert not fleet.cordoned
        return time.monotonic() - began

    async def _traffic(self):
        """Every request and watch event that the API server has counted, whoever it was for."""
        text = (await self.admin.must("GET", "/metrics")).decode()
        return sum(
            map(float, re.findall(r"^apiserver_(?:request|watch_events)_total\{.* (\S+)$", text, re.M))
        )
