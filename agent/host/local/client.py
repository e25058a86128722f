"""The one command that the local socket takes, as a client gives it.

The daemon writes its report and ends its side at once, since `agentctl status` sends nothing and reads to
the end. So the command brings a socket of its own for the reply.
"""

import os
import socket

import msgspec

from agent import paths
from agent.api.errors import AgentError

ROLL_BACK = b"rollback\n"
# The daemon first asks the kept binary about itself and the config, on a disk that may be slow.
PATIENCE = 150
_LARGEST_REPLY = 1 << 16


class Reply(msgspec.Struct, frozen=True):
    message: str
    refused: bool = False
    remedy: str = ""
    # The host is on its last good version, so nothing was begun.
    already_there: bool = False


def roll_back() -> Reply:
    """Returns what the daemon has begun, once that is in its journal. Raises its reason if it refuses."""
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
        # The report comes first, whatever was asked.
        while channel.recv(1 << 16):
            pass
        ours.settimeout(PATIENCE)
        return ours.recv(_LARGEST_REPLY)
