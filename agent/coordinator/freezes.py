"""Finds out which of the Freezes that the Lease lists have been deleted."""

from collections.abc import Iterable

from agent.api.freeze import Freeze
from agent.api.kinds import FREEZE
from agent.api.slots import KnownFreeze
from agent.kube.client import Client


class DeletedFreezes:
    """Confirms each deletion with a direct read, since a watch that lacks a Freeze may only be lagging."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._deleted: frozenset[str] = frozenset()

    def among(self, listed: Iterable[KnownFreeze], seen: Iterable[Freeze]) -> frozenset[str]:
        """Return the UIDs of the `listed` Freezes that were deleted.

        A UID is never reused, so a deletion is remembered.
        """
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
