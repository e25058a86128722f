"""Chooses the version that `agentctl rollback --local` returns to."""

from pathlib import Path

from agent.api.errors import BadInput
from agent.host.act.stage.kept import last_good_version, older
from agent.k0s.install import Install
from agent.k0s.skew import controllers_fit
from agent.k0s.version import Version, is_older


def version_to_go_back_to(install: Install, installed: str, named_by_cluster: str | None) -> str | None:
    """The last good version, or None if the installed version is not ahead of it.

    A controller goes back one minor version at a time, so it may first return to an intermediate version that
    it ran on the way up.
    """
    binary = Path(install.binary)
    previous = next((each.components.k0s for each in older(binary, installed)), None)
    # A coordinator before 0.2.0 named no last good version.
    good = named_by_cluster or last_good_version(binary) or previous
    if good is None:
        raise BadInput(
            "this host has kept no older binary", "A host goes back only to a binary that it has kept."
        )
    if not is_older(good, installed):
        return None
    too_far = not controllers_fit(Version.parse(good).minor, Version.parse(installed).minor)
    return previous if install.role.controls and too_far and previous else good
