"""Which deprecated APIs are in use, as the API servers' own metrics tell it."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from agent.api.errors import AgentError
from agent.api.meta import Data
from agent.kube.client import Client
from agent.kube.kubeconfig import Kubeconfig
from agent.releases.version import Minor

METRIC = "apiserver_requested_deprecated_apis"
MOST_BYTES = 256 << 20
LONGEST_LINE = 64 << 10
MOST_APIS = 1000
# A busy server gathers its metrics before it sends the first.
_PATIENCE = 30


class RemovedApi(Data):
    # Such as flowcontrol.apiserver.k8s.io/v1beta3.
    api_version: str
    resource: str
    removed_in: str


class Usage(NamedTuple):
    apis: tuple[RemovedApi, ...]
    # How many servers answered, and why each of the others did not.
    servers: int
    problems: tuple[str, ...]


def removed_apis(
    kubeconfig: Path | Callable[[], Kubeconfig], endpoints: Iterable[str], target: Minor
) -> Usage:
    """Each server counts only the requests that it has served, so all are asked."""
    found: set[RemovedApi] = set()
    problems = []

    def ask(server: str) -> bool:
        try:
            with Client(kubeconfig, only=server, timeout=_PATIENCE) as client:
                found.update(removed_by(client.stream("/metrics"), target))
        except AgentError as error:
            problems.append(f"{server or 'the server of the kubeconfig'}: {error.cause}")
            return False
        return True

    # The controllers' own addresses may be out of reach from here, behind the kubeconfig's load balancer.
    servers = sum(map(ask, endpoints)) or int(ask(""))
    apis = sorted(found, key=lambda api: (api.api_version, api.resource))
    return Usage(tuple(apis), servers, tuple(problems))


def removed_by(chunks: Iterable[bytes], target: Minor) -> Iterator[RemovedApi]:
    lines = (line for line in _lines(chunks) if line.startswith(f"{METRIC}{{".encode()))
    for count, line in enumerate(lines):
        if count == MOST_APIS:
            raise AgentError(f"its metrics name more than {MOST_APIS} deprecated APIs")
        try:
            (family,) = text_string_to_metric_families(line.decode())
            labels = family.samples[0].labels
        except (ValueError, IndexError):
            raise AgentError(f"a line of {METRIC} cannot be read") from None
        if (removal := Minor.of(labels.get("removed_release", ""))) and removal <= target:
            version = "/".join(filter(None, (labels.get("group"), labels.get("version"))))
            yield RemovedApi(version, labels.get("resource", ""), str(removal))


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest, total = b"", 0
    for chunk in chunks:
        total += len(chunk)
        *lines, rest = (rest + chunk).split(b"\n")
        if total > MOST_BYTES or len(rest) > LONGEST_LINE:
            raise AgentError(
                f"its metrics are larger than {MOST_BYTES >> 20} MiB, or have a line over {LONGEST_LINE >> 10} KiB"
            )
        yield from lines
    yield rest
