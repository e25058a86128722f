"""Leases in kube-node-lease: a controller's sign of life, and leadership."""

import contextlib
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime

from .common import background, log
from .kube import ApiError, Client

_LEASES = "/apis/coordination.k8s.io/v1/namespaces/{}/leases"
_DURATION = 60
_RENEW = 5
# k0s retries every 5 s, which is less than its restart takes. A restart is quicker here, and the
# retry with it, so that leadership still moves to another controller.
_RETRY = 1


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _taken(spec: dict) -> bool:
    if not (spec.get("holderIdentity") and spec.get("renewTime")):
        return False
    return datetime.fromisoformat(spec["renewTime"]).timestamp() + spec["leaseDurationSeconds"] > time.time()


def release(api: Client, namespace: str, name: str, is_ours: Callable[[str], bool]) -> None:
    path = f"{_LEASES.format(namespace)}/{name}"
    # With the API down the Lease simply expires.
    with contextlib.suppress(ApiError):
        lease = api.find(path, timeout=2)
        if lease and is_ours(lease["spec"].get("holderIdentity", "")):
            lease["spec"] |= {"holderIdentity": "", "leaseDurationSeconds": 1, "renewTime": _now()}
            api.call("PUT", path, lease, timeout=2)


class Lease:
    """Contends from `with` until its end, then releases."""

    def __init__(self, api: Client, name: str, holder: str) -> None:
        self._api, self._name, self._holder = api, name, holder
        self._done = threading.Event()
        self._held_until = 0.0
        self.on_acquired: list[Callable[[], None]] = []

    @property
    def held(self) -> bool:
        return time.monotonic() < self._held_until

    def __enter__(self) -> "Lease":
        self._thread = background(self._contend)
        return self

    def __exit__(self, *_) -> None:
        self._done.set()
        self._thread.join()
        if self.held:
            self._held_until = 0
            release(self._api, "kube-node-lease", self._name, lambda holder: holder == self._holder)

    def _contend(self) -> None:
        while not self._done.is_set():
            was_held = self.held
            try:
                self._held_until = time.monotonic() + 3 * _RENEW if self._claim() else 0
            except ApiError as error:
                log(f"Failed to update Lease {self._name}: {error}", "debug")
            if self.held and not was_held:
                log(f"Acquired Lease {self._name}")
                for callback in self.on_acquired:
                    callback()
            self._done.wait(_RENEW if self.held else _RETRY)

    def _claim(self) -> bool:
        leases = _LEASES.format("kube-node-lease")
        lease = self._api.find(f"{leases}/{self._name}", timeout=3)
        spec = lease["spec"] if lease else {"leaseTransitions": -1}
        if spec.get("holderIdentity") != self._holder:
            if _taken(spec):
                return False
            spec |= {"acquireTime": _now(), "leaseTransitions": spec.get("leaseTransitions", 0) + 1}
        spec |= {"holderIdentity": self._holder, "leaseDurationSeconds": _DURATION, "renewTime": _now()}
        if lease:
            self._api.call("PUT", f"{leases}/{self._name}", lease, timeout=3)
        else:
            self._api.call("POST", leases, {"metadata": {"name": self._name}, "spec": spec}, timeout=3)
        return True


class Alone:
    """The leadership of a controller that no other can join."""

    held = True

    def __init__(self) -> None:
        self.on_acquired: list[Callable[[], None]] = []
