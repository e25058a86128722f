"""Scripts that show how fast a patch of a cluster with pods could be, if a tool checked and watched nothing.

Neither verifies the download, runs a preflight, pulls images beforehand, keeps a way back or watches containers.
"""

import functools
import time
from datetime import UTC, datetime

from agent.api.slots import Pace
from agent.api.upgrade import Workers
from agent.rollout.executor.pace import workers_at_once
from tests.bench import bare
from tests.bench.onlooker import is_back, poll
from tests.e2e import workloads
from tests.lab.base import together

_NAME_SERVERS = "/api/v1/namespaces/kube-system/pods?labelSelector=k8s-app%3Dkube-dns"


def all_at_once(outside, version, release, options):
    """Keeps etcd's quorum and nothing else: after the controllers, every worker restarts at once."""
    began = time.monotonic()
    _roll_controllers(outside.lab, release)
    _restart(outside, outside.lab.workers, version)
    return began


def in_the_agents_order(outside, version, release, options):
    """Waits for two new CoreDNS pods, drains one worker, and restarts the others as many at once as the agent does."""
    lab, began = outside.lab, time.monotonic()
    _roll_controllers(lab, release)
    image = lab.images(version)["coredns"]

    def name_servers():
        pods = outside.ask(_NAME_SERVERS).get("items", ())
        new = (pod for pod in pods if pod["spec"]["containers"][0]["image"] == image)
        return sum(map(workloads.is_ready, new)) >= min(2, len(pods)) and pods

    busy = {pod["spec"].get("nodeName") for pod in poll(name_servers, "two new CoreDNS pods")}
    canary, *others = sorted(lab.workers, key=busy.__contains__)
    lab.kubectl("drain", canary, "--ignore-daemonsets")
    _restart(outside, [canary], version)
    lab.kubectl("uncordon", canary)
    done = 0
    while done < len(others):
        wave = others[done:][: workers_at_once(Workers(), len(lab.workers), Pace("", undrained=done))]
        _restart(outside, wave, version)
        done += len(wave)
    return began


def _roll_controllers(lab, release):
    together(functools.partial(bare.stage, lab, host, release["url"]) for host in lab.hosts)
    for host in reversed(lab.controllers):
        bare.roll_controller(lab, host)


def _restart(outside, hosts, version):
    def restart(host):
        bare.swap(outside.lab, host)
        return datetime.now(UTC)

    started = together(functools.partial(restart, host) for host in hosts)
    for host, since in zip(hosts, started, strict=True):
        poll(functools.partial(is_back, outside, host, version, since), f"{host} to be healthy")
