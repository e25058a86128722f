"""Reads a host's files, either live or from a copy in a folder. Paths are written as that host sees them."""

import fnmatch
import hashlib
import os
import socket
from dataclasses import dataclass, field
from pathlib import Path

from agent.api.errors import AgentError
from agent.runtime.files import open_regular

LARGEST_FILE = 1 << 20
# A limit on all reads together, because a unit can name the same file many times.
MOST_READ = 4 << 20
MOST_MATCHES = 256
_MOST_LINKS = 40
_LONGEST_PATH = 4096
_DEEPEST_PATTERN = 64


@dataclass
class Tree:
    """A host's file system under `root`. Use a new Tree each time a service is read, since MOST_READ is per Tree."""

    root: Path
    _read: int = field(default=0, init=False)
    # The SHA-256 of each file read, by path. Files in /run and /tmp are left out, because they are recreated
    # at each boot or start.
    digests: dict[str, str] = field(default_factory=dict, init=False)

    @property
    def live(self) -> bool:
        """Whether this is the running host's own file system, and not a copy of some host's files."""
        return self.root.resolve() == Path("/")

    def real(self, path: str) -> str:
        """Resolve symlinks as the host itself would, so that no link leads outside `root`."""
        if len(path) > _LONGEST_PATH or "\0" in path:
            raise _impossible(path)
        done: list[str] = []
        todo = path.split("/")[::-1]
        links = 0
        while todo:
            part = todo.pop()
            if part == "..":
                del done[-1:]
            elif part not in ("", "."):
                try:
                    target = os.readlink(self.root.joinpath(*done, part))
                except OSError:
                    done.append(part)
                    continue
                if (links := links + 1) > _MOST_LINKS:
                    raise AgentError(f"{path} is a loop of symbolic links", "Point it at a real file.")
                if target.startswith("/"):
                    done.clear()
                todo += target.split("/")[::-1]
        return "/" + "/".join(done)

    def resolve(self, path: str) -> Path:
        """The path under `root` at which to open a path of that host."""
        return self.root / self.real(path)[1:]

    def has(self, path: str) -> bool:
        """Whether the path exists. A dangling symlink counts."""
        folder, name = os.path.split(path)
        return os.path.lexists(self.resolve(folder) / name)

    def is_file(self, path: str) -> bool:
        return os.path.isfile(self.resolve(path))

    def glob(self, pattern: str) -> list[str]:
        """Return the paths that match the pattern, sorted. Wildcards do not match hidden files."""
        folder, name = os.path.split(pattern)
        if not set("*?[") & set(pattern):
            return [pattern] if self.has(pattern) else []
        if len(pattern) > _LONGEST_PATH or pattern.count("/") > _DEEPEST_PATTERN:
            raise _impossible(pattern)
        found = []
        for parent in self.glob(folder):
            try:
                names = sorted(fnmatch.filter(os.listdir(self.resolve(parent)), name))
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                raise _unreadable(parent, error) from None
            found += [os.path.join(parent, each) for each in names if not each.startswith(".")]
            if len(found) > MOST_MATCHES:
                raise AgentError(
                    f"{pattern} matches more than {MOST_MATCHES} files", "Remove those not in use."
                )
        return found

    def head(self, path: str, size: int) -> bytes:
        """Return the file's first `size` bytes.

        Anything but a regular file gives b"", since reading a pipe or a device could block.
        """
        if not self.is_file(path):
            return b""
        try:
            with open_regular(self.resolve(path)) as file:
                return file.read(size)
        except OSError as error:
            raise _unreadable(path, error) from None

    def read(self, path: str) -> str:
        """Return a file's text, which is empty if the file is missing, and record its SHA-256 in `digests`."""
        data = self.head(path, LARGEST_FILE + 1)
        if len(data) > LARGEST_FILE:
            raise AgentError(f"{path} is larger than 1 MiB", "Check that it is the right file.")
        self._read += len(data)
        if self._read > MOST_READ:
            raise AgentError(
                f"With {path}, the service's files come to more than {MOST_READ >> 20} MiB",
                "Check that it names the right files.",
            )
        if b"\0" in data:
            raise AgentError(f"{path} is not UTF-8 text", "If it is UTF-16, save it as UTF-8.")
        if data and not self.real(path).startswith(("/run/", "/tmp/")):
            self.digests[path] = hashlib.sha256(data).hexdigest()
        return data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")

    def hostname(self) -> str:
        """Return the host's name, or "" if a copied tree has none in /etc/hostname."""
        if self.live:
            return socket.gethostname()
        lines = (line.strip() for line in self.read("/etc/hostname").splitlines())
        return next((line for line in lines if line and not line.startswith("#")), "")


def _impossible(path: str) -> AgentError:
    return AgentError(f"The service's files name an impossible path, {path[:60]!r}", "Correct it there.")


def _unreadable(path: str, error: OSError) -> AgentError:
    return AgentError(f"Cannot read {path}: {error.strerror}", "Run this as root.")
