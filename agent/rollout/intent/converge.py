"""`spec.converge` and `workers.maxAbsent`: the hosts that a run passes, and those that get one later."""

from agent.api.host import State
from agent.api.upgrade import Run, Upgrade, UpgradeSpec
from agent.releases.version import Version, is_older
from agent.rollout.cluster.selection import select
from agent.rollout.cluster.snapshot import Member, Snapshot


def is_dead(member: Member) -> bool:
    return not member.controller and member.node is not None and not member.node.ready


def dead_before_their_turn(members: list[Member], run_key: str, snapshot: Snapshot) -> list[str]:
    """One that died in its turn, or after it, may have died of the release. Only a person passes that."""
    slots = {slot.host for slot in snapshot.ledger.slots}

    def touched(member: Member) -> bool:
        order, said = member.host.spec.order, member.status.order
        return member.status.phase.in_flight or (
            order.run == run_key and said is not None and said.id == order.id
        )

    return sorted(
        each.name for each in members if is_dead(each) and each.name not in slots and not touched(each)
    )


def stragglers(spec: UpgradeSpec, last: Run, members: list[Member], snapshot: Snapshot) -> list[str]:
    """Those of `members` that are fit for a run, and need one."""
    target, had = Version.of(spec.version or ""), set(last.covered) - set(last.absent)
    more = any(
        (spec.bundles, spec.config, spec.restart and spec.restart.after, spec.reboot and spec.reboot.after)
    )

    def needs_one(member: Member, running: Version) -> bool:
        if target and running != target:
            return running < target
        return more and member.name not in had

    fit = (each for each in members if not each.trouble and each.status.phase is not State.ROLLED_BACK)
    found = [each for each in fit if each.version and needs_one(each, each.version)]
    others = [
        each for each in snapshot.upgrades.values() if found and is_older(each.target, spec.version or "")
    ]
    return [each.name for each in found if not any(_holds_back(other, each, snapshot) for other in others)]


def _holds_back(other: Upgrade, member: Member, snapshot: Snapshot) -> bool:
    """Another Upgrade that asks for the very version that the host runs is a person's way to keep it there."""
    asked = Version.of(other.target) == member.version and other.spec.hosts is not None
    return asked and member.name in select(other.spec, snapshot.members.values()).hosts
