"""What a host's containerd needs: a drop-in in each of its formats, the mirror, and a runc for a user namespace."""

from . import conda, kubernetes, network
from .base import ARCH, HERE
from .host import Host

DROP_IN = "/etc/k0s/containerd.d/lab.toml"
# Where an operator leaves the drop-ins that the agent puts in place with containerd 2.
SUPPLIED = "/etc/k0s-agent/containerd-v3.d/lab.toml"
_RUNC = "/etc/lab/runc"
_MIRRORS = "/etc/lab/registries"

_SETTINGS = """\
disable_apparmor = true
disable_hugetlb_controller = true
enable_unprivileged_ports = true
restrict_oom_score_adj = true"""

# containerd 2 pulls through this plugin, which unpacks only for the snapshotters that it is told of.
_UNPACK = f"""\
[[plugins."io.containerd.transfer.v1.local".unpack_config]]
platform = "linux/{ARCH}"
snapshotter = "native"
"""

VERSION_2 = f"""\
version = 2

[plugins."io.containerd.grpc.v1.cri"]
{_SETTINGS}

[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "native"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
BinaryName = "{_RUNC}"

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"

[plugins."io.containerd.grpc.v1.cri".registry]
config_path = "{_MIRRORS}"

{_UNPACK}"""

VERSION_3 = f"""\
version = 3

[plugins."io.containerd.cri.v1.runtime"]
{_SETTINGS}

[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc.options]
BinaryName = "{_RUNC}"

[plugins."io.containerd.cri.v1.runtime".cni]
bin_dirs = ["/usr/lib/cni"]

[plugins."io.containerd.cri.v1.images"]
snapshotter = "native"

[plugins."io.containerd.cri.v1.images".registry]
config_path = "{_MIRRORS}"

{_UNPACK}"""


def has_containerd_2(version: str) -> bool:
    return conda.numbers(kubernetes.upstream(version)) >= (1, 36)


def provision(host: Host, version: str) -> None:
    host.write(_RUNC, (HERE / "guest/runc.sh").read_text(), 0o755)
    # As `server`, so that a missing image is "not found", and is not then asked of its own registry.
    mirror = f'server = "http://{network.BRIDGE}:{network.REGISTRY_PORT}"\n\n[host]\n'
    host.write(f"{_MIRRORS}/_default/hosts.toml", mirror)
    if has_containerd_2(version):
        host.write(DROP_IN, VERSION_3)
    else:
        host.write(DROP_IN, VERSION_2)
        host.write(SUPPLIED, VERSION_3)
