"""What kubectl and agentctl write. Each command also enters the record."""

import msgspec

from agent.api.freeze import PAUSE_LABEL
from agent.api.meta import merge_patch
from agent.api.requests import REQUESTS_ANNOTATION, asked
from agent.api.upgradekinds import FREEZE, UPGRADE
from agent.rollout.intent.goal import asked_for, inputs_hash
from tests.sim.product.releases import build_at


def apply(world, name, spec):
    policy = world.record.policies.get(name)
    change = merge_patch(policy.spec if policy else {}, spec)
    world.record.applied(name, spec, build_at(spec["binaries"][0]["url"]) if "version" in spec else None)
    world.api.put(UPGRADE, name, {"spec": change})


def retry_in_the_spec(world, name):
    world.record.retried(name)
    world.api.put(UPGRADE, name, {"spec": {"retry": str(world.api.revision)}})


def replace(world, name):
    """`kubectl replace` with the same spec. The status stays, since it is a subresource."""
    world.record.replaced(name)
    world.api.put(UPGRADE, name, {"metadata": {"annotations": None}})


def delete(world, name):
    world.record.deleted(name)
    world.api.remove(UPGRADE, name)


def requests(world, name, **changes):
    """The requests that agentctl would store after those changes."""
    upgrade = world.upgrade(name)
    return asked(upgrade, inputs_hash(asked_for(upgrade)), **changes)


def request(world, name, **changes):
    text = msgspec.json.encode(requests(world, name, **changes)).decode()
    world.api.put(UPGRADE, name, {"metadata": {"annotations": {REQUESTS_ANNOTATION: text}}})


def freeze(world, name, period):
    spec = {"from": period.start, "until": period.until, "upgrades": period.upgrades}
    world.record.freezes[name] = period
    world.api.put(FREEZE, name, {"metadata": {"labels": {PAUSE_LABEL: "true"}}, "spec": spec})


def thaw(world, name):
    del world.record.freezes[name]
    world.deleted_freezes |= {world.api.get(FREEZE, name).metadata.uid}
    world.api.remove(FREEZE, name)
