"""Extracts the Kubernetes programs that are appended to a k0s binary, and runs them without privileges."""

import errno
import os
import shutil
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from agent.api.errors import AgentError
from agent.runtime.programs import (
    DISCARD,
    LARGE_PROGRAM,
    Finished,
    as_nobody,
    clean_environment,
    execute,
    memory_file,
    tail,
)

_CHUNK = 1 << 20
# How much disk space must remain free after a program is extracted.
HEADROOM = 256 << 20
# The gzip header that Go writes at best compression, with no file name and no timestamp.
_GZIP_HEADER = bytes.fromhex("1f8b08000000000002ff")
# Go's linker writes these bytes before a program's module information, which begins with the main package.
_MAIN_PACKAGE = bytes.fromhex("3077af0c9274080241e1c107e6d618e6") + b"path\t"
_TIMEOUT = 20


class NotEmbedded(AgentError):
    """The binary does not embed the program, as in a k0s build that finds its programs on the PATH."""


class Payload:
    """The programs embedded in a k0s binary.

    From k0s 1.36 they are in a zip archive. Earlier releases append one gzip stream for each program, and
    only k0s's own code has their names, so a stream is identified by its Go main package.
    """

    def __init__(self, binary: Path) -> None:
        self.binary = binary
        self._unnamed: list[int] | None = None
        self._offsets: dict[str | None, int] = {}

    @contextmanager
    def unpacked(self, name: str, folder: Path) -> Iterator[Callable[[Sequence[str]], Finished]]:
        """Extract a program into `folder`, and yield a function that runs it.

        The extracted file has no name, so even a crash does not leave it behind.
        """
        try:
            descriptor = _unnamed_copy(self._content(name), folder)
        except (OSError, EOFError, zlib.error, zipfile.BadZipFile, RuntimeError) as error:
            why = error.strerror if isinstance(error, OSError) else error
            raise AgentError(f"cannot unpack {name} in {folder}: {why}") from None
        try:
            yield partial(_run, name, descriptor)
        finally:
            os.close(descriptor)

    def _content(self, name: str) -> Iterator[bytes]:
        """The decompressed bytes of one embedded program. Raises NotEmbedded if the binary lacks it."""
        with open(self.binary, "rb") as file:
            if zipfile.is_zipfile(file):
                with suppress(KeyError), zipfile.ZipFile(file) as archive, archive.open(name) as member:
                    yield from iter(partial(member.read, _CHUNK), b"")
                    return
            elif (offset := self._offset(file, name)) is not None:
                yield from _inflated(file, offset)
                return
        raise NotEmbedded(f"it carries no {name}")

    def _offset(self, file: BinaryIO, name: str) -> int | None:
        """Where the named program's gzip stream begins in a k0s binary from before 1.36, or None if there is none."""
        if self._unnamed is None:
            file.seek(0)
            self._unnamed = [at for at, _ in _found(iter(partial(file.read, _CHUNK), b""), _GZIP_HEADER)]
        # The streams are sorted by name, which puts the Kubernetes programs near the end. So search backwards.
        while name not in self._offsets and self._unnamed:
            offset = self._unnamed.pop()
            self._offsets.setdefault(_name(file, offset), offset)
        return self._offsets.get(name)


def _name(file: BinaryIO, offset: int) -> str | None:
    """Return the name of the Kubernetes program in the gzip stream at `offset`.

    Another Go program yields its full package path. Anything else, such as compressed data within k0s's own
    code, yields None.
    """
    with suppress(zlib.error, EOFError):
        if next(_inflated(file, offset), b"").startswith(b"\x7fELF"):
            for _, following in _found(_inflated(file, offset), _MAIN_PACKAGE):
                package = following.partition(b"\n")[0].decode(errors="replace")
                return package.removeprefix("k8s.io/kubernetes/cmd/")
    return None


def _found(chunks: Iterator[bytes], mark: bytes, ahead: int = 100) -> Iterator[tuple[int, bytes]]:
    """Yield the offset of each occurrence of `mark` in the stream, with the `ahead` bytes that follow it."""
    window, start, held = b"", 0, len(mark) + ahead
    for chunk in chunks:
        window, at = window + chunk, -1
        while 0 <= (at := window.find(mark, at + 1)) < len(window) - held:
            yield start + at, window[at + len(mark) : at + held]
        start += max(len(window) - held, 0)
        window = window[-held:]


def _inflated(file: BinaryIO, offset: int) -> Iterator[bytes]:
    """Decompress the single gzip stream at `offset`. The gzip module would continue into the next stream."""
    stream = zlib.decompressobj(wbits=31)
    file.seek(offset)
    while not stream.eof:
        data = stream.unconsumed_tail or file.read(_CHUNK)
        if chunk := stream.decompress(data, _CHUNK):
            yield chunk
        elif not data:
            raise EOFError("it is cut short")


def _unnamed_copy(content: Iterator[bytes], folder: Path) -> int:
    """Write the content to an unnamed file, and return a read-only descriptor, which executing it requires."""
    first, room = next(content, b""), shutil.disk_usage(folder).free - HEADROOM
    with tempfile.TemporaryFile(dir=folder) as file:
        for chunk in chain([first], content):
            if (room := room - len(chunk)) < 0:
                raise OSError(errno.ENOSPC, f"it would leave less than {HEADROOM >> 20} MiB free")
            file.write(chunk)
        file.flush()
        os.fchmod(file.fileno(), 0o555)
        return os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDONLY)


def _run(name: str, descriptor: int, args: Sequence[str]) -> Finished:
    """Run an extracted program as the user nobody, so that it has no credentials or rights if it keeps running."""
    options = {"env": clean_environment(), **as_nobody(descriptor)}
    with LARGE_PROGRAM, memory_file() as errors:
        patience = time.monotonic() + 1
        while True:
            try:
                status = execute(
                    [name, *args], name, _TIMEOUT, [errors], stdout=DISCARD, stderr=errors, **options
                )
                return Finished(status, "", tail(errors, _CHUNK))
            except OSError as error:
                # ETXTBSY is temporary: between its fork and its exec, another thread's child may hold the
                # descriptor through which the file was written.
                if error.errno != errno.ETXTBSY or time.monotonic() > patience:
                    raise AgentError(f"cannot run {name}: {error.strerror}") from None
                time.sleep(0.02)
