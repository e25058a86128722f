"""Gets images as the kubelet does, through the runtime's CRI socket, so that its mirrors and logins apply."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.wrappers_pb2 import BytesValue, StringValue

from agent.api.host import ImageSet, ImageStatus
from agent.host.k0s.install import Install

_SERVICE = "/runtime.v1.ImageService"
_ASK_TIMEOUT = 30
_PULL_TIMEOUT = 900
# So that a registry that does not answer costs few timeouts, and a slow link is not split too many ways.
_AT_ONCE = 4


def endpoint_of(install: Install) -> str:
    """`--cri-socket` is `remote:` and then a path or a URL."""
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
    """Why the image is not there. Empty once it is."""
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
    """Only the first field of each message matters here, so protobuf's one-field wrappers can stand for them.

    A request's is an ImageSpec, whose first is the name. A reply's is the image, and is absent if there is none.
    """
    request = BytesValue(value=StringValue(value=name).SerializeToString())
    ask = channel.unary_unary(f"{_SERVICE}/{method}", BytesValue.SerializeToString, BytesValue.FromString)
    reply: BytesValue = ask(request, timeout=timeout)
    return reply.value
