"""The client side of `agentctl rollback --local`, the only command that the local socket accepts.

On every connection the daemon sends its report and closes its sending side at once, because `agentctl status`
sends nothing and reads until EOF. So the command passes along a second socket for the reply.
"""

import os
import socket

import msgspec

from agent.api.errors import AgentError
from agent.runtime import paths

ROLL_BACK = b"rollback\n"
# The timeout in seconds. Before replying, the daemon runs the kept (previous) binary to read its versions and
# to validate the config, and the disk may be slow.
PATIENCE = 150
_LARGEST_REPLY = 1 << 16


class Reply(msgspec.Struct, frozen=True):
    message: str
    refused: bool = False
    remedy: str = ""
    # The host already runs its last good version, so no rollback was started.
    already_there: bool = False


def roll_back() -> Reply:
    """Ask the daemon to roll this host back, and return its reply once the rollback is recorded in its journal.

    If the daemon refuses, its reason is raised as an AgentError.
    """
    closed = AgentError(f"{paths.SOCKET} is closed to this user", "Run it as root.")
    look = "Run `agentctl status` to see whether it has begun."
    try:
        reply = msgspec.json.decode(_ask(), type=Reply)
    except PermissionError:
        raise closed from None
    except (FileNotFoundError, ConnectionRefusedError):
        raise AgentError(
            "k0s-agent is not running on this host", "Start its service, and ask again."
        ) from None
    except (OSError, msgspec.DecodeError):
        if os.geteuid() != 0:
            raise closed from None
        raise AgentError(f"k0s-agent gave no answer on {paths.SOCKET}", look) from None
    if reply.refused:
        raise AgentError(reply.message, reply.remedy)
    return reply


def _ask() -> bytes:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, socket.socket(socket.AF_UNIX) as channel:
        with theirs:
            channel.settimeout(PATIENCE)
            channel.connect(str(paths.SOCKET))
            socket.send_fds(channel, [ROLL_BACK], [theirs.fileno()])
        # The daemon always sends its report first. Discard it.
        while channel.recv(1 << 16):
            pass
        ours.settimeout(PATIENCE)
        return ours.recv(_LARGEST_REPLY)
