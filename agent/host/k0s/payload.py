"""The Kubernetes programs that a k0s binary carries at its end, and running one so that it can change nothing."""

import errno
import os
import shutil
import subprocess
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
from agent.children import LARGE_PROGRAM, finish, memory_file
from agent.host.init.programs import Finished, as_nobody, clean_environment, tail

_CHUNK = 1 << 20
# What must stay free of the disk that a program is unpacked on.
HEADROOM = 256 << 20
# As Go writes it at the best compression, with no name and no time.
_GZIP_HEADER = bytes.fromhex("1f8b08000000000002ff")
# Go's linker puts this before a program's module information, which begins with its main package.
_MAIN_PACKAGE = bytes.fromhex("3077af0c9274080241e1c107e6d618e6") + b"path\t"
_TIMEOUT = 20


class NotCarried(AgentError):
    """As with a build that takes its programs from the PATH."""


class Payload:
    """From 1.36 it is a zip. Before, it is one gzip stream for each program, whose names only k0s's code has."""

    def __init__(self, binary: Path) -> None:
        self.binary = binary
        self._unnamed: list[int] | None = None
        self._offsets: dict[str, int] = {}

    @contextmanager
    def unpacked(self, name: str, folder: Path) -> Iterator[Callable[[Sequence[str]], Finished]]:
        """Gives a function that runs it. The file has no name, so not even a crash leaves it behind."""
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
        with open(self.binary, "rb") as file:
            if zipfile.is_zipfile(file):
                with suppress(KeyError), zipfile.ZipFile(file) as archive, archive.open(name) as member:
                    yield from iter(partial(member.read, _CHUNK), b"")
                    return
            elif (offset := self._offset(file, name)) is not None:
                yield from _inflated(file, offset)
                return
        raise NotCarried(f"it carries no {name}")

    def _offset(self, file: BinaryIO, name: str) -> int | None:
        if self._unnamed is None:
            file.seek(0)
            self._unnamed = [at for at, _ in _found(iter(partial(file.read, _CHUNK), b""), _GZIP_HEADER)]
        # They are in the order of their names, so those of Kubernetes are near the end.
        while name not in self._offsets and self._unnamed:
            offset = self._unnamed.pop()
            self._offsets.setdefault(_name(file, offset), offset)
        return self._offsets.get(name)


def _name(file: BinaryIO, offset: int) -> str:
    """Empty for anything but a Kubernetes program, such as the compressed data in k0s's own code."""
    with suppress(zlib.error, EOFError):
        if next(_inflated(file, offset), b"").startswith(b"\x7fELF"):
            for _, following in _found(_inflated(file, offset), _MAIN_PACKAGE):
                package = following.partition(b"\n")[0].decode(errors="replace")
                return package.removeprefix("k8s.io/kubernetes/cmd/")
    return ""


def _found(chunks: Iterator[bytes], mark: bytes, ahead: int = 100) -> Iterator[tuple[int, bytes]]:
    """Each offset of the mark, with the bytes that follow it."""
    window, start, held = b"", 0, len(mark) + ahead
    for chunk in chunks:
        window, at = window + chunk, -1
        while 0 <= (at := window.find(mark, at + 1)) < len(window) - held:
            yield start + at, window[at + len(mark) : at + held]
        start += max(len(window) - held, 0)
        window = window[-held:]


def _inflated(file: BinaryIO, offset: int) -> Iterator[bytes]:
    """One stream. The gzip module would go on into the next."""
    stream = zlib.decompressobj(wbits=31)
    file.seek(offset)
    while not stream.eof:
        data = stream.unconsumed_tail or file.read(_CHUNK)
        if chunk := stream.decompress(data, _CHUNK):
            yield chunk
        elif not data:
            raise EOFError("it is cut short")


def _unnamed_copy(content: Iterator[bytes], folder: Path) -> int:
    """A descriptor that is not open for writing, as one must be to execute it."""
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
    """It runs as nobody, so that it has no credentials and no rights if it fails to exit as asked."""
    options = {"env": clean_environment(), **as_nobody(descriptor)}
    with LARGE_PROGRAM, memory_file() as errors:
        null, patience = subprocess.DEVNULL, time.monotonic() + 1
        while True:
            try:
                process = subprocess.Popen([name, *args], stdin=null, stdout=null, stderr=errors, **options)
                return Finished(finish(process, name, _TIMEOUT, errors), "", tail(errors, _CHUNK))
            except OSError as error:
                # Another thread's child may hold the descriptor that wrote it, between its fork and its exec.
                if error.errno != errno.ETXTBSY or time.monotonic() > patience:
                    raise AgentError(f"cannot run {name}: {error.strerror}") from None
                time.sleep(0.02)
