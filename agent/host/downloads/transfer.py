"""Downloads a large file, with resumption and a size limit, and checks its checksum and its signature."""

import hashlib
import os
import re
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedRandom
from pathlib import Path

from agent.api.errors import AgentError, BadInput
from agent.api.host import Source
from agent.api.masking import mask
from agent.host.downloads.names import SavedProofs, partial_file, saved_content
from agent.host.downloads.remote import Body, Remote, is_html
from agent.host.downloads.urls import parse
from agent.runtime.config import Config
from agent.runtime.files import as_text, write_durably

# The space that a download must leave free, since k0s uses the same disk.
_HEADROOM = 16 << 20
_BATCH = 2 << 20
_MOST_BATCHES = 4

# A callback that receives the bytes downloaded so far and the total. The total is 0 if the server omits it.
Progress = Callable[[int, int], None]
# Maps ELF's e_machine values to the architecture names that Go and k0s use.
_MACHINES = {3: "386", 21: "ppc64le", 22: "s390x", 40: "arm", 62: "amd64", 183: "arm64", 243: "riscv64"}
CHECKSUMS_LIMIT = 1 << 20
_HASH = "(?P<hash>[0-9a-fA-F]{64})"
_GNU_CHECKSUM_LINE = re.compile(rf"{_HASH}\s+\*?(?P<name>\S.*)")
_BSD_CHECKSUM_LINE = re.compile(rf"(?i:SHA2?-?256) ?\((?P<name>.+)\) ?= ?{_HASH}")
_GIVE_A_CHECKSUM = "Give the binary's sha256 in the Upgrade."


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
            f"cannot save a download in {path.parent}: {error.strerror}",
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
    remote: Remote, url: str, sha256: str, partial: Path, progress: Progress, kind: DownloadKind
) -> None:
    """Download `url` into `partial`, resuming if that has content, then verify its SHA-256 and fsync it.

    The file is not made executable.
    """
    descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with open(descriptor, "r+b") as file:
        os.fchmod(descriptor, 0o600)
        download = _Download(file, remote, url, partial.parent, progress, kind)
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
            page = f" is an HTML page, not {kind.name}. It" if is_html(file.read(1024)) else ""
            raise BadInput(
                f"{mask(url)}{page} has SHA-256 {actual}, but the expected checksum is {sha256}",
                "Nothing was installed. Correct the checksum or the URL, or replace the file there.",
            )
        file.flush()
        os.fsync(descriptor)


def _consume_in_background(batches: Iterable[list[bytes]], use: Callable[[bytes], None]) -> None:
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
    kind: DownloadKind
    # Whether the last response stated its length.
    sized: bool = True

    def complete(self, sha256: str) -> tuple[str, bool]:
        """Fetch the rest of the file. Returns its SHA-256, and whether it includes data from an earlier download."""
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
            self._check_room(max(0, body.size * self.kind.copies - body.start))
            self.progress(body.start, body.size)
            _consume_in_background(self._written(body), digest.update)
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
        if size > self.kind.limit:
            raise BadInput(
                f"{mask(self.url)} is larger than {self.kind.limit >> 30} GiB, the limit for {self.kind.name}",
                "Check the URL.",
            )

    def _check_room(self, size: int) -> None:
        free, needed = shutil.disk_usage(self.folder).free, size + _HEADROOM
        if free < needed:
            raise AgentError(
                f"the download needs {needed >> 20} MiB of disk in {self.folder.parent}; {free >> 20} MiB is free",
                "Free some space there.",
            )


def check_architecture(path: Path, url: str, arch: str) -> None:
    with open(path, "rb") as file:
        head = file.read(1024)
    if len(head) < 20 or not head.startswith(b"\x7fELF"):
        kind = "an HTML page, not" if is_html(head) else "not"
        raise BadInput(
            f"{mask(url)} is {kind} a Linux (ELF) executable", "Give the URL of the k0s binary itself."
        )
    machine = int.from_bytes(head[18:20], "big" if head[5] == 2 else "little")
    found = _MACHINES.get(machine, f"ELF machine {machine}")
    if found != arch:
        raise BadInput(
            f"{mask(url)} is built for {found}, but this host's architecture is {arch}",
            f"Give the URL of the {arch} binary.",
        )


def expected_sha256(source: Source, remote: Remote) -> str:
    """The SHA-256 that a download must have: the one given with its URL, or else the one in its checksum file."""
    if re.fullmatch(_HASH, source.sha256):
        return source.sha256.lower()
    if source.sha256 or not source.checksums_url:
        raise BadInput(f"{mask(source.url)} has no valid checksum", _GIVE_A_CHECKSUM)
    name = parse(source.url).path.rpartition("/")[2]
    return listed_sha256(remote.read(source.checksums_url, CHECKSUMS_LIMIT), name, mask(source.checksums_url))


def listed_sha256(data: bytes, name: str, origin: str) -> str:
    """Return the checksum of `name` from a checksum file in the format of sha256sum or of BSD's sha256."""
    if is_html(data):
        raise BadInput(f"{origin} is an HTML page, not a checksum file", _GIVE_A_CHECKSUM)
    exact, in_folders = set(), set()
    for line in as_text(data).splitlines():
        entry = re.split(r"\s#", line)[0].strip()
        if found := _GNU_CHECKSUM_LINE.fullmatch(entry) or _BSD_CHECKSUM_LINE.fullmatch(entry):
            listed = found["name"].replace("\\", "/").removeprefix("./")
            if listed == name:
                exact.add(found["hash"].lower())
            elif listed.endswith(f"/{name}"):
                in_folders.add(found["hash"].lower())
    hashes = exact or in_folders
    if len(hashes) != 1:
        count = "different checksums" if hashes else "no checksum"
        raise BadInput(f"{origin} lists {count} for {name}", _GIVE_A_CHECKSUM)
    return hashes.pop()


class Verifier(SavedProofs):
    """Obtains and checks the checksum and the signature of a download.

    Both are saved beside the file, so that it can be verified again later without contacting the mirror.
    """

    def obtain(self, config: Config, remote: Remote) -> tuple[str, bytes]:
        """Return the SHA-256 that the file must have, and its signature, which is empty if this host requires none."""
        sha256 = self.known_sha256() or expected_sha256(self.source, remote)
        if not config.trusted_keys:
            return sha256, b""
        # Imported here, so that the daemon does not load the cryptography package.
        from agent.host.downloads.signature import early_signature

        keys, saved = [Path(key) for key in config.trusted_keys], saved_content(self.signature_file(sha256))
        return sha256, early_signature(self.source.url, sha256, keys, remote, saved)

    def confirm(self, file: Path, sha256: str, signature: bytes, config: Config, remote: Remote) -> bytes:
        """Verify the signature against the downloaded file, and return the valid signature.

        `obtain` cannot always do this, because some keys sign something other than the SHA-256.
        """
        if not config.trusted_keys:
            return b""
        from agent.host.downloads.signature import check_signature

        keys = [Path(key) for key in config.trusted_keys]
        return check_signature(self.source.url, sha256, keys, remote, signature, file)

    def save(self, sha256: str, signature: bytes) -> None:
        """Save the checksum and the signature of a verified download, so that the mirror need not be asked again."""
        if self.known_sha256() != sha256:
            write_durably(self.sum_file, sha256.encode())
        if signature and signature != saved_content(self.signature_file(sha256)):
            write_durably(self.signature_file(sha256), signature)
