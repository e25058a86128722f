"""The images of k0s's system pods. A controller lists them, and every Node pulls them."""

from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from pathlib import Path

import grpc
import msgspec
from google.protobuf.wrappers_pb2 import BytesValue, StringValue

from agent.api.configpatch import merged
from agent.api.errors import AgentError
from agent.api.host import ImageSet, ImageStatus, SystemImages
from agent.api.kinds import CLUSTER_CONFIG
from agent.api.meta import Json
from agent.k0s import system
from agent.k0s.install import Install
from agent.k0s.settings import startup_config
from agent.kube.client import Client
from agent.kube.kubeconfig import load_kubeconfig
from agent.runtime.programs import run

_LIST_TIMEOUT = 60
# `k0s airgap list-images` includes the images of components that will not run, and does not say which
# component uses which image. So those images get this tag in the config passed to k0s, and are then filtered
# out.
_UNUSED = "k0s-agent-unused"
_SERVICE = "/runtime.v1.ImageService"
_ASK_TIMEOUT = 30
_PULL_TIMEOUT = 900
# Parallel pulls: enough that a dead registry costs few timeouts in a row, and few enough to share a slow link.
_AT_ONCE = 4


def list_images(install: Install, binaries: dict[str, str], target: str, change: Json | None) -> SystemImages:
    """List the system images that each k0s version would run on this cluster.

    `binaries` maps each version to its executable. `change` is a config patch that is applied together with
    the `target` version.
    """
    now = _config_in_effect(install)
    then = merged(now, change or {})
    # A dynamic config changes only after the restarts, so the target version runs with both configs in turn.
    of_target = [now, then] if change and install.dynamic_config else [then]
    by_version = {}
    for version, path in binaries.items():
        lists = (
            _images_named_by(Path(path), spec, install)
            for spec in (of_target if version == target else [now])
        )
        by_version[version] = tuple(sorted(set[str]().union(*lists)))
    return SystemImages(by_version, system.may_pull_images(then))


def _config_in_effect(install: Install) -> Json:
    """Return the config in effect: the ClusterConfig object with dynamic config, and otherwise k0s.yaml."""
    if install.dynamic_config:
        with Client(load_kubeconfig(install.kubeconfig)) as client:
            if found := client.get(CLUSTER_CONFIG, "k0s", system.NAMESPACE):
                return found.spec
    return startup_config(install)


def _images_named_by(binary: Path, spec: Json, install: Install) -> set[str]:
    """The system images that this k0s binary would run with this config and this host's flags."""
    disabled = install.disabled_components
    disabled |= set() if install.runs_konnectivity else {"konnectivity-server"}
    names = _run_list_images(binary, _marked_unused(spec, list(system.unused_images(spec, disabled))))
    if install.flag("enable-metrics-scraper") == "true":
        # Only `--all` lists the metrics scraper's image, along with others that do not run. Isolate it by
        # comparing the lists with and without it.
        others = _run_list_images(binary, _marked_unused(spec, [system.PUSHGATEWAY]), "--all")
        names |= _run_list_images(binary, spec, "--all") - others
    return names


def _marked_unused(spec: Json, fields: list[str]) -> Json:
    """Return the spec with the images at these dotted paths tagged as unused."""
    for field in fields:
        marked: Json = {"image": _UNUSED, "version": _UNUSED}
        spec = merged(spec, reduce(lambda inner, key: {key: inner}, reversed(field.split(".")), marked))
    return spec


def _run_list_images(binary: Path, spec: Json, *options: str) -> set[str]:
    config = {"apiVersion": CLUSTER_CONFIG.api_version, "kind": CLUSTER_CONFIG.name, "spec": spec}
    text = msgspec.json.encode(config).decode()
    # If the command finds a running k0s, it ignores --config and reads that k0s's config. It looks in
    # /run/k0s only as root, so it is run as nobody, with a data directory that does not exist.
    words = ("airgap", "list-images", "--config", "-", "--data-dir", "/nonexistent", *options)
    finished = run(str(binary), *words, stdin=text, timeout=_LIST_TIMEOUT, nobody=True)
    if finished.status:
        raise AgentError(f"`k0s airgap list-images` failed: {finished.complaint}")
    return {name for name in finished.out.split() if not name.endswith(f":{_UNUSED}")}


def endpoint_of(install: Install) -> str:
    """Return the gRPC address of the CRI socket. `--cri-socket` has the form `remote:<path or URL>`."""
    given = (install.flag("cri-socket") or "").partition(":")[2] or str(install.run_dir / "containerd.sock")
    return f"unix://{given}" if given.startswith("/") else given.removeprefix("tcp://")


def get_images(wanted: ImageSet, endpoint: str) -> ImageStatus:
    """Pull the images through the CRI socket, as the kubelet does, so that the runtime's mirrors and logins apply."""
    with (
        grpc.insecure_channel(endpoint, options=[("grpc.enable_http_proxy", 0)]) as channel,
        ThreadPoolExecutor(_AT_ONCE) as pool,
    ):
        problems = list(pool.map(lambda name: _get_image(channel, name, wanted.pull), wanted.names))
    missing = tuple(name for name, problem in zip(wanted.names, problems, strict=True) if problem)
    return ImageStatus(wanted.hash, missing, next(filter(None, problems), ""))


def _get_image(channel: grpc.Channel, name: str, pull: bool) -> str | None:
    """Pull the image if it is missing and `pull` allows that. Returns why it is still missing, or None."""
    try:
        if _call_cri(channel, "ImageStatus", name, _ASK_TIMEOUT):
            return None
        if not pull:
            return "the image is not on this host, and k0s's pull policy is Never"
        _call_cri(channel, "PullImage", name, _PULL_TIMEOUT)
    except grpc.RpcError as error:
        return error.details() or error.code().name
    return None


def _call_cri(channel: grpc.Channel, method: str, name: str, timeout: float) -> bytes:
    """Call a method of the CRI image service for one image, and return the first field of the response.

    Only the first field of each message is needed, so protobuf's single-field wrapper types stand in for the
    CRI types. A request's first field is an ImageSpec, whose first field is the image name. A response's
    first field is the image, and is absent if the runtime does not have it.
    """
    request = BytesValue(value=StringValue(value=name).SerializeToString())
    ask = channel.unary_unary(f"{_SERVICE}/{method}", BytesValue.SerializeToString, BytesValue.FromString)
    reply: BytesValue = ask(request, timeout=timeout)
    return reply.value
