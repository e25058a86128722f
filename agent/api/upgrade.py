"""The Upgrade resource: what an operator asks for, and the status of the runs that carry it out."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

from msgspec import field

from agent.api import configrules, formats, specrules
from agent.api.configpatch import parse_path, with_removals
from agent.api.meta import Data, Json, LabelValue, Object, Selector
from agent.api.rules import (
    DISTINCT,
    Require,
    about,
    at_least,
    count_given,
    either,
    either_or_both,
    keyed_by,
    max_entries,
    max_length,
    not_both,
    not_empty,
    obeys,
)
from agent.api.run import Run
from agent.api.waits import Wait

MOST_BINARIES = 48
MOST_GATES = 16
_SHORT_LIST = max_entries(formats.MOST_ITEMS)
_LONG_LIST = max_entries(formats.MOST_NAMES)

_HostName = Annotated[str, obeys(formats.HOST_NAME)]
_Day = Annotated[str, obeys(formats.DAY_OR_RANGE)]
_Value = Annotated[str, obeys(formats.VALUE)]
_RelativePath = Annotated[str, obeys(formats.RELATIVE_PATH)]
_RemovablePath = Annotated[str, obeys(configrules.REMOVABLE_PATH)]


class Binary(Data):
    """Where to download the k0s binary for one architecture."""

    arch: Annotated[str, about("amd64, arm64 or arm.", formats.ARCH)]
    url: Annotated[str, about("An https, http or file URL.", formats.URL)]
    sha256: Annotated[
        str, about("Needed unless the URL is that of the official release.", formats.SHA256_OR_EMPTY)
    ] = ""
    version: Annotated[
        str | None, about("For a stop on the way. If absent, spec.version.", formats.VERSION)
    ] = None


class Bundle(Data):
    """An archive of container images, for the hosts of one architecture that run a kubelet."""

    arch: Annotated[str, about("amd64, arm64 or arm.", formats.ARCH)]
    url: Annotated[str, about("An https, http or file URL.", formats.URL)]
    sha256: Annotated[str, about("The archive's checksum.", formats.SHA256)]


class HostSelection(Data):
    """The hosts that `names` names, together with those that `selector` matches."""

    names: Annotated[
        tuple[_HostName, ...] | None,
        about(
            "Node names, hostnames, Machine names, provider IDs or addresses.",
            not_empty("name a host, or leave the list out"),
            _LONG_LIST,
        ),
    ] = None
    selector: Annotated[Selector | None, about("Matches the labels of a Host together with its Node's.")] = (
        None
    )

    RULES = (
        either_or_both(
            "names", "selector", "is empty: give names or a selector, or leave it out for every host"
        ),
    )


class Workers(Data):
    max_unavailable: Annotated[
        int | str, about("How many may be down at once: a count, or a percentage.", formats.BUDGET)
    ] = 1
    probation: Annotated[
        str, about("How long each worker after the canary must stay healthy.", formats.PERIOD)
    ] = "0s"
    zone_order: Annotated[
        tuple[LabelValue, ...],
        about("Zones to upgrade first, in this order. The others follow by name.", _SHORT_LIST, DISTINCT),
    ] = ()
    max_absent: Annotated[
        int | None,
        about("How many whose Node is not Ready a run may pass. If absent, none.", at_least(0)),
    ] = None

    def budget(self, workers: int) -> int:
        """Return how many workers may be down at once, out of a total of `workers`."""
        if isinstance(self.max_unavailable, int):
            return self.max_unavailable
        return max(1, workers * int(self.max_unavailable.rstrip("%")) // 100)


class Drain(Data):
    enabled: Annotated[bool, about("Whether to evict a Node's pods before its restart.")] = True
    timeout: Annotated[str, about("How long a drain may take before the run halts.", formats.TIMEOUT)] = "10m"
    # Off by default: containers outlive a restart of k0s, and nothing would recreate an evicted pod with no owner.
    force: Annotated[bool, about("Also evict pods that have no owner, and pods that run to completion.")] = (
        False
    )
    only_node: Annotated[bool, about("Drain even a cluster's only Node.")] = False
    grace_period: Annotated[
        str | None, about("How long each pod has to end. If absent, the pod's own time.", formats.TIMEOUT)
    ] = None
    pod_selector: Annotated[Selector | None, about("Evict only the pods that match. If absent, all.")] = None
    delete_empty_dir_data: Annotated[
        bool | None,
        about(
            "If true, evict every pod that has an emptyDir. If false, such a pod holds the drain up. "
            "If absent, a pod that holds the only copy of its data stays on its Node."
        ),
    ] = None
    disable_eviction: Annotated[bool, about("Delete pods, whatever their disruption budgets say.")] = False
    skip_wait_for_delete_timeout: Annotated[
        str | None, about("Stop waiting for a pod this long after it should have ended.", formats.TIMEOUT)
    ] = None
    wait_for_volumes: Annotated[bool, about("Wait until the evicted pods' volumes are detached.")] = True
    wait_for: Annotated[Selector | None, about("Pods that must end by themselves, as a Job's do.")] = None
    wait_timeout: Annotated[
        str, about("How long a cordoned Node waits for such pods before other hosts go on.", formats.TIMEOUT)
    ] = "1h"


class Window(Data):
    """A time of the week at which a host's turn may begin."""

    start: Annotated[str, about("When it opens, such as 22:00.", formats.START)]
    end: Annotated[str, about("When it closes. If before start, on the next day.", formats.END)]
    days: Annotated[
        tuple[_Day, ...] | None,
        about(
            "The days on which it opens, such as Sat or Mon-Fri. If absent, all.",
            not_empty("name a day, or leave the list out for every day"),
            max_entries(len(formats.DAYS)),
            formats.SINGLE_DAYS,
        ),
    ] = None
    time_zone: Annotated[str, about("An IANA name, such as Europe/Berlin.", formats.TIME_ZONE)] = "UTC"

    RULES = (
        Require(
            lambda window: window.start != window.end,
            "starts when it ends: a whole day is 00:00 to 24:00",
            "self.start != self.end && '0' + self.start != self.end && self.start != '0' + self.end",
        ),
    )


# `in` is a CEL keyword, so Kubernetes exposes the field as `__in__`.
_COMPARISONS = count_given("equals", "notEquals", "__in__")


def _compares_once(gate: "ResourceGate") -> bool:
    """Whether the gate has exactly one comparison. A gate on a condition may have none, which means True."""
    comparisons = sum(each is not None for each in (gate.equals, gate.not_equals, gate.one_of))
    return comparisons == 1 or (comparisons == 0 and gate.condition is not None)


class ResourceGate(Data):
    api_version: Annotated[str, about("Such as longhorn.io/v1beta2.", formats.API_VERSION)]
    kind: Annotated[str, about("Any kind but Secret.", formats.KIND)]
    namespace: Annotated[str | None, about("If absent, every namespace.", formats.NAME)] = None
    name: Annotated[str | None, about("Only the object of this name.", formats.OBJECT_NAME)] = None
    selector: Annotated[Selector | None, about("Only objects with these labels.")] = None
    condition: Annotated[
        str | None,
        about("The condition whose status is compared, by default with True.", formats.CONDITION),
    ] = None
    path: Annotated[str | None, about("The field that is compared, such as status.phase.", formats.FIELD)] = (
        field(default=None, name="field")
    )
    equals: Annotated[str | None, about("The value that it must have.", formats.VALUE)] = None
    not_equals: Annotated[str | None, about("A value that it must not have.", formats.VALUE)] = None
    one_of: Annotated[
        tuple[_Value, ...] | None,
        about("The values that it may have.", not_empty("the gate could never open"), _SHORT_LIST),
    ] = field(default=None, name="in")
    allow_empty: Annotated[bool, about("Whether the gate is open when no object matches.")] = False

    RULES = (
        # The Upgrade's status shows whether the gate is open, which would leak the Secret's data.
        Require(
            lambda gate: (gate.api_version, gate.kind) != ("v1", "Secret"),
            "may not read Secrets",
            "!(self.apiVersion == 'v1' && self.kind == 'Secret')",
        ),
        not_both("name", "selector"),
        either("condition", "field"),
        Require(
            _compares_once,
            "needs one of equals, notEquals and in",
            f"{_COMPARISONS} == 1 || ({_COMPARISONS} == 0 && has(self.condition))",
        ),
    )


class PrometheusGate(Data):
    url: Annotated[str, about("The server, as the controllers reach it.", formats.SERVER_URL)]
    query: Annotated[str, about("Must return at least one sample, and 1 for each.", formats.QUERY)]
    ca: Annotated[
        str | None, about("PEM certificates to trust in place of the system's.", formats.CERTIFICATES)
    ] = None


class Gate(Data):
    """A condition that must hold before a host's turn begins. A gate that cannot be read counts as closed."""

    name: Annotated[str, about("Shown while the run waits for it.", formats.NAME)]
    resource: Annotated[ResourceGate | None, about("A test that every matching object must pass.")] = None
    prometheus: Annotated[PrometheusGate | None, about("A PromQL query.")] = None
    timeout: Annotated[
        str, about("How long it may stay closed before the run is Stalled.", formats.TIMEOUT)
    ] = "30m"

    RULES = (either("resource", "prometheus"),)


class Directory(Data):
    path: Annotated[str, about("An absolute path that the host allows.", formats.ABSOLUTE_PATH)]
    mode: Annotated[str, about("Octal, in quotes. Used only if the directory is made.", formats.MODE)] = (
        "0755"
    )
    owner: Annotated[str, about("user or user:group. Used only if the directory is made.", formats.OWNER)] = (
        "root"
    )
    must_contain: Annotated[
        tuple[_RelativePath, ...], about("Files without which the host is not ready.", _SHORT_LIST)
    ] = ()


class ConfigChange(Data):
    """The fields of k0s's ClusterConfig to change. Charts merge by name."""

    spec: Annotated[
        Json | None,
        about("Fields of the ClusterConfig's spec. All others stay as they are.", configrules.SETTABLE),
    ] = None
    force: Annotated[bool, about("Change a field even if another manager declares it.")] = False
    remove: Annotated[
        tuple[_RemovablePath, ...] | None,
        about("Paths under the ClusterConfig's spec to remove, such as api.extraArgs.v.", _SHORT_LIST),
    ] = None

    RULES = (
        Require(
            lambda config: config.spec is not None or config.remove,
            "needs spec or remove",
            "has(self.spec) || (has(self.remove) && size(self.remove) > 0)",
        ),
        configrules.SAFE_REMOVALS,
    )

    @property
    def change(self) -> Json:
        """`spec` and `remove` as one change, in the form that `configpatch.merged` takes."""
        wanted = self.spec or {}
        return with_removals(wanted, map(parse_path, self.remove)) if self.remove else wanted


class RestartSpec(Data):
    after: Annotated[
        str | None, about("At this time, restart every k0s that started before it.", formats.MOMENT)
    ] = None
    certificates_expire_within: Annotated[
        str | None, about("Restart a controller whose certificates run out sooner.", formats.LIFETIME)
    ] = None

    RULES = (either_or_both("after", "certificatesExpireWithin"),)


class RebootSpec(Data):
    after: Annotated[
        str | None, about("At this time, reboot every host that booted before it.", formats.MOMENT)
    ] = None
    when_needed: Annotated[bool | None, about("Reboot a host whose operating system asks for it.")] = None

    RULES = (either_or_both("after", "whenNeeded"),)


class Follow(Data):
    minor: Annotated[str | None, about("If absent, the one that the cluster runs.", formats.MINOR)] = None
    url: Annotated[
        str | None, about("An index.yaml or a versions.json. If absent, k0s's own list.", formats.URL)
    ] = None
    soak: Annotated[
        str, about("How long after a release was first seen, or proven, it is due.", formats.PERIOD)
    ] = "72h"
    every: Annotated[str, about("How often the list is read.", formats.TIMEOUT)] = "1h"
    bundles: Annotated[bool, about("Also import the airgap bundles that an index.yaml names.")] = False
    proven_by: Annotated[
        str | None, about("Another cluster's /proven. Only releases that it lists are taken.", formats.URL)
    ] = None


class UpgradeSpec(Data):
    version: Annotated[str | None, about("The k0s to run, such as v1.34.3+k0s.0.", formats.VERSION)] = None
    binaries: Annotated[
        tuple[Binary, ...],
        about(
            "Where to download it, if not from the official release.",
            max_entries(MOST_BINARIES),
            specrules.BINARIES_LISTED_ONCE,
        ),
    ] = ()
    bundles: Annotated[
        tuple[Bundle, ...],
        about("Images to import before the first restart.", _SHORT_LIST, specrules.BUNDLES_LISTED_ONCE),
    ] = ()
    max_downloads: Annotated[
        int | None, about("How many hosts may download at once. If absent, all.", at_least(1))
    ] = None
    hosts: Annotated[
        HostSelection | None,
        about("The hosts to change. If absent, every host.", specrules.HOSTS_WITHOUT_NULLS),
    ] = None
    workers: Annotated[Workers, about("The pace for hosts that are not controllers.")] = Workers()
    probation: Annotated[
        str, about("How long each controller and the canary must stay healthy.", formats.PERIOD)
    ] = "90s"
    health_timeout: Annotated[
        str, about("How long k0s has to become healthy before it is rolled back.", formats.TIMEOUT)
    ] = "5m"
    prepare_timeout: Annotated[
        str, about("How long hosts may take to get ready before the run is Stalled.", formats.TIMEOUT)
    ] = "10m"
    drain: Annotated[Drain, about("How pods leave a Node before its restart.")] = Drain()
    windows: Annotated[
        tuple[Window, ...], about("When a host's turn may begin. If absent, at any time.", _SHORT_LIST)
    ] = ()
    gates: Annotated[
        tuple[Gate, ...], about("What must hold before each turn.", max_entries(MOST_GATES), keyed_by("name"))
    ] = ()
    on_failure: Annotated[
        Literal["Rollback", "Restore"],
        about("Restore lets a lone controller whose datastore has migrated go back to its backup."),
    ] = "Rollback"
    paused: Annotated[bool, about("Stage and check, but restart nothing.")] = False
    directories: Annotated[
        tuple[Directory, ...],
        about("Directories to keep in place on the hosts.", _SHORT_LIST, keyed_by("path")),
    ] = ()
    config: Annotated[ConfigChange | None, about("A change to k0s's configuration.")] = None
    allow_missing_images: Annotated[
        bool | None, about("If true, hosts restart even while a Node lacks an image of k0s's system pods.")
    ] = None
    allow_removed_apis: Annotated[
        str | None,
        about("Go to this minor, though a client has written to an API that it removes.", formats.MINOR),
    ] = None
    retry: Annotated[str | None, about("Any change of this text retries a halted run.", max_length(128))] = (
        None
    )
    restart: Annotated[RestartSpec | None, about("When to restart k0s.")] = None
    reboot: Annotated[RebootSpec | None, about("When to reboot hosts.")] = None
    restart_only: Annotated[
        tuple[_HostName, ...] | None,
        about("Only these hosts may restart. The others stage, check and wait.", _LONG_LIST),
    ] = None
    follow: Annotated[Follow | None, about("In place of version: stay on a minor's newest patch.")] = None
    converge: Annotated[
        bool | None, about("If true, hosts that join, return or fall behind get a run by themselves.")
    ] = None
    backup: Annotated[
        Literal["Migration", "Minor", "Always"] | None,
        about("Before which restarts a controller takes a backup. If absent, Migration."),
    ] = None

    RULES = (
        specrules.asks_for_something(
            "version", "follow", "config", "restart", "reboot", lists=("directories", "bundles")
        ),
        not_both(
            "version", "follow", "has follow, which chooses the version itself: remove it, or spec.version"
        ),
        specrules.BINARIES_HAVE_VERSION,
        specrules.STOPS_ARE_ON_THE_WAY,
    )


class Phase(StrEnum):
    PENDING = "Pending"
    PREPARING = "Preparing"
    ROLLING = "Rolling"
    PAUSED = "Paused"
    HALTED = "Halted"
    COMPLETE = "Complete"


class UnusableEntry(Data):
    """An entry of an index.yaml that is incomplete or wrong. It matters only to hosts of its architecture."""

    arch: str
    problem: str


class Release(Data):
    """A k0s release from a release list. If it lists no binaries, the official ones are used."""

    version: str
    binaries: tuple[Binary, ...] = ()
    bundles: tuple[Bundle, ...] = ()
    unusable: tuple[UnusableEntry, ...] = ()


class Candidate(Data):
    release: Release
    seen: Annotated[datetime, about("When this cluster first saw it.")]
    proven: Annotated[datetime | None, about("When the cluster in provenBy completed it.")] = None


class ProofStatus(Data):
    """What was last read from spec.follow.provenBy."""

    source: Annotated[str, about("Its address.")]
    made: Annotated[datetime | None, about("When the newest usable document was made.")] = None
    problem: Annotated[str | None, about("Why it cannot be used now.")] = None
    withheld: Annotated[str | None, about("Why the newest candidate is not proven.")] = None

    @property
    def unusable(self) -> str | None:
        """A message that says why the other cluster's list of proven releases cannot be used, or None if it can."""
        return self.problem and f"releases are withheld, since provenBy cannot be used: {self.problem}"


class Following(Data):
    """The state of spec.follow: the release that was chosen, and those that may come next."""

    source: Annotated[str, about("A hash of the fields that say what is followed.")]
    chosen: Annotated[Release | None, about("The release that stands in for spec.version.")] = None
    chosen_from: Annotated[str, about("The address of the list that named the chosen release.")] = ""
    completed: Annotated[Release | None, about("The last chosen release whose run was Complete.")] = None
    candidates: Annotated[tuple[Candidate, ...], about("The newer releases that may be chosen.")] = ()
    next: Annotated[str, about("The version that is to be chosen next.")] = ""
    due: Annotated[datetime | None, about("When its soak ends.")] = None
    checked: Annotated[datetime | None, about("When the list was last read and found usable.")] = None
    problem: Annotated[str, about("Why the list cannot be used now.")] = ""
    named: Annotated[bool, about("Whether a person named the chosen release, so that it needs no proof.")] = (
        False
    )
    proof: ProofStatus | None = None

    @property
    def is_due(self) -> bool:
        """Whether the next release has waited out its soak, the delay before a new release is installed.

        The release list, and the document of `provenBy` if there is one, must still have offered it after that
        time.
        """
        confirmed = (self.checked, self.proof.made) if self.proof else (self.checked,)
        return self.due is not None and all(each is not None and each >= self.due for each in confirmed)

    @property
    def unusable(self) -> str | None:
        """Say which source cannot be used, the list or provenBy, and why. None if both can."""
        if self.problem:
            return f"the list of releases cannot be used: {self.problem}"
        return self.proof.unusable if self.proof else None


class Failure(Data):
    """A release that has failed on a host. It is not tried again until someone asks for a retry."""

    release: Annotated[str, about("VERSION@the start of its SHA-256, or config@a hash of spec.config.")]
    run: int
    cause: str
    key: Annotated[str, about("Identifies the run: the Upgrade's name, the run's id and a hash.")] = ""

    @property
    def upgrade(self) -> str:
        return self.key.partition("/")[0]

    @property
    def version(self) -> str:
        return self.release.partition("@")[0]


class Condition(Data):
    type: str
    status: Literal["True", "False"]
    reason: str
    message: str
    observed_generation: int
    last_transition_time: datetime


class Expedited(Data):
    """The coordinator's answer to the last `agentctl upgrade` that skipped a soak or the windows."""

    id: Annotated[str, about("The id of the request.")]
    asked_by: str
    refusal: Annotated[str | None, about("Why the request was not granted.")] = None
    run: Annotated[int | None, about("The one run that the request applies to, if any.")] = None
    inputs: Annotated[
        str | None, about("The inputs of that run. An edit that changes them ends the request.")
    ] = None
    now: Annotated[bool, about("Whether that run ignores the windows.")] = False


class UpgradeStatus(Data):
    observed_generation: int = 0
    phase: Phase | None = None
    message: str = ""
    invalid: Annotated[bool, about("Whether the spec cannot be used. The message then says why.")] = False
    conditions: tuple[Condition, ...] = ()
    run: Run | None = None
    progress: Annotated[str, about("Hosts of the run that are seen done, of all, such as 3/5.")] = ""
    version: Annotated[
        str, about("The version that every host of the run is seen running. Empty while they differ.")
    ] = ""
    versions: Annotated[
        dict[str, int], about("How many hosts of the run are seen running each version.")
    ] = {}
    waits: tuple[Wait, ...] = ()
    behind: Annotated[tuple[str, ...], about("Hosts of the run that are not done.")] = ()
    skipped: Annotated[tuple[str, ...], about("Hosts that a person took out of the run.")] = ()
    drift: Annotated[
        tuple[str, ...],
        about("Hosts that the spec selects and that differ from it, but that no run is going to change."),
    ] = ()
    warnings: tuple[str, ...] = ()
    history: Annotated[tuple[Run, ...], about("Earlier runs, newest first, without their hosts.")] = ()
    failed: tuple[Failure, ...] = ()
    follow: Following | None = None
    expedited: Expedited | None = None
    absent: Annotated[tuple[str, ...], about("Dead workers that workers.maxAbsent lets the run pass.")] = ()
    decided_by: Annotated[
        dict[str, tuple[str, ...]],
        about("By name, the other Upgrades that have since decided the version of some selected hosts."),
    ] = {}
    requests: Annotated[
        str, about("A copy of the requests annotation, which `kubectl replace` would otherwise drop.")
    ] = ""


class Upgrade(Object):
    """A k0s version, directories, configuration or restart that the hosts of the cluster should have."""

    spec: Annotated[UpgradeSpec, about("What is asked for.", specrules.CHECKSUMS_GIVEN)] = UpgradeSpec()
    status: Annotated[UpgradeStatus, about("What has been seen.")] = UpgradeStatus()

    @property
    def target(self) -> str:
        """The version in the spec, or else the release that spec.follow has chosen. Empty if there is neither."""
        chosen = self.status.follow.chosen if self.spec.follow and self.status.follow else None
        return self.spec.version or (chosen.version if chosen else "")

    @property
    def observed(self) -> bool:
        """Whether the status describes the current generation of the spec."""
        return self.status.observed_generation == self.metadata.generation
