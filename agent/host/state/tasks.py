"""The slow or memory-heavy tasks that the daemon hands to a child process, `agent.host.act.child`."""

from agent.api.host import DirectorySet, ImageSet, Source
from agent.api.meta import Data, Json
from agent.host.state.journal import Attempt
from agent.host.state.preflight import Subject
from agent.host.state.values import StagedBundle
from agent.k0s.install import Install
from agent.runtime.config import Config


class Stage(Data, tag=True):
    source: Source
    version: str
    binary: str
    config: Config
    run: str = ""


class StageKept(Data, tag=True):
    binary: str
    running: str
    version: str
    sha256: str


class FetchBundle(Data, tag=True):
    source: Source
    install: Install
    config: Config
    run: str


class ImportBundles(Data, tag=True):
    bundles: tuple[StagedBundle, ...]
    # The k0s version of the step.
    version: str
    install: Install
    # The executable and the version of the running k0s.
    k0s: str
    running: str


class ListImages(Data, tag=True):
    install: Install
    # The path of a k0s binary for each version.
    binaries: dict[str, str]
    # The version of the step, and the change to the config that comes with it.
    target: str
    config: Json | None


class GetImages(Data, tag=True):
    wanted: ImageSet
    install: Install


class CreateDirectories(Data, tag=True):
    """Create the directories that an Upgrade asks for."""

    wanted: DirectorySet
    data_dir: str
    config: Config


class Check(Data, tag=True):
    subject: Subject
    # Whether to reserve disk space for a rollback if no check fails.
    reserve: bool


class LastCheck(Data, tag=True):
    """Run the last preflight before k0s is stopped, and save everything that a rollback needs."""

    attempt: Attempt
    endpoints: tuple[str, ...]


class TakeBackup(Data, tag=True):
    install: Install
    migrates: bool = True


class ReadReleases(Data, tag=True):
    url: str
    config: Config


class Reboot(Data, tag=True):
    """Check once more that the host can safely go down, and reboot it."""

    attempt: Attempt
    endpoints: tuple[str, ...]


class ReadExpiries(Data, tag=True):
    install: Install


class Expiries(Data):
    """The result of `ReadExpiries`: certificate expiry times, in Unix time."""

    clients: dict[str, float]
    # The certificates that k0s issues at each start, by path.
    issued: dict[str, float]


class Hooks(Data, tag=True):
    point: str
    env: dict[str, str]
    # The seconds that each hook may take.
    timeout: float


class RestoreBackup(Data, tag=True):
    install: Install
    backup: str


class PlanRollback(Data, tag=True):
    """Find and check the binary that a local rollback would return to.

    If `install` is None, the child process finds the installation itself.
    """

    install: Install | None = None
    # The last good version as the Host last named it. If None, the child uses the version recorded on disk.
    last_good: str | None = None


class ReadComponents(Data, tag=True):
    binary: str


class ReadNetwork(Data, tag=True):
    """Read this host's addresses and default routes."""


Task = (
    Stage
    | StageKept
    | FetchBundle
    | ImportBundles
    | ListImages
    | GetImages
    | CreateDirectories
    | Check
    | LastCheck
    | TakeBackup
    | ReadReleases
    | Reboot
    | ReadExpiries
    | Hooks
    | RestoreBackup
    | PlanRollback
    | ReadComponents
    | ReadNetwork
)
# The tasks that lead up to a restart or follow it. They can share one child process, because none of them
# runs a hook or leaves a process behind.
SHARE_A_CHILD = (Stage, StageKept, Check, LastCheck, ReadNetwork)
