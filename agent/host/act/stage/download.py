"""Downloads a large file, with resumption and a size limit, and hashes it as it is written."""

import hashlib
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedRandom
from pathlib import Path

from agent.api.errors import AgentError, BadInput
from agent.api.masking import mask
from agent.host.act.stage.contents import is_html
from agent.host.act.stage.remote import Body, Remote


@dataclass(frozen=True)
class DownloadKind:
    """A kind of download, with its name for messages and its size limit."""

    name: str
    limit: int
    # The disk space that the file needs, as a multiple of its size.
    copies: int


# The limit is about four times the size of a k0s release.
BINARY = DownloadKind("k0s", 1 << 30, 1)
# A bundle needs twice its size, because containerd stores its own copy of what it imports.
BUNDLE = DownloadKind("an image bundle", 32 << 30, 2)
# The space that a download must leave free, since k0s uses the same disk.
_HEADROOM = 16 << 20
_BATCH = 2 << 20
_MOST_BATCHES = 4

# A callback that receives the bytes downloaded so far and the total. The total is 0 if the server omits it.
Progress = Callable[[int, int], None]


def partial_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


@contextmanager
def arriving(path: Path) -> Iterator[Path]:
    """Yield the path of the partial download for `path`. On failure, delete whatever a retry cannot use."""
    partial = partial_file(path)
    try:
        yield partial
    except BadInput:
        _discard(path, partial)
        raise
    except OSError as error:
        # Give up the partial file: on a full disk, k0s needs the space more than a resumed download does.
        _discard(partial)
        raise AgentError(
            f"cannot stage a download in {path.parent}: {error.strerror}",
            "Check that file system and its free space.",
        ) from error
    finally:
        with suppress(OSError):
            if partial.stat().st_size == 0:
                partial.unlink()
        with suppress(OSError):
            path.parent.rmdir()


def _discard(*paths: Path) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


def fetch(
    remote: Remote, url: str, sha256: str, partial: Path, progress: Progress, cargo: DownloadKind
) -> None:
    """Download `url` into `partial`, resuming if that has content, then verify its SHA-256 and fsync it.

    The file is not made executable.
    """
    descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with open(descriptor, "r+b") as file:
        os.fchmod(descriptor, 0o600)
        download = _Download(file, remote, url, partial.parent, progress, cargo)
        actual, resumed = download.complete(sha256)
        if actual != sha256 and not download.sized:
            # Without a Content-Length, a broken connection looks like the end of the file, so try to resume once.
            actual, resumed = download.complete(sha256)
        if actual != sha256 and resumed:
            # The part from an earlier download may be bad: a power cut damaged it, or the mirror has since
            # been fixed. Start again from the beginning.
            file.truncate(0)
            actual, _ = download.complete(sha256)
        if actual != sha256:
            file.seek(0)
            page = f" is an HTML page, not {cargo.name}. It" if is_html(file.read(1024)) else ""
            raise BadInput(
                f"{mask(url)}{page} has SHA-256 {actual}, but the expected checksum is {sha256}",
                "Nothing was installed. Correct the checksum or the URL, or replace the file there.",
            )
        file.flush()
        os.fsync(descriptor)


def _meanwhile(batches: Iterable[list[bytes]], use: Callable[[bytes], None]) -> None:
    """Call `use` on each chunk in order, in a second thread, while this thread produces the next batches."""
    with ThreadPoolExecutor(1) as thread:
        waiting: deque[Future[list[None]]] = deque()
        for batch in batches:
            waiting.append(thread.submit(list, map(use, batch)))
            if len(waiting) > _MOST_BATCHES:
                waiting.popleft().result()
        for each in waiting:
            each.result()


@dataclass
class _Download:
    file: BufferedRandom
    remote: Remote
    url: str
    folder: Path
    progress: Progress
    cargo: DownloadKind
    # Whether the last response stated its length.
    sized: bool = True

    def complete(self, sha256: str) -> tuple[str, bool]:
        """Fetch the rest of the file. Returns its SHA-256, and whether it includes data from an earlier
        download.
        """
        file = self.file
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256")
        if digest.hexdigest() == sha256:
            return sha256, True
        with self.remote.open(self.url, file.tell()) as body:
            if body.start == 0:
                digest = hashlib.sha256()
                file.seek(0)
                file.truncate()
            self.sized = bool(body.size)
            self._check_size(body.size)
            self._check_room(max(0, body.size * self.cargo.copies - body.start))
            self.progress(body.start, body.size)
            _meanwhile(self._written(body), digest.update)
        return digest.hexdigest(), body.start > 0

    def _written(self, body: Body) -> Iterator[list[bytes]]:
        """Write each chunk to the file as it arrives, and yield the chunks in batches for hashing."""
        batch, sent = [], body.start
        size = body.start
        for chunk in body.chunks:
            size += len(chunk)
            self._check_size(size)
            if not body.size:
                self._check_room(len(chunk))
            self.file.write(chunk)
            self.progress(size, body.size)
            batch.append(chunk)
            if size - sent >= _BATCH:
                # On dirty pages DONTNEED only starts the writeback, which leaves little for the final fsync
                # to do.
                os.posix_fadvise(self.file.fileno(), sent, size - sent, os.POSIX_FADV_DONTNEED)
                yield batch
                batch, sent = [], size
        yield batch

    def _check_size(self, size: int) -> None:
        if size > self.cargo.limit:
            raise BadInput(
                f"{mask(self.url)} is larger than {self.cargo.limit >> 30} GiB, the limit for {self.cargo.name}",
                "Check the URL.",
            )

    def _check_room(self, size: int) -> None:
        free, needed = shutil.disk_usage(self.folder).free, size + _HEADROOM
        if free < needed:
            raise AgentError(
                f"the download needs {needed >> 20} MiB of disk in {self.folder.parent}; {free >> 20} MiB is free",
                "Free some space there.",
            )
