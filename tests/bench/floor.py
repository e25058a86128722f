"""A script that shows how fast a patch of a cluster with pods could be, if a tool's own work took no time.

The script verifies no download, runs no preflight, pulls no image beforehand, and keeps no way back.
"""

import functools
import time
from datetime import UTC, datetime

from agent.api.slots import Pace
from agent.api.upgrade import Workers
from agent.rollout.executor.pace import (
    FIRST_WATCH,
    FULL_PROBATION,
    LATER_WATCH,
    SHORT_PROBATION,
    workers_at_once,
)
from tests.bench import bare
from tests.bench.onlooker import is_back, poll
from tests.e2e import workloads
from tests.lab.base import together

_NAME_SERVERS = "/api/v1/namespaces/kube-system/pods?labelSelector=k8s-app%3Dkube-dns"


def in_the_agents_order(outside, version, release, options, probation=False):
    """Waits for two new CoreDNS pods, drains one worker, and restarts the others as many at once as the agent does.

    It sleeps for as long as the agent watches containers, and with `probation` for the default probations too.
    """
    lab, began = outside.lab, time.monotonic()
    full, short = (FULL_PROBATION, SHORT_PROBATION) if probation else (0, 0)
    _roll_controllers(lab, release, full, short)
    image = lab.images(version)["coredns"]

    def name_servers():
        pods = outside.ask(_NAME_SERVERS).get("items", ())
        new = (pod for pod in pods if pod["spec"]["containers"][0]["image"] == image)
        return sum(map(workloads.is_ready, new)) >= min(2, len(pods)) and pods

    busy = {pod["spec"].get("nodeName") for pod in poll(name_servers, "two new CoreDNS pods")}
    canary, *others = sorted(lab.workers, key=busy.__contains__)
    lab.kubectl("drain", canary, "--ignore-daemonsets")
    _restart(outside, [canary], version)
    time.sleep(full)
    lab.kubectl("uncordon", canary)
    done = 0
    while done < len(others):
        wave = others[done:][: workers_at_once(Workers(), len(lab.workers), Pace("", undrained=done))]
        _restart(outside, wave, version)
        time.sleep(LATER_WATCH if done else FIRST_WATCH)
        done += len(wave)
    return began


def _roll_controllers(lab, release, first_probation, later_probation):
    together(functools.partial(bare.stage, lab, host, release["url"]) for host in lab.hosts)
    for host in reversed(lab.controllers):
        bare.roll_controller(lab, host)
        time.sleep(first_probation if host == lab.controllers[-1] else later_probation)


def _restart(outside, hosts, version):
    def restart(host):
        bare.swap(outside.lab, host)
        return datetime.now(UTC)

    started = together(functools.partial(restart, host) for host in hosts)
    for host, since in zip(hosts, started, strict=True):
        poll(functools.partial(is_back, outside, host, version, since), f"{host} to be healthy")
