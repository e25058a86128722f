"""A mirror of one release, which misbehaves on request."""

import contextlib
import hashlib

from tests.lab import releases
from tests.lab.base import ARCH
from tests.mirror import offset_of, rest_of
from tests.server import Reply, Server


@contextlib.contextmanager
def mirror(lab, version, fault=None, manner=lambda address, offset: "whole"):
    """Gives an entry for `binaries`. `manner(address, offset)` says how each request is answered.

    `whole` serves it, `down` answers 503, and `stalled` and `truncated` send half of what is left.
    """
    content = releases.executable(version, fault, None).read_bytes()

    def answer(request):
        offset = offset_of(request)
        how = manner(request.connection.getpeername()[0], offset)
        reply = rest_of(content, offset) if offset else Reply(200, content)
        if how == "down":
            return Reply(503)
        if how == "whole":
            return reply
        return Reply(
            reply.status, half(reply.body, how), {"Content-Length": len(reply.body), **reply.headers}
        )

    def half(rest, how):
        yield rest[: len(rest) // 2]
        if how == "stalled":
            server.stopped.wait()

    with Server(answer, lab.listen()) as server:
        yield {"arch": ARCH, "url": f"{server.url}/k0s", "sha256": hashlib.sha256(content).hexdigest()}
