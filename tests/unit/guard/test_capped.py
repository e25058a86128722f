"""Each limit of docs/reference/limits.md, at its real size, in a child whose memory and processor time are capped.

The child is this file, run as a program with the name of a case.
"""

import base64
import contextlib
import gzip
import json
import logging
import os
import re
import resource
import socket
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import httpx
import pytest

from agent.api.errors import AgentError
from agent.api.kinds import HOST
from agent.api.upgrade import Gate, PrometheusGate
from agent.api.upgradekinds import UPGRADE
from agent.api.validation import checked
from agent.coordinator.gatereader import read_gate
from agent.host.downloads.releaselist import read_releases
from agent.host.downloads.remote import Remote
from agent.host.files.journal import load_journal
from agent.k0s.discovery import find_install
from agent.k0s.settings import read_token
from agent.kube.client import Client
from agent.kube.kubeconfig import parse_kubeconfig
from agent.rollout.cluster.inventory import bounded
from agent.runtime import paths, supervision
from agent.runtime.answers import ask
from agent.runtime.config import Config, Downloads, Metrics
from agent.runtime.metrics.readings import Readings
from agent.runtime.metrics.server import serve
from agent.runtime.programs import run
from tests.mirror import Mirror
from tests.unit.guard.test_limits import SERVICES, YAML, YAML_READERS, write_tree

ROOT = Path(__file__).parents[3]
# Of address space, threads' stacks included. Each bomb here unpacks to more.
MOST_MEMORY = 768 << 20
MOST_CPU_SECONDS = 60
# By the name of a case: the rows of the table that it tries, and its function.
CASES = {}


def tries(*rows):
    def register(case):
        CASES[case.__name__] = (rows, case)
        return case

    return register


def refused(cause):
    return pytest.raises(AgentError, match=cause)


def bomb():
    """A gzip of 1 GiB of blanks. After a full flush, every block packs to the same bytes."""
    packer, block, checksum = zlib.compressobj(9, wbits=31), b" " * (1 << 20), 0
    first, other = (packer.compress(block) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    for _ in range(1024):
        checksum = zlib.crc32(block, checksum)
    trailer = checksum.to_bytes(4, "little") + (1 << 30).to_bytes(4, "little")
    return first + other * 1023 + packer.flush()[:-8] + trailer


@contextlib.contextmanager
def answering(body, encoding=""):
    """The URL of a server that has this answer at each path that the cases ask for."""
    with Mirror() as server:
        server.files = dict.fromkeys(("/file", "/api/v1/query"), body)
        server.headers = {"Content-Encoding": encoding} if encoding else {}
        yield server.url


def api_client(url, user=None):
    config = {
        "clusters": [{"name": "a", "cluster": {"server": url}}],
        "users": [{"name": "a", "user": user or {}}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
    }
    return Client(parse_kubeconfig(json.dumps(config), "a test", Path()))


@tries("An Upgrade, Plan, kubeconfig, k0s.yaml or agent config", "The journal")
def files_of_a_terabyte(folder):
    (path := folder / "input").touch()
    os.truncate(path, 1 << 40)
    for read in YAML_READERS.values():
        with refused("larger than 4 MiB"):
            read(path)
    with refused("larger than 16 MiB"):
        load_journal(path)


@tries("YAML, with aliases expanded")
def yaml_bombs(folder):
    for text, cause in YAML.values():
        (folder / "input").write_text(text)
        with refused(cause.replace("1000 ", "100,?000 ")):
            YAML_READERS["upgrade"](folder / "input")


@tries("A join token, unpacked")
def a_token_bomb(_):
    with refused("unpacks to more than 1 MiB"):
        read_token(base64.b64encode(bomb()).decode())


@tries("A service's files", "k0s's command line", "An OpenRC or wrapper script")
def services(folder):
    for name, (files, cause) in SERVICES.items():
        write_tree(folder / name, files)
        with refused(cause):
            find_install(folder / name)


@tries("An API server's answer")
def api_bombs(_):
    with answering(bomb(), "gzip") as url, api_client(url) as client:
        with refused("larger than 128 MiB"):
            client.request("GET", "/file")
        with refused("larger than 16 MiB"):
            list(client.watch("/file", {}, threading.Event()))


@tries("An answer of k0s's status socket or etcd")
def a_status_bomb(_):
    with answering(bomb(), "gzip") as url, httpx.Client(trust_env=False) as client, refused("than 4 MiB"):
        ask(client, "GET", f"{url}/file", dict)


@tries("A list of releases")
def release_list_bombs(_):
    for body, encoding in ((b" " * (2 << 20), ""), (bomb(), "gzip")):
        with answering(body, encoding) as url, refused("larger than 1024 KiB"):
            read_releases(f"{url}/file", Config())


@tries("A Prometheus gate's answer")
def prometheus_bombs(_):
    for body, encoding in ((b" " * (2 << 20), ""), (bomb(), "gzip"), (gzip.compress(bomb()), "gzip, gzip")):
        with answering(body, encoding) as url, api_client(url) as client:
            closed = read_gate(client, Gate("slo", prometheus=PrometheusGate(url, "up")))
        # A packed answer is never unpacked.
        assert ("over 1 MiB" if len(body) > 1 << 20 else "Prometheus query") in closed, closed


@tries()
def a_mirrors_bombs(_):
    with answering(gzip.compress(bomb()), "gzip, gzip") as url, refused("encoded as 'gzip, gzip'"):
        Remote((), Downloads()).read(f"{url}/file", 1 << 20)
    with answering(bomb(), "gzip") as url, refused("larger than 1024 KiB"):
        Remote((), Downloads()).read(f"{url}/file", 1 << 20)


@tries("The output of k0s, systemctl or an exec plugin")
def endless_output(_):
    with refused("printed more than 16 MiB"):
        run("yes", timeout=600)
    with refused("printed more than 16 MiB"):
        api_client("https://127.0.0.1", {"exec": {"command": "yes"}})


@tries("An Upgrade's `config.spec`, from the API")
def a_config_1200_deep(_):
    nested = '{"a":' * 1200 + "1" + "}" * 1200
    body = f'{{"items":[{{"metadata":{{"name":"deep"}},"spec":{{"config":{{"spec":{nested}}}}}}}]}}'
    with Mirror() as server, api_client(server.url) as client:
        server.files["/apis/k0s-agent.dev/v1alpha1/upgrades"] = body.encode()
        (upgrade,) = client.list(UPGRADE)
    with refused("nested more than 64 levels"):
        checked(upgrade.spec)


@tries("A request for the metrics")
def huge_dripping_and_malformed_requests(_):
    address = serve(Metrics("127.0.0.1:0"), Readings(lambda: None)).server_address
    huge = b"GET /metrics HTTP/1.0\r\n" + b"A: %s\r\n" % (b"a" * 63_000) * 99 + b"\r\n"

    def answer(request):
        with socket.create_connection(address, 60) as client, contextlib.suppress(ConnectionError):
            client.sendall(request)
            return client.recv(12)
        return b""

    with ThreadPoolExecutor(32) as clients:
        assert set(clients.map(answer, [huge] * 32)) == {b""}
    with contextlib.ExitStack() as dripping:
        for _ in range(32):
            dripping.enter_context(socket.create_connection(address, 60)).sendall(b"G")
        assert answer(b"GET /metrics HTTP/1.0\r\n\r\n") == b"HTTP/1.0 200"
    assert answer(b"GET http://[ HTTP/1.0\r\n\r\n") == b"HTTP/1.0 400"


@tries("The agent's log under OpenRC")
def a_flood_of_log_lines(folder):
    paths.LOG_FILE = folder / "agent.log"
    with paths.LOG_FILE.open("a") as file, contextlib.redirect_stderr(file):
        supervision.start_logging()
        for _ in range(3500):
            logging.info("x" * 10_000)
    sizes = {path.name: path.stat().st_size >> 20 for path in folder.iterdir()}
    assert sizes == {"agent.log": 3, "agent.log.1": 10}


@tries("A worker's status, which is cut and not refused")
def a_status_as_large_as_etcd_takes(_):
    order = {"id": 1, "outcome": "Failed", "message": "x" * 700_000, "log": ["x"] * 200_000}
    host = HOST.decode(json.dumps({"metadata": {"name": "a"}, "status": {"order": order}}).encode())
    cut = bounded(host, datetime.now(UTC)).status.order
    assert (len(cut.message), len(cut.log)) == (2000, 128)


@tries()
def _unpack_a_bomb(_):
    gzip.decompress(bomb())


def capped(case, folder):
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT), "MALLOC_ARENA_MAX": "1"}
    return subprocess.run([sys.executable, __file__, case, folder], env=env, capture_output=True, text=True)


@pytest.mark.parametrize("case", [name for name in CASES if not name.startswith("_")])
def test_it_is_contained_with_no_traceback(case, tmp_path):
    done = capped(case, tmp_path)

    assert (done.returncode, done.stderr) == (0, "")


def test_the_cap_stops_a_reader_with_no_limit(tmp_path):
    assert "MemoryError" in capped("_unpack_a_bomb", tmp_path).stderr


def test_every_stated_limit_is_tried():
    section = (ROOT / "docs/reference/limits.md").read_text().partition("## Input")[2].partition("\n## ")[0]

    stated = re.findall(r"^\| (.*) \| [0-9].* \|$", section, re.MULTILINE)

    assert sorted(stated) == sorted(row for rows, _ in CASES.values() for row in rows)


if __name__ == "__main__":
    threading.stack_size(1 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY, MOST_MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_CPU_SECONDS, MOST_CPU_SECONDS))
    CASES[sys.argv[1]][1](Path(sys.argv[2]))
