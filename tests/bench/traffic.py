"""What a cluster's users notice of an upgrade: requests to a Service, by each tool in a new lab."""

import contextlib
import json
from collections import Counter
from pathlib import Path

from tests.bench import peers
from tests.e2e import kit, services, workloads
from tests.lab.base import say

CONTROLLERS, WORKERS, REPLICAS = 3, 2, 3
PER_SECOND = 50
NAME = "shop"
_CLIENT = Path(__file__).with_name("client.py")
_KEYS = {
    "agent": "failed_requests",
    "autopilot": "failed_requests_autopilot",
    "k0sctl": "failed_requests_k0sctl",
}


def measure(options):
    layout = {"enable_worker": True, "system_pods": True, "dns": False}
    for _ in range(options.samples):
        for name, tool in peers.tools(options).items():
            with peers.new_lab(name, options, CONTROLLERS, WORKERS, **layout) as lab:
                address = _open_shop(lab)
                peers.until_autopilot_is_up(lab)
                with _requests(lab, address) as answers:
                    seconds = peers.timed(lab, tool, options)
                    kit.eventually(lambda lab=lab: _is_settled(lab, options.new), "the pods", peers.PATIENCE)
            say(f"{name}: {dict(answers)}")
            assert answers.total() > 0.95 * PER_SECOND * seconds, "the clients did not keep their pace"
            yield _KEYS[name], answers.total() - answers["ok"]
            yield f"requests_{name}", answers.total()
            yield f"{name}_with_pods_s", seconds


def _open_shop(lab):
    """Pods with a readiness probe and a disruption budget, which serve on for 5 s after they are told to go."""
    labels = {"app": NAME}
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    pod = workloads.pod(
        NAME,
        f"trap exit TERM; {workloads.SERVE} & wait",
        terminationGracePeriodSeconds=30,
        topologySpreadConstraints=[spread | {"labelSelector": {"matchLabels": labels}}],
    )
    pod["spec"]["containers"][0]["lifecycle"] = {"preStop": {"exec": {"command": ["sleep", "5"]}}}
    spec = {"selector": labels, "ports": [{"port": 80, "targetPort": 8080}]}
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": NAME}, "spec": spec}
    kit.create(lab, workloads.deployment(pod, REPLICAS), workloads.budget(NAME, REPLICAS - 1), service)
    workloads.until_ready(lab, NAME, REPLICAS)
    address = kit.get(lab, "service", NAME)["spec"]["clusterIP"]
    for host in lab.hosts:
        kit.eventually(lambda host=host: lab.on(host, "curl", "-sSfm2", address), f"{host} to reach {NAME}")
    return address


@contextlib.contextmanager
def _requests(lab, address):
    """From every Node alike. What it gives is filled in at the end."""
    answers = Counter()
    for host in lab.hosts:
        lab.on(host, "tee", "/run/client.py", input=_CLIENT.read_text())
        client = ("python3", "/run/client.py", address, PER_SECOND / len(lab.hosts), "/run/answers.json")
        lab.on(host, "systemd-run", "--unit=client", *client)
    yield answers
    for host in lab.hosts:
        lab.on(host, "systemctl", "stop", "client")
        for answer, moments in json.loads(lab.on(host, "cat", "/run/answers.json").stdout).items():
            answers[answer] += len(moments)
            if answer != "ok":
                say(f"{host}: {len(moments)} times {answer}, from {moments[0]} to {moments[-1]}")


def _is_settled(lab, version):
    """The peers end before k0s has replaced kube-proxy, which is part of the upgrade."""
    proxies, image = services.system_pods(lab, "kube-proxy"), lab.images(version)["kube-proxy"]
    new = [
        pod for pod in proxies if pod["spec"]["containers"][0]["image"] == image and workloads.is_ready(pod)
    ]
    shops = workloads.pods(lab, NAME)
    return len(new) == len(lab.hosts) and len(shops) == sum(map(workloads.is_ready, shops)) == REPLICAS
