"""Queries the etcd cluster that k0s manages, from this controller.

The local member is queried through its JSON gateway, which listens only on loopback. Other members can be
reached only on their peer ports, which report the version and little else.
"""

import ssl
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import httpx
import msgspec

from agent.api.errors import AgentError
from agent.api.meta import Data
from agent.k0s.answers import ask
from agent.k0s.install import Install
from agent.k0s.version import Minor

LOCAL_URL = "https://127.0.0.1:2379"
_TIMEOUT = 2


class EtcdMember(Data, frozen=True):
    # A member that was added but never started has no name, so its id is used here.
    name: str
    # In hexadecimal, as etcdctl shows it.
    id: str
    peer_url: str


@dataclass(frozen=True)
class EtcdView:
    member: str = ""
    leader: bool = False
    members: tuple[EtcdMember, ...] = ()
    healthy: bool = False
    problem: str = ""


# etcd's JSON gateway encodes 64-bit numbers as strings, and omits fields whose value is zero.
class _Header(msgspec.Struct):
    member_id: str


class _Status(msgspec.Struct):
    header: _Header
    leader: str = "0"


class _Listed(msgspec.Struct, rename={"id": "ID", "peer_urls": "peerURLs"}):
    id: str
    name: str = ""
    peer_urls: tuple[str, ...] = ()


class _MemberList(msgspec.Struct):
    members: tuple[_Listed, ...]


class _Health(msgspec.Struct):
    health: str
    reason: str = ""


class _Versions(msgspec.Struct):
    etcdcluster: str


def etcd_view(install: Install) -> EtcdView:
    """Return the local etcd member's name, leadership and health, and the member list.

    This never raises. A member that cannot be queried is reported as unhealthy, with the reason in `problem`.
    """
    member, leader, members, problem = "", False, tuple[EtcdMember, ...](), ""
    try:
        with _client(install, "apiserver-etcd-client") as client:
            status = ask(client, "POST", f"{LOCAL_URL}/v3/maintenance/status", _Status)
            listed = ask(client, "POST", f"{LOCAL_URL}/v3/cluster/member/list", _MemberList).members
            members = tuple(map(_member, listed))
            member = next((_member(each).name for each in listed if each.id == status.header.member_id), "")
            leader = status.leader == status.header.member_id
            # /health does a quorum read, and also fails if an alarm is active.
            health = ask(client, "GET", f"{LOCAL_URL}/health", _Health, also=503)
        if health.health != "true":
            problem = f"etcd is unhealthy: {health.reason or 'no reason given'}"
    except AgentError as error:
        problem = f"etcd cannot be asked at {LOCAL_URL}: {error.cause}"
    return EtcdView(member, leader, members, not problem, problem)


def silent_peers(install: Install, members: Sequence[EtcdMember]) -> list[str]:
    """Return the names of the members that do not respond on their peer URL."""
    answers = _ask_peers(install, [member.peer_url for member in members])
    return [member.name for member, answer in zip(members, answers, strict=True) if answer is None]


def cluster_version(install: Install, peer_urls: Iterable[str]) -> str | None:
    """Return the highest etcd cluster version that any member reports, or None if none reports one."""
    # Ask the peers even if the local member responds, because a member that has just started may be behind.
    answers = [_version(install, "apiserver-etcd-client", LOCAL_URL), *_ask_peers(install, list(peer_urls))]
    # A member that has no quorum yet reports "not_decided", which is ignored.
    decided = [(minor, answer) for answer in answers if answer and (minor := Minor.of(answer))]
    return max(decided)[1] if decided else None


def _member(listed: _Listed) -> EtcdMember:
    identifier = f"{int(listed.id):x}" if listed.id.isdecimal() else listed.id
    return EtcdMember(listed.name or identifier, identifier, next(iter(listed.peer_urls), ""))


def _ask_peers(install: Install, urls: list[str]) -> list[str | None]:
    # Query the peers in parallel, so that several unreachable peers cost only one timeout.
    with ThreadPoolExecutor(max_workers=8) as pool:
        return list(pool.map(lambda url: _version(install, "etcd/peer", url), urls))


def _version(install: Install, certificate: str, url: str) -> str | None:
    try:
        with _client(install, certificate) as client:
            return ask(client, "GET", f"{url.rstrip('/')}/version", _Versions).etcdcluster
    except AgentError:
        return None


def _client(install: Install, certificate: str) -> httpx.Client:
    pki = Path(install.data_dir, "pki")
    files = (pki / "etcd/ca.crt", pki / f"{certificate}.crt", pki / f"{certificate}.key")
    try:
        context = _context(files, tuple(file.stat().st_mtime_ns for file in files))
    except OSError as error:
        raise AgentError(f"cannot load {error.filename or files[1]}: {error.strerror}") from None
    return httpx.Client(verify=context, timeout=_TIMEOUT, trust_env=False)


# k0s reissues the certificates at each start, so their mtimes are part of the cache key.
@lru_cache(maxsize=2)
def _context(files: tuple[Path, Path, Path], _changed: tuple[int, ...]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(files[0])
    context.load_cert_chain(files[1], files[2])
    return context
