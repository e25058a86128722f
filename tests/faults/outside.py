"""A cluster as seen from outside, with no kubectl: its start-up would take a good part of the lab's CPU."""

import contextlib
import hashlib
import itertools
import json
from datetime import datetime
from pathlib import Path

from agent.runtime.paths import SOCKET
from tests.e2e import kit
from tests.faults.mirror import mirror
from tests.faults.trap import Trap
from tests.lab import admin

UPGRADES = "/apis/k0s-agent.dev/v1alpha1/upgrades"
HOSTS = "/apis/k0s-agent.dev/v1alpha1/namespaces/k0s-agent/hosts"
LEASE = "/apis/coordination.k8s.io/v1/namespaces/k0s-agent/leases/coordinator"
K0S = "/usr/local/bin/k0s"
# What `agentctl status` does, at a fraction of the cost.
_ASK_DAEMON = f"""
import socket
daemon = socket.socket(socket.AF_UNIX)
daemon.connect("{SOCKET}")
print(daemon.makefile().read())
"""


class Outside:
    def __init__(self, lab):
        self.lab = lab
        self._builds = itertools.count(1)

    def next_build(self):
        return f"{self.lab.layout.version.rpartition('.')[0]}.{next(self._builds)}"

    def spec(self, hosts, fault=None):
        return kit.release_spec(self.lab, self.next_build(), fault, on=hosts)

    def ask(self, path, method="GET", body=None):
        """The answer of the first API server that has one, or else {}."""
        for name in self.lab.controllers:
            if answer := admin.request(self.lab.layout.host(name), method, path, body):
                return json.loads(answer)
        return {}

    def start(self, spec):
        """Replace the Upgrade by a new one."""

        def replaced():
            self.ask(f"{UPGRADES}/k0s", "DELETE")
            return self.ask(UPGRADES, "POST", kit.manifest(spec))

        kit.eventually(replaced, "the API to take the Upgrade")

    @contextlib.contextmanager
    def frozen_at(self, host, step, spec):
        """Start a run, and hold that host's agent at that step."""
        machine = self.lab.layout.host(host)
        with Trap(machine, [step], machine.reach("/")) as trap:
            self.start(spec)
            assert trap.sprung(90), f"{host} never came to {step}: {self.status()}"
        try:
            yield
        finally:
            trap.let_go()

    def clear(self):
        self.ask(UPGRADES, "DELETE")
        kit.eventually(lambda: not self.slots(), "the slots to be free", 60)

    def status(self):
        upgrade = self.ask(f"{UPGRADES}/k0s")
        found = upgrade.get("status", {})
        return found if found and found.get("observedGeneration") == upgrade["metadata"]["generation"] else {}

    def ended(self):
        return (found := self.status()).get("phase") in ("Complete", "Halted") and found

    def until_ended(self, timeout=120):
        with contextlib.suppress(AssertionError):
            return kit.eventually(self.ended, "the run to end", timeout)
        raise AssertionError(f"the run did not end: {self.status()}")

    def assert_completes(self, spec):
        ended = self.until_ended()
        assert (ended["phase"], ended["version"]) == ("Complete", spec["version"]), ended
        for host in spec["hosts"]["names"]:
            self.assert_settled(host, spec["version"], spec["binaries"][0]["sha256"])
        return ended

    def orders_begun(self):
        return {host: self.local(host)["journal"] for host in self.lab.workers}

    def slots(self):
        ledger = self.ask(LEASE)["metadata"].get("annotations", {}).get("k0s-agent.dev/slots", "{}")
        return [slot["host"] for slot in json.loads(ledger).get("slots", ())]

    def cordoned(self):
        nodes = self.ask("/api/v1/nodes")["items"]
        return [node["metadata"]["name"] for node in nodes if node["spec"].get("unschedulable")]

    def expire_lease(self, silent_since):
        """Spare the next coordinator its wait of 15 s, if the Lease was last renewed before that time."""
        lease = self.ask(LEASE)
        spec = lease.get("spec", {})
        if spec.get("holderIdentity") and datetime.fromisoformat(spec["renewTime"]) < silent_since:
            version = {"resourceVersion": lease["metadata"]["resourceVersion"]}
            self.ask(LEASE, "PATCH", {"metadata": version, "spec": {"holderIdentity": None}})

    def running(self, host):
        """The pid and version of the host's k0s, from k0s itself."""
        return kit.running(self.lab, host)

    def local(self, host):
        """The status that the host's daemon gives now. It needs no API server."""
        return json.loads(self.lab.on(host, "python3", "-ISc", _ASK_DAEMON).stdout)["status"]

    def until_local(self, host, phase, code=None, timeout=90):
        def find():
            found = self.local(host)
            return found["phase"] == phase and code in (None, (found.get("wait") or {}).get("code")) and found

        return kit.eventually(find, f"{host} to be {phase}, waiting with {code or 'any code'}", timeout)

    def binary(self, host):
        return hashlib.sha256(Path(self.lab.layout.host(host).reach(K0S)).read_bytes()).hexdigest()

    def assert_settled(self, host, version, sha256):
        """It runs that k0s and is healthy, its Host says so, and no cordon or slot is left."""

        def settled():
            machine, found = self.lab.layout.host(host), self.ask(f"{HOSTS}/{host}")
            assert (self.running(host)[1], self.binary(host)) == (version, sha256)
            assert not machine.is_controller or admin.is_ready(machine)
            if self.lab.layout.has_kubelet(machine):
                conditions = self.ask(f"/api/v1/nodes/{host}")["status"]["conditions"]
                assert ("Ready", "True") in [(each["type"], each["status"]) for each in conditions]
            said = found["status"]
            assert (said.get("version"), said.get("healthy")) == (version, True), said
            assert said["phase"] in ("Idle", "Prepared", "RolledBack", "Blocked"), said
            assert said["phase"] == self.local(host)["phase"], "the Host is out of date"
            assert found["spec"].get("order", {}).get("closed", True), found["spec"]
            assert (self.slots(), self.cordoned()) == ([], [])
            return said

        return kit.eventually(settled, f"{host} to be at rest on {version}", 30)


def replace_binary(lab, host, version, fault=None):
    """As a configuration manager would: by a rename, with no restart. Gives the new file's SHA-256."""
    with mirror(lab, version, fault) as binary:
        script = f"curl -sSfo {K0S}.new '{binary['url']}'; chmod 755 {K0S}.new; mv {K0S}.new {K0S}"
        lab.on(host, "sh", "-ec", script)
    return binary["sha256"]
