"""The input and result of a preflight.

They are apart from the checks, which are too heavy to import into the daemon.
"""

from agent.api.host import Finding
from agent.api.meta import Data, Json
from agent.host.state.values import Staged
from agent.k0s.install import Components, Install
from agent.runtime.config import RebootSettings


class Subject(Data):
    """What a preflight checks: the next start of k0s on this host."""

    install: Install
    # Empty for a restart of the running version.
    version: str = ""
    staged: Staged | None = None
    # Fields of the ClusterConfig's `spec` that will change.
    config: Json | None = None
    # Every controller's API server, as URLs.
    endpoints: tuple[str, ...] = ()
    # The versions that this host is to start after this one.
    later: tuple[str, ...] = ()
    # Those later versions that are already staged, each with the `config` of its step.
    ahead: tuple[tuple[Staged, Json | None], ...] = ()
    # Set if the host is to reboot.
    reboot: RebootSettings | None = None
    # Whether to take a backup even if the datastore is not migrated.
    backup: bool = False
    # Whether the host is rolling back from a failed release, in which case k0s need not be running.
    repair: bool = False


class Preflight(Data):
    findings: tuple[Finding, ...]
    running: Components | None = None
