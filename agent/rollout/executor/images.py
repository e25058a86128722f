"""The images of k0s's system pods: which ones a run needs, and which Nodes lack them.

Controllers list them, since only they know the cluster's config. Every Node needs them, whether or not the run
selects it, because a new leader rolls its stacks out everywhere.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from agent.api.configpatch import merged, path_of, removed_fields
from agent.api.host import ImageList, ImageSet, SystemImages
from agent.api.meta import digest
from agent.api.units import some
from agent.api.waits import Code, Wait
from agent.k0s.system import KUBE_PROXY, image_pins
from agent.k0s.version import Minor
from agent.rollout.cluster.snapshot import Member
from agent.rollout.executor.rollout import Rollout
from agent.rollout.system.parts import pins_in_force

_CAPABILITY = "images"
_OR_WAIVE = "To go on regardless, set spec.allowMissingImages."


@dataclass(frozen=True)
class Images:
    rollout: Rollout

    @cached_property
    def _lists_by_controller(self) -> dict[str, ImageList | None]:
        """The image list from each controller that has yet to change version, or None if it has not reported
        one.
        """
        rollout, found = self.rollout, {}
        for member in rollout.members if rollout.target and not rollout.rules.repair else ():
            step, said = rollout.steps.get(member.name), member.status.image_list
            changes = step is not None and bool(step.version) and member.version != rollout.target
            if step and changes and member.controller and _supports_images(member):
                found[member.name] = said if said and said.step == step.hash else None
        return found

    @cached_property
    def known(self) -> SystemImages | None:
        """The system images of each version.

        The run stores them, since a controller stops listing a version it has left.
        """
        lists = [each.images for each in self._lists_by_controller.values() if each and not each.problem]
        stored = self.rollout.run.images
        if not lists or (stored and self.rollout.begun):
            return stored
        names = defaultdict[str, set[str]](set)
        for each in lists:
            for version, images in each.by_version.items():
                names[version].update(images)
        by_version = {version: tuple(sorted(images)) for version, images in names.items()}
        return SystemImages(by_version, all(each.pull for each in lists))

    @cached_property
    def wanted(self) -> ImageSet | None:
        """The system images that every Node must have before the run's first restart. None in a rollback."""
        rollout, known = self.rollout, self.known
        if known is None or rollout.rules.repair:
            return None
        versions = map(str, (*rollout.stops, rollout.target))
        names = tuple(sorted({name for version in versions for name in known.by_version.get(version, ())}))
        return ImageSet(digest(rollout.key, names, known.pull), names, known.pull) if names else None

    @cached_property
    def waits(self) -> dict[str, Wait]:
        """The waits, by host, for images that are not yet listed or present.

        They hold only the run's first restart.
        """
        if self.rollout.begun or self.rollout.spec.allow_missing_images:
            return {}
        waits = {}
        for name, said in self._lists_by_controller.items():
            if said is None:
                waits[name] = Wait(
                    Code.IMAGES, "listing the release's system images", "No action is needed.", name
                )
            elif said.problem:
                reason = f"cannot list the release's system images: {said.problem}"
                waits[name] = Wait(Code.IMAGES, reason, f"Fix that. {_OR_WAIVE}", name)
        for member in self._nodes:
            if self._must_report(member) and (wait := self._wait_of(member)):
                waits.setdefault(member.name, wait)
        return waits

    def warnings(self) -> Iterator[str]:
        """Yield warnings about system images that are missing or unchecked, but do not hold up the run."""
        unasked, lacking = [], defaultdict(list)
        for member in self._nodes:
            said = member.status.images
            if not self._must_report(member):
                unasked.append(member.name)
            elif said and self.wanted and said.hash == self.wanted.hash and member.name not in self.waits:
                for image in said.missing:
                    lacking[image].append(member.name)
        yield from (f"{image} is missing on {some(hosts)}." for image, hosts in sorted(lacking.items()))
        if unasked:
            yield (
                f"The system images were not checked on {some(unasked)}: "
                "skipped, down, or with no agent that can check them."
            )
        run, before = self.rollout.run, self.rollout.system.record.controllers
        moving = [each for each in self.rollout.members if before.get(each.name, run.version) != run.version]
        if run.version and not run.rules.repair and moving and not any(map(_supports_images, moving)):
            yield "The system images are not checked, since no controller's agent can list them."

    @cached_property
    def _nodes(self) -> list[Member]:
        return [each for each in self.rollout.snapshot.members.values() if each.node] if self.wanted else []

    @cached_property
    def _taking_part(self) -> set[str]:
        return {member.name for member in self.rollout.members}

    def _must_report(self, member: Member) -> bool:
        """Whether the run waits for this Node's report on images.

        It does not if the agent cannot report, if the host is skipped, or if it is down and outside the run.
        """
        outside = member.name not in self._taking_part
        excused = member.name in self.rollout.goal.requests.skip or (outside and bool(member.trouble))
        return _supports_images(member) and not excused

    def _wait_of(self, member: Member) -> Wait | None:
        """Return a wait until the host reports that it has all the images of the new release's system pods."""
        said, wanted, name = member.status.images, self.wanted, member.name
        if said is None or wanted is None or said.hash != wanted.hash:
            remedy = f"If it lasts, run `agentctl status` there. {_OR_WAIVE}"
            return Wait(Code.IMAGES, "getting the images of k0s's system pods", remedy, name)
        if not said.missing:
            return None
        remedy = f"Put it in the registry or mirror that this host uses, or in spec.bundles. {_OR_WAIVE}"
        return Wait(Code.IMAGES, f"lacks the image {some(said.missing)}: {said.problem}", remedy, name)


def _supports_images(member: Member) -> bool:
    agent = member.status.agent
    return agent is not None and _CAPABILITY in agent.capabilities


KUBE_PROXY_VERSION = f"{KUBE_PROXY}.version"
# How many minors kube-proxy may be behind the API server. It may never be ahead.
KUBE_PROXY_MAY_LAG = 3


def kube_proxy_too_old(rollout: Rollout, host: str, api_server: Minor) -> Wait | None:
    """Return a wait if a pinned kube-proxy would be too far behind the API server.

    A pin is harmless in a cluster that runs no kube-proxy.
    """
    if not any(each.name == "kube-proxy" for each in rollout.snapshot.system.daemon_sets):
        return None
    for (field, version), places in sorted(pinned_images(rollout).items()):
        pinned = Minor.of(version) if field == KUBE_PROXY_VERSION else None
        if pinned and api_server.minor - pinned.minor > KUBE_PROXY_MAY_LAG:
            reason = f"cannot go to {api_server} while {field} is pinned to {version} in {some(places)}"
            remedy = (
                f"kube-proxy may not be over {KUBE_PROXY_MAY_LAG} minors behind an API server. "
                "Remove the pin, or set a newer version in spec.config."
            )
            return Wait(Code.VERSION_SKEW, reason, remedy, host)
    return None


def pinned_images(rollout: Rollout) -> dict[tuple[str, str], list[str]]:
    """Return where the config pins system images, which an upgrade then leaves on their old version.

    The keys are (field, version). The result is as it will be once the run has applied its own `spec.config`.
    """
    snapshot, change = rollout.snapshot, rollout.spec.config.change if rollout.spec.config else {}
    found, changed = defaultdict(list), image_pins(merged({}, change))
    removed = tuple(f"{path_of(each)}." for each in removed_fields(change))
    for place, pinned in pins_in_force(snapshot).items():
        for field, version in pinned.items():
            if field not in changed and not f"{field}.".startswith(removed):
                found[field, version].append(place)
    for field, version in changed.items():
        found[field, version].append("spec.config")
    return found
