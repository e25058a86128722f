"""etcd's files, in miniature. The lab's migration test reads real ones."""

import struct

import pytest

from agent.k0s.etcd import _fnv, stored_version

PAGE = 4096


def leaf(items):
    heads, body = b"", b""
    for number, (key, value) in enumerate(items.items()):
        heads += struct.pack("=IIII", 0, (len(items) - number) * 16 + len(body), len(key), len(value))
        body += key + value
    return struct.pack("=QHHI", 0, 2, len(items), 0) + heads + body


def meta(transaction, root):
    fields = struct.pack("=IIIIQQQQQ", 0xED0CDAED, 2, PAGE, 0, root, 0, 0, 4, transaction)
    return bytes(16) + fields + struct.pack("=Q", _fnv(fields))


def database(earlier, later):
    roots = [leaf({b"cluster": bytes(16) + leaf({b"clusterVersion": each})}) for each in (later, earlier)]
    return b"".join(page.ljust(PAGE, b"\0") for page in (meta(8, 3), meta(9, 2), *roots))


UNMOVED, MOVED = database(b"3.5.0", b"3.5.0"), database(b"3.5.0", b"3.6.0")


@pytest.mark.parametrize(
    ("data", "log", "version"),
    [
        (UNMOVED, b"etcd 3.6.0", "3.5.0"),
        (MOVED, b"", "3.6.0"),
        (database(b"3.6.0", b"3.5.0"), b"", "3.5.0"),
        (UNMOVED, b"/0/version\x22\x053.6.0", "3.6.0"),
        (UNMOVED, bytes((1 << 20) - 4) + b"\xa2\x51\x07\x0a\x053.6.0", "3.6.0"),
        (MOVED[: PAGE + 40] + b"torn" + MOVED[PAGE + 44 :], b"", "3.5.0"),
        (UNMOVED, None, None),
        (UNMOVED[: 2 * PAGE], b"", None),
        (database(b"", b""), b"", None),
        (b"", b"", None),
        (b"\xff" * 4 * PAGE, b"", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_newest_version_in_the_database_or_its_log_counts_and_doubt_is_none(tmp_path, data, log, version):
    for folder in ("snap", "wal"):
        (tmp_path / "member" / folder).mkdir(parents=True)
    (tmp_path / "member/snap/db").write_bytes(data)
    if log is not None:
        (tmp_path / "member/wal/0-0.wal").write_bytes(log)

    assert stored_version(tmp_path) == version
