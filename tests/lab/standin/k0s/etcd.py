"""The etcd member of a controller. It also stands in for kine, as one member on loopback."""

import json
import re

from . import config, supervisor
from .common import Failure, background, wait_for
from .flags import Flags
from .kube import Client
from .layout import Layout
from .release import ETCD, numbers

URL = "https://127.0.0.1:2379"
_CLUSTER_VERSION = re.compile(rb"clusterVersion(\d\.\d)")


def client(layout: Layout) -> Client:
    stem = layout.pki / "apiserver-etcd-client"
    return Client(URL, (layout.pki / "etcd/ca.crt").read_text(), f"{stem}.crt", f"{stem}.key")


def joinable(spec: dict) -> bool:
    return spec["storage"]["type"] == "etcd"


def peer_address(spec: dict) -> str:
    return spec["storage"].get("etcd", {}).get("peerAddress", "127.0.0.1") if joinable(spec) else "127.0.0.1"


def peer_url(spec: dict) -> str:
    return f"https://{peer_address(spec)}:2380"


def has_data(layout: Layout) -> bool:
    return (layout.etcd / "member/snap/db").exists()


def mark_migrated(layout: Layout) -> None:
    """Raise the cluster version in etcd's database, whose pages have no checksums."""
    database = layout.etcd / "member/snap/db"
    raised = "clusterVersion{}.{}".format(*numbers(ETCD)).encode()
    database.write_bytes(_CLUSTER_VERSION.sub(raised, database.read_bytes()))


def _refuse_newer_data(layout: Layout) -> None:
    data = (layout.etcd / "member/snap/db").read_bytes() if has_data(layout) else b""
    for found in _CLUSTER_VERSION.findall(data):
        if numbers(found.decode()) > numbers(ETCD)[:2]:
            raise Failure(f"etcd {ETCD} cannot open {layout.etcd}: etcd {found.decode()} has migrated it")


def child(layout: Layout, spec: dict, initial_cluster: list[str]) -> supervisor.Child:
    _refuse_newer_data(layout)
    layout.etcd.mkdir(mode=0o700, exist_ok=True)
    pki, settings = layout.pki / "etcd", spec["storage"].get("etcd", {})
    options = {
        "name": config.etcd_name(spec),
        "data-dir": layout.etcd,
        "listen-client-urls": URL,
        "advertise-client-urls": URL,
        "listen-peer-urls": peer_url(spec),
        "initial-advertise-peer-urls": peer_url(spec),
        "client-cert-auth": "true",
        "trusted-ca-file": pki / "ca.crt",
        "cert-file": pki / "server.crt",
        "key-file": pki / "server.key",
        "peer-client-cert-auth": "true",
        "peer-trusted-ca-file": pki / "ca.crt",
        "peer-cert-file": pki / "peer.crt",
        "peer-key-file": pki / "peer.key",
        "log-level": "warn",
        # The check refuses a new member for 5 s after the last. `add_member` keeps joins apart instead.
        "strict-reconfig-check": "false",
    }
    if initial_cluster:
        options |= {"initial-cluster": ",".join(initial_cluster), "initial-cluster-state": "existing"}
    options |= settings.get("extraArgs", {})
    return supervisor.Child(layout, "etcd", supervisor.command("etcd", options, settings.get("rawArgs", ())))


def healthy(etcd: Client) -> bool:
    if etcd.call("GET", "/health", timeout=2)["health"] != "true":
        return False
    return not etcd.call("POST", "/v3/maintenance/status", {}, timeout=2).get("isLearner")


def _members(etcd: Client) -> list[dict]:
    return etcd.call("POST", "/v3/cluster/member/list", {})["members"]


def add_member(etcd: Client, name: str, url: str) -> list[str]:
    """Add a member, unless an earlier try did, and return its initial cluster.

    k0s adds a voter at once. That costs a cluster of one its leader, and the join some 8 s,
    so here the member starts as a learner.
    """
    members = _members(etcd)
    others = [member for member in members if url not in member["peerURLs"]]
    # A member gets its name when it first starts.
    if any(member.get("isLearner") or not member.get("name") for member in others):
        raise Failure("another member is still joining")
    if others == members:
        etcd.call("POST", "/v3/cluster/member/add", {"peerURLs": [url], "isLearner": True})
    background(wait_for, f"failed to promote {name}", lambda: _promote(etcd, url))
    return [f"{name}={url}", *(f"{member['name']}={member['peerURLs'][0]}" for member in others)]


def _promote(etcd: Client, url: str) -> bool:
    """Make the learner a voter. etcd refuses until it has caught up."""
    for member in _members(etcd):
        if url in member["peerURLs"] and member.get("isLearner"):
            etcd.call("POST", "/v3/cluster/member/promote", {"ID": member["ID"]})
    return True


def member_list(flags: Flags) -> None:
    layout, spec = config.running(flags)
    if not joinable(spec):
        raise Failure(f"wrong storage type: {spec['storage']['type']}")
    members = {member.get("name", ""): member["peerURLs"][0] for member in _members(client(layout))}
    print(json.dumps({"members": members}, separators=(",", ":"), sort_keys=True))
