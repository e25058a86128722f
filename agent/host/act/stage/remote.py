"""Reads https, http and file URLs. A wrong Upgrade raises BadInput; a failure worth retrying raises AgentError."""

import logging
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import httpx

from agent.api.errors import AgentError, BadInput
from agent.api.masking import mask
from agent.api.units import spoken
from agent.host.act.stage.access import ProxyTransport, authorization, new_client
from agent.host.urls import check_allowed, parse
from agent.runtime.answers import check_content_encoding
from agent.runtime.config import Downloads
from agent.runtime.paths import CONFIG_FILE

STALL_TIMEOUT = 30.0
_MOST_REDIRECTS = 10
# The 4xx codes that do not mean that the URL is wrong: proxy authentication, a timeout and a rate limit.
_RETRYABLE_STATUSES = (407, 408, 429)

# At INFO, httpx logs each URL in full, including its password and query.
logging.getLogger("httpx").setLevel(logging.WARNING)


@dataclass(frozen=True)
class Body:
    # The offset in the file at which the chunks begin: the requested offset, or 0.
    start: int
    # The size of the whole file, or 0 if unknown.
    size: int
    chunks: Iterator[bytes]


@dataclass(frozen=True)
class Remote:
    allowed: Sequence[str]
    settings: Downloads

    def read(self, url: str, limit: int) -> bytes:
        """Read a small file, such as a checksum or a signature.

        Such files are used to verify downloads, so a redirect from https to http is refused.
        """
        data = bytearray()
        with self.open(url, keep_tls=True) as body:
            for chunk in body.chunks:
                data += chunk
                if max(len(data), body.size) > limit:
                    raise BadInput(f"{mask(url)} is larger than {limit >> 10} KiB", "Check the URL.")
        return bytes(data)

    @contextmanager
    def open(self, url: str, offset: int = 0, *, keep_tls: bool = False) -> Iterator[Body]:
        """Yield the file's content from `offset` on, or from the start if the server cannot resume."""
        check_allowed(url, self.allowed)
        if (parsed := parse(url)).scheme == "file":
            with _open_file(Path(parsed.path)) as file:
                yield Body(0, os.fstat(file.fileno()).st_size, iter(lambda: file.read(1 << 20), b""))
            return
        router = ProxyTransport(self.settings)
        with _explained(url, router), new_client(self.settings, STALL_TIMEOUT, router) as client:
            response = self._get(client, url, offset, keep_tls)
            if offset and response.status_code in (206, 416) and _range_start(response) != offset:
                response.close()
                response = self._get(client, url, 0, keep_tls)
            with closing(response):
                self._check_login(response, url)
                yield _body(response, url, offset, router.way)

    def _check_login(self, response: httpx.Response, url: str) -> None:
        """Raise a retryable error if credentials are missing or refused, since the host's config is at fault."""
        code, sent = response.status_code, authorization(response.request.url, self.settings)
        if (code == 401 and not parse(url).userinfo) or (code in (401, 403) and sent):
            verdict = "refuses this host's credentials" if sent else "needs credentials"
            raise AgentError(
                f"{mask(str(response.request.url))} answered {code}: it {verdict}",
                f"Check downloads.credentials in {CONFIG_FILE}.",
            )

    def _get(self, client: httpx.Client, url: str, offset: int, keep_tls: bool) -> httpx.Response:
        request = client.build_request("GET", url, headers={"Range": f"bytes={offset}-"} if offset else {})
        for _ in range(_MOST_REDIRECTS + 1):
            if login := authorization(request.url, self.settings):
                request.headers["Authorization"] = login
            response = client.send(request, stream=True)
            if (following := response.next_request) is None:
                return response
            response.close()
            if login:
                # Each URL gets only the credentials for its own prefix. httpx would forward the header within
                # a host.
                following.headers.pop("Authorization", None)
            redirect = f"{mask(url)} redirects to {mask(str(following.url))}"
            schemes = ("https",) if keep_tls and request.url.scheme == "https" else ("https", "http")
            if following.url.scheme not in schemes:
                raise BadInput(f"{redirect}, which is not {' or '.join(schemes)}", "Correct the mirror.")
            try:
                check_allowed(str(following.url), self.allowed)
            except BadInput as error:
                raise BadInput(f"{mask(url)} redirects, and {error.cause}", error.remedy) from None
            request = following
        raise BadInput(f"{mask(url)} redirects more than {_MOST_REDIRECTS} times", "Correct the mirror.")


def _open_file(path: Path) -> BinaryIO:
    try:
        # Check the type first, because opening a pipe would block, and opening a device can have side effects.
        if not stat.S_ISREG(path.stat().st_mode):
            raise BadInput(f"{path} is not a regular file", "Correct the URL.")
        return open(path, "rb")
    except (FileNotFoundError, NotADirectoryError):
        raise BadInput(f"{path} does not exist on this host", "Copy it there, or correct the URL.") from None
    except OSError as error:
        raise AgentError(f"cannot read {path}: {error.strerror}", "Check that file.") from error


def _range_start(response: httpx.Response) -> int | None:
    found = re.match(r"bytes ([0-9]{1,18})-", response.headers.get("Content-Range", ""))
    return int(found[1]) if found else None


def _body(response: httpx.Response, url: str, offset: int, way: str) -> Body:
    code = response.status_code
    start = offset if code == 206 and _range_start(response) == offset else 0
    if code != 200 and not start:
        cause = f"{mask(url)} answered {code} {httpx.codes.get_reason_phrase(code)}".rstrip() + way
        if response.is_client_error and code not in _RETRYABLE_STATUSES:
            raise BadInput(cause, "Correct the URL, or make the file available there.")
        raise AgentError(cause, "Check the server, and any proxy on the way.")
    check_content_encoding(response)
    length = response.headers.get("Content-Length", "")
    known = length.isdecimal() and "Content-Encoding" not in response.headers
    return Body(start, start + int(length) if known else 0, response.iter_bytes())


@contextmanager
def _explained(url: str, router: ProxyTransport) -> Iterator[None]:
    remedy = "Check the server, and this host's network and proxy settings."
    try:
        yield
    except httpx.TimeoutException:
        raise AgentError(
            f"{mask(url)} sent nothing for {spoken(STALL_TIMEOUT)}{router.way}", remedy
        ) from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            remedy = (
                f"Add the server's CA to this host's trust store, or to downloads.caFiles in {CONFIG_FILE}."
            )
        raise AgentError(f"cannot download {mask(url)}: {mask(str(error))}{router.way}", remedy) from None
