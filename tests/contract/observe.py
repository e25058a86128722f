"""Ways to look at k0s that use none of the agent's code, so that both cannot share a mistake."""

import json
from typing import Any

from tests.lab import runtime
from tests.lab.base import wait_for
from tests.lab.cluster import Lab

K0S = "/usr/local/bin/k0s"
DATA = "/var/lib/k0s"
RUN = "/run/k0s"
KUBELET_PEM = f"{DATA}/kubelet/pki/kubelet-client-current.pem"


def minor(version: str) -> str:
    return ".".join(version.removeprefix("v").split(".")[:2])


def read(lab: Lab, host: str, path: str) -> str:
    return lab.on(host, "cat", path).stdout


def exists(lab: Lab, host: str, path: str) -> bool:
    return lab.on(host, "test", "-e", path, check=False).returncode == 0


def status(lab: Lab, host: str) -> dict[str, Any] | None:
    asked = lab.on(
        host, "curl", "-fsm2", "--unix-socket", f"{RUN}/status.sock", "http://k0s/status", check=False
    )
    return json.loads(asked.stdout) if asked.returncode == 0 else None


def await_status(lab: Lab, host: str) -> dict[str, Any]:
    return wait_for(f"the status of {host}", lambda: status(lab, host))


def get(lab: Lab, *words: str) -> dict[str, Any] | None:
    found = lab.kubectl("get", *words, "-o", "json", check=False)
    return json.loads(found.stdout) if found.returncode == 0 else None


def await_object(lab: Lab, *words: str) -> dict[str, Any]:
    return wait_for(" ".join(words), lambda: get(lab, *words), every=0.5)


def as_kubelet(lab: Lab, host: str, path: str, *curl: str, server: str = "c1") -> int:
    """The HTTP status of a request that a host makes with its kubelet's certificate."""
    url = f"https://{lab.address(server)}:6443{path}"
    options = ("-ksm5", "-o/dev/null", "-w%{http_code}", "--cert", KUBELET_PEM)
    return int(lab.on(host, "curl", *options, *curl, url).stdout)


def etcd(lab: Lab, host: str, path: str, *curl: str) -> dict[str, Any]:
    client = f"{DATA}/pki/apiserver-etcd-client"
    tls = ("--cacert", f"{DATA}/pki/etcd/ca.crt", "--cert", f"{client}.crt", "--key", f"{client}.key")
    return json.loads(lab.on(host, "curl", "-fsm5", *tls, *curl, f"https://127.0.0.1:2379{path}").stdout)


def pids(lab: Lab, host: str, name: str) -> set[int]:
    """Live processes by name."""
    return {
        int(pid) for pid in lab.on(host, "pgrep", "-r", "RSD", "-x", name[:15], check=False).stdout.split()
    }


def main_pid(lab: Lab, host: str) -> int:
    """k0s's process, as the init system knows it."""
    if lab.init(host) == "openrc":
        return int(read(lab, host, f"/run/openrc/options/{lab.service(host)}/child_pid"))
    return int(lab.on(host, "systemctl", "show", "--value", "-pMainPID", lab.service(host)).stdout)


def service(lab: Lab, host: str, verb: str) -> None:
    if lab.init(host) == "openrc":
        lab.on(host, "rc-service", lab.service(host), verb)
    else:
        lab.on(host, "systemctl", verb, lab.service(host))


def end_leftovers(lab: Lab, host: str) -> None:
    """From 1.35, a stopping k0s gives up on a child that is slow to end."""

    def left() -> set[int]:
        return pids(lab, host, "kube-apiserver") | pids(lab, host, "etcd")

    if found := left():
        lab.on(host, "kill", "-KILL", *found, check=False)
        wait_for("the leftovers to end", lambda: not left())


def switch(lab: Lab, host: str, version: str, fault: str | None = None) -> None:
    """Stop k0s, rename another release into its place, put in the drop-in that it reads, and start it."""
    lab.on(host, "curl", "-fso", f"{K0S}.new", lab.release(version, fault)["url"])
    lab.on(host, "chmod", "755", f"{K0S}.new")
    service(lab, host, "stop")
    end_leftovers(lab, host)
    lab.on(host, "mv", f"{K0S}.new", K0S)
    if lab.layout.has_kubelet(lab.layout.host(host)):
        drop_in = runtime.VERSION_3 if runtime.has_containerd_2(version) else runtime.VERSION_2
        lab.on(host, "tee", runtime.DROP_IN, input=drop_in)
    service(lab, host, "start")
