"""The coordinator's thread: hold the Lease, then observe, decide and write."""

import contextlib
import logging
import math
import re
import socket
import time
import uuid
from dataclasses import replace
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

from agent import __version__
from agent.api.core import Lease
from agent.api.errors import AgentError
from agent.api.kinds import CRD, LEASE, NAMESPACE_KIND
from agent.api.meta import GROUP, NAMESPACE
from agent.api.schema import crds
from agent.api.slots import LEASE_NAME, LEDGER_FORMAT, ledger_patch, read_ledger
from agent.api.upgradekinds import UPGRADE
from agent.coordinator.election import Election
from agent.coordinator.notifier import Deliver, Notifier
from agent.coordinator.observer import Fetchers, Observer
from agent.coordinator.proven import ProvenCache
from agent.coordinator.writer import MOST_UNDER_WAY, Writer
from agent.kube.cache import Cache
from agent.kube.client import Client, ignoring
from agent.rollout.cluster.snapshot import Cluster
from agent.rollout.cluster.writes import OURS, Write, patch, write_key
from agent.rollout.decide import decide_turns
from agent.rollout.focus import Focus
from agent.runtime.loop import Loop

# With fewer hosts than this, a whole decision takes only a few milliseconds, so no focused ones are made.
LARGE = 50
# The next whole decision is due after this many times the duration of the last, and within WHOLE_WITHIN seconds.
WHOLE_DECISION_COST_RATIO = 30
WHOLE_WITHIN = 20.0


log = logging.getLogger(__name__)
TICK = 1.0
# After PASS seconds a pass stops writing and observes again, so that its decisions stay fresh and the Lease
# is renewed in time. In a large cluster deciding is costly, so a pass may write for up to LONGEST_PASS
# seconds.
PASS, LONGEST_PASS = 1.0, 4.0
# Ending one host's turn and starting the next takes five passes. The Upgrade's status update waits for those,
# for at most this many seconds.
STATUS_WITHIN = 0.25
# After a decision that took this many seconds, a status update alone is no reason to decide again at once.
COSTLY = 0.05
# The rate limit on deciding saves up this many idle seconds, so that the few passes between one host's turn
# and the next need no sleep between them.
BURST = 0.5
_LEASE_KEY = write_key(LEASE, NAMESPACE, LEASE_NAME)
VERSION_ANNOTATION = f"{GROUP}/agent-version"


class DecisionPacer:
    """Chooses between a whole decision, over all hosts, and a cheaper focused one, over the hosts that matter now.

    This keeps the time spent on deciding to a fixed share of a large run.
    """

    def __init__(self) -> None:
        # Whether the last decision was a whole one.
        self.whole = True
        self._focus: Focus | None = None
        self._whole_due = 0.0

    @property
    def focused(self) -> bool:
        """Whether the next decision may be a focused one, which does not write the Upgrade's status."""
        return self._focus is not None

    def decide(self, snapshot: Cluster) -> list[Write]:
        """Return the writes that are due, from the cheaper decision if that is possible and no whole one is due."""
        began, focus, self._focus = time.monotonic(), self._focus, None
        found = focus.decide(snapshot) if focus and began < self._whole_due else None
        self.whole = found is None
        if found:
            writes, self._focus = found
            return writes
        writes, turns = decide_turns(snapshot)
        self._focus = Focus.of(turns) if len(snapshot.hosts) >= LARGE else None
        self._whole_due = time.monotonic() + min(
            WHOLE_DECISION_COST_RATIO * (time.monotonic() - began), WHOLE_WITHIN
        )
        return writes

    def widen(self) -> None:
        """Make the next decision look at all hosts."""
        self._focus = None


class Coordinator(Loop):
    def __init__(
        self,
        client: Client,
        hosted: bool = False,
        fetchers: Fetchers | None = None,
        deliver: Deliver | None = None,
    ) -> None:
        super().__init__("coordinator")
        # The last snapshot, while this process holds the Lease.
        self.snapshot: Cluster | None = None
        # Why the coordinator cannot do its work, or "" if it can.
        self.problem = ""
        self.proven = ProvenCache(client)
        self._client = client
        self._hosted, self._fetchers = hosted, fetchers
        self._election = Election(f"{socket.gethostname()}_{uuid.uuid4().hex[:12]}")
        self._leases = Cache(client, LEASE, self.wake, NAMESPACE, fields=f"metadata.name={LEASE_NAME}")
        self._writer = Writer(client, self.wake)
        self._pacer = DecisionPacer()
        self._observer: Observer | None = None
        self._installed = False
        self._status_due: float | None = None
        self._rest_until = 0.0
        self._leases.start()
        self._notifier = Notifier(client, deliver) if deliver else None
        if self._notifier:
            self._notifier.start()

    def once(self) -> float:
        try:
            delay = self._pass()
        except AgentError as error:
            if not self.problem:
                log.warning("cannot coordinate: %s", error)
            # The cause may be that someone deleted the namespace or a CRD.
            self.problem, self._installed = str(error), False
            self.rest(TICK / 4)
            return TICK
        if self.problem:
            log.info("the cluster can be coordinated again")
        self.problem = ""
        return delay

    def finish(self) -> None:
        if resignation := self._election.resignation(self._lease()):
            with contextlib.suppress(AgentError):
                self._writer.send(resignation, self._leases)
        self._writer.close()
        self._close()

    def depose(self) -> None:
        """Stop the coordinator, and end its watches even if its thread is hung.

        This can block, since the hung thread may hold a lock that it needs.
        """
        self.stop()
        self._close()

    def _close(self) -> None:
        self._step_down()
        self._leases.stop()
        if self._notifier:
            self._notifier.stop()

    def _pass(self) -> float:
        """Take or renew the Lease and, as its holder, decide and write once. Return the seconds until the next pass."""
        for write in self._writer.landed():
            self._record(write)
        # Do not step down while a renewal is still in flight, since leading again would mean listing the
        # whole cluster.
        if not (self._election.leads(self._lease(), time.monotonic()) or self._writer.is_writing(_LEASE_KEY)):
            self._step_down()
        if self._leases.problem:
            raise AgentError(self._leases.problem)
        if not self._leases.synced:
            return TICK
        self._campaign()
        lease = self._lease()
        if lease is None or not self._election.leads(lease, time.monotonic()):
            return TICK
        if self._observer is None:
            log.info("this host is the coordinator now")
            self._observer = Observer(self._client, self.wake, self._hosted, self._fetchers)
        began = time.monotonic()
        if snapshot := self._observer.snapshot(lease, datetime.now(UTC)):
            self.snapshot = replace(snapshot, refusals=dict(self._writer.refusals))
            if self._notifier:
                self._notifier.lead(snapshot)
            return 0 if self._act(self.snapshot, began) else TICK
        return TICK

    def _campaign(self) -> None:
        """Prepare the cluster for coordination, and take or renew the Lease if that is due."""
        # This raises if the slots on the Lease have a newer format, which leaves the Lease free for the newer
        # agent.
        ledger = read_ledger(held) if (held := self._lease()) else None
        if not self._installed or held is None:
            install(self._client)
            self._installed = True
        if held and ledger and ledger.format < LEDGER_FORMAT:
            # An older coordinator would ignore Freezes, so raise the format of the slots. The older one stops
            # as soon as it sees that, and its Lease expires.
            self._send_all([patch(LEASE, held, ledger_patch(ledger))], math.inf)
        takes = self._writer.took.get(LEASE.name, 0)
        if renewal := self._election.due(self._lease(), time.monotonic(), datetime.now(UTC), takes):
            self._send_all([renewal], math.inf)

    def _act(self, snapshot: Cluster, began: float) -> bool:
        """Decide, and send the writes. Return whether another pass should follow at once."""
        writes = self._pacer.decide(snapshot)
        deciding_took = time.monotonic() - began
        if self._pacer.whole:
            self._writer.keep_only(writes)
        until = time.monotonic() + min(max(PASS, 30 * deciding_took), LONGEST_PASS)
        urgent = list(takewhile(lambda write: write.kind is not UPGRADE, writes))
        landed, others = self._send_all(urgent, until), writes[len(urgent) :]
        if others and not self._may_report(busy=bool(landed) and not self._pacer.focused):
            others = [write for write in others if write.kind is not UPGRADE]
        landed += self._send_all(others, until)
        if time.monotonic() >= until:
            self._pacer.widen()
            return True
        if not landed or (deciding_took > COSTLY and all(write.kind is UPGRADE for write in landed)):
            # In a busy cluster, watch events never stop. This sleep limits deciding to a fifth of one core.
            self._rest_until = (
                max(self._rest_until, began - BURST) + deciding_took + min(4 * deciding_took, LONGEST_PASS)
            )
            self.rest(max(self._rest_until - time.monotonic(), 0))
        return bool(landed)

    def _send_all(self, writes: list[Write], until: float) -> list[Write]:
        """Send the writes in batches until the deadline, and return those that were applied."""
        landed = []
        for first in range(0, len(writes), MOST_UNDER_WAY):
            # A coordinator that was deposed while it hung wakes up with stale decisions. It must not send
            # them, since an eviction is not a compare-and-swap.
            if self._stopped.is_set() or time.monotonic() >= until:
                break
            batch = ((each, self._cache_of(each)) for each in writes[first : first + MOST_UNDER_WAY])
            for write in self._writer.send_together(batch):
                landed.append(write)
                self._record(write)
        return landed

    def _record(self, write: Write) -> None:
        """Log the Event that a successful write carries, and record it on its Upgrade."""
        if write.note:
            upgrade = self.snapshot.upgrades.get(write.note.upgrade) if self.snapshot else None
            self._writer.record(write.note, upgrade)

    def _may_report(self, busy: bool) -> bool:
        """Whether to write the Upgrade's status in this pass.

        A `busy` pass is followed at once by another with a newer status, so the write is put off, for at most
        STATUS_WITHIN seconds.
        """
        due = self._status_due or time.monotonic() + STATUS_WITHIN
        self._status_due = due if busy and time.monotonic() < due else None
        return self._status_due is None

    def _cache_of(self, write: Write) -> Cache[Any] | None:
        """Return the watch cache that should store the reply to this write, so that the next pass sees its effect."""
        return (
            self._leases
            if write.kind is LEASE
            else self._observer.cache(write.kind)
            if self._observer
            else None
        )

    def _lease(self) -> Lease | None:
        lease = next(iter(self._leases.items().values()), None)
        self._election.observe(lease, time.monotonic())
        return lease

    def _step_down(self) -> None:
        if self._observer:
            log.info("this host is no longer the coordinator")
            self._observer.close()
        if self._notifier:
            self._notifier.step_down()
        self._observer = self.snapshot = None
        self._pacer.widen()


def install(client: Client) -> None:
    """Create the agent's namespace and CRDs, or update the CRDs unless a newer agent wrote them."""
    if client.get(NAMESPACE_KIND, NAMESPACE) is None:
        with ignoring(409):
            client.create(NAMESPACE_KIND, {"metadata": {"name": NAMESPACE, "labels": OURS}})
    for crd in crds():
        installed = client.get(CRD, crd["metadata"]["name"])
        with ignoring(409):
            if installed is None:
                client.create(CRD, crd)
            elif not is_newer(installed.metadata.annotations.get(VERSION_ANNOTATION, ""), __version__):
                metadata = {**crd["metadata"], "resourceVersion": installed.metadata.resource_version}
                client.patch(CRD, installed.name, {"metadata": metadata, "spec": crd["spec"]})


def is_newer(theirs: str, ours: str) -> bool:
    def numbers(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"[0-9]+", version)[:3]]

    return numbers(theirs) > numbers(ours)
