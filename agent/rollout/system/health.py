"""Whether the components that k0s runs for the cluster work as well as they did before the run.

Only k0s's leader applies the system stacks, and they roll out to all Nodes regardless of whose turn it is. So
no host can judge them. The coordinator does, and stores its findings in the run so that its successor can go
on.

Turns wait for pods that fail, and for new images until a few pods have proved them. Only the end of the run waits
for the rest of a rollout, and for a rollout that changes no image.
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
from agent.rollout.system.parts import Part, Standing, parts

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
    # Whether every host has had its turn.
    ending: bool
    # Whether the run's config change keeps pods down on each Node until that Node has had its turn.
    restarts_will_cure: bool = False

    @cached_property
    def _parts(self) -> list[Part]:
        run = self.run
        earlier = run.system.earlier_images if run.system and run.rules.repair else {}
        images = earlier | (run.images.by_version if run.images else {})
        return parts(self.snapshot, images)

    @cached_property
    def _unproven(self) -> UnprovenRollout | None:
        return unproven_rollout(self.run, self.snapshot)

    @cached_property
    def _returned(self) -> list[str]:
        """The Nodes that held a rollout back, and no longer do.

        Empty in a rollback, which does not judge the release that it leaves.
        """
        return [] if self.run.rules.repair else returned_nodes(self._unproven, self.snapshot)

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
        before = {part.name: part.baseline for part in self._parts}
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
        """A digest that changes with anything after which the components must be seen to stay up."""
        restarts = [
            (each.status.version, each.status.journal, each.status.phase in _RESTARTING)
            for each in self.snapshot.controllers
        ]
        config = self.snapshot.cluster_config
        revisions = [part.images or part.revision for part in self._parts]
        return digest(restarts, revisions, config and config.metadata.generation)

    @cached_property
    def _standings(self) -> list[tuple[Part, Standing]]:
        proven = self._last.proven
        return [
            (part, part.standing(self._baseline(part), self._away, proven.get(part.name)))
            for part in (self._parts if self._judging else ())
        ]

    def _parts_that_are(self, *standings: Standing) -> list[Part]:
        return [part for part, standing in self._standings if standing in standings]

    @cached_property
    def down(self) -> list[Part]:
        """The parts that work less well than before, or whose new images are not proven yet."""
        return self._parts_that_are(Standing.DOWN)

    @cached_property
    def _awaited(self) -> list[Part]:
        """The parts that the run waits for now, with those that are down first."""
        replacing = self._parts_that_are(Standing.REPLACING) if self.ending else []
        return [*self.down, *self._parts_that_are(Standing.POD_MISSING), *replacing]

    def _baseline(self, part: Part) -> SystemPart:
        """Return the state to compare the part with.

        In a rollback that changes the part, faults of the outgoing pods do not excuse their replacements.
        """
        before = self._last.before.get(part.name, SystemPart())
        if self.run.rules.repair and before.revision != part.revision:
            return SystemPart(before.revision, images=before.images)
        return before

    @cached_property
    def _away(self) -> set[str]:
        """The Nodes whose pods say nothing about the release."""
        away = {*self.skipped, *(self._unproven.nodes if self._unproven else ())}
        away.difference_update(returned_nodes(self._unproven, self.snapshot))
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
        """The record to store in the run after this pass."""
        last = self._last
        if not self._judging:
            return last
        record = replace(last, mark=self._mark, down=tuple(part.name for part in self.down))
        if last.stage == "Rolling":
            return self._watched(record, anew=self._mark != last.mark)
        return self._watched(record, anew=True) if self._in_doubt else replace(record, stage="Up")

    @property
    def _in_doubt(self) -> bool:
        """Whether components that were seen to work must be watched again.

        Pods that move for a drain, or for reasons of their own, cast no doubt on them while turns remain.
        """
        if self._mark != self._last.mark or self._returned or any(part.failing for part in self.down):
            return True
        return self.ending and any(
            part.progress.unfinished or part.progress.replacing for part in self._awaited
        )

    def _watched(self, record: SystemRecord, anew: bool) -> SystemRecord:
        """Return the record while the components are watched. `anew` starts the watch and its timeout afresh."""
        now = self.snapshot.stamp
        reached = sum(part.progress.reached for part in self._parts)
        advanced = anew or reached > record.reached
        steady = self._steady_since(None if anew or (advanced and self.ending) else record.steady)
        stacks = self.snapshot.system.daemon_sets or self.snapshot.system.deployments
        if steady and not self._awaited and (not stacks or now - steady >= STEADY):
            return self._seen_up(record)
        progressed = now if advanced else record.progressed or now
        return replace(
            record,
            stage="Rolling",
            reached=reached if advanced else record.reached,
            progressed=progressed if self._timed else None,
            steady=steady,
        )

    def _steady_since(self, earlier: datetime | None) -> datetime | None:
        """Return since when the components have stayed up. Until the run is ending, a rollout may go on meanwhile."""
        unsteady = self._awaited if self.ending else self.down
        return None if unsteady else earlier or self.snapshot.stamp

    @property
    def _timed(self) -> bool:
        """Whether the timeout runs. It does only while nothing that the run does could be the cause or the cure."""
        return not (self._in_turn or self._repair_pending)

    @property
    def _repair_pending(self) -> bool:
        """Whether the components may stay down until more hosts have had their turn."""
        repairing = self._last.inherited or self.run.rules.repair
        return self.restarts_will_cure or (self.controllers_pending and repairing)

    def _seen_up(self, record: SystemRecord) -> SystemRecord:
        proven = {
            part.name: part.images
            for part in self._parts
            if part.images and part.progress.proven and part.has_new_images(self._baseline(part))
        }
        return replace(
            record,
            stage="Up",
            inherited=False,
            reached=0,
            progressed=None,
            steady=None,
            proven=record.proven | proven,
            unproven=self._still_unproven(),
        )

    def _still_unproven(self) -> UnprovenRollout | None:
        """Return the rollout that a dead Node still holds back, now that everything else has stayed up."""
        if self.run.rules.repair or not self.moved:
            return self._unproven
        in_turn = {each.name for each in self._in_turn}
        version = self.moved[0].status.version
        return _held_back(version, self._parts, self._last.before, in_turn, self.snapshot)

    @property
    def _deadline(self) -> datetime | None:
        since = self.record.progressed
        return since and since + timedelta(seconds=seconds(self.health_timeout))

    @property
    def finding(self) -> str | None:
        """What is down, in words."""
        return _findings(self.down) if self.down else None

    @cached_property
    def wait(self) -> Wait | None:
        """The wait for the system components, which holds up the next turn and the end of the run."""
        record = self.record
        if (
            self.restarts_will_cure
            or not self.run.rules.await_system
            or (self.controllers_pending and (record.inherited or self.run.rules.repair))
        ):
            return None
        if self._awaited:
            remedy = _LOOK if self.down else f"None needed while pods are being replaced. {_LOOK}"
            return Wait(Code.SYSTEM, _findings(self._awaited), remedy, deadline=self._deadline)
        if record.stage == "Rolling":
            reason = f"watching k0s's system pods, which must stay up for {spoken(STEADY.total_seconds())}"
            return Wait(Code.SYSTEM, reason, "None needed.")
        return None

    @cached_property
    def failure(self) -> str | None:
        """The failure message, with no full stop, once the rollout has made no progress for healthTimeout."""
        deadline = self._deadline
        if not (self._awaited and self.wait and deadline and self.snapshot.now >= deadline):
            return None
        timeout = spoken(seconds(self.health_timeout))
        return f"k0s's system components made no progress for {timeout}: {_findings(self._awaited)}"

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
        if risen := self._risen():
            newest = max(version for version, _ in risen)
            return [member for version, member in risen if version == newest]
        if self._unproven and self._returned:
            return [
                each for each in self.snapshot.controllers if each.status.version == self._unproven.version
            ]
        return []

    def _risen(self) -> list[tuple[Version, Member]]:
        before = {name: Version.of(version) for name, version in self._last.controllers.items()}
        return [
            (each.version, each)
            for each in self.snapshot.controllers
            if each.version and each.version > (before.get(each.name) or each.version)
        ]

    def warnings(self) -> Iterator[str]:
        before = self.record.before
        for part in self._parts:
            was = before.get(part.name, SystemPart())
            broken_before = (part.lacking and was.lacking) or (part.progress.unfinished and was.unfinished)
            if broken_before and part not in self.down:
                yield f"Broken before the run, which does not wait for it: {part.finding}."
        cut_off = {name for name, node in self.snapshot.nodes.items() if node.unreachable}
        for part in self._parts:
            if part.progress.unfinished and (holding := sorted(cut_off.intersection(part.lacking))):
                yield f"{part.name} keeps old pods, since its rollout may wait for {some(holding)} to return."


def _findings(found: list[Part]) -> str:
    return "; ".join(part.finding for part in found[:3])


def _held_back(
    version: str,
    parts: Iterable[Part],
    before: Mapping[str, SystemPart],
    in_turn: Collection[str],
    snapshot: Cluster,
) -> UnprovenRollout | None:
    """Return the rollout of the workloads that have this version's images and lack a pod because a Node is down.

    The dead Node's pod uses up the workload's maxUnavailable, so other Nodes may keep their old pods, and the run ends
    without having seen the images work. Kubernetes goes on with the rollout when the Node returns or is deleted.
    """
    down = {name for name, node in snapshot.nodes.items() if not node.ready and name not in in_turn}
    nodes: set[str] = set()
    baselines = {}
    for part in parts:
        was, holding = before.get(part.name, SystemPart()), down.intersection(part.lacking)
        if holding and part.has_new_images(was):
            nodes |= holding
            lacking = tuple(name for name in was.lacking if name not in holding)
            baselines[part.name] = replace(was, lacking=lacking, unfinished=False)
    return UnprovenRollout(version, tuple(sorted(nodes)), baselines) if nodes else None


def unproven_rollout(run: Run, snapshot: Cluster) -> UnprovenRollout | None:
    """The run's unproven rollout, unless every controller has since been seen on another version."""
    rollout = run.system.unproven if run.system else None
    if rollout and any(each.status.version in ("", rollout.version) for each in snapshot.controllers):
        return rollout
    return None


def returned_nodes(rollout: UnprovenRollout | None, snapshot: Cluster) -> list[str]:
    """Return the rollout's Nodes that are Ready again, or have been deleted."""
    names = rollout.nodes if rollout else ()
    return [name for name in names if name not in snapshot.nodes or snapshot.nodes[name].ready]
