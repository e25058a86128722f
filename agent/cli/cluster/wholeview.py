"""Reads what a forecast needs beyond `survey`: API server metrics, the list of releases, and k0s.yaml."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from agent.api.errors import AgentError
from agent.api.meta import Json
from agent.api.upgrade import Follow, Upgrade
from agent.cli.cluster.access import Connection
from agent.cli.cluster.survey import survey
from agent.coordinator.apiusage import api_servers, read_api_usage
from agent.coordinator.listreader import read_listing
from agent.host.act.releaselist import read_releases
from agent.k0s.init import service_for
from agent.k0s.install import find_install
from agent.k0s.process import find_process
from agent.k0s.settings import startup_config
from agent.rollout.cluster.snapshot import Cluster, Listing
from agent.rollout.executor.removedapis import is_later_minor
from agent.rollout.intent.follow import url_of
from agent.runtime.config import load_config


def whole_view(cluster: Connection, wanted: Sequence[Upgrade]) -> tuple[Cluster, dict[str, str]]:
    """Return the result of `survey`, plus deprecated API usage if a run may raise the controllers' minor version."""
    snapshot, unread = survey(cluster)
    specs = (each.spec for each in (*wanted, *snapshot.upgrades.values()))
    versions = (spec.follow.minor if spec.follow else spec.version for spec in specs)
    if not any(version and is_later_minor(version, snapshot) for version in versions):
        return snapshot, unread
    usage = read_api_usage(cluster.client, api_servers(snapshot))
    if problems := [f"{each.server}: {each.problem}" for each in usage if each.problem]:
        unread = unread | {"metrics": "; ".join(problems)}
    return dataclasses.replace(snapshot, api_usage=usage), unread


def listing_for(follow: Follow) -> dict[str, Listing]:
    """Fetch the list of releases from this machine, with the local agent's proxy and credentials if there are any."""
    url = url_of(follow)
    found = read_listing(lambda url: read_releases(url, load_config(None)), url)
    problem = found.problem and f"as read from this machine, {found.problem}"
    return {url: dataclasses.replace(found, problem=problem)}


def own_config(cluster: Connection) -> dict[str, Json]:
    """Return this machine's k0s.yaml, keyed by host name, or an empty dict if the file does not apply.

    The file applies only if this machine is a controller of that cluster, and k0s has started since the file
    last changed.
    """
    with suppress(AgentError, OSError):
        install = find_install()
        if not (install.config_file and cluster.kubeconfig.samefile(install.admin_kubeconfig)):
            return {}
        process = find_process(install, service_for(install.init, install.service).state().pid)
        if process and Path(install.config_file).stat().st_mtime < process.started_at():
            return {install.name: startup_config(install)}
    return {}
