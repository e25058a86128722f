"""The released way to ask for a host's status, from one flat record of what was seen."""

from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from agent.api import host as api
from agent.api.errors import AgentError
from agent.api.waits import Wait
from agent.config import Config
from agent.host.decide.draft import Draft
from agent.host.decide.status import Preparing, phase_of, status_of
from agent.host.state.journal import Journal
from agent.host.state.memory import Directories, Memory, Switch
from agent.host.state.observation import Cluster, K0s, Observation
from agent.host.state.switch import Hold


@dataclass(frozen=True)
class Seen:
    now: datetime
    uptime: float
    agent: api.AgentInfo
    journal: Journal
    journal_fault: AgentError | None = None
    hold: Hold | None = None
    last_wait: Wait | None = None
    machine: api.Machine | None = None
    version: str = ""
    problem: AgentError | None = None
    etcd: api.EtcdStatus | None = None
    etcd_version: str = ""
    kept: api.KeptStatus | None = None
    link_wait: Wait | None = None
    preparing: Preparing | None = None
    directories: tuple[api.DirectoryStatus, ...] = ()
    missing: Wait | None = None
    drain_hooks: api.DrainHooks | None = None
    drain_hold: Hold | None = None


def _draft(host: api.Host | None, seen: Seen) -> Draft:
    k0s = K0s(0, seen.uptime, machine=seen.machine, version=seen.version, problem=seen.problem)
    k0s = replace(k0s, etcd=seen.etcd, etcd_version=seen.etcd_version, kept=seen.kept)
    observed = Observation(seen.now, seen.uptime, "", Config(), seen.journal, seen.journal_fault, k0s=k0s)
    lacks = seen.missing and api.DirectoryStatus("", "", False, seen.missing.reason, seen.missing.remedy)
    memory = Memory(
        switch=Switch(hold=seen.hold),
        directories={api.DirectorySet("", "", ()): Directories(lacks)} if lacks else {},
        drain_hooks=seen.drain_hooks,
        drain_hold=seen.drain_hold,
        wait=seen.last_wait,
    )
    return Draft(replace(observed, cluster=Cluster(host, wait=seen.link_wait)), memory)


def state(host: api.Host | None, seen: Seen) -> tuple[api.State, Wait | None]:
    return phase_of(_draft(host, seen), seen.preparing)


def status(host: api.Host | None, seen: Seen, accepting: bool) -> api.HostStatus:
    directories = tuple(sorted(seen.directories, key=lambda each: each.upgrade))
    said = status_of(_draft(host, seen), seen.preparing, accepting)
    return replace(said, agent=seen.agent, directories=directories)
