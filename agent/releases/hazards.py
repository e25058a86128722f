"""Known ways in which a move between k0s releases goes wrong. To add one, write a function and list it."""

import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from agent.api.host import Result, Role
from agent.releases.version import Minor, Version
from agent.releases.workerconfig import is_fixed

# Raise it once a new minor's release notes have been read for hazards.
NEWEST_KNOWN = Minor(1, 36)


@dataclass(frozen=True)
class Facts:
    """One host, and the move that it is about to make."""

    running: Version
    target: Version
    role: Role
    # Empty unless k0s runs etcd on this host.
    running_etcd: str = ""
    target_etcd: str = ""
    # Set if the target's binary is not at hand, so that `target_etcd` is only what an official one has.
    etcd_assumed: bool = False
    # Empty unless k0s runs and configures containerd on this host.
    target_containerd: str = ""
    # The text of each containerd drop-in, by path.
    drop_ins: Mapping[str, str] = field(default_factory=dict)
    cgroup_v1: bool = False
    # Whether the kubelet will have `failCgroupV1: false`.
    kubelet_allows_cgroup_v1: bool = False
    ignores_preflight: bool = False


@dataclass(frozen=True)
class Hazard:
    result: Result
    # What is wrong with the move. Empty if this hazard does not apply.
    find: Callable[[Facts], str]
    remedy: str


def usual_etcd(version: Version) -> str:
    """The etcd minor of an official release, for when its binary is not at hand to say."""
    return "3.6" if version.minor >= Minor(1, 34) else "3.5"


def usual_containerd(version: Version) -> str:
    return "2.3" if version.minor >= Minor(1, 36) else "1.7"


def point_of_no_return(running_etcd: str, target_etcd: str) -> bool:
    """Whether the move changes etcd's minor, after which the old binary may be unable to open the data."""
    running, target = Minor.of(running_etcd), Minor.of(target_etcd)
    return running is not None and target is not None and running != target


def etcd_needs_patch(running_etcd: str, target_etcd: str) -> bool:
    patch = re.match(r"v?3\.5\.([0-9]{1,9})", running_etcd)
    return patch is not None and int(patch[1]) < 26 and Minor.of(target_etcd) == Minor(3, 6)


def always_reads_token(version: Version) -> bool:
    """Whether a pure worker decodes its join token at every start, long after it has joined."""
    return Version.parse("v1.35.1-rc.0+k0s.0") <= version <= Version.parse("v1.35.1+k0s.0")


def _old_drop_ins(facts: Facts) -> str:
    containerd = Minor.of(facts.target_containerd)
    if containerd is None or containerd.major < 2:
        return ""
    faults = [
        f"{path} ({fault})"
        for path, text in sorted(facts.drop_ins.items())
        if (fault := _drop_in_fault(text))
    ]
    return f"{facts.target} has containerd 2, and rejects {', '.join(faults)}" if faults else ""


def _drop_in_fault(text: str) -> str:
    try:
        config = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        return f"not TOML: {error}"
    if config.get("version", 3) != 3:
        return f"version = {config['version']!r}"
    plugins = config.get("plugins")
    old_cri = "io.containerd.grpc.v1.cri"
    return f'a plugins."{old_cri}" table' if isinstance(plugins, dict) and old_cri in plugins else ""


def _cgroup_v1(facts: Facts) -> str:
    applies = facts.target.minor >= Minor(1, 35) and facts.role.runs_kubelet and facts.cgroup_v1
    if not applies or (facts.ignores_preflight and facts.kubelet_allows_cgroup_v1):
        return ""
    return f"this host uses cgroup v1, on which {facts.target} does not start a kubelet"


def _etcd_too_old(facts: Facts) -> str:
    return "" if facts.etcd_assumed else _unsafe_etcd(facts)


def _etcd_likely_too_old(facts: Facts) -> str:
    found = _unsafe_etcd(facts) if facts.etcd_assumed else ""
    return found and f"{found}, so a run to the official {facts.target} needs a stop at a later 1.33"


def _unsafe_etcd(facts: Facts) -> str:
    if not etcd_needs_patch(facts.running_etcd, facts.target_etcd):
        return ""
    return f"etcd {facts.running_etcd} runs here, and only 3.5.26 or later upgrades safely to 3.6"


def _no_return(facts: Facts) -> str:
    if not point_of_no_return(facts.running_etcd, facts.target_etcd):
        return ""
    return (
        f"etcd goes from {Minor.of(facts.running_etcd)} to {Minor.of(facts.target_etcd)}, "
        f"so {facts.running} cannot be put back once the last controller has started {facts.target}"
    )


def _unwritten_worker_config(facts: Facts) -> str:
    new_minor = facts.target.minor != facts.running.minor
    if facts.role is not Role.CONTROLLER_WORKER or not new_minor or is_fixed(facts.target):
        return ""
    return f"{facts.target} writes the worker config that its own kubelet needs only while it leads"


def _unknown_release(facts: Facts) -> str:
    if facts.target.minor <= NEWEST_KNOWN:
        return ""
    return f"{facts.target} is newer than {NEWEST_KNOWN}, the last release whose hazards this agent knows"


_NEWER_ETCD = "Upgrade the controllers to v1.33.8+k0s.1 or a later 1.33 first, or list one in spec.binaries."

HAZARDS = (
    Hazard(
        Result.FAIL,
        _old_drop_ins,
        "Rewrite each file in containerd's version 3 format, with no `version` line while containerd 1 "
        "still reads it, or remove it.",
    ),
    Hazard(
        Result.FAIL,
        _cgroup_v1,
        "Boot the host with cgroup v2. To stay on v1, give k0s --ignore-pre-flight-checks and set "
        "`failCgroupV1: false` in its worker profile.",
    ),
    Hazard(Result.FAIL, _etcd_too_old, _NEWER_ETCD),
    Hazard(Result.WARN, _etcd_likely_too_old, _NEWER_ETCD),
    Hazard(
        Result.WARN, _no_return, "The agent takes a backup first; after that point, going back is a restore."
    ),
    Hazard(Result.WARN, _unwritten_worker_config, "The coordinator creates that config before the restart."),
    Hazard(Result.WARN, _unknown_release, "Read its release notes, or upgrade the agent. The run goes on."),
)


def hazards_of(facts: Facts) -> list[tuple[Hazard, str]]:
    """The hazards that apply, each with what it found."""
    return [(hazard, finding) for hazard in HAZARDS if (finding := hazard.find(facts))]
