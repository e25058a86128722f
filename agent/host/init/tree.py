"""A host's files, live or copied into a folder. Paths are as that host would write them."""

import fnmatch
import hashlib
import os
import socket
from dataclasses import dataclass, field
from pathlib import Path

from agent.api.errors import AgentError
from agent.files import open_regular

LARGEST_FILE = 1 << 20
# Of all files together: a unit may name the same one over and over.
MOST_READ = 4 << 20
MOST_MATCHES = 256
_MOST_LINKS = 40
_LONGEST_PATH = 4096
_DEEPEST_PATTERN = 64


@dataclass
class Tree:
    """Make one for each reading of a service, since it counts what was read."""

    root: Path
    _read: int = field(default=0, init=False)
    # Of the files that were read, by path, less those that are made anew at each boot or start.
    digests: dict[str, str] = field(default_factory=dict, init=False)

    @property
    def live(self) -> bool:
        return self.root.resolve() == Path("/")

    def real(self, path: str) -> str:
        """Follows symlinks as the host would, so that none leads out of the root."""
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
        return self.root / self.real(path)[1:]

    def has(self, path: str) -> bool:
        """Whether the name is there, be it as a link that leads nowhere."""
        folder, name = os.path.split(path)
        return os.path.lexists(self.resolve(folder) / name)

    def is_file(self, path: str) -> bool:
        return os.path.isfile(self.resolve(path))

    def glob(self, pattern: str) -> list[str]:
        """Sorted, and without hidden files."""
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
        """Empty if it is not a regular file, since reading a pipe or a device may never end."""
        if not self.is_file(path):
            return b""
        try:
            with open_regular(self.resolve(path)) as file:
                return file.read(size)
        except OSError as error:
            raise _unreadable(path, error) from None

    def read(self, path: str) -> str:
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
        """Empty if a copied tree does not say."""
        if self.live:
            return socket.gethostname()
        lines = (line.strip() for line in self.read("/etc/hostname").splitlines())
        return next((line for line in lines if line and not line.startswith("#")), "")


def _impossible(path: str) -> AgentError:
    return AgentError(f"The service's files name an impossible path, {path[:60]!r}", "Correct it there.")


def _unreadable(path: str, error: OSError) -> AgentError:
    return AgentError(f"Cannot read {path}: {error.strerror}", "Run this as root.")
