"""Where `agentctl status` reads this host's report: the local socket, and a copy on disk."""

import contextlib
import logging
import socket
import threading

import msgspec

from agent import paths
from agent.api.host import Report
from agent.files import write_durably

log = logging.getLogger(__name__)


class Noticeboard:
    """It takes no commands. The report may quote k0s's log, so only root may read it."""

    def __init__(self) -> None:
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
            with contextlib.suppress(OSError), self._listener.accept()[0] as connection:
                connection.settimeout(1)
                connection.sendall(msgspec.json.encode(self._report))
