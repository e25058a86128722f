"""An API server in memory. It keeps every version of every object, so that a read can be stale."""

from collections import defaultdict
from datetime import UTC, datetime

import msgspec

from agent.api import kinds
from agent.plan.writes import Write, write_key

_WITH_STATUS = (kinds.UPGRADE.name, kinds.HOST.name)


def merge(target, change):
    """RFC 7386."""
    if not isinstance(change, dict):
        return change
    result = dict(target) if isinstance(target, dict) else {}
    for key, value in change.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merge(result.get(key), value)
    return result


def newest(versions):
    return versions[-1]


class Api:
    def __init__(self):
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.revision = 0
        # By `Write.key`: the status with which an admission webhook refuses.
        self.refuses = {}
        # By `Write.key`: the merge patch that a mutating webhook adds.
        self.mutates = {}
        # Each is called with the kind and the new object after a change.
        self.watchers = []
        self._stored = {}
        # By kind, then by namespace and name. A deletion is a version too: None.
        self._versions = defaultdict(dict)

    def get(self, kind, name, namespace="", pick=newest):
        return pick(self._versions[kind.name].get((namespace, name), [None]))

    def list(self, kind, pick=newest):
        """By name. `pick` chooses among the versions of each object."""
        return {each.name: each for each in map(pick, self._versions[kind.name].values()) if each}

    def forget_history(self):
        for objects in self._versions.values():
            for versions in objects.values():
                del versions[:-1]

    def put(self, kind, name, change, namespace=""):
        """Create or change an object, status too, whatever its version: as Kubernetes or a person would."""
        old = self._stored.get(write_key(kind, namespace, name))
        self._store(kind, namespace, name, merge(old, _wire(change)))

    def remove(self, kind, name, namespace=""):
        del self._stored[write_key(kind, namespace, name)]
        self._record(kind, namespace, name, None)

    def apply(self, write: Write) -> int:
        """Gives the HTTP status."""
        old, body = self._stored.get(write.key), _wire(write.body)
        if write.key in self.refuses:
            return self.refuses[write.key]
        if write.verb == "create":
            if old:
                return 409
            new = merge({}, body)
        elif old is None:
            return 404
        elif write.verb == "evict":
            return self._evict(write, old["metadata"]["uid"])
        elif self.conflicts(body.get("preconditions") or body.get("metadata", {}), old):
            return 409
        elif write.verb == "delete":
            return self._delete(write, old)
        else:
            new = merge(old, body)
        if write.subresource == "status":
            new = {**old, "status": new["status"]}
        elif write.kind.name in _WITH_STATUS:
            new["status"] = (old or {}).get("status", {})
        self._store(write.kind, write.namespace, write.name, merge(new, self.mutates.get(write.key, {})))
        return 200

    def conflicts(self, named, stored):
        """The compare-and-swap. A write that names no version is never refused."""
        return named.get("resourceVersion") not in (None, "", stored["metadata"]["resourceVersion"])

    def covering(self, pod):
        budgets = self.list(kinds.BUDGET).values()
        return [each for each in budgets if each.spec.selector.matches(pod.metadata.labels)]

    def _delete(self, write, old):
        if not old["metadata"].get("finalizers"):
            self.remove(write.kind, write.name, write.namespace)
        elif "deletionTimestamp" not in old["metadata"]:
            self.put(write.kind, write.name, {"metadata": {"deletionTimestamp": self.now}}, write.namespace)
        return 200

    def _evict(self, write, uid):
        if write.body["deleteOptions"]["preconditions"]["uid"] != uid:
            return 409
        pod = self.get(kinds.POD, write.name, write.namespace)
        budgets = self.covering(pod)
        if len(budgets) > 1:
            return 500
        for budget in budgets:
            if budget.status.disruptions_allowed < 1:
                return 429
            left = {"status": {"disruptionsAllowed": budget.status.disruptions_allowed - 1}}
            self.put(kinds.BUDGET, budget.name, left, write.namespace)
        self.remove(kinds.POD, write.name, write.namespace)
        return 200

    def _store(self, kind, namespace, name, new):
        key = write_key(kind, namespace, name)
        old = self._stored.get(key)
        first = {"uid": f"uid-{self.revision}", "creationTimestamp": self.now.isoformat(), "generation": 1}
        metadata = {**first, **new.get("metadata", {}), "name": name, "namespace": namespace}
        new = {**new, "metadata": metadata}
        if old:
            metadata["resourceVersion"] = old["metadata"]["resourceVersion"]
            if new == old:
                return
            metadata["generation"] += new.get("spec") != old.get("spec")
        metadata["resourceVersion"] = str(self.revision + 1)
        self._stored[key] = new
        self._record(kind, namespace, name, msgspec.convert(new, kind.type))

    def _record(self, kind, namespace, name, version):
        self.revision += 1
        self._versions[kind.name].setdefault((namespace, name), []).append(version)
        for watcher in self.watchers:
            watcher(kind, version)


def _wire(body):
    return msgspec.json.decode(msgspec.json.encode(body))
