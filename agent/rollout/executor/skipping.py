"""Explains when a skipped host still holds up its run, since a skip lifts neither quorum nor the skew policy."""

from agent.api.units import some
from agent.k0s.skew import controllers_fit, kubelet_fits
from agent.k0s.version import Minor, Version
from agent.rollout.cluster.snapshot import Member


def still_held_by(skipped: Member, others: list[Member], target: Version | None) -> str:
    """Return why the skipped host still keeps some of `others` from restarting, or "" if it does not."""
    name = skipped.name
    gone = f"take it out of etcd with `k0s etcd leave`, and run `kubectl -n k0s-agent delete host {name}`"
    controllers = [each.name for each in others if each.controller]
    if skipped.controller and skipped.trouble and controllers:
        return (
            f"{some(controllers)} may not restart while another controller is down, and {name} is: "
            f"{skipped.trouble}. Fix it. If it is gone for good, {gone}."
        )
    if target is None:
        return ""
    moving = (each for each in others if not each.version or each.version.minor != target.minor)
    if not (held := [each.name for each in moving if not _fits(skipped, each, target.minor)]):
        return ""
    minor = (skipped.version and skipped.version.minor) if skipped.controller else skipped.kubelet
    return (
        f"the skew policy keeps {some(held)} from {target.minor} while {name} runs {minor or 'no known version'}. "
        f"Upgrade it. If it is gone for good, {gone if skipped.controller else 'delete its Node'}."
    )


def _fits(skipped: Member, other: Member, target: Minor) -> bool:
    if not skipped.controller:
        return not (other.controller and skipped.kubelet) or kubelet_fits(skipped.kubelet or target, target)
    if skipped.version is None:
        return other.controller
    minor = skipped.version.minor
    return controllers_fit(minor, target) if other.controller else kubelet_fits(target, minor)
