"""Finds other upgrade tools in the cluster that could start an upgrade by themselves at any time."""

from collections.abc import Iterator
from contextlib import suppress

from agent.api import kinds
from agent.kube.client import ApiError, Client

_KINDS = {
    kinds.UPDATE_CONFIG: "Autopilot's UpdateConfig",
    kinds.RANCHER_PLAN: "system-upgrade-controller's Plan",
}


def armed_upgraders(client: Client) -> Iterator[str]:
    for kind, title in _KINDS.items():
        # Most clusters do not have these kinds, and the caller may lack permission to list them.
        with suppress(ApiError):
            yield from sorted(f"{title} {each.key}" for each in client.list(kind))
