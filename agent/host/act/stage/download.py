"""Downloading a large file: resumed, bounded, and hashed as it is written."""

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
class Cargo:
    name: str
    limit: int
    # How many times its size it takes on disk.
    copies: int


# Four times the size of a k0s release.
BINARY = Cargo("k0s", 1 << 30, 1)
# containerd stores what it imports a second time.
BUNDLE = Cargo("an image bundle", 32 << 30, 2)
# A download must not take the last of a disk that k0s is using.
_HEADROOM = 16 << 20
_BATCH = 2 << 20
_MOST_BATCHES = 4

# It is told the bytes so far and in all, or 0 if the server does not say.
Progress = Callable[[int, int], None]


def partial_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


@contextmanager
def arriving(path: Path) -> Iterator[Path]:
    """Gives the partial file of `path`, and clears up after a failure all that a retry cannot use."""
    partial = partial_file(path)
    try:
        yield partial
    except BadInput:
        _discard(path, partial)
        raise
    except OSError as error:
        # On a full disk, k0s needs the room more than a later download does.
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


def fetch(remote: Remote, url: str, sha256: str, partial: Path, progress: Progress, cargo: Cargo) -> None:
    """Make `partial` a synced file with that hash, going on from whatever it holds. It is not executable."""
    descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with open(descriptor, "r+b") as file:
        os.fchmod(descriptor, 0o600)
        download = _Download(file, remote, url, partial.parent, progress, cargo)
        actual, resumed = download.complete(sha256)
        if actual != sha256 and not download.sized:
            # With no stated length, a connection that broke looks like the end of the file.
            actual, resumed = download.complete(sha256)
        if actual != sha256 and resumed:
            # The older part may be at fault: a power cut tore it, or the mirror has been mended since.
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
    """Use each chunk, in order, in another thread while the next ones are made."""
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
    cargo: Cargo
    # Whether the last answer stated its length.
    sized: bool = True

    def complete(self, sha256: str) -> tuple[str, bool]:
        """Fetch the rest of the file. Returns its hash, and whether it has a part from before."""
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
        """Writes each chunk as it comes, and passes them on in batches."""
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
                # For dirty pages this only starts their way to the disk, so that the sync has little left to do.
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
