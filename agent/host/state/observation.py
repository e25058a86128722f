"""All that one pass knows of the host and the cluster. Nothing is read again once the pass has begun."""

from collections.abc import Mapping
from datetime import datetime

from msgspec import Struct

from agent.api import host as api
from agent.api.errors import AgentError
from agent.api.waits import Wait
from agent.config import Config
from agent.host.init.service import ServiceState
from agent.host.state.journal import Journal
from agent.host.state.switch import Facts
from agent.host.state.tasks import Task
from agent.host.state.values import Install, Process
from agent.releases.version import is_older


class ProgramDown(AgentError):
    """The controller is healthy, except that its kube-scheduler or kube-controller-manager does not work."""


class Running(Struct, frozen=True):
    install: Install
    # None for a step that repairs the host, which goes by the installed binary whether or not that runs.
    process: Process | None
    version: str
    upkeep: api.Upkeep = api.Upkeep()

    @property
    def exe(self) -> str:
        return str(self.process.exe) if self.process else self.install.binary


class K0s(Struct, frozen=True):
    """What the latest look at k0s found. Looks are made beside the loop."""

    # The latest `Memory.look` that had been asked for when this one began.
    look: int = -1
    # When it began, and when the next is due, in seconds since boot.
    at: float = 0.0
    next_at: float = 0.0
    install: Install | None = None
    machine: api.Machine | None = None
    process: Process | None = None
    # What that process has said of itself, or while it is `starting`, what its executable has.
    version: str = ""
    # Why there is no k0s, or why it is not healthy.
    problem: AgentError | None = None
    etcd: api.EtcdStatus | None = None
    etcd_version: str = ""
    programs: tuple[api.Program, ...] = ()
    pins: dict[str, str] = {}
    kept: api.KeptStatus | None = None
    upkeep: api.Upkeep | None = None
    also_kept: api.KeptStatus | None = None
    starting: bool = False
    # The version of the binary in place, which is known while no k0s runs too.
    installed: str | None = None
    # On a controller, whether the `problem` is that its API server or its etcd does not work.
    cut_off: bool = False

    @property
    def running(self) -> Running | None:
        if self.install and self.process and self.version:
            return Running(self.install, self.process, self.version, self.upkeep or api.Upkeep())
        return None

    def to_repair(self, step: api.Step) -> Running | None:
        """The k0s that the step takes back from a failed release, however that k0s is doing at the moment."""
        version = self.version or self.installed
        if step.repair and self.install and version and is_older(step.version, version):
            return Running(self.install, None, version)
        return None


class WatchFacts(Struct, frozen=True):
    """How k0s's service stands, once the process that was watched for a late crash has gone."""

    service: ServiceState
    # False on a worker that no API server answers.
    api_answers: bool = True
    shutting_down: bool = False


class Cluster(Struct, frozen=True):
    # As last seen, and whether the watch on it was working by then.
    host: api.Host | None = None
    current: bool = False
    # Why the cluster cannot be reached.
    wait: Wait | None = None
    endpoints: tuple[str, ...] = ()


class Child(Struct, frozen=True):
    task: Task
    # None while it runs.
    result: object = None
    # Bytes so far, and in all.
    progress: tuple[int, int] = (0, 0)


class Files(Struct, frozen=True):
    """How the disk compares with the Host's spec. It is looked at only while no attempt is under way."""

    # Whether the running k0s is all that the step asks for. None while that cannot be told.
    in_effect: bool | None = False
    # The step's binaries and bundles that need no download.
    downloaded: frozenset[api.Source] = frozenset()
    # Files that were staged, and have been removed since.
    gone: frozenset[str] = frozenset()
    directories: Mapping[api.DirectorySet, api.DirectoryStatus] = {}
    # Whether the step calls for a reboot.
    reboot: bool = False
    # The package managers and inhibitors that hold that reboot.
    reboot_blockers: tuple[str, ...] = ()


class Observation(Struct, frozen=True):
    now: datetime
    # Seconds since `boot`.
    uptime: float
    boot: str
    config: Config
    # As it is on disk. While it is unreadable nothing is known of what was begun, so nothing is touched.
    journal: Journal = Journal()
    unreadable: AgentError | None = None
    # Set only when the pass is decided for a second time, because its journal could not be written.
    unwritable: AgentError | None = None
    k0s: K0s = K0s()
    cluster: Cluster = Cluster()
    files: Files = Files()
    # What the attempt under way decides on, or why the init system cannot be asked.
    facts: Facts | AgentError | None = None
    # Why the last pass's effect failed: empty if it did not, and None if there was none.
    mishap: str | None = None
    # By name, those that the last decision asked for.
    children: Mapping[str, Child] = {}
    # By folder, how many hooks there are.
    hooks: Mapping[str, int] = {}
    # Whether `agentctl rollback --local` waits for a reply.
    rollback_asked: bool = False
    # Why `config` is only the defaults. What the journal has begun is seen through, and nothing else is done.
    config_fault: AgentError | None = None
    watch: WatchFacts | None = None
    configs: tuple[api.ConfigStatus, ...] = ()
