"""What the agent costs a worker: memory, CPU and writes at rest, `agentctl status`, and staging."""

import contextlib
import hashlib
import io
import os
import re
import threading
import time
import zipfile
from collections import Counter
from pathlib import Path

import msgspec
import psutil

from agent.api.host import HEARTBEAT, Source
from agent.host.state import tasks
from agent.runtime.config import Config
from tests.lab import admin, agent_build, releases
from tests.lab.base import on_host

MIB = 1 << 20
# Long enough for every agent to write its heartbeat.
IDLE_SECONDS = HEARTBEAT + 15
STAGED_BYTES = 250_000_000
# Runs shell commands by turns, and prints the seconds that each took.
_RACE = """
import subprocess, sys, time
rounds, reset, *commands = sys.argv[1:]
for command in commands * int(rounds):
    subprocess.run(reset, shell=True, check=True)
    began = time.monotonic()
    subprocess.run(["bash", "-o", "pipefail", "-c", command], stdout=subprocess.DEVNULL, check=True)
    print(time.monotonic() - began)
"""
# What the daemon's libraries take, with none of its own code, once they have spoken TLS.
_LIBRARIES = """
import sys
sys.modules["httpx._main"] = sys.modules["anyio"] = None
import argparse, dataclasses, logging, subprocess, httpx, msgspec, prometheus_client, psutil
httpx.get(sys.argv[1], verify=False, trust_env=False)
print(psutil.Process().memory_info().rss)
"""
# The most that a program maps, in KiB. Python's own share is far below it.
_PEAK_OF = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_AS_THE_DAEMON_DOES = """
import sys, threading, time, msgspec
from agent.host import children
from agent.host.state import tasks, values
done, task = threading.Event(), msgspec.json.decode(sys.argv[1], type=tasks.Stage)
began = time.monotonic()
job = children.RunningTask(task, values.Staged, done.set)
done.wait()
print(time.monotonic() - began)
assert isinstance(job.result(), values.Staged), job.result()
"""


def _service(lab, host):
    return lab.layout.host(host).cgroup / "system.slice/k0s-agent.service"


def _resident_mib(group, part="rss"):
    total = 0
    for pid in (group / "cgroup.procs").read_text().split():
        with contextlib.suppress(psutil.Error):
            total += getattr(psutil.Process(int(pid)).memory_info(), part)
    return total / MIB


def _cpu_seconds(group):
    return int(re.search(r"usage_usec (\d+)", (group / "cpu.stat").read_text())[1]) / 1e6


def _shares_mib(group):
    """The service's PSS, what that would be if nothing else mapped the same files, and the part in no file."""
    pss, private, files = 0, 0, Counter()
    for pid in (group / "cgroup.procs").read_text().split():
        with contextlib.suppress(psutil.Error):
            for each in psutil.Process(int(pid)).memory_maps():
                pss += each.pss
                private += each.anonymous
                files[each.path] = max(files[each.path], each.rss - each.anonymous)
    return pss / MIB, (private + files.total()) / MIB, private / MIB


class Peaks:
    """The most memory that each agent takes, with its children."""

    def __init__(self, lab, hosts):
        self._peaks = {_service(lab, host): (0.0, 0.0, 0.0) for host in hosts}
        self._over = threading.Event()

    def __enter__(self):
        threading.Thread(target=self._look, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._over.set()

    def samples(self):
        for pss, alone, anonymous in self._peaks.values():
            yield "worker_peak_pss_mib", pss
            yield "worker_peak_alone_mib", alone
            yield "worker_peak_anonymous_mib", anonymous

    def _look(self):
        while not self._over.wait(0.01):
            for group, peak in self._peaks.items():
                self._peaks[group] = tuple(map(max, peak, _shares_mib(group)))


def _writes(lab):
    """All writes to Hosts and Events so far, by anyone. A worker's agent writes nothing else."""
    text = admin.get(lab.layout.hosts[0], "/metrics", timeout=30).decode()
    counts = re.findall(
        r'^apiserver_request_total\{.*resource="(?:hosts|events)".*verb="(\w+)".* (\S+)$', text, re.M
    )
    assert counts
    return sum(float(count) for verb, count in counts if verb not in ("GET", "LIST", "WATCH"))


def idle(lab, onlooker):
    # The end of the run is still being written, and tidied up after.
    time.sleep(10)
    groups = [_service(lab, host) for host in lab.workers]
    cpu, writes = [_cpu_seconds(group) for group in groups], _writes(lab)
    began = time.monotonic()
    time.sleep(IDLE_SECONDS)
    for group, before in zip(groups, cpu, strict=True):
        yield "idle_cpu_percent", (_cpu_seconds(group) - before) / IDLE_SECONDS * 100
        yield "worker_rss_mib", _resident_mib(group)
        yield "worker_rss_of_files_mib", _resident_mib(group, "shared")
    changes = onlooker.host_writes(since=began)
    # Events, and writes that changed nothing.
    others = max(_writes(lab) - writes - changes.total(), 0) / len(lab.hosts)
    for host in lab.hosts:
        yield "idle_writes_per_min", (changes[host] + others) / (IDLE_SECONDS / 60)


def _race(lab, host, rounds, reset, **commands):
    times = lab.on(host, "python3", "-c", _RACE, rounds, reset, *commands.values()).stdout.split()
    return zip([*commands] * rounds, map(float, times), strict=True)


def _python():
    return on_host(agent_build.venv()) / "bin/python"


def status(lab, host):
    return _race(lab, host, 15, ":", status_s="agentctl status", python_s=f"{_python()} -c pass")


def beyond_our_reach(lab, host):
    """Memory that no change to the agent's own code would save."""
    api = f"https://{lab.address(lab.controllers[0])}:6443/version"
    for _ in range(3):
        yield "libraries_rss_mib", int(lab.on(host, _python(), "-c", _LIBRARIES, api).stdout) / MIB
        yield "sysinfo_rss_mib", int(lab.on(host, "python3", "-c", _PEAK_OF, "k0s", "sysinfo").stdout) / 1024


def _padded(path: Path):
    """A k0s that still runs, filled up with random bytes. One that ends in a zip must go on ending in it."""
    content = path.read_bytes()
    padding = os.urandom(max(STAGED_BYTES - len(content), 0))
    if not zipfile.is_zipfile(path):
        return content + padding
    file = io.BytesIO(content)
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("padding", padding)
    return file.getvalue()


def staging(lab, host, version):
    content = _padded(releases.executable(version, None, lab.layout.real))
    source = Source(lab.serve("bench/k0s", content), hashlib.sha256(content).hexdigest())
    folder = "/usr/local/bench"
    task = msgspec.json.encode(tasks.Stage(source, version, f"{folder}/k0s", Config())).decode()
    reset = f"rm -rf {folder}; mkdir {folder}; cp /bin/true {folder}/k0s; sync"
    pipeline = f"curl -sSf {source.url} | tee {folder}/new | sha256sum"
    for _ in range(7):
        yield from _race(lab, host, 1, reset, curl_and_sync_s=f"{pipeline}; sync {folder}/new")
        lab.on(host, "sh", "-ec", reset)
        yield "stage_s", float(lab.on(host, _python(), "-c", _AS_THE_DAEMON_DOES, task).stdout)
