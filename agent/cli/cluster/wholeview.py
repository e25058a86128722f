"""What a forecast reads from this machine, and not from the cluster: a list of releases, and k0s.yaml."""

import dataclasses
from contextlib import suppress
from pathlib import Path

from agent.api.errors import AgentError
from agent.api.meta import Json
from agent.api.upgrade import Follow
from agent.cli.cluster.access import Cluster
from agent.cli.cluster.survey import survey
from agent.config import load_config
from agent.coordinator.listreader import read_listing
from agent.host.act.releaselist import read_releases
from agent.host.init import service_for
from agent.host.k0s.install import find_install
from agent.host.k0s.process import find_process
from agent.host.k0s.settings import startup_config
from agent.rollout.cluster.snapshot import Listing
from agent.rollout.intent.follow import url_of

whole_view = survey


def listing_for(follow: Follow) -> dict[str, Listing]:
    """Read from this machine, with its agent's proxy and logins if it has an agent."""
    url = url_of(follow)
    found = read_listing(lambda url: read_releases(url, load_config(None)), url)
    problem = found.problem and f"as read from this machine, {found.problem}"
    return {url: dataclasses.replace(found, problem=problem)}


def own_config(cluster: Cluster) -> dict[str, Json]:
    """By its name, this machine's k0s.yaml, if it is a controller of that cluster and its k0s has read the file."""
    with suppress(AgentError, OSError):
        install = find_install()
        if not (install.config_file and cluster.kubeconfig.samefile(install.admin_kubeconfig)):
            return {}
        process = find_process(install, service_for(install.init, install.service).state().pid)
        if process and Path(install.config_file).stat().st_mtime < process.started_at():
            return {install.name: startup_config(install)}
    return {}
