"""The floor: the least that a script must do to roll hosts, with no check but the agent's wait for health."""

from datetime import UTC, datetime

from tests.bench.onlooker import NODES, is_back, poll
from tests.lab.provision import K0S


def stage(lab, host, url):
    lab.on(host, "sh", "-ec", f"curl -sSfo {K0S}.next '{url}'; chmod 755 {K0S}.next; sync {K0S}.next")


def swap(lab, host):
    service = lab.service(host)
    lab.on(host, "sh", "-ec", f"systemctl stop {service}; mv {K0S}.next {K0S}; systemctl start {service}")


def roll_controller(lab, host):
    """k0s starts the scheduler and the controller manager once its API server is ready."""
    swap(lab, host)
    for port in (10259, 10257):
        lab.on(host, "sh", "-c", f"until curl -ksf https://127.0.0.1:{port}/healthz; do sleep 0.1; done")


def roll_workers(lab, onlooker, version, every_socket=False):
    """Like the agent's, only the first turn waits for k0s's status socket, unless `every_socket`."""
    for host in lab.workers:
        _roll(lab, onlooker, host, version, every_socket or host == lab.workers[0])
    for host in lab.workers[1:]:
        _until_status(lab, host, version)


def _until_status(lab, host, version):
    poll(lambda: lab.layout.host(host).k0s_status(10).get("Version") == version, f"the status of {host}")


def _roll(lab, onlooker, host, version, socket):
    onlooker.ask(f"{NODES}/{host}", "PATCH", {"spec": {"unschedulable": True}})
    pods = onlooker.ask(f"/api/v1/pods?fieldSelector=spec.nodeName={host}")["items"]
    assert not pods, "the benchmark is of hosts with nothing to drain"
    swap(lab, host)
    started = datetime.now(UTC)
    if socket:
        _until_status(lab, host, version)
    poll(lambda: is_back(onlooker, host, version, started), f"{host} to be healthy")
    onlooker.ask(f"{NODES}/{host}", "PATCH", {"spec": {"unschedulable": None}})
