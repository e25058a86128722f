"""An API server in memory. It keeps every version of every object, so that a read can be stale."""

from collections import defaultdict
from datetime import UTC, datetime

import msgspec

from agent.api import kinds
from agent.api.meta import to_json
from agent.api.upgradekinds import FREEZE, UPGRADE
from agent.rollout.cluster.writes import Write, write_key
from tests.sim.forks import fork

_WITH_STATUS = (UPGRADE.name, kinds.HOST.name, FREEZE.name)


def merge(target, change):
    """RFC 7386. Neither is changed. A struct in `change` replaces what is there, which saves encoding it."""
    if isinstance(target, msgspec.Struct):
        target = to_json(target)
    result = dict(target) if type(target) is dict else {}
    for key, value in change.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merge(result.get(key), value) if type(value) is dict else value
    return result


class Api:
    def __init__(self):
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.revision = 0
        # By `Write.key`: the status with which an admission webhook refuses.
        self.refuses = {}
        # By `Write.key`: the merge patch that a mutating webhook adds.
        self.mutates = {}
        # Each is called with the kind, the name and the new object after a change.
        self.watchers = []
        # By `Write.key`: each object as JSON, and its kind, namespace and name.
        self._stored, self._places = {}, {}
        # By kind, then by namespace and name. A deletion is a version too: None.
        self._versions = defaultdict(dict)
        # By kind: the newest of each object by name, until one of them changes.
        self._lists = {}

    def fork(self):
        versions = defaultdict(dict, {kind: dict(objects) for kind, objects in self._versions.items()})
        return fork(self, watchers=[], _versions=versions)

    def get(self, kind, name, namespace="", pick=None):
        """`pick` chooses among the versions of the object. With none, the newest is read."""
        versions = self._versions[kind.name].get((namespace, name), (None,))
        return pick(versions) if pick else versions[-1]

    def list(self, kind, pick=None):
        """By name. The caller must not change it."""
        if pick:
            return {each.name: each for each in map(pick, self._versions[kind.name].values()) if each}
        if (listed := self._lists.get(kind.name)) is None:
            objects = self._versions[kind.name].items()
            listed = self._lists[kind.name] = {name: each[-1] for (_, name), each in objects if each[-1]}
        return listed

    def fingerprint(self):
        return hash(msgspec.json.encode(self._stored))

    def forget_history(self):
        for objects in self._versions.values():
            objects.update({key: versions[-1:] for key, versions in objects.items()})

    def restore(self, backup):
        """Every object goes back to what a fork holds, and every watch starts afresh."""
        for key, (kind, namespace, name) in self._places.items():
            if key in backup._stored:
                self._store(kind, namespace, name, backup._stored[key])
            elif key in self._stored:
                self.remove(kind, name, namespace)
        self.forget_history()

    def put(self, kind, name, change, namespace=""):
        """Create or change an object, status too, whatever its version: as Kubernetes or a person would."""
        old = self._stored.get(write_key(kind, namespace, name))
        self._store(kind, namespace, name, merge(old, _wire(change)))

    def put_status(self, kind, name, status, namespace=""):
        """Replace the whole status with that struct."""
        self._store(
            kind, namespace, name, {**self._stored[write_key(kind, namespace, name)], "status": status}
        )

    def remove(self, kind, name, namespace=""):
        del self._stored[write_key(kind, namespace, name)]
        self._record(kind, namespace, name, None)

    def apply(self, write: Write) -> int:
        """Gives the HTTP status."""
        key, body = write.key, write.body
        old = self._stored.get(key)
        if key in self.refuses:
            return self.refuses[key]
        if write.verb == "create":
            if old:
                return 409
            new = merge({}, _wire(body))
        elif old is None:
            return 404
        elif write.verb == "evict":
            return self._evict(write, old["metadata"]["uid"])
        elif self.conflicts(body.get("preconditions") or body.get("metadata", {}), old):
            return 409
        elif write.verb == "delete":
            return self._delete(write, old)
        elif write.subresource == "status":
            status = body["status"]
            new = merge(old, {"status": _wire(status) if type(status) is dict else status})
        else:
            new = merge(old, _wire(body))
        if write.subresource != "status" and write.kind.name in _WITH_STATUS:
            new["status"] = (old or {}).get("status", {})
        if key in self.mutates:
            new = merge(new, self.mutates[key])
        self._store(write.kind, write.namespace, write.name, new)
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
        first = {} if old else {"uid": f"uid-{self.revision}", "creationTimestamp": self.now, "generation": 1}
        metadata = {**first, **new.get("metadata", {}), "name": name, "namespace": namespace}
        new = {**new, "metadata": metadata}
        if old:
            metadata["resourceVersion"] = old["metadata"]["resourceVersion"]
            if new == old:
                return
            metadata["generation"] += new.get("spec") != old.get("spec")
        metadata["resourceVersion"] = str(self.revision + 1)
        self._stored[key] = new
        if not old:
            self._places[key] = (kind, namespace, name)
        self._record(kind, namespace, name, msgspec.convert(new, kind.type))

    def _record(self, kind, namespace, name, version):
        self.revision += 1
        objects = self._versions[kind.name]
        objects[namespace, name] = (*objects.get((namespace, name), ()), version)
        self._lists.pop(kind.name, None)
        for watcher in self.watchers:
            watcher(kind, name, version)


def _wire(body):
    return msgspec.json.decode(msgspec.json.encode(body))
