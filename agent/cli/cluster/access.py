"""How agentctl reaches a cluster: choosing the kubeconfig and API servers, and the reads that commands share."""

import argparse
import contextlib
import dataclasses
import difflib
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import httpx
import msgspec

from agent.api import kinds
from agent.api.core import Lease, Node
from agent.api.errors import AgentError, BadInput
from agent.api.host import Host
from agent.api.kinds import HOST, LEASE, Kind
from agent.api.meta import NAMESPACE, Object
from agent.api.slots import LEASE_NAME, Slot, read_ledger
from agent.api.units import some
from agent.api.upgrade import Phase, Upgrade
from agent.api.upgradekinds import UPGRADE
from agent.cli.host.saved import saved_endpoints
from agent.cli.output import current_scope, moment, note, now, set_scope
from agent.coordinator import sources
from agent.coordinator.builder import SnapshotBuilder
from agent.host.downloads.remote import proxies_as_in_go
from agent.k0s.discovery import find_install
from agent.kube.client import ApiError, Client, Unreachable, ignoring
from agent.kube.kubeconfig import Kubeconfig, load_kubeconfig, parse_proxy
from agent.rollout.cluster.snapshot import Cluster, Member

T = TypeVar("T", bound=Object)
Result = TypeVar("Result")

START_AN_AGENT = (
    "Run `agentctl status` on a controller. If k0s-agent is not there, see `agentctl install --help`."
)
# The Upgrade that `agentctl upgrade` writes, unless it is given --name.
DEFAULT_NAME = "k0s"
_ATTEMPTS = 10
# Extra seconds before the coordinator's Lease counts as expired, to allow for a takeover and for clock skew.
_LEASE_SLACK = 15

# Extra seconds for which a leader's Lease counts as renewed. Each Lease is read only once here, and this
# machine's clock may differ from the controllers'.
_CLOCK_SLACK = 50
# No command needs the coordinator's RBAC objects or history. VolumeAttachments are not needed either, because
# a forecast assumes that volumes detach at once.
_NOT_NEEDED = (sources.ROLES, sources.ROLE_BINDINGS, sources.HISTORY, sources.ATTACHMENTS)


class Connection:
    """A client for the cluster that a command is about, which fails over to the other controllers' API servers."""

    def __init__(self, kubeconfig: Path, *more: Path, context: str = "") -> None:
        self.kubeconfig = kubeconfig
        # --context may name another cluster, so do not fail over to the API servers that this host has saved.
        self._saved = () if context else saved_endpoints()
        self._published: tuple[str, ...] = ()
        self._load = partial(load_kubeconfig, kubeconfig, *more, context=context)
        self.client = Client(
            self.source, lambda: (*self._published, *self._local_servers), manager="agentctl"
        )

    def source(self) -> Kubeconfig:
        """Load the kubeconfig. If it names no proxy, use the one that kubectl would find in the environment."""
        config = self._load()
        # A host's own cluster must stay within reach in an emergency, whatever proxy its downloads use.
        if config.proxy or config.server in self._saved:
            return config
        if not (url := proxies_as_in_go(os.environ, "the environment").url_for(httpx.URL(config.server))):
            return config
        proxy = parse_proxy(url if "://" in url else f"http://{url}", "HTTPS_PROXY or HTTP_PROXY")
        return dataclasses.replace(config, proxy=proxy)

    @cached_property
    def _local_servers(self) -> tuple[str, ...]:
        """The API servers that this host has saved, unless the kubeconfig points at some other cluster."""
        server = self.source().server
        local = server in self._saved or urlsplit(server).hostname in ("localhost", "127.0.0.1", "::1")
        return self._saved if local else ()

    @property
    def described(self) -> str:
        """The context and server, for messages. The context alone is not enough: k0s always names it "Default"."""
        config = self.source()
        return f"{config.context} at {config.server}" if config.context else config.server

    def hosts(self) -> list[Host]:
        hosts = self._list(HOST, NAMESPACE)
        # Learn the other API servers from the Hosts' specs. A worker can write anything in its Host's status.
        self._published = tuple(dict.fromkeys(url for host in hosts for url in host.spec.endpoints))
        return hosts

    def upgrades(self, name: str | None = None) -> list[Upgrade]:
        """Return all Upgrades, or only the named one. Raise BadInput if no Upgrade has that name."""
        upgrades = self._list(UPGRADE)
        return [named(upgrades, name, "Upgrade")] if name else upgrades

    def read_again(self, upgrade: Upgrade) -> Upgrade:
        current = self.client.get(UPGRADE, upgrade.name)
        if current is None or current.metadata.uid != upgrade.metadata.uid:
            raise AgentError(f"Upgrade {upgrade.name} was deleted")
        return current

    def lease(self) -> Lease:
        """Return the coordinator's Lease, or an empty one if it does not exist."""
        return self.client.get(LEASE, LEASE_NAME, NAMESPACE) or Lease()

    def slots(self) -> tuple[Slot, ...]:
        """Return the slots that are held. A slot is the coordinator's permission for one host to be down."""
        return read_ledger(self.lease()).slots

    def _list(self, kind: Kind[T], namespace: str = "") -> list[T]:
        try:
            return sorted(self.client.list(kind, namespace), key=lambda each: each.name)
        except ApiError as error:
            if error.status == 404:
                raise AgentError(
                    "k0s-agent's CRDs are not installed in this cluster, so no controller has run the agent",
                    START_AN_AGENT,
                ) from error
            raise


@contextlib.contextmanager
def connect(args: argparse.Namespace) -> Iterator[Connection]:
    """Open the cluster that --kubeconfig and --context choose, and reword its refusals for the user."""
    files = find_kubeconfigs(args.kubeconfig)
    cluster, kubeconfig = Connection(*files, context=getattr(args, "context", "")), ":".join(map(str, files))
    if not (args.kubeconfig or os.environ.get("KUBECONFIG")) and files == [_admin_kubeconfig()]:
        set_scope(current_scope()._replace(admin_kubeconfig=files[0]))
    with cluster.client:
        try:
            yield cluster
        except ApiError as error:
            if error.status in (401, 403):
                remedy = f"{kubeconfig} was used; give a cluster admin's with --kubeconfig."
                raise AgentError(error.cause, remedy) from error
            if error.status in (400, 422):
                raise BadInput(error.cause) from error
            raise


def find_kubeconfigs(given: Path | None) -> list[Path]:
    """Return the kubeconfig files to merge.

    The first that applies is used: --kubeconfig, $KUBECONFIG, this controller's admin.conf, ~/.kube/config.
    """
    if given:
        return [given]
    if listed := [Path(each) for each in os.environ.get("KUBECONFIG", "").split(":") if each]:
        return list(filter(os.path.exists, listed)) or listed[:1]
    for candidate in (_admin_kubeconfig(), Path(os.path.expanduser("~/.kube/config"))):
        if candidate and os.access(candidate, os.R_OK):
            return [candidate]
    raise BadInput("there is no kubeconfig", "Run this as root on a controller, or give --kubeconfig FILE.")


def _admin_kubeconfig() -> Path | None:
    """Return the path of k0s's admin.conf on this machine, or None if k0s is not found here."""
    with contextlib.suppress(AgentError, OSError):
        return find_install().admin_kubeconfig
    return None


def named(objects: Sequence[T], name: str, kind: str) -> T:
    """Return the object with this name, ignoring case. If there is none, raise BadInput with the closest names."""
    by_name = {each.name: each for each in objects}
    if name.lower() in by_name:
        return by_name[name.lower()]
    closest = difflib.get_close_matches(name.lower(), by_name, n=3, cutoff=0)
    raise BadInput(f"there is no {kind} named {name!r}", f"The closest: {some(closest)}." if closest else "")


def retry_on_conflict(write: Callable[[], Result]) -> Result:
    """Call a read-modify-write function, and retry it on a conflict (409).

    Conflicts are common, because the coordinator writes to the same objects.
    """
    for _ in range(_ATTEMPTS):
        with ignoring(409):
            return write()
    raise AgentError(f"the object was changed by someone else {_ATTEMPTS} times in a row", "Try again.")


def is_outage(error: AgentError) -> bool:
    return isinstance(error, Unreachable) or (isinstance(error, ApiError) and error.status >= 500)


@contextlib.contextmanager
def despite_outage() -> Iterator[None]:
    """Ignore an API that is down or still starting, as it is while a controller restarts. The caller tries again."""
    try:
        yield
    except AgentError as error:
        if not is_outage(error):
            raise


def coordinator_problem(lease: Lease, read_at: datetime | None = None) -> str | None:
    """Return why the cluster has no coordinator, or None if the coordinator's Lease has a live holder.

    `read_at` is when the Lease was read, if that was not just now.
    """
    spec, current = lease.spec, read_at or now()
    if not spec.holder_identity or spec.renew_time is None:
        return "no agent holds the coordinator's Lease"
    if current - spec.renew_time > timedelta(seconds=(spec.lease_duration_seconds or 0) + _LEASE_SLACK):
        renewed = moment(spec.renew_time, current)
        return f"the coordinator, {spec.holder_identity}, last renewed its Lease at {renewed}"
    return None


def warn_if_no_coordinator(cluster: Connection) -> None:
    """After a write, warn if there is no coordinator to act on it.

    A failure to read the Lease is ignored, because the write has already succeeded.
    """
    with contextlib.suppress(AgentError):
        if problem := coordinator_problem(cluster.lease()):
            note(
                f"warning: {problem}. Your change is stored, and takes effect once a coordinator is running."
            )


def phase_of(upgrade: Upgrade) -> Phase:
    """Return the Upgrade's phase, or Pending if its status does not describe the current spec yet."""
    return upgrade.status.phase if upgrade.observed and upgrade.status.phase else Phase.PENDING


def message_of(upgrade: Upgrade) -> str:
    """Return the Upgrade's status message, unless that message is about an earlier spec."""
    return upgrade.status.message if upgrade.observed else "no coordinator has picked this spec up yet"


def survey(cluster: Connection, workloads: bool = True) -> tuple[Cluster, dict[str, str]]:
    """Read the cluster once into the snapshot from which the coordinator decides, with GET requests alone.

    Also return why each unreadable part could not be read. Without `workloads`, pods and their like are not read.
    """
    left_out: sources.Sources = _NOT_NEEDED if workloads else _NOT_NEEDED + sources.WORKLOADS
    # The Hosts and Upgrades are essential, so a failure to read them is raised.
    hosts, upgrades = cluster.hosts(), cluster.upgrades()
    lists = sources.Lists(
        cluster.client, {sources.HOSTS: hosts, sources.UPGRADES: upgrades, **dict.fromkeys(left_out, ())}
    )
    hosted = not any(host.spec.controller for host in hosts)
    builder = SnapshotBuilder(cluster.client, lists, hosted, _CLOCK_SLACK)
    lease = lists.ask(kinds.LEASE.plural, cluster.lease) or Lease()
    snapshot = dataclasses.replace(builder.for_a_run(builder.base(lease, now())), history=None)
    if lists.items(sources.NODES) is None:
        nodes = {name: _placeholder_node(each) for name, each in snapshot.members.items() if each.needs_node}
        snapshot = dataclasses.replace(snapshot, nodes=nodes)
    return snapshot, lists.unread


def _placeholder_node(member: Member) -> Node:
    """Return a Ready stand-in for a Node that cannot be read.

    Without a Node, the rollout logic would conclude that the host has left the cluster.
    """
    ready = [{"type": "Ready", "status": "True"}]
    status = {"conditions": ready, "nodeInfo": {"kubeletVersion": member.status.version}}
    return msgspec.convert({"metadata": {"name": member.name}, "status": status}, Node)
