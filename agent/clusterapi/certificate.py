"""The server's TLS certificate, which is reloaded when its files change."""

import contextlib
import logging
import ssl
from pathlib import Path

from agent.api.errors import BadInput

log = logging.getLogger(__name__)


class Certificate:
    def __init__(self, folder: Path) -> None:
        self._files = (folder / "tls.crt", folder / "tls.key")
        self._stamp = self._stamped()
        self._current = self._load()
        self.context = self._current
        # OpenSSL calls this in every handshake, whether or not the client names a server.
        self.context.sni_callback = self._choose

    def _choose(self, connection: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _: object) -> None:
        if (stamp := self._stamped()) != self._stamp:
            self._stamp = stamp
            try:
                self._current = self._load()
                log.info("serving the new certificate in %s", self._files[0])
            except BadInput as error:
                # The two files may be replaced one after the other.
                log.warning("%s The last certificate is still served.", error)
        connection.context = self._current

    def _stamped(self) -> object:
        with contextlib.suppress(OSError):
            return [(found.st_ino, found.st_ctime_ns, found.st_size) for found in map(Path.stat, self._files)]
        return None

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            # With no password given, OpenSSL would ask the terminal for one.
            context.load_cert_chain(*self._files, password="")
        except OSError as error:
            cause = (
                "one is damaged, or they are not a pair"
                if isinstance(error, ssl.SSLError)
                else error.strerror
            )
            raise BadInput(
                f"cannot load tls.crt and tls.key from {self._files[0].parent}: {cause}",
                "Put a PEM certificate and its unencrypted key there.",
            ) from error
        return context
