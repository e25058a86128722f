"""What a check is given, with each fact read only once, and what a check returns."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from msgspec.structs import replace

from agent.api.configpatch import merged
from agent.api.errors import AgentError
from agent.api.host import Result
from agent.api.kinds import CLUSTER_CONFIG
from agent.api.meta import Json
from agent.host.state.tasks import Subject
from agent.k0s.commands import components
from agent.k0s.init.manager import service_for
from agent.k0s.init.service import ServiceState
from agent.k0s.install import Components, Process
from agent.k0s.process import K0sStatus, find_process, read_status
from agent.k0s.settings import known_api_servers, startup_config
from agent.k0s.version import Minor, Version
from agent.kube.client import ApiError, Client
from agent.kube.kubeconfig import Kubeconfig, load_kubeconfig
from agent.kube.liveness import served_minor

_BY_GRAVITY = (Result.PASS, Result.WARN, Result.DEFERRED, Result.FAIL)
T = TypeVar("T")
TIMEOUT = 3


class Verdict(NamedTuple):
    """The result of one check.

    The text is stored in the Host's status, so it must stay the same for as long as the host is unchanged.
    """

    result: Result
    finding: str
    remedy: str = ""


class NotChecked(Exception):
    """Raised when a check lacks something that it needs, and reported as a warning.

    Either another check fails for the same cause, or the new binary is not staged.
    """


def passed(finding: str) -> Verdict:
    return Verdict(Result.PASS, finding)


def warning(finding: str, remedy: str = "") -> Verdict:
    return Verdict(Result.WARN, finding, remedy)


def deferred(finding: str, remedy: str = "This host goes on once every controller is upgraded.") -> Verdict:
    """The verdict of a check that cannot pass yet, but should later in the rollout, so that the host only waits."""
    return Verdict(Result.DEFERRED, finding, remedy)


def failed(finding: str, remedy: str) -> Verdict:
    return Verdict(Result.FAIL, finding, remedy)


def combined(verdicts: list[Verdict]) -> Verdict:
    """Merge verdicts into one with the worst result.

    It lists every finding and remedy, worst first, so that all can be fixed at once.
    """
    ordered = sorted(verdicts, key=lambda each: _BY_GRAVITY.index(each.result), reverse=True)
    return Verdict(
        ordered[0].result,
        "; ".join(dict.fromkeys(each.finding for each in ordered)),
        " ".join(dict.fromkeys(each.remedy for each in ordered if each.remedy)),
    )


def _once(read: Callable[["Context"], T]) -> Callable[["Context"], T]:
    """Run a Context method only once, and give its result or its exception to every thread that calls it."""

    @wraps(read)
    def remembered(self: "Context") -> T:
        # setdefault is atomic, so all threads get the same lock.
        with self.locks.setdefault(read, threading.Lock()):
            if read not in self.answers:
                try:
                    self.answers[read] = read(self)
                except Exception as error:
                    self.answers[read] = error
        if isinstance(answer := self.answers[read], Exception):
            raise answer
        return cast(T, answer)

    return remembered


class Context:
    """What the preflight's checks know of the host and the cluster. Costly facts are read once, and shared."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.install = subject.install
        self.locks: dict[object, threading.Lock] = {}
        self.answers: dict[object, Any] = {}
        # In a context from `later_stops`, the context of the start that comes just before.
        self.previous: Context | None = None

    def later_stops(self) -> Iterator["Context"]:
        """A context for each later version that this run will start on the host.

        They share this context's cached reads, which all describe the host as it is now.
        """
        ahead = {staged.components.k0s: (staged, config) for staged, config in self.subject.ahead}
        previous = self
        for version in self.subject.later:
            staged, config = ahead.get(version, (None, None))
            stop = copy(self)
            stop.subject = replace(
                self.subject, version=version, staged=staged, config=config, later=(), ahead=()
            )
            stop.previous, previous = previous, stop
            yield stop

    def close(self) -> None:
        for answer in self.answers.values():
            if isinstance(answer, Client):
                answer.close()

    @_once
    def service_state(self) -> ServiceState:
        return service_for(self.install.init, self.install.service).state()

    def dependents(self) -> tuple[str, ...]:
        return service_for(self.install.init, self.install.service).dependents()

    @_once
    def found_process(self) -> Process | None:
        return find_process(self.install, self.service_state().pid)

    def process(self) -> Process:
        """The running k0s process. If there is none, the calling check is reported as not checked."""
        if process := self.found_process():
            return process
        raise NotChecked("k0s is not running")

    @_once
    def status(self) -> K0sStatus:
        return read_status(self.install, timeout=TIMEOUT)

    @_once
    def running_components(self) -> Components:
        """The versions of k0s, Kubernetes, etcd and containerd in the binary that runs now."""
        return components(self.running_binary()) if self.subject.repair else _components_of(self.process())

    def running_binary(self) -> Path:
        """The executable of the running k0s.

        A k0s that is being repaired may be down or exit at any moment, so its installed file is used instead.
        """
        return Path(self.install.binary) if self.subject.repair else self.process().exe

    def running(self) -> Version:
        # The version comes from the executable, since a worker's status socket blocks while the API is down.
        return Version.parse(self.running_components().k0s)

    def target(self) -> Version:
        """The k0s version of the next start. For a plain restart, that is the running version."""
        return Version.parse(self.subject.version) if self.subject.version else self.running()

    def target_components(self) -> Components | None:
        """The component versions of the next k0s, or None if its binary has not been downloaded."""
        if self.subject.staged:
            return self.subject.staged.components
        return self.running_components() if self.target() == self.running() else None

    def next_binary(self) -> Path:
        """The executable of the next start."""
        if self.subject.staged:
            return Path(self.subject.staged.path)
        if self.target() != self.running():
            raise NotChecked(f"the binary of {self.target()} has not been downloaded")
        return self.running_binary()

    def ignores_preflight(self) -> bool:
        return self.install.flag("ignore-pre-flight-checks") == "true"

    @_once
    def cluster_config(self) -> Json | None:
        """The `spec` of the ClusterConfig object, or None if there is none or k0s does not use dynamic config."""
        if not self.install.dynamic_config:
            return None
        found = self.client().get(CLUSTER_CONFIG, "k0s", "kube-system")
        return found.spec if found else None

    def next_profile(self) -> Json | None:
        """On a controller, the entry of `spec.workerProfiles` that its kubelet will use."""
        spec = merged(self.cluster_config() or startup_config(self.install), self.subject.config or {})
        profiles: list[Json] = spec.get("workerProfiles") or []
        return next((each for each in profiles if each.get("name") == self.install.profile), None)

    @_once
    def kubeconfig(self) -> Kubeconfig:
        return load_kubeconfig(self.install.kubeconfig)

    @_once
    def servers(self) -> dict[str, Minor | AgentError]:
        """Every API server that this host knows of, by URL, with its minor version or the error from asking it."""
        urls = [self.kubeconfig().server, *self.subject.endpoints, *known_api_servers(self.install)]
        return self.ask_each(urls, served_minor)

    def ask_each(self, urls: Iterable[str], ask: Callable[[Client], T]) -> dict[str, T | AgentError]:
        """Call `ask` on each server in parallel, so that all unreachable servers together cost one timeout."""

        def attempt(url: str) -> T | AgentError:
            try:
                with Client(self.kubeconfig(), only=url, timeout=TIMEOUT) as client:
                    return ask(client)
            except AgentError as error:
                return error

        distinct = sorted({url.rstrip("/") for url in urls})
        with ThreadPoolExecutor(16) as pool:
            return dict(zip(distinct, pool.map(attempt, distinct), strict=True))

    def answering(self) -> list[str]:
        """The URLs of the API servers that are up, including those that refuse the credentials with a 401."""
        try:
            servers = self.servers()
        except AgentError as error:
            raise NotChecked(f"{self.install.kubeconfig} cannot be used") from error
        statuses = {url: _status(answer) for url, answer in servers.items()}
        # A server that is starting answers 403 until it has loaded the RBAC roles, so it is the last resort.
        urls = [url for url, status in statuses.items() if status in (200, 401)]
        urls = urls or [url for url, status in statuses.items() if status == 403]
        if not urls:
            raise NotChecked("no API server answers")
        return urls

    def older_servers(self) -> list[str]:
        """The API servers that are older than the target version's kubelet, each with its minor version."""
        self.client()
        target = self.target().minor
        answers = self.servers().items()
        return [f"{url} ({minor})" for url, minor in answers if isinstance(minor, Minor) and minor < target]

    @_once
    def client(self) -> Client:
        """A client with the host's own credentials: the admin's on a controller, and otherwise the kubelet's."""
        urls = self.answering()
        if not any(isinstance(answer, Minor) for answer in self.servers().values()):
            raise NotChecked(f"the API refuses the credentials of {self.install.kubeconfig}")
        return self._client_of(self.kubeconfig(), urls)

    @_once
    def kubelet_client(self) -> Client:
        urls = self.answering()
        try:
            kubeconfig = load_kubeconfig(self.install.kubelet_kubeconfig)
        except AgentError as error:
            raise NotChecked(f"{self.install.kubelet_kubeconfig} cannot be used") from error
        return self._client_of(kubeconfig, urls)

    def _client_of(self, kubeconfig: Kubeconfig, answering: list[str]) -> Client:
        """A client that tries the kubeconfig's own server first, unless that server is down or still starting."""
        client, own = Client(kubeconfig, lambda: answering, timeout=TIMEOUT), kubeconfig.server.rstrip("/")
        if own in self.servers() and own not in answering:
            client.prefer(answering[0])
        return client


# A process's executable and its component versions never change, so they are cached across preflights.
@lru_cache(maxsize=1)
def _components_of(process: Process) -> Components:
    return components(process.exe)


def _status(answer: Minor | AgentError) -> int | None:
    """The HTTP status with which an API server answered, or None if no server did."""
    if isinstance(answer, Minor):
        return 200
    return answer.status if isinstance(answer, ApiError) else None
