"""The files that a host has before its first boot, and the flags that k0s is installed with."""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from . import balancers, images, kubernetes, network, releases, runtime
from .base import HERE, ROOT_ID, on_host
from .host import Host
from .layout import Layout

K0S = "/usr/local/bin/k0s"
TOKEN_FILE = "/etc/k0s/join-token"

# The first need `default_pods`, and the second `system_pods`.
_DISABLED = ("konnectivity-server", "metrics-server")
_SYSTEM_PODS = ("coredns", "kube-proxy")

# CoreDNS forwards to the name server in this file, and exits if that is its own loopback.
_POD_RESOLV_CONF = "/etc/lab/resolv.conf"

# These would fail, since the kernel is not the host's to change.
_MASKED = ("sys-kernel-debug.mount", "systemd-modules-load.service")

# A distribution has these commands from its one init system. The hosts' packages have two, and so neither's.
_POWER = ("reboot", "poweroff")

# A kubelet in a user namespace can set no kernel flags and no limits, and shares the machine's disk.
_KUBELET = {
    "featureGates": {"KubeletInUserNamespace": True},
    "cgroupDriver": "cgroupfs",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": ["none"],
    "kubeletCgroups": "",
    "kubeReservedCgroup": "",
    "localStorageCapacityIsolation": False,
    "evictionHard": {"memory.available": "0%", "nodefs.available": "0%", "imagefs.available": "0%"},
    "imageGCHighThresholdPercent": 100,
    "makeIPTablesUtilChains": False,
    "resolvConf": _POD_RESOLV_CONF,
}

# Without this flag, kube-router on AWS would call the metadata service.
_KUBE_ROUTER = {"kuberouter": {"extraArgs": {"disable-source-dest-check": "false"}}}

_OPENRC_NET = """\
#!/sbin/openrc-run
description="Stands for the network, which the lab sets up before init starts"
start() { :; }
"""


def provision(layout: Layout, host: Host, k0s: Path, kubectl: Path) -> None:
    host.write("/etc/hostname", f"{host.name}\n")
    host.write("/etc/machine-id", f"{uuid.uuid4().hex}\n")
    host.write("/etc/resolv.conf", "nameserver 127.0.0.1\n")
    known = [f"{other.address} {other.name} {layout.names.get(other.name, '')}" for other in layout.hosts]
    host.write("/etc/hosts", "\n".join(["127.0.0.1 localhost", *map(str.strip, known), ""]))
    if host.init == "openrc":
        host.write("/etc/rc.conf", 'rc_sys="lxc"\nrc_cgroup_mode="unified"\n')
        host.write("/etc/init.d/net", _OPENRC_NET, 0o755)
        host.link("/etc/runlevels/default/net", "/etc/init.d/net")
        for verb in _POWER:
            host.write(f"/usr/sbin/{verb}", f"#!/bin/sh\nexec openrc-shutdown --{verb} now\n", 0o755)
    else:
        for verb in _POWER:
            host.link(f"/usr/sbin/{verb}", "/usr/bin/systemctl")
        for unit in _MASKED:
            host.link(f"/etc/systemd/system/{unit}", "/dev/null")
        # Rate limits would drop the lines that explain a failure.
        host.write("/etc/systemd/journald.conf.d/lab.conf", "[Journal]\nRateLimitBurst=0\nReadKMsg=no\n")

    _copy_program(k0s, host.place(K0S))
    for name in kubernetes.SERVERS:
        host.write(f"/usr/local/bin/{name}", (HERE / "guest/dispatch.sh").read_text(), 0o755)
    host.link("/usr/local/bin/kubectl", on_host(kubectl))
    if layout.real:
        host.write("/etc/lab/saboteur.py", (HERE / "guest/saboteur.py").read_text())
        if layout.single and (layout.real / "kine").is_file():
            _copy_program(layout.real / "kine", host.place("/usr/local/bin/kine"))

    if host.is_controller:
        host.write("/etc/k0s/k0s.yaml", _yaml(_cluster_config(layout, host, k0s)), 0o600)
    if layout.has_kubelet(host):
        runtime.provision(host, layout.version)
        host.write(_POD_RESOLV_CONF, f"nameserver {network.BRIDGE}\n")
        if not layout.default_pods:
            host.write("/etc/cni/net.d/10-lab.conflist", json.dumps(_pod_network(host), indent=2))
        host.write("/var/lib/k0s/images/lab.tar", images.bundle().read_bytes())


def install_arguments(layout: Layout, host: Host) -> list[str]:
    """What follows `k0s install`."""
    words = ["controller" if host.is_controller else "worker"]
    if host != layout.hosts[0]:
        words.append(f"--token-file={TOKEN_FILE}")
    kubelet = [f"--hostname-override={layout.names[host.name]}"] if host.name in layout.names else []
    if layout.real and layout.version.startswith(("v1.29.", "v1.30.")):
        # These kubelets refuse "none", and k0s drops an empty list from a profile and overrides cgroupsPerQOS.
        kubelet.append("--cgroups-per-qos=false --enforce-node-allocatable=")
    if kubelet and layout.has_kubelet(host):
        words.append(f"--kubelet-extra-args={' '.join(kubelet)}")
    if host.is_controller:
        pods = _SYSTEM_PODS if not layout.system_pods else () if layout.dns else ("coredns",)
        disabled = sorted([*_DISABLED, *pods])
        words.append("--config=/etc/k0s/k0s.yaml")
        if not layout.default_pods:
            words.append(f"--disable-components={','.join(disabled)}")
        # No flag turns off k0s's check for updates, so it is pointed at the lab.
        words.append(f"--env=K0S_UPDATE_SERVER=http://{network.BRIDGE}:{network.RELEASE_PORT}")
        if layout.single:
            words.append("--single")
        elif layout.enable_worker:
            words += ["--enable-worker", "--no-taints"]
        if layout.dynamic_config:
            words.append("--enable-dynamic-config")
    return words


def ignore_pre_flight_checks(host: Host) -> None:
    """k0s rejects the lab's cgroups, which have no cpu or memory controller.

    Before 1.36 `k0s install` does not take the flag that lets it start anyway, so the service is edited.
    """
    flag = "--ignore-pre-flight-checks=true"
    if host.init == "openrc":
        host.run("sed", "-i", f"/^command_args=/s/\"$/'{flag}' \"/", f"/etc/init.d/{host.service}")
    else:
        host.run("sed", "-i", f"/^ExecStart=/s/$/ {flag}/", f"/etc/systemd/system/{host.service}.service")
        host.run("systemctl", "daemon-reload")


def _copy_program(source: Path, target: Path) -> None:
    # A new mtime: k0s decides by it whether to extract its programs again.
    shutil.copyfile(source, target)
    os.chown(target, ROOT_ID, ROOT_ID)
    target.chmod(0o755)


def _cluster_config(layout: Layout, host: Host, k0s: Path) -> dict[str, Any]:
    has_kine = layout.real and ((layout.real / "kine").is_file() or releases.embeds(k0s, "kine"))
    etcd = {"type": "etcd", "etcd": {"peerAddress": host.address}}
    own_network = {"provider": "custom", "kubeProxy": {"disabled": not layout.system_pods}}
    config = {
        "apiVersion": "k0s.k0sproject.io/v1beta1",
        "kind": "ClusterConfig",
        "metadata": {"name": "k0s"},
        "spec": {
            "api": {"address": host.address},
            "storage": {"type": "kine"} if layout.single and has_kine else etcd,
            "network": _KUBE_ROUTER if layout.default_pods else own_network,
            "telemetry": {"enabled": False},
            "workerProfiles": [{"name": "default", "values": _KUBELET}],
        },
    }
    return _merged(_merged(config, balancers.config(layout)), layout.config)


def _merged(base: Any, extra: Any) -> Any:
    """Mappings merge, and so do lists of named entries, such as worker profiles. The rest is replaced."""
    if isinstance(base, dict) and isinstance(extra, dict):
        return {**base, **{key: _merged(base.get(key), value) for key, value in extra.items()}}
    if _is_named(base) and _is_named(extra):
        return list(_merged({e["name"]: e for e in base}, {e["name"]: e for e in extra}).values())
    return extra


def _is_named(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(entry, dict) and "name" in entry for entry in value)


def _yaml(mapping: dict[str, Any]) -> str:
    """Block YAML, as an operator would write it, since the agent edits this file."""
    lines = []
    for key, value in mapping.items():
        if value and isinstance(value, dict):
            lines += [f"{key}:", *(f"  {line}" for line in _yaml(value).splitlines())]
        elif value and _is_named(value):
            lines.append(f"{key}:")
            for entry in value:
                first, *rest = _yaml(entry).splitlines()
                lines += [f"  - {first}", *(f"    {line}" for line in rest)]
        else:
            lines.append(f"{key}: {json.dumps(value)}")
    return "\n".join(lines) + "\n"


def _pod_network(host: Host) -> dict[str, Any]:
    """A bridge for each host's pods. The lab's own bridge routes between them."""
    ipam = {"type": "host-local", "subnet": host.pod_subnet, "dataDir": "/run/cni-ipam"}
    bridge = {"type": "bridge", "bridge": "cni0", "isDefaultGateway": True, "hairpinMode": True, "ipam": ipam}
    return {"cniVersion": "1.0.0", "name": "lab", "plugins": [bridge]}
