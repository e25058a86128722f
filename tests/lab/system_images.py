"""The images of a release's system pods, under the names that its k0s asks for.

The lab makes the sandbox, kube-proxy and CoreDNS itself. A default cluster takes all images from the release's bundle.
"""

import functools
import json
import re
from pathlib import Path

from . import airgap, conda, images, kubernetes, network, oci, registry, releases
from .base import CACHE, SYSTEM_PATH, LabError, run
from .cache import cached, digest
from .layout import Layout
from .rootfs import on_machine, rootfs

# The key of each in `spec.images`.
_KEYS = {"pause": "pause", "kube-proxy": "kubeproxy", "coredns": "coredns"}
_CRASH = b"#!/bin/sh\necho 'this image was made to crash' >&2\nexit 1\n"


def names(layout: Layout, version: str, fault: str | None) -> dict[str, str]:
    """By component, for those that run in this lab."""
    settings = layout.config.get("spec", {}).get("images", {})
    # No other fault changes the names.
    k0s = releases.executable(version, fault if fault in releases.IMAGE_FAULTS else None, layout.real)
    listed = {
        name.partition("@")[0].rpartition("/")[2].partition(":")[0]: name for name in _ask(k0s, settings)
    }
    if layout.default_pods:
        # Up to 1.35, k0s lists Calico's images whatever the provider is.
        return {component: name for component, name in listed.items() if not component.startswith("calico-")}
    found = {}
    for component in _KEYS if layout.system_pods else ["pause"]:
        last = (settings.get(_KEYS[component], {}).get("image") or component).rpartition("/")[2]
        if last not in listed:
            raise LabError(f"{version} lists no image of {component}, only {', '.join(listed.values())}")
        found[component] = listed[last]
    return found


def publish(layout: Layout, version: str, fault: str | None) -> None:
    if layout.real and layout.default_pods:
        registry.publish_unpacked(*airgap.unpack(airgap.find(layout.real, version)))
    for name, image in _images(layout, version, fault).items():
        registry.publish(name, image)


def bundle(layout: Layout, version: str, fault: str | None) -> dict[str, str]:
    name = f"{fault}/" * bool(fault) + airgap.file_name(version)
    if layout.real and layout.default_pods:
        if fault in releases.IMAGE_FAULTS:
            raise LabError(f"a default cluster has only the release's own bundle, with no image for {fault}")
        return releases.link(name, airgap.find(layout.real, version))
    releases.serve(name, oci.archive(_images(layout, version, fault)))
    return releases.entry(name)


def make(layout: Layout, component: str, name: str, version: str) -> oci.Image:
    if releases.BROKEN_OWNER in name:
        path = f"usr/local/bin/{component}"
        return oci.image(name, [images.busybox_layer(), oci.layer({path: _CRASH})], Entrypoint=[f"/{path}"])
    if component == "pause":
        return images.busybox(name)
    if component == "coredns":
        layers = [_system_layer(), oci.layer({"coredns": _coredns()})]
        # k0s runs it with runAsNonRoot.
        return oci.image(name, layers, Entrypoint=["/coredns"], User="65532:65532")
    if component != "kube-proxy":
        raise LabError(f"the lab makes images of {', '.join(_KEYS)}, not of {component!r}")
    given = layout.real and layout.real / f"kube-proxy-{version}"
    program = given if given and given.is_file() else kubernetes.kube_proxy(version)
    return oci.image(name, [_system_layer(), oci.layer({"usr/local/bin/kube-proxy": program})])


def _images(layout: Layout, version: str, fault: str | None) -> dict[str, oci.Image]:
    """The images that the lab makes for a release. For a default cluster, that is only one that crashes."""
    return {
        name: make(layout, component, name, version)
        for component, name in names(layout, version, fault).items()
        if releases.BROKEN_OWNER in name or not layout.default_pods
    }


def _ask(k0s: Path, settings: dict[str, object]) -> list[str]:
    """What `k0s airgap list-images` prints. No host may be on yet, so it runs in an empty one."""
    config = {"apiVersion": "k0s.k0sproject.io/v1beta1", "kind": "ClusterConfig"}
    text = json.dumps({**config, "spec": {"images": settings}} if settings else config)
    inside = (
        'cd "$0"; mount -t tmpfs tmp tmp; mount -t proc proc proc; mount --rbind /dev dev; '
        "cat <&3 >tmp/k0s; chmod 755 tmp/k0s; "
        f"exec chroot . env -i PATH={SYSTEM_PATH} /tmp/k0s airgap list-images --config -"
    )
    unprivileged = ("nsenter", f"--user=/proc/{network.holder()}/ns/user", "--setuid=0", "--setgid=0")
    command = network.beside_bridge(
        # Opened by root, since the hosts' ids may not be able to read it.
        *("sh", "-c", 'exec "$@" 3<"$0"', k0s),
        *(*unprivileged, "unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", inside, rootfs()),
    )

    def build(path: Path) -> None:
        (path / "names").write_text(run(*command, input=text))

    return (
        (cached(CACHE / "image-lists" / digest(oci.identity(k0s), text), build) / "names").read_text().split()
    )


def _coredns() -> Path:
    def build(path: Path) -> None:
        conda.fetch(["coredns"], ["coredns"], path)

    return cached(CACHE / "coredns", build, "fetching CoreDNS (once)") / "coredns"


@functools.cache
def _system_layer() -> oci.Blob:
    """The hosts' iptables and conntrack, and the C library that conda-forge's programs need too."""
    root = rootfs()
    loader, _, libraries, _ = on_machine("")
    programs = [root / "usr/sbin/xtables-nft-multi", root / "usr/sbin/conntrack"]
    needed = {Path(loader), *Path(libraries).glob("xtables/*.so"), *programs}
    for program in programs:
        listed = run(loader, "--library-path", libraries, "--list", program)
        needed.update(map(Path, re.findall(rf"=> ({re.escape(libraries)}/\S+)", listed)))
    needed.update(
        Path(libraries, name) for name in ("libm.so.6", "libdl.so.2", "libpthread.so.0", "libresolv.so.2")
    )
    links = {"lib": "usr/lib", "lib64": str(Path(libraries).relative_to(root))}
    links[f"usr/lib/{Path(loader).name}"] = f"/{Path(loader).relative_to(root)}"
    for tool in ("iptables", "ip6tables"):
        links |= {f"usr/sbin/{tool}{verb}": "xtables-nft-multi" for verb in ("", "-save", "-restore")}
    return oci.layer({str(path.relative_to(root)): path for path in sorted(needed)}, links)
