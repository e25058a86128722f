"""The Upgrade: what an operator asks for, and what became of it."""

from datetime import datetime
from enum import StrEnum
from typing import Literal

from agent.api.meta import Data, Json, Object, Selector
from agent.api.waits import Wait


class Binary(Data, frozen=True):
    """Where the k0s for one architecture comes from."""

    arch: str
    url: str
    sha256: str = ""


class HostSelection(Data, frozen=True):
    """The hosts that `names` names, together with those that `selector` matches."""

    names: tuple[str, ...] | None = None
    selector: Selector | None = None


class Workers(Data, frozen=True):
    max_unavailable: int | str = 1
    probation: str = "0s"

    def budget(self, workers: int) -> int:
        """How many of that many workers may be down at once."""
        if isinstance(self.max_unavailable, int):
            return self.max_unavailable
        return max(1, workers * int(self.max_unavailable.rstrip("%")) // 100)


class Drain(Data, frozen=True):
    enabled: bool = True
    timeout: str = "10m"
    # Containers outlive a restart of k0s, and nothing would bring back an evicted pod that has no owner.
    force: bool = False
    only_node: bool = False


class Directory(Data, frozen=True):
    path: str
    mode: str = "0755"
    owner: str = "root"
    must_contain: tuple[str, ...] = ()


class ConfigChange(Data, frozen=True):
    """The fields of k0s's ClusterConfig to change. Charts merge by name."""

    spec: Json
    # Change a field even if another manager declares it.
    force: bool = False


class UpgradeSpec(Data, frozen=True):
    version: str | None = None
    binaries: tuple[Binary, ...] = ()
    hosts: HostSelection | None = None
    workers: Workers = Workers()
    probation: str = "90s"
    health_timeout: str = "5m"
    prepare_timeout: str = "10m"
    drain: Drain = Drain()
    paused: bool = False
    directories: tuple[Directory, ...] = ()
    config: ConfigChange | None = None


class Phase(StrEnum):
    PENDING = "Pending"
    PREPARING = "Preparing"
    ROLLING = "Rolling"
    PAUSED = "Paused"
    HALTED = "Halted"
    COMPLETE = "Complete"


class Run(Data, frozen=True):
    """One attempt to make the cluster match the spec."""

    id: int
    # A hash of the fields whose change starts a run.
    inputs: str
    started: datetime
    version: str = ""
    # The hosts selected when it started.
    hosts: tuple[str, ...] = ()
    # The SHA-256 of the binary for each architecture.
    digests: dict[str, str] = {}
    # When every host had been ready at once, so that restarts could begin.
    ready: datetime | None = None
    ended: datetime | None = None
    result: Literal["", "Complete", "Halted", "Superseded"] = ""
    message: str = ""


class Condition(Data, frozen=True):
    type: str
    status: Literal["True", "False"]
    reason: str
    message: str
    observed_generation: int
    last_transition_time: datetime


class UpgradeStatus(Data, frozen=True):
    observed_generation: int = 0
    phase: Phase | None = None
    message: str = ""
    conditions: tuple[Condition, ...] = ()
    run: Run | None = None
    # "3/5": hosts of the run that are seen done, of all.
    progress: str = ""
    # The version that every host of the run is seen running. Empty while they differ.
    version: str = ""
    # How many hosts of the run are seen running each version.
    versions: dict[str, int] = {}
    waits: tuple[Wait, ...] = ()
    # Hosts of the run that are not done.
    behind: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    # Hosts that the spec selects and that differ from it, but that no run is going to change.
    drift: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # Earlier runs, newest first, without their hosts.
    history: tuple[Run, ...] = ()


class Upgrade(Object, frozen=True):
    spec: UpgradeSpec = UpgradeSpec()
    status: UpgradeStatus = UpgradeStatus()
