"""The check that gathers this host's facts, and holds them against the known hazards."""

from pathlib import Path

import msgspec

from agent.api.meta import Json
from agent.files import open_regular
from agent.host.checks.cluster import fetch_worker_config
from agent.host.checks.context import Context
from agent.host.checks.verdict import Verdict, combined, passed
from agent.host.k0s.flags import split_extra_args
from agent.host.k0s.settings import uses_etcd
from agent.releases.hazards import Facts, hazards_of, usual_containerd, usual_etcd

CONTAINERD_DROP_INS = Path("/etc/k0s/containerd.d")
CGROUP_ROOT = Path("/sys/fs/cgroup")
_MOST_BYTES = 1 << 20


def hazards(context: Context) -> Verdict:
    install, target, staged = context.install, context.target(), context.target_components()
    running_etcd, target_etcd = etcd_versions(context)
    own_containerd = install.role.runs_kubelet and not install.flag("cri-socket")
    containerd = (staged and staged.containerd) or usual_containerd(target)
    # Under cgroup v1, hybrid or not, each controller has a hierarchy of its own.
    cgroup_v1 = install.role.runs_kubelet and (CGROUP_ROOT / "memory/tasks").exists()
    facts = Facts(
        running=context.running(),
        target=target,
        role=install.role,
        running_etcd=running_etcd,
        target_etcd=target_etcd,
        etcd_assumed=not (staged and staged.etcd),
        target_containerd=containerd if own_containerd else "",
        drop_ins=_drop_ins() if own_containerd else {},
        cgroup_v1=cgroup_v1,
        kubelet_allows_cgroup_v1=cgroup_v1 and context.ignores_preflight() and _allows_cgroup_v1(context),
        ignores_preflight=context.ignores_preflight(),
    )
    found = [Verdict(hazard.result, finding, hazard.remedy) for hazard, finding in hazards_of(facts)]
    return combined(found) if found else passed("no known hazard applies")


def etcd_versions(context: Context) -> tuple[str, str]:
    """The one that runs and the next. Both are empty unless k0s runs etcd on this host, and goes forward.

    Whether etcd allows going back is for the skew check to say.
    """
    if context.target() < context.running() or not uses_etcd(context.install):
        return "", ""
    staged = context.target_components()
    return (
        context.running_components().etcd or usual_etcd(context.running()),
        (staged and staged.etcd) or usual_etcd(context.target()),
    )


def _drop_ins() -> dict[str, str]:
    texts = {}
    for path in filter(Path.is_file, CONTAINERD_DROP_INS.glob("*.toml")):
        with open_regular(path) as file:
            texts[str(path)] = file.read(_MOST_BYTES).decode("utf-8-sig", errors="replace")
    return texts


def _allows_cgroup_v1(context: Context) -> bool:
    if split_extra_args(context.install.flag("kubelet-extra-args") or "").get("--fail-cgroupv1") == "false":
        return True
    return _kubelet_settings(context).get("failCgroupV1") is False


def _kubelet_settings(context: Context) -> Json:
    """From the cluster, not from worker-profile.yaml, which shows an edit only after the next start."""
    if context.install.role.controls:
        return (context.next_profile() or {}).get("values") or {}
    for version in (context.target(), context.running()):
        if found := fetch_worker_config(context, version.minor):
            return msgspec.json.decode(found.data.get("kubeletConfiguration", "{}"), type=Json)
    return {}
