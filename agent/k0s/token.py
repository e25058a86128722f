"""Decodes a k0s join token, which is a gzipped kubeconfig in base64. Errors never quote any part of a token."""

import base64
import zlib
from dataclasses import dataclass, field

from agent.api.errors import AgentError, BadInput
from agent.k0s.settings import setting
from agent.runtime.documents import load_documents

LARGEST = 1 << 20


@dataclass(frozen=True)
class JoinToken:
    # "kubelet-bootstrap" or "controller-bootstrap".
    user: str
    # The public half of the bootstrap token, which names its Secret.
    token_id: str
    kubeconfig: str = field(repr=False)


def read_token(text: str) -> JoinToken:
    kubeconfig = _unpacked(text)
    try:
        users = setting(next(iter(load_documents(kubeconfig, "the join token")), None), "users")
    except AgentError:
        users = None
    entry = users[0] if isinstance(users, list) and users else None
    user, token = setting(entry, "name"), setting(entry, "user", "token")
    if not isinstance(user, str) or not isinstance(token, str) or token.find(".") != 6:
        raise _bad("does not hold a kubeconfig with a bootstrap token")
    return JoinToken(user, token[:6], kubeconfig)


def _unpacked(text: str) -> str:
    lines = [line.strip() for line in text.removeprefix("\ufeff").splitlines()]
    if not (encoded := "".join(line for line in lines if not line.startswith("#"))):
        raise _bad("is only a comment, such as k0sctl leaves after a join" if any(lines) else "is empty")
    unpacker = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
    try:
        data = unpacker.decompress(base64.b64decode(encoded, validate=True), LARGEST)
    except ValueError:
        raise _bad("is not base64, or was cut short") from None
    except zlib.error:
        raise _bad("is not gzip data, or is damaged") from None
    if not unpacker.eof:
        raise _bad("unpacks to more than 1 MiB" if len(data) == LARGEST else "was cut short")
    return data.decode(errors="replace")


def _bad(fault: str) -> BadInput:
    return BadInput(f"The join token {fault}", "Make a new one with `k0s token create` on a controller.")
