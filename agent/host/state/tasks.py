"""The long or heavy work that the daemon hands to a child. `agent.host.act.child` does it."""

from agent.api.host import DirectorySet, ImageSet, Source
from agent.api.meta import Data, Json
from agent.config import Config
from agent.host.act.stage import Bundle
from agent.host.k0s.install import Install
from agent.host.state.journal import Attempt
from agent.host.state.preflight import Subject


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
    bundles: tuple[Bundle, ...]
    # The step's.
    version: str
    install: Install
    # The executable and the version of the k0s that runs.
    k0s: str
    running: str


class ListImages(Data, tag=True):
    install: Install
    # An executable for each version.
    binaries: dict[str, str]
    # The version of the step, and the change to the config that comes with it.
    target: str
    config: Json | None


class GetImages(Data, tag=True):
    wanted: ImageSet
    install: Install


class Provide(Data, tag=True):
    wanted: DirectorySet
    data_dir: str
    config: Config


class Check(Data, tag=True):
    subject: Subject
    # Whether to hold the room for a rollback, once all is well.
    reserve: bool


class LastCheck(Data, tag=True):
    """The preflight before the switch, and the keeping of all that a rollback needs."""

    attempt: Attempt
    endpoints: tuple[str, ...]


class Snapshot(Data, tag=True):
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
    """What `ReadExpiries` finds, in Unix time."""

    clients: dict[str, float]
    # By path, those that k0s issues at each start.
    issued: dict[str, float]


class Hooks(Data, tag=True):
    point: str
    env: dict[str, str]
    # For each hook.
    timeout: float


class RestoreBackup(Data, tag=True):
    install: Install
    backup: str


class WayBack(Data, tag=True):
    """What a local rollback would return to. With no `install`, the child finds it."""

    install: Install | None = None
    # As the cluster last named it. If it has not, the child takes the one that is recorded on disk.
    last_good: str | None = None


class ReadComponents(Data, tag=True):
    binary: str


class ReadNetwork(Data, tag=True):
    """This host's addresses and default routes."""


Task = (
    Stage
    | StageKept
    | FetchBundle
    | ImportBundles
    | ListImages
    | GetImages
    | Provide
    | Check
    | LastCheck
    | Snapshot
    | ReadReleases
    | Reboot
    | ReadExpiries
    | Hooks
    | RestoreBackup
    | WayBack
    | ReadComponents
    | ReadNetwork
)
# What a host does on its way to a switch, and just after. None of it runs a hook, or leaves a process behind.
SHARE_A_CHILD = (Stage, StageKept, Check, LastCheck, ReadNetwork)
