"""Finds out who last changed each Upgrade's spec, as far as its managedFields tell."""

from collections.abc import Mapping

from agent.api.core import Untyped
from agent.api.kinds import MANAGED_UPGRADE
from agent.api.requests import EDITOR_ANNOTATION
from agent.api.upgrade import Upgrade
from agent.kube.client import Client

_LONGEST = 200


def editor_of(upgrade: Untyped) -> str:
    writers = [each for each in upgrade.metadata.managed_fields if "f:spec" in each.fields_v1]
    manager = max(writers, key=lambda each: each.time).manager if writers else ""
    person = upgrade.metadata.annotations.get(EDITOR_ANNOTATION) if manager == "agentctl" else ""
    return (person or manager)[:_LONGEST]


class Editors:
    """Caches each Upgrade's editor, and asks the API server again only after a spec has changed.

    The watch leaves out managedFields, since they change with every status update.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._known: dict[str, str] = {}
        self._known_of: set[tuple[str, int]] = set()

    def of(self, upgrades: Mapping[str, Upgrade]) -> dict[str, str]:
        specs = {(each.metadata.uid, each.metadata.generation) for each in upgrades.values()}
        if not specs <= self._known_of:
            self._known = {each.name: editor_of(each) for each in self._client.list(MANAGED_UPGRADE)}
            self._known_of = specs
        return self._known
