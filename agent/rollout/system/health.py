"""Whether the components that k0s runs for the cluster work as well as they did before the run.

Only k0s's leader applies the system stacks, and they roll out to all Nodes regardless of whose turn it is. So
no host can judge them. The coordinator does, and stores its findings in the run so that its successor can go
on.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from msgspec.structs import replace

from agent.api.host import State
from agent.api.meta import digest
from agent.api.run import Run, SystemPart, SystemRecord, UnprovenRollout
from agent.api.slots import node_mark
from agent.api.units import seconds, some, spoken
from agent.api.waits import Code, Wait
from agent.k0s import system
from agent.k0s.version import Version
from agent.rollout.cluster.snapshot import Cluster, Member
from agent.rollout.system.parts import Part, parts

# How long the components must stay up. A pod with no probe is Ready until it crashes, and a leader that died
# seems alive for RENEWED_WITHIN.
STEADY = timedelta(seconds=system.RENEWED_WITHIN)
_LOOK = f"See `kubectl -n {system.NAMESPACE} get pods -o wide`, the logs of those pods, and k0s's log."
_RESTARTING = (State.SWITCHING, State.VERIFYING, State.ROLLING_BACK)
_MOST_IMAGE_LISTS = 6


def left_by(last: Run | None) -> SystemRecord | None:
    """Return the components that the last run left down, with their baselines from before that run.

    The next run inherits them, so that it does not excuse them as having been broken beforehand.
    """
    record = last.system if last else None
    if record is None or not record.down:
        return None
    before = {name: record.before.get(name, SystemPart()) for name in record.down}
    return SystemRecord(before=before, down=record.down, inherited=True)


def first_record(last: Run | None) -> SystemRecord | None:
    """The record with which a run starts: what the last run left down or unproven, and the images it knew."""
    if last is None or last.system is None:
        return None
    images = last.system.earlier_images | (last.images.by_version if last.images else {})
    newest = sorted(filter(Version.of, images), key=Version.parse)[-_MOST_IMAGE_LISTS:]
    return replace(
        left_by(last) or SystemRecord(),
        unproven=last.system.unproven,
        earlier_images={version: images[version] for version in newest},
    )


@dataclass(frozen=True)
class SystemHealth:
    run: Run
    snapshot: Cluster
    health_timeout: str
    skipped: tuple[str, ...]
    # Whether the run may have changed anything yet.
    touched: bool
    controllers_pending: bool

    @cached_property
    def _parts(self) -> list[Part]:
        run = self.run
        earlier = run.system.earlier_images if run.system and run.rules.repair else {}
        images = earlier | (run.images.by_version if run.images else {})
        return parts(self.snapshot, images)

    @cached_property
    def _unproven(self) -> UnprovenRollout | None:
        return standing(self.run, self.snapshot)

    @cached_property
    def _returned(self) -> list[str]:
        """The Nodes that held a rollout back, and no longer do.

        Empty in a rollback, which does not judge the release that it leaves.
        """
        return [] if self.run.rules.repair else returned(self._unproven, self.snapshot)

    @cached_property
    def _last(self) -> SystemRecord:
        """The record before this pass.

        A rollout that resumes keeps its baseline from before its release, even in a later run.
        """
        record = self._with_baseline
        resumed = self._unproven.before if self._unproven and self._returned else {}
        return replace(record, before=record.before | resumed, unproven=self._unproven)

    @property
    def _judging(self) -> bool:
        last = self._last
        return bool(self.touched or self._returned or last.inherited or last.stage != "Before")

    @property
    def _with_baseline(self) -> SystemRecord:
        """The stored record, whose baseline is refreshed from the present state until the run's first turn."""
        stored = self.run.system or SystemRecord()
        if stored.stage != "Before" or (self.touched and stored.mark):
            return stored
        before = {
            part.name: SystemPart(part.revision, part.lacking, bool(part.unfinished)) for part in self._parts
        }
        return replace(
            stored,
            before=before | (stored.before if stored.inherited else {}),
            controllers={each.name: each.status.version for each in self.snapshot.controllers},
            # With no baseline from before the first turn, the stacks may have changed. An empty mark makes
            # `record` treat them as changed.
            mark="" if self.touched or stored.inherited else self._mark,
        )

    @cached_property
    def _mark(self) -> str:
        restarts = [
            (each.status.version, each.status.journal, each.status.phase in _RESTARTING)
            for each in self.snapshot.controllers
        ]
        config = self.snapshot.cluster_config
        revisions = [part.revision for part in self._parts]
        return digest(restarts, revisions, config and config.metadata.generation)

    @cached_property
    def down(self) -> list[Part]:
        """The parts that work less well than before."""
        if not self._judging:
            return []
        return [part for part in self._parts if part.is_worse(self._baseline(part), self._away)]

    def _baseline(self, part: Part) -> SystemPart:
        """Return the state to compare the part with.

        In a rollback that changes the part, faults of the outgoing pods do not excuse their replacements.
        """
        before = self._last.before.get(part.name, SystemPart())
        return SystemPart() if self.run.rules.repair and before.revision != part.revision else before

    @cached_property
    def _away(self) -> set[str]:
        """The Nodes whose pods say nothing about the release."""
        away = {*self.skipped, *(self._unproven.nodes if self._unproven else ())}
        away.difference_update(returned(self._unproven, self.snapshot))
        away.update(each.name for each in self._in_turn)
        lacking = (self.snapshot.nodes.get(name) for part in self._parts for name in part.lacking)
        for node in filter(None, lacking):
            joined = node.metadata.creation_timestamp
            if node.unreachable or (joined and joined > self.run.started):
                away.add(node.name)
        return away

    @cached_property
    def _in_turn(self) -> list[Member]:
        """The hosts whose slot is still open on the Host or the Node, as opposed to only waiting for workloads."""
        held = ((slot, self.snapshot.members.get(slot.host)) for slot in self.snapshot.ledger.slots)
        return [
            member
            for slot, member in held
            if member
            if member.host.spec.order.mark < slot.closed
            or (member.node and node_mark(member.node) < slot.closed)
        ]

    @cached_property
    def record(self) -> SystemRecord:
        last, now = self._last, self.snapshot.stamp
        if not self._judging:
            return last
        changed = self._mark != last.mark or bool(self._returned and last.stage != "Rolling")
        record = replace(last, mark=self._mark, down=tuple(part.name for part in self.down))
        # Pods that move for a drain, or for reasons of their own, cast no doubt on a release that was seen to work.
        if last.stage != "Rolling" and not changed and not any(part.failing for part in self.down):
            return replace(record, stage="Up")
        anew = changed or last.stage != "Rolling"
        progress = sum(part.progress for part in self._parts)
        advanced = anew or progress > last.reached
        steady = None if self.down else now if advanced else last.steady or now
        stacks = self.snapshot.system.daemon_sets or self.snapshot.system.deployments
        if steady and (not stacks or now - steady >= STEADY):
            record = replace(record, stage="Up", inherited=False, reached=0, progressed=None, steady=None)
            return replace(record, unproven=self._still_unproven())
        # The timeout runs only while nothing that the run does could be the cause or the cure.
        timed = not (
            self._in_turn or (self.controllers_pending and (last.inherited or self.run.rules.repair))
        )
        return replace(
            record,
            stage="Rolling",
            reached=progress if advanced else last.reached,
            progressed=(now if advanced else last.progressed or now) if timed else None,
            steady=steady,
        )

    def _still_unproven(self) -> UnprovenRollout | None:
        """Return the rollout that a dead Node still holds back, now that everything else has stayed up."""
        if self.run.rules.repair or not self.moved:
            return self._unproven
        in_turn = {each.name for each in self._in_turn}
        version = self.moved[0].status.version
        return held_back(version, self._parts, self._last.before, in_turn, self.snapshot)

    @property
    def _deadline(self) -> datetime | None:
        since = self.record.progressed
        return since and since + timedelta(seconds=seconds(self.health_timeout))

    @property
    def finding(self) -> str:
        return "; ".join(part.finding for part in self.down[:3])

    @cached_property
    def wait(self) -> Wait | None:
        """The wait for the system components, which holds up the next turn and the end of the run."""
        record, rules = self.record, self.run.rules
        if not rules.await_system or (self.controllers_pending and (record.inherited or rules.repair)):
            return None
        if self.down:
            return Wait(Code.SYSTEM, self.finding, _LOOK, deadline=self._deadline)
        if record.stage == "Rolling":
            reason = f"watching k0s's system pods, which must stay up for {spoken(STEADY.total_seconds())}"
            return Wait(Code.SYSTEM, reason, "None needed.")
        return None

    @cached_property
    def failure(self) -> str:
        """The failure message, with no full stop, once the rollout has made no progress for healthTimeout.

        Otherwise "".
        """
        deadline = self._deadline
        if not (self.down and self.wait and deadline and self.snapshot.now >= deadline):
            return ""
        return f"k0s's system components made no progress for {spoken(seconds(self.health_timeout))}: {self.finding}"

    @property
    def broken_by_release(self) -> bool:
        """Whether a part is down that has changed since the run began."""
        before = self.record.before
        return self.record.stage == "Rolling" and any(
            part.name not in before or before[part.name].revision != part.revision for part in self.down
        )

    @property
    def undecided(self) -> bool:
        """Whether it is too early to say if the controllers must go back."""
        timed = self.record.progressed is not None
        return bool(self.moved and self.wait and timed and not self.failure)

    @cached_property
    def moved(self) -> list[Member]:
        """The controllers on the newest version that the run has brought, or whose rollout has resumed."""
        before = {name: Version.of(version) for name, version in self._last.controllers.items()}
        risen = [
            (each.version, each)
            for each in self.snapshot.controllers
            if each.version and each.version > (before.get(each.name) or each.version)
        ]
        if not risen and self._unproven and self._returned:
            return [e for e in self.snapshot.controllers if e.status.version == self._unproven.version]
        newest = max((version for version, _ in risen), default=None)
        return [member for version, member in risen if version == newest]

    def warnings(self) -> Iterator[str]:
        before = self.record.before
        for part in self._parts:
            was = before.get(part.name, SystemPart())
            broken_before = (part.lacking and was.lacking) or (part.unfinished and was.unfinished)
            if broken_before and part not in self.down:
                yield f"Broken before the run, which does not wait for it: {part.finding}."
        cut_off = {name for name, node in self.snapshot.nodes.items() if node.unreachable}
        for part in self._parts:
            if part.unfinished and (holding := sorted(cut_off.intersection(part.lacking))):
                yield f"{part.name} keeps old pods, since its rollout may wait for {some(holding)} to return."


# Rollouts of system pods that a dead Node holds back.
#
# The dead Node's pod uses up the workload's maxUnavailable, so others may keep their old pods, and the run ends
# without having seen the release's images work. The rollout goes on when the Node returns or is deleted.


def held_back(
    version: str,
    parts: Iterable[Part],
    before: Mapping[str, SystemPart],
    in_turn: Collection[str],
    snapshot: Cluster,
) -> UnprovenRollout | None:
    """Return the rollout of the workloads that this version changed and that lack a pod because a Node is down."""
    down = {name for name, node in snapshot.nodes.items() if not node.ready and name not in in_turn}
    nodes: set[str] = set()
    baselines = {}
    for part in parts:
        was, holding = before.get(part.name, SystemPart()), down.intersection(part.lacking)
        if holding and was.revision != part.revision:
            nodes |= holding
            baselines[part.name] = SystemPart(was.revision, tuple(n for n in was.lacking if n not in holding))
    return UnprovenRollout(version, tuple(sorted(nodes)), baselines) if nodes else None


def standing(run: Run, snapshot: Cluster) -> UnprovenRollout | None:
    """The run's unproven rollout, unless every controller has since been seen on another version."""
    rollout = run.system.unproven if run.system else None
    if rollout and any(each.status.version in ("", rollout.version) for each in snapshot.controllers):
        return rollout
    return None


def returned(rollout: UnprovenRollout | None, snapshot: Cluster) -> list[str]:
    """Return the rollout's Nodes that are Ready again, or have been deleted."""
    names = rollout.nodes if rollout else ()
    return [name for name in names if name not in snapshot.nodes or snapshot.nodes[name].ready]
