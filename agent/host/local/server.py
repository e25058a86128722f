"""The local socket: `agentctl status` reads this host's report there, and root may ask for a rollback."""

import contextlib
import logging
import os
import socket
import struct
import threading
import time
from collections.abc import Callable

import msgspec

from agent import paths
from agent.api.host import Report
from agent.files import write_durably
from agent.host.local.client import ROLL_BACK, Reply

log = logging.getLogger(__name__)

# Seconds that a client may take to read the report, and then to say something.
PATIENCE = 5
LONGEST_COMMAND = 64
# struct ucred: pid, uid, gid.
_CREDENTIALS = struct.Struct("iII")


class Noticeboard:
    """The report may quote k0s's log, so only root may read it. A copy is kept on disk."""

    def __init__(self, roll_back: Callable[[Callable[[Reply], None]], None]) -> None:
        """`roll_back` is given the function to call with its reply, whenever it has one."""
        self._roll_back = roll_back
        self._report: Report | None = None
        self._posted = threading.Event()
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            paths.RUN_DIR.mkdir(0o755, parents=True, exist_ok=True)
            paths.SOCKET.unlink(missing_ok=True)
            self._listener.bind(str(paths.SOCKET))
            paths.SOCKET.chmod(0o600)
        except OSError as error:
            # A full /run must not keep a host from rolling back.
            log.error("cannot listen on %s: %s", paths.SOCKET, error.strerror)
            return
        self._listener.listen()
        threading.Thread(target=self._serve, name="socket", daemon=True).start()

    def post(self, report: Report) -> None:
        last, self._report = self._report, report
        self._posted.set()
        if last is None or last.status != report.status:
            # It is only a convenience, and a full disk is reported by those that it stops.
            with contextlib.suppress(OSError):
                write_durably(paths.REPORT_FILE, msgspec.json.encode(report))

    def _serve(self) -> None:
        self._posted.wait()
        while True:
            try:
                connection = self._listener.accept()[0]
                # A thread each, so that a silent client holds up no other.
                threading.Thread(target=self._attend, args=(connection,), daemon=True).start()
            except (OSError, RuntimeError):
                # Out of descriptors or threads, until some client's patience ends.
                time.sleep(0.1)

    def _attend(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), connection:
            # The file's mode is not relied on alone, since anyone with root may have loosened it.
            if _peer_uid(connection) != 0:
                return
            connection.settimeout(PATIENCE)
            connection.sendall(msgspec.json.encode(self._report))
            connection.shutdown(socket.SHUT_WR)
            command, descriptors, _, _ = socket.recv_fds(connection, LONGEST_COMMAND, 1)
            for extra in descriptors[1:]:
                os.close(extra)
            if not descriptors:
                return
            answer = _answerer(descriptors[0])
            if command == ROLL_BACK:
                self._roll_back(answer)
            else:
                answer(Reply("this k0s-agent does not know that command", True, "Restart its service."))


def _peer_uid(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])


def _answerer(descriptor: int) -> Callable[[Reply], None]:
    try:
        channel = socket.socket(fileno=descriptor)
    except OSError:
        os.close(descriptor)
        raise
    channel.set_inheritable(False)

    def answer(reply: Reply) -> None:
        # It runs in the host's thread, which no client may hold up.
        with contextlib.suppress(OSError), channel:
            channel.send(msgspec.json.encode(reply), socket.MSG_DONTWAIT)

    return answer
