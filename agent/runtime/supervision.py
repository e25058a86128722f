"""The daemon's interface to the init system: logs, readiness, the watchdog and the status line."""

import contextlib
import logging
import os
import shutil
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TextIO

from agent.runtime import paths

log = logging.getLogger(__name__)

_NOTIFY_SOCKET = "NOTIFY_SOCKET"
_MOST_STATUS = 1000
LARGEST_LOG = 10 << 20


class _Formatter(logging.Formatter):
    """Escapes control characters, so that text from the cluster can neither forge a log line nor control a
    terminal.
    """

    def formatMessage(self, record: logging.LogRecord) -> str:
        return _escaped(super().formatMessage(record))

    def formatException(self, ei: Any) -> str:
        return "\n".join(f"  {_escaped(line)}" for line in super().formatException(ei).split("\n"))


def _escaped(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def start_logging() -> None:
    """Log to the systemd journal with priorities if possible, and otherwise to stderr with timestamps."""
    logging.basicConfig(level=logging.INFO, handlers=[_journal_handler() or _stderr_handler()], force=True)
    for talkative in ("httpx", "httpcore"):
        logging.getLogger(talkative).setLevel(logging.WARNING)


def _journal_handler() -> logging.Handler | None:
    if not _stderr_is_journal():
        return None
    try:
        from systemd.journal import JournalHandler
    except ImportError:
        return None
    handler: logging.Handler = JournalHandler(SYSLOG_IDENTIFIER="k0s-agent")
    handler.setFormatter(_Formatter("%(message)s"))
    return handler


def _stderr_is_journal() -> bool:
    # JOURNAL_STREAM stays set when stderr is redirected, so compare stderr with the device and inode in it.
    try:
        stream = os.fstat(sys.stderr.fileno())
    except (OSError, ValueError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


class _Bounded(logging.StreamHandler[TextIO]):
    """A stderr handler that rotates the log file under OpenRC, where nothing else does.

    Child processes share the open file, so it is copied and truncated in place.
    """

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError, ValueError):
            stream = os.fstat(self.stream.fileno())
            if stream.st_size > LARGEST_LOG and os.path.samestat(stream, paths.LOG_FILE.stat()):
                # The copy fails on a full disk. Truncate anyway, since free space matters more than old lines.
                with contextlib.suppress(OSError):
                    shutil.copy(paths.LOG_FILE, f"{paths.LOG_FILE}.1")
                os.ftruncate(self.stream.fileno(), 0)
        super().emit(record)


def _stderr_handler() -> logging.Handler:
    formatter = _Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    formatter.converter = time.gmtime
    handler = _Bounded()
    handler.setFormatter(formatter)
    return handler


class Supervisor:
    """Sends sd_notify messages to systemd, and does nothing under any other init system.

    Create a single instance before any child process starts, because it removes the socket's address from the
    environment.
    """

    def __init__(self) -> None:
        # `systemctl` and k0s would otherwise send notifications of their own.
        self._address = os.environ.pop(_NOTIFY_SOCKET, "")
        os.environ.pop("WATCHDOG_USEC", None)
        os.environ.pop("WATCHDOG_PID", None)
        self._sd_notify = _load_sd_notify() if self._address else None
        self._lock = threading.Lock()
        self._status = ""

    def ready(self) -> None:
        self._notify("READY=1")

    def alive(self) -> None:
        self._notify("WATCHDOG=1")

    def status(self, text: str) -> None:
        """Set the line that `systemctl status` shows."""
        # A line break would start another sd_notify command, and the text may come from the cluster.
        line = " ".join("".join(each if each.isprintable() else " " for each in text).split())[:_MOST_STATUS]
        if line != self._status and self._notify(f"STATUS={line}"):
            self._status = line

    def stopping(self) -> None:
        self._notify("STOPPING=1")

    def _notify(self, message: str) -> bool:
        if not self._address:
            return False
        try:
            if self._sd_notify:
                self._lend_address(self._sd_notify, message)
            else:
                self._send_datagram(message)
        except OSError as error:
            log.warning("cannot notify systemd: %s", error)
            return False
        return True

    def _lend_address(self, sd_notify: Callable[[str], object], message: str) -> None:
        """Call libsystemd's sd_notify with NOTIFY_SOCKET set only for that call, so that children do not inherit it."""
        # libsystemd takes the address from the environment only.
        with self._lock:
            os.putenv(_NOTIFY_SOCKET, self._address)
            try:
                sd_notify(message)
            finally:
                os.unsetenv(_NOTIFY_SOCKET)

    def _send_datagram(self, message: str) -> None:
        address = "\0" + self._address[1:] if self._address.startswith("@") else self._address
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.settimeout(1)
            channel.sendto(message.encode(), address)


def _load_sd_notify() -> Callable[[str], object] | None:
    try:
        from systemd.daemon import notify
    except ImportError:
        return None
    found: Callable[[str], object] = notify
    return found
