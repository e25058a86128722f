"""Finds out which of the Freezes that the Lease lists have been deleted."""

from collections.abc import Iterable

from agent.api.freeze import Freeze
from agent.api.kinds import FREEZE
from agent.api.slots import KnownFreeze
from agent.kube.client import Client


class DeletedFreezes:
    """A watch that lacks a Freeze may only be late, so the API server is asked directly."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._deleted: frozenset[str] = frozenset()

    def among(self, listed: Iterable[KnownFreeze], seen: Iterable[Freeze]) -> frozenset[str]:
        """The uids of the `listed` Freezes that are gone. A uid is never used again, so that answer is kept."""
        present = {freeze.metadata.uid for freeze in seen}
        self._deleted = frozenset(
            known.uid
            for known in listed
            if known.uid in self._deleted or (known.uid not in present and self._is_gone(known))
        )
        return self._deleted

    def _is_gone(self, known: KnownFreeze) -> bool:
        stored = self._client.get(FREEZE, known.name)
        return stored is None or stored.metadata.uid != known.uid
