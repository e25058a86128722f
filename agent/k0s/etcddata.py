"""Reads the etcd cluster version from etcd's data files, for use when no etcd is running.

The database is a bbolt file. It can lag behind the write-ahead log, so both are searched for the version.
"""

import mmap
import re
import struct
from collections.abc import Iterator
from pathlib import Path

from agent.k0s.version import Minor
from agent.runtime.files import open_regular

# A page header: page id, flags, number of elements, overflow pages.
_PAGE = struct.Struct("=QHHI")
# A meta page: magic, format, page size, flags, root page, sequence, free list, pages, transaction, checksum.
_META = struct.Struct("=IIIIQQQQQQ")
# A branch element: key offset, key size, child page.
_BRANCH = struct.Struct("=IIQ")
# A leaf element: flags, key offset, key size, value size.
_LEAF = struct.Struct("=IIII")
# A bucket header: root page (0 if the page follows inline), sequence.
_BUCKET = struct.Struct("=QQ")
_MAGIC = 0xED0CDAED
_IS_BRANCH = 1
_DEEPEST = 32
# Matches the log entry that sets the cluster version, in either of its two encodings. The byte before the
# captured version is its length.
_SETS_VERSION = re.compile(rb"(?:/0/version\x22|\xa2\x51[\x07-\x09]\x0a)[\x05-\x07]([0-9]+\.[0-9]+\.[0-9]+)")


def stored_version(data_dir: Path) -> str | None:
    """Return the highest version recorded in etcd's files, or None if that cannot be determined.

    The caller must make sure that no etcd is running on these files.
    """
    try:
        with (
            open_regular(data_dir / "member/snap/db") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as database,
        ):
            versions = [_read(database, b"cluster", b"clusterVersion")]
            versions += filter(None, [_read(database, b"meta", b"storageVersion")])
        # Changes that have not reached the database are at the end of the log, so two files are enough.
        logs = sorted((data_dir / "member/wal").glob("*.wal"))[-2:]
        versions += (version for path in logs for version in _logged(path))
    except (OSError, ValueError, OverflowError, struct.error):
        return None
    known = [(minor, version) for version in versions if (minor := Minor.of(version))]
    return max(known)[1] if logs and len(known) == len(versions) else None


def _logged(path: Path) -> Iterator[str]:
    with open_regular(path) as log:
        data = b""
        while more := log.read(1 << 20):
            data = data[-32:] + more
            yield from (found.decode() for found in _SETS_VERSION.findall(data))


def _read(database: mmap.mmap, bucket: bytes, key: bytes) -> str:
    """Return the value of a key in a bbolt bucket, or "" if the key does not exist."""
    page_size, root = _newest_meta(database)
    found = _find(database, page_size, root * page_size, bucket)
    if found:
        page = _BUCKET.unpack_from(database, found.start)[0]
        found = _find(database, page_size, page * page_size if page else found.start + _BUCKET.size, key)
    return database[found][:32].decode() if found else ""


def _newest_meta(database: mmap.mmap) -> tuple[int, int]:
    """Return the page size and the root page from the newest valid meta page.

    bbolt keeps two meta pages, and a power cut may have left one of them half written.
    """
    whole = []
    for at in (_PAGE.size, _PAGE.size + _META.unpack_from(database, _PAGE.size)[2]):
        magic, _, page_size, _, root, _, _, _, transaction, checksum = _META.unpack_from(database, at)
        if magic == _MAGIC and checksum == _fnv(database[at : at + _META.size - 8]):
            whole.append((transaction, page_size, root))
    return max(whole)[1:]


def _fnv(data: bytes) -> int:
    value = 0xCBF29CE484222325
    for byte in data:
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value


def _find(database: mmap.mmap, page_size: int, at: int, key: bytes) -> slice | None:
    """Return the byte range of the key's value, or None. `at` is the offset of the B+tree's root page."""
    for _ in range(_DEEPEST):
        _, flags, count, _ = _PAGE.unpack_from(database, at)
        elements = range(at + _PAGE.size, at + _PAGE.size + count * _LEAF.size, _LEAF.size)
        if not flags & _IS_BRANCH:
            for element in elements:
                _, offset, size, length = _LEAF.unpack_from(database, element)
                end = element + offset + size
                if size == len(key) and database[end - size : end] == key:
                    return slice(end, end + length)
            return None
        for element in elements:
            offset, size, child = _BRANCH.unpack_from(database, element)
            if element == elements[0] or database[element + offset : element + offset + size] <= key:
                at = child * page_size
    raise ValueError("the pages lead in a circle")
