"""Pulls images through the CRI socket, as the kubelet does, so that the runtime's mirrors and credentials apply."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.wrappers_pb2 import BytesValue, StringValue

from agent.api.host import ImageSet, ImageStatus
from agent.k0s.install import Install

_SERVICE = "/runtime.v1.ImageService"
_ASK_TIMEOUT = 30
_PULL_TIMEOUT = 900
# Parallel pulls: enough that a dead registry costs few timeouts in a row, and few enough to share a slow link.
_AT_ONCE = 4


def endpoint_of(install: Install) -> str:
    """Return the gRPC address of the CRI socket. `--cri-socket` has the form `remote:<path or URL>`."""
    given = (install.flag("cri-socket") or "").partition(":")[2] or str(install.run_dir / "containerd.sock")
    return f"unix://{given}" if given.startswith("/") else given.removeprefix("tcp://")


def get_images(wanted: ImageSet, endpoint: str) -> ImageStatus:
    with (
        grpc.insecure_channel(endpoint, options=[("grpc.enable_http_proxy", 0)]) as channel,
        ThreadPoolExecutor(_AT_ONCE) as pool,
    ):
        problems = list(pool.map(lambda name: _get(channel, name, wanted.pull), wanted.names))
    missing = tuple(name for name, problem in zip(wanted.names, problems, strict=True) if problem)
    return ImageStatus(wanted.hash, missing, next(filter(None, problems), ""))


def _get(channel: grpc.Channel, name: str, pull: bool) -> str:
    """Pull the image if it is missing and `pull` allows that. Returns why it is still missing, or ""."""
    try:
        if _call(channel, "ImageStatus", name, _ASK_TIMEOUT):
            return ""
        if not pull:
            return "it is not there, and k0s's pull policy is Never"
        _call(channel, "PullImage", name, _PULL_TIMEOUT)
    except grpc.RpcError as error:
        return error.details() or error.code().name
    return ""


def _call(channel: grpc.Channel, method: str, name: str, timeout: float) -> bytes:
    """Call a method of the CRI image service for one image, and return the first field of the response.

    Only the first field of each message is needed, so protobuf's single-field wrapper types stand in for the
    CRI types. A request's first field is an ImageSpec, whose first field is the image name. A response's
    first field is the image, and is absent if the runtime does not have it.
    """
    request = BytesValue(value=StringValue(value=name).SerializeToString())
    ask = channel.unary_unary(f"{_SERVICE}/{method}", BytesValue.SerializeToString, BytesValue.FromString)
    reply: BytesValue = ask(request, timeout=timeout)
    return reply.value
