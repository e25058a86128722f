"""Simulated workers against a real API server. Each has its own credentials, watch and connection.

They are the simulation's machines, so the product's own code answers the orders and makes the status.
"""

import asyncio
import json
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import msgspec

from agent.api.host import Role
from agent.api.kinds import HOST, NODE
from agent.api.meta import NAMESPACE, replacing_patch, to_json
from tests.sim.machine import Machine
from tests.sim.promises import Unchecked

RESTART_SECONDS = 2
_LOOK_EVERY = 0.5


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


async def events(connection, path):
    """For ever. A watch that is refused or dropped is made again."""
    while True:
        async for line in connection.watch(path):
            event = msgspec.json.decode(line, type=_Event)
            if event.type in ("ADDED", "MODIFIED", "DELETED"):
                yield event.type, event.object
        await asyncio.sleep(1)


class _World:
    """What a machine asks of the simulation's cluster."""

    promises, say, steps, pace = Unchecked(), None, 0, 8
    etcd_leader, etcd_members, migrates_at = "", (), ""
    heartbeats = upkeep = False
    restarts_containers = None
    k0s_yaml = {}
    uptime = property(lambda _: time.monotonic())
    api = property(lambda _: SimpleNamespace(now=datetime.now(UTC), get=lambda *_: None))
    started = ask_etcd = staticmethod(lambda: None)


class Worker(Machine):
    def __init__(self, fleet, name, version):
        self._fleet, self._latest, self._woken = fleet, None, asyncio.Event()
        super().__init__(_World(), name, Role.WORKER, version)

    def start_k0s(self):
        super().start_k0s()
        if self.starts > 1:
            self.ill = True
            self._fleet.tasks.create_task(self._come_up())

    def stop_k0s(self):
        super().stop_k0s()
        self._fleet.note(down=self.name)

    async def _come_up(self):
        await asyncio.sleep(RESTART_SECONDS)
        await self._fleet.admin.must(
            "PATCH", f"{NODE.path('', self.name)}/status", node(self.name, self.version)
        )
        self.ill = False
        self._fleet.down.discard(self.name)
        await self._keep_time()

    async def listen(self, connection):
        async for _, raw in events(
            connection, f"{HOST.path(NAMESPACE)}?fieldSelector=metadata.name={self.name}"
        ):
            self._take(raw)

    async def act(self, connection):
        while await self._woken.wait():
            self._woken.clear()
            if write := self.work(self._latest):
                path = f"{HOST.path(NAMESPACE, self.name)}/status"
                change = replacing_patch(to_json(self._latest.status), to_json(write.body["status"]))
                status, reply = await connection.ask("PATCH", path, write.body | {"status": change})
                assert status in (200, 409, 429), reply
                if status == 200:
                    self._take(reply)
                elif status == 429:
                    asyncio.get_running_loop().call_later(1, self._woken.set)
            elif self.rebooting or (self.journal.attempt and not self.waits_for_time):
                self._woken.set()

    async def _keep_time(self):
        """No event marks the end of a probation."""
        while self.journal.attempt:
            self._woken.set()
            await asyncio.sleep(_LOOK_EVERY)

    def _take(self, raw):
        """Keep the newest Host. Machine's own `_host` cannot hold it, because a reboot clears that."""
        host, known = HOST.decode(bytes(raw)), self._latest
        if not known or int(host.metadata.resource_version) > int(known.metadata.resource_version):
            self._latest = host
            self._woken.set()


def node(name, version):
    beat = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    conditions = [{"type": "Ready", "status": "True", "lastHeartbeatTime": beat}]
    status = {"conditions": conditions, "nodeInfo": {"kubeletVersion": version.rpartition(".")[0]}}
    return {"metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}}, "status": status}


class Fleet:
    def __init__(self, plane, tasks, names, version):
        self.tasks, self.admin = tasks, plane.connect()
        self.cordoned, self.down = set(), set()
        # The most hosts that were cordoned or down at once.
        self.most_out = 0
        self._plane = plane
        self.workers = {name: Worker(self, name, version) for name in names}

    async def join(self):
        for name, worker in self.workers.items():
            await self.admin.must("POST", NODE.path(""), node(name, worker.version))
        self.tasks.create_task(self._count_cordons())

    def start(self):
        for name, worker in self.workers.items():
            self.tasks.create_task(worker.listen(self._plane.connect(name)))
            self.tasks.create_task(worker.act(self._plane.connect(name)))

    def note(self, down=None):
        self.down |= {down} - {None}
        self.most_out = max(self.most_out, len(self.cordoned | self.down))

    async def _count_cordons(self):
        async for _, raw in events(self._plane.connect(), f"{NODE.path('')}?"):
            found = json.loads(bytes(raw))
            name = found["metadata"]["name"]
            (self.cordoned.add if found["spec"].get("unschedulable") else self.cordoned.discard)(name)
            self.note()
