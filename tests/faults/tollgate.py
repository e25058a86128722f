"""An admission webhook that holds one write of the slot protocol inside the API server, for as long as a test likes."""

import contextlib
import json
import threading

from tests.e2e import kit
from tests.e2e.webhook import webhook_server
from tests.faults.outside import HOSTS, LEASE

STEPS = ("grant", "cordon", "order", "accept", "close", "uncordon", "free")
_CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"


class Tollgate:
    def __init__(self):
        self.hold(None)

    def hold(self, step):
        """Hold the next write that makes this step. All others pass."""
        self.seen = []
        # The path and the resource version of the object that the held write is for.
        self.held = None
        self._wanted, self._open = step, threading.Event()

    def let_pass(self):
        self._wanted = None
        self._open.set()

    def admit(self, old, new):
        step, host, path = _read_write(old, new)
        self.seen.append((step, host))
        if step and step == self._wanted:
            self._wanted, self.held = None, (path, old["metadata"]["resourceVersion"])
            self._open.wait()


def _read_write(old, new):
    """The step that a write makes, if any, with its host and the object's path."""
    name = new["metadata"]["name"]
    if new["kind"] == "Lease":
        before, after = (
            {slot["host"] for slot in json.loads(_annotation(each, "slots") or "{}").get("slots", ())}
            for each in (old, new)
        )
        step = "grant" if after - before else "free" if before - after else None
        return step, min(before ^ after, default=""), LEASE
    if new["kind"] == "Node":
        mark = _annotation(new, "mark")
        step = "cordon" if mark.startswith("open") else "uncordon"
        return step if mark != _annotation(old, "mark") else None, name, f"/api/v1/nodes/{name}"
    order, answer = (new.get(part, {}).get("order", {}) for part in ("spec", "status"))
    step = None
    if order != old["spec"].get("order", {}):
        step = "close" if order.get("closed", True) else "order"
    elif answer.get("id") != old.get("status", {}).get("order", {}).get("id"):
        step = "accept"
    return step, name, f"{HOSTS}/{name}"


def _annotation(item, name):
    return item["metadata"].get("annotations", {}).get(f"k0s-agent.dev/{name}", "")


@contextlib.contextmanager
def tollgate(outside, folder):
    gate = Tollgate()

    def judge(request):
        gate.admit(request["oldObject"], request["object"])
        return {"allowed": True}

    resources = ["leases", "nodes", "hosts", "hosts/status"]
    webhook = {
        "name": "tollgate.lab.test",
        "rules": [
            {"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": resources}
        ],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "k0s-agent"}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        # The longest that Kubernetes allows. A write that is held for longer goes on by itself.
        "timeoutSeconds": 30,
        "failurePolicy": "Ignore",
    }
    with webhook_server(outside.lab, folder, judge) as client_config:
        webhook["clientConfig"] = client_config
        assert outside.ask(_CONFIGURATIONS, "POST", {"metadata": {"name": "tollgate"}, "webhooks": [webhook]})
        try:
            kit.eventually(lambda: gate.seen, "a renewal of the Lease to pass the webhook")
            yield gate
        finally:
            gate.let_pass()
            outside.ask(f"{_CONFIGURATIONS}/tollgate", "DELETE")
