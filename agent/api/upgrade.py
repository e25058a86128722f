"""The Upgrade resource: what an operator asks for, and the status of the runs that carry it out."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

from msgspec import field

from agent.api import configrules, formats, specrules
from agent.api.configpatch import parse_path, with_removals
from agent.api.directory import Directory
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
_RemovablePath = Annotated[str, obeys(configrules.REMOVABLE_PATH)]


class Binary(Data):
    """Where to download the k0s binary for one architecture."""

    arch: Annotated[
        str,
        about(
            "The architecture: amd64, arm64 or arm. A name from `uname -m`, such as x86_64, works too.",
            formats.ARCH,
        ),
    ]
    url: Annotated[
        str,
        about("An https:// or http:// URL, or file:///path for a file that is on each host.", formats.URL),
    ]
    sha256: Annotated[
        str,
        about(
            "The binary's SHA-256 checksum, with or without `sha256:`. Required unless the URL is that of "
            "the official release.",
            formats.SHA256_OR_EMPTY,
        ),
    ] = ""
    version: Annotated[
        str | None,
        about(
            "The intermediate version that this binary is for, when an upgrade crosses several minor "
            "versions. It must not be above spec.version. If absent, the binary is for spec.version.",
            formats.VERSION,
        ),
    ] = None


class Bundle(Data):
    """An archive of container images, for the hosts of one architecture that run a kubelet."""

    arch: Annotated[
        str,
        about("The architecture of the hosts that import this archive: amd64, arm64 or arm.", formats.ARCH),
    ]
    url: Annotated[
        str,
        about("An https:// or http:// URL, or file:///path for a file that is on each host.", formats.URL),
    ]
    sha256: Annotated[
        str, about("The archive's SHA-256 checksum, with or without `sha256:`.", formats.SHA256)
    ]


class HostSelection(Data):
    """The hosts that `names` names, together with those that `selector` matches."""

    names: Annotated[
        tuple[_HostName, ...] | None,
        about(
            "Node names, hostnames, controller names, Cluster API Machine names, provider IDs or addresses, "
            "in any letter case. From 1 to 5000 entries.",
            not_empty("name a host, or leave the list out"),
            _LONG_LIST,
        ),
    ] = None
    selector: Annotated[
        Selector | None,
        about(
            "A label selector over the labels of each Host and its Node. The hosts that match are added to "
            "`names`. Each Host has the label k0s-agent.dev/role: `worker`, or `controller`, which includes "
            "a controller that is also a worker."
        ),
    ] = None

    RULES = (
        either_or_both(
            "names", "selector", "is empty: give names or a selector, or leave it out for every host"
        ),
    )


class Workers(Data):
    max_unavailable: Annotated[
        int | str | None,
        about(
            "How many workers may be down at once: a count, or a percentage. If absent, drained workers go one at "
            "a time, and undrained workers go 1, 2, 4 and so on, up to a quarter of the workers.",
            formats.BUDGET,
        ),
    ] = None
    probation: Annotated[
        str, about("How long each worker after the canary must stay healthy.", formats.PERIOD)
    ] = "0s"
    zone_order: Annotated[
        tuple[LabelValue, ...],
        about(
            "Values of the label topology.kubernetes.io/zone to upgrade first, in this order. Other zones "
            "follow, sorted by name. At most 64.",
            _SHORT_LIST,
            DISTINCT,
        ),
    ] = ()
    max_absent: Annotated[
        int | None,
        about(
            "How many workers whose Node is not Ready a run may go on without. They count against "
            "maxUnavailable. If absent, the run waits for every worker.",
            at_least(0),
        ),
    ] = None

    def budget(self, workers: int) -> int:
        """Return how many of `workers` may be down at once for any cause. Only undrained turns may exceed the 1."""
        if self.max_unavailable is None:
            return 1
        if isinstance(self.max_unavailable, int):
            return self.max_unavailable
        return max(1, workers * int(self.max_unavailable.rstrip("%")) // 100)


class Drain(Data):
    enabled: Annotated[
        bool | None,
        about(
            "If true, every Node is drained before its restart, and if false, none is. If absent, a Node is drained "
            "only for a reboot, a new minor of Kubernetes or containerd, a changed kubelet config, or a kubelet older "
            "than 1.35, and if it is the first of its run or a restart in that run has disturbed containers."
        ),
    ] = None
    timeout: Annotated[str, about("How long a drain may take before the run halts.", formats.TIMEOUT)] = "10m"
    # Off by default: containers outlive a restart of k0s, and nothing would recreate an evicted pod with no owner.
    force: Annotated[
        bool,
        about(
            "Also evict pods that have no owner, which nothing recreates, and pods that run to completion, "
            "such as a Job's."
        ),
    ] = False
    only_node: Annotated[bool, about("Drain the Node even if it is the only one in the cluster.")] = False
    grace_period: Annotated[
        str | None,
        about(
            "How long each pod has to terminate, rounded up to seconds. If absent, the pod's own grace "
            "period applies.",
            formats.TIMEOUT,
        ),
    ] = None
    pod_selector: Annotated[
        Selector | None,
        about(
            "A label selector. Only pods that match are evicted, and the others stay. A reboot still waits "
            "for pods that run to completion, whether they match or not. If absent, all pods match."
        ),
    ] = None
    delete_empty_dir_data: Annotated[
        bool | None,
        about(
            "What to do with pods that have an emptyDir volume. If absent, a pod that holds the only copy of "
            "its data stays on its Node, and the others are evicted. If true, all are evicted. If false, "
            "nothing is evicted from a Node while a pod that would have to leave has an emptyDir."
        ),
    ] = None
    disable_eviction: Annotated[
        bool, about("Delete pods in place of evicting them. This ignores their PodDisruptionBudgets.")
    ] = False
    skip_wait_for_delete_timeout: Annotated[
        str | None,
        about(
            "Stop waiting for a pod that is still terminating this long after its grace period ended. If "
            "absent, the drain waits for the pod until drain.timeout.",
            formats.TIMEOUT,
        ),
    ] = None
    wait_for_volumes: Annotated[
        bool,
        about(
            "Before the restart, wait until the volumes of the evicted pods are detached from the Node. The "
            "wait counts towards drain.timeout."
        ),
    ] = True
    wait_for: Annotated[
        Selector | None,
        about(
            "A label selector for pods that must finish by themselves, as a Job's pods do. They stay through "
            "a restart of k0s, and a reboot waits for them to finish."
        ),
    ] = None
    wait_timeout: Annotated[
        str,
        about(
            "How long a cordoned Node waits for pods that must finish by themselves. After that the Node is "
            "uncordoned, other hosts go on, and this host is tried again later.",
            formats.TIMEOUT,
        ),
    ] = "1h"

    @property
    def allowed(self) -> bool:
        """Whether a turn may evict pods at all."""
        return self.enabled is not False


class Window(Data):
    """A maintenance window: a time of the week at which a host's turn may begin."""

    start: Annotated[str, about('The time of day at which the window opens, such as "22:00".', formats.START)]
    end: Annotated[
        str,
        about(
            'The time of day at which the window closes, up to "24:00". An end before the start is on the '
            "next day.",
            formats.END,
        ),
    ]
    days: Annotated[
        tuple[_Day, ...] | None,
        about(
            "The days on which the window opens: Mon to Sun or their full names, and ranges such as Mon-Fri "
            "or Fri-Mon. If absent, every day.",
            not_empty("name a day, or leave the list out for every day"),
            max_entries(len(formats.DAYS)),
            formats.SINGLE_DAYS,
        ),
    ] = None
    time_zone: Annotated[
        str,
        about(
            "An IANA time zone, such as Europe/Berlin. The window follows the clock there, so when daylight "
            "saving time changes, it loses a skipped hour and is open twice in a repeated one.",
            formats.TIME_ZONE,
        ),
    ] = "UTC"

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
    api_version: Annotated[
        str, about("The API version of the objects, such as v1 or longhorn.io/v1beta2.", formats.API_VERSION)
    ]
    kind: Annotated[
        str,
        about(
            "The kind of the objects. Secret is not allowed. If the cluster has no such kind, the gate is "
            "closed.",
            formats.KIND,
        ),
    ]
    namespace: Annotated[
        str | None,
        about("Test only the objects in this namespace. If absent, those in every namespace.", formats.NAME),
    ] = None
    name: Annotated[
        str | None,
        about(
            "Test only the object of this name. Not allowed together with `selector`.", formats.OBJECT_NAME
        ),
    ] = None
    selector: Annotated[Selector | None, about("Test only the objects that match this label selector.")] = (
        None
    )
    condition: Annotated[
        str | None,
        about(
            'The type of a condition, such as Ready. Its status must be "True", unless `equals`, `notEquals` '
            "or `in` says otherwise. A condition with an outdated observedGeneration does not pass. Set "
            "either this or `field`.",
            formats.CONDITION,
        ),
    ] = None
    path: Annotated[
        str | None,
        about(
            "The path of the field to compare, such as status.phase, status.disks[0].state or "
            "metadata.labels.example\\.com/ok. It needs one of `equals`, `notEquals` and `in`. Messages quote "
            "the value only if the field is under `status`.",
            formats.FIELD,
        ),
    ] = field(default=None, name="field")
    equals: Annotated[
        str | None,
        about(
            'The value that the field or condition must have, as text, such as "3" or "true". The value "" '
            "also matches an absent field.",
            formats.VALUE,
        ),
    ] = None
    not_equals: Annotated[
        str | None,
        about(
            "A value that the field or condition must not have. An absent field does not pass, so a misspelt "
            "path cannot open the gate.",
            formats.VALUE,
        ),
    ] = None
    one_of: Annotated[
        tuple[_Value, ...] | None,
        about(
            "The values that the field or condition may have. From 1 to 64 entries.",
            not_empty("the gate could never open"),
            _SHORT_LIST,
        ),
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
    url: Annotated[
        str,
        about(
            "The server's base URL. The controllers connect to it with no proxy, and follow no redirect. A "
            "`user:password@` in the URL is sent as basic authentication, and anyone who may read the "
            "Upgrade can see it.",
            formats.SERVER_URL,
        ),
    ]
    query: Annotated[
        str,
        about(
            "A PromQL query. The gate is open if the query returns at least one sample, and every sample is "
            "1. So compare with `bool`, as in `max(ceph_health_status) == bool 0`. The answer may take up to "
            "10 seconds and 1 MiB.",
            formats.QUERY,
        ),
    ]
    ca: Annotated[
        str | None,
        about(
            "The PEM certificates to trust. If absent, the system's certificates are trusted.",
            formats.CERTIFICATES,
        ),
    ] = None


class Gate(Data):
    """A condition that must hold before a host's turn begins. A gate that cannot be read counts as closed."""

    name: Annotated[str, about("The gate's name, which is shown while the run waits for it.", formats.NAME)]
    resource: Annotated[
        ResourceGate | None,
        about(
            "A test of Kubernetes objects. Every object that matches must pass. Set either this or "
            "`prometheus`."
        ),
    ] = None
    prometheus: Annotated[
        PrometheusGate | None, about("A test by a Prometheus query. Set either this or `resource`.")
    ] = None
    timeout: Annotated[
        str,
        about(
            "How long the gate may stay closed before the Upgrade is Stalled. The run still goes on once the "
            "gate opens.",
            formats.TIMEOUT,
        ),
    ] = "30m"

    RULES = (either("resource", "prometheus"),)


class ConfigChange(Data):
    """The fields of k0s's ClusterConfig to change. Charts merge by name."""

    spec: Annotated[
        Json | None,
        about(
            "The fields to set in the spec of k0s's ClusterConfig. Other fields stay as they are. Helm "
            "charts, Helm repositories and worker profiles are merged by name, and other lists are replaced. "
            "Nulls, network.podCIDR and network.provider are not allowed.",
            configrules.SETTABLE,
        ),
    ] = None
    force: Annotated[
        bool,
        about("Change or remove a field even if another field manager, such as a GitOps tool, declares it."),
    ] = False
    remove: Annotated[
        tuple[_RemovablePath, ...] | None,
        about(
            "Paths to remove from the spec of the ClusterConfig, such as api.extraArgs.audit-log-path. "
            "Charts, repositories and worker profiles are addressed by name, as in "
            "extensions.helm.charts.demo. Write `\\.` for a dot that is part of a key. At most 64.",
            _SHORT_LIST,
        ),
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
        str | None,
        about(
            "A time with its zone, such as 2027-01-10T00:00:00Z or 2027-01-10 02:00:00+0100. When it has "
            "come, k0s restarts on each selected host where it started before that time.",
            formats.MOMENT,
        ),
    ] = None
    certificates_expire_within: Annotated[
        str | None,
        about(
            "Restart k0s on a controller, which renews its certificates, whenever they would expire within "
            "this time. At most 87600h.",
            formats.LIFETIME,
        ),
    ] = None

    RULES = (either_or_both("after", "certificatesExpireWithin"),)


class RebootSpec(Data):
    after: Annotated[
        str | None,
        about(
            "A time with its zone, written as for restart.after. When it has come, each selected host that "
            "booted before that time reboots.",
            formats.MOMENT,
        ),
    ] = None
    when_needed: Annotated[
        bool | None, about("If true, a host reboots whenever its operating system asks for a reboot.")
    ] = None

    RULES = (either_or_both("after", "whenNeeded"),)


class Follow(Data):
    minor: Annotated[
        str | None,
        about(
            'The minor version to follow, such as "1.36". If absent, the one that the cluster runs.',
            formats.MINOR,
        ),
    ] = None
    url: Annotated[
        str | None,
        about(
            "The URL of the release list: an index.yaml or a versions.json, of at most 1 MiB. If absent, "
            "k0s's own list is used.",
            formats.URL,
        ),
    ] = None
    soak: Annotated[
        str,
        about(
            "How long to wait before installing a new release. The time counts from when this cluster first "
            "saw the release, or with `provenBy`, from when the other cluster finished installing it. It may "
            "be zero. A change starts no run.",
            formats.PERIOD,
        ),
    ] = "72h"
    every: Annotated[
        str,
        about(
            "How often to read the release list and `provenBy`. While a run has not yet restarted a host, "
            "they are read every minute. A change starts no run.",
            formats.TIMEOUT,
        ),
    ] = "1h"
    bundles: Annotated[
        bool, about("Also import each airgapBundle that the index.yaml lists with an airgapSha256.")
    ] = False
    proven_by: Annotated[
        str | None,
        about(
            "The URL of /proven on another cluster's controller, or of a copy of it. Only releases that the "
            "other cluster has installed with success are taken. A change starts no run.",
            formats.URL,
        ),
    ] = None


class UpgradeSpec(Data):
    version: Annotated[
        str | None,
        about(
            "The full k0s version to run, such as v1.34.3+k0s.0. The `v` is optional. A vendor's build, such "
            "as v1.29.9+k0s.0-ec.0, needs `binaries`, also for any intermediate versions. Not allowed "
            "together with `follow`.",
            formats.VERSION,
        ),
    ] = None
    binaries: Annotated[
        tuple[Binary, ...],
        about(
            "Where to download k0s. If absent, hosts download the official release. If set, it must list the "
            "architecture of every selected host, once for each version. At most 48 entries.",
            max_entries(MOST_BINARIES),
            specrules.BINARIES_LISTED_ONCE,
        ),
    ] = ()
    bundles: Annotated[
        tuple[Bundle, ...],
        about(
            "Archives of container images that the hosts import before the first restart. An architecture "
            "may have several. Hosts that run no kubelet import none. At most 64.",
            _SHORT_LIST,
            specrules.BUNDLES_LISTED_ONCE,
        ),
    ] = ()
    max_downloads: Annotated[
        int | None,
        about(
            "How many hosts may download binaries and bundles at once. If absent, there is no limit.",
            at_least(1),
        ),
    ] = None
    hosts: Annotated[
        HostSelection | None,
        about(
            "The hosts to change, by `names`, by `selector` or by both. If absent, every host. An empty "
            "`hosts` is refused.",
            specrules.HOSTS_WITHOUT_NULLS,
        ),
    ] = None
    workers: Annotated[
        Workers,
        about("How fast the run goes through the workers. Controllers always go one at a time."),
    ] = Workers()
    probation: Annotated[
        str | None,
        about(
            "How long each controller and the first worker must stay healthy after the restart. If absent, 90s, "
            "and 20s for a controller whose binary another controller has already run.",
            formats.PERIOD,
        ),
    ] = None
    health_timeout: Annotated[
        str,
        about(
            "How long a restarted k0s has to become healthy before its host rolls back. It is also how long "
            "k0s's system pods may make no progress.",
            formats.TIMEOUT,
        ),
    ] = "5m"
    prepare_timeout: Annotated[
        str,
        about(
            "How long the hosts may take to download and check the release before the Upgrade is Stalled. "
            "The run still goes on once they are ready.",
            formats.TIMEOUT,
        ),
    ] = "10m"
    drain: Annotated[Drain, about("How pods leave a Node before its restart.")] = Drain()
    windows: Annotated[
        tuple[Window, ...],
        about(
            "Maintenance windows. A host's turn begins only while a window is open, and may end after it has "
            "closed. If absent, a turn may begin at any time. At most 64.",
            _SHORT_LIST,
        ),
    ] = ()
    gates: Annotated[
        tuple[Gate, ...],
        about(
            "Conditions that must all hold before each host's turn begins. They are read again after every "
            "turn. A gate that cannot be read counts as closed. At most 16.",
            max_entries(MOST_GATES),
            keyed_by("name"),
        ),
    ] = ()
    on_failure: Annotated[
        Literal["Rollback", "Restore"],
        about(
            "What a host does when the new k0s fails. With Rollback, it goes back to the old k0s if that is "
            "safe. With Restore, a cluster's only controller also goes back after its datastore has "
            "migrated, by restoring the backup from before the restart. Writes made since that backup are "
            "lost."
        ),
    ] = "Rollback"
    paused: Annotated[
        bool,
        about(
            "If true, hosts download and check the release, but none restarts. A rollback still goes ahead."
        ),
    ] = False
    directories: Annotated[
        tuple[Directory, ...],
        about(
            "Directories to keep in place on the selected hosts, including hosts that join later. This "
            "restarts nothing. A Node that has them all gets the label prepared.k0s-agent.dev/NAME=true, "
            "where NAME is the Upgrade's name. At most 64.",
            _SHORT_LIST,
            keyed_by("path"),
        ),
    ] = ()
    config: Annotated[
        ConfigChange | None, about("A change to k0s's configuration. It needs `spec`, `remove` or both.")
    ] = None
    allow_missing_images: Annotated[
        bool | None,
        about(
            "If true, hosts restart even while a Node lacks an image of k0s's system pods. The images are "
            "still pulled, and a warning names each missing one."
        ),
    ] = None
    allow_removed_apis: Annotated[
        str | None,
        about(
            'A minor version, such as "1.32". The run goes to that version even though a client has written '
            "to a Kubernetes API that the version removes.",
            formats.MINOR,
        ),
    ] = None
    retry: Annotated[
        str | None,
        about(
            'Any text of up to 128 characters, such as "2". Changing or removing it retries a run that has '
            "ended. A change during a run does nothing.",
            max_length(128),
        ),
    ] = None
    restart: Annotated[
        RestartSpec | None,
        about(
            "When to restart k0s, even if nothing else has changed. It needs `after`, "
            "`certificatesExpireWithin` or both."
        ),
    ] = None
    reboot: Annotated[
        RebootSpec | None, about("When to reboot the hosts. It needs `after`, `whenNeeded` or both.")
    ] = None
    restart_only: Annotated[
        tuple[_HostName, ...] | None,
        about(
            "The only hosts that may restart, named as in hosts.names. The others download, check and wait, "
            "and the run is Paused once one of them is next. Workers never go before a controller. A change "
            "starts no run, and a rollback ignores this list. If absent, every selected host may restart.",
            _LONG_LIST,
        ),
    ] = None
    follow: Annotated[
        Follow | None,
        about(
            "Keep the cluster on the newest patch release of one minor version. Use this in place of "
            "`version`."
        ),
    ] = None
    converge: Annotated[
        bool | None,
        about("If true, a run starts by itself for hosts that join, come back or fall behind the spec."),
    ] = None
    backup: Annotated[
        Literal["Migration", "Minor", "Always"] | None,
        about(
            "When a controller runs `k0s backup` before its restart. Migration: only if etcd will migrate "
            "its data. Minor: also before a new minor version. Always: before every restart. A rollback "
            "takes no backup. If absent, Migration."
        ),
    ] = None

    RULES = (
        specrules.asks_for_something(
            "version", "follow", "config", "restart", "reboot", lists=("directories", "bundles")
        ),
        not_both(
            "version",
            "follow",
            "has both version and follow, which chooses the version itself: remove one of them",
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
    seen: Annotated[datetime, about("When this cluster first saw the release.")]
    proven: Annotated[
        datetime | None, about("When the cluster in provenBy finished installing the release.")
    ] = None


class ProofStatus(Data):
    """What was last read from spec.follow.provenBy."""

    source: Annotated[str, about("The URL that was read.")]
    made: Annotated[
        datetime | None, about("When the other cluster made its list, as of the last usable reading.")
    ] = None
    problem: Annotated[str | None, about("Why the other cluster's list cannot be used now.")] = None
    withheld: Annotated[str | None, about("Why the newest candidate does not count as proven.")] = None

    @property
    def unusable(self) -> str | None:
        """A message that says why the other cluster's list of proven releases cannot be used, or None if it can."""
        return self.problem and f"releases are withheld, since provenBy cannot be used: {self.problem}"


class Following(Data):
    """The state of spec.follow: the release that was chosen, and those that may come next."""

    source: Annotated[str, about("A hash of the fields that say what is followed.")]
    chosen: Annotated[
        Release | None, about("The release that the cluster is to run, in place of spec.version.")
    ] = None
    chosen_from: Annotated[str, about("The URL of the list that named the chosen release.")] = ""
    completed: Annotated[Release | None, about("The last chosen release whose run was Complete.")] = None
    candidates: Annotated[tuple[Candidate, ...], about("The newer releases that may be chosen.")] = ()
    next: Annotated[str, about("The version that is to be chosen next.")] = ""
    due: Annotated[datetime | None, about("When the soak of the next version ends.")] = None
    checked: Annotated[datetime | None, about("When the release list was last read and found usable.")] = None
    problem: Annotated[str, about("Why the release list cannot be used now.")] = ""
    named: Annotated[
        bool,
        about(
            "Whether a person asked for the chosen release with `agentctl upgrade`, so that provenBy need "
            "not list it."
        ),
    ] = False
    proof: Annotated[ProofStatus | None, about("What was last read from spec.follow.provenBy.")] = None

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

    release: Annotated[
        str,
        about(
            "What failed: VERSION@CHECKSUM with the start of the binary's SHA-256, or config@HASH for a "
            "change of spec.config."
        ),
    ]
    run: Annotated[int, about("The number of the run in which the release failed.")]
    cause: Annotated[str, about("Why the release failed.")]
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
    asked_by: Annotated[str, about("Who made the request.")]
    refusal: Annotated[str | None, about("Why the request was not granted.")] = None
    run: Annotated[int | None, about("The one run that the request applies to, if any.")] = None
    inputs: Annotated[
        str | None, about("That run's hash of the spec. An edit that changes the hash ends the request.")
    ] = None
    now: Annotated[bool, about("Whether that run ignores the windows.")] = False


class UpgradeStatus(Data):
    observed_generation: Annotated[
        int,
        about(
            "The generation of the spec that this status describes. It is -1 until a coordinator has seen "
            "the Upgrade."
        ),
    ] = 0
    phase: Annotated[
        Phase | None,
        about(
            "Pending, Preparing, Rolling, Paused, Halted or Complete. A Pending Upgrade waits for another "
            "run, a window, an `after` time, or a first release to follow. Complete says how the last run "
            "ended, and the condition Ready says whether the hosts still match the spec."
        ),
    ] = None
    message: Annotated[str, about("Why the Upgrade is in that phase.")] = ""
    invalid: Annotated[
        bool, about("True if the spec cannot be used. The phase is then Halted, and the message says why.")
    ] = False
    conditions: Annotated[
        tuple[Condition, ...],
        about(
            "Complete and Failed are for `kubectl wait`. Ready, Reconciling and Stalled are for Flux and "
            "Argo CD. Ready and Complete are true only while every host of the run matches the spec, apart "
            "from skipped and absent hosts. If one does not after a run has completed, the reason is Drift, "
            "Unknown, Due (a reboot or a renewal of certificates is still to come) or Superseded."
        ),
    ] = ()
    run: Annotated[Run | None, about("The current run, or the last one if none is under way.")] = None
    progress: Annotated[str, about("How many of the run's hosts are done, such as 3/5.")] = ""
    undrained: Annotated[int, about("How many of the workers that are not done should need no drain.")] = 0
    target: Annotated[str | None, about("`spec.version`, or the release that `spec.follow` has chosen.")] = (
        None
    )
    version: Annotated[
        str, about("The version that every host of the run is seen running. Empty while they differ.")
    ] = ""
    versions: Annotated[
        dict[str, int], about("How many hosts of the run are seen running each version.")
    ] = {}
    waits: Annotated[
        tuple[Wait, ...],
        about("What the run is waiting for. Each entry has a code, a reason, a remedy and a deadline."),
    ] = ()
    behind: Annotated[tuple[str, ...], about("The hosts of the run that are not done yet.")] = ()
    skipped: Annotated[tuple[str, ...], about("Hosts that a person took out of the run.")] = ()
    drift: Annotated[
        tuple[str, ...],
        about("Hosts that the spec selects and that differ from it, but that no run is going to change."),
    ] = ()
    warnings: Annotated[tuple[str, ...], about("Things that deserve a look, but do not stop the run.")] = ()
    history: Annotated[tuple[Run, ...], about("Earlier runs, newest first, without their hosts.")] = ()
    failed: Annotated[
        tuple[Failure, ...],
        about(
            "The last 32 releases that failed and have not been retried: this Upgrade's own, and those of "
            "other Upgrades that this one asks for too."
        ),
    ] = ()
    follow: Annotated[
        Following | None,
        about("The state of spec.follow: the release that was chosen, and those that may come next."),
    ] = None
    expedited: Annotated[
        Expedited | None,
        about(
            "The answer to the last `agentctl upgrade` that skipped a soak or the windows: who asked, and "
            "the run or the refusal."
        ),
    ] = None
    absent: Annotated[
        tuple[str, ...],
        about("The workers that are down, and that the run goes on without because of workers.maxAbsent."),
    ] = ()
    decided_by: Annotated[
        dict[str, tuple[str, ...]],
        about(
            "Selected hosts whose version another Upgrade has set since, listed under that Upgrade's name. "
            "This Upgrade does not change their version."
        ),
    ] = {}
    requests: Annotated[
        str,
        about(
            "A copy of the annotation that holds skips, aborts and rollbacks, so that they survive `kubectl "
            "replace`."
        ),
    ] = ""


class Upgrade(Object):
    """The k0s version, configuration, directories, restarts and reboots that you want for the hosts of the
    cluster. The agent carries them out in a run, in which each host has a turn: it is drained if need be,
    restarted and verified. The name may have at most 63 characters.
    """

    spec: Annotated[
        UpgradeSpec,
        about(
            "What you ask for. It needs at least one of version, follow, bundles, directories, config, "
            "restart and reboot. A change to one of those, to binaries or to hosts starts a new run. A "
            "change to any other field applies to the run under way. A duration has a unit, as in 90s, "
            "1h30m, 7d or 1d12h, and is at most 720h unless its field says otherwise. Only a probation or a "
            "soak may be zero.",
            specrules.CHECKSUMS_GIVEN,
        ),
    ] = UpgradeSpec()
    status: Annotated[
        UpgradeStatus,
        about("What the coordinator has observed. The coordinator is the one agent that directs the runs."),
    ] = UpgradeStatus()

    @property
    def target(self) -> str:
        """The version in the spec, or else the release that spec.follow has chosen. Empty if there is neither."""
        chosen = self.status.follow.chosen if self.spec.follow and self.status.follow else None
        return self.spec.version or (chosen.version if chosen else "")

    @property
    def observed(self) -> bool:
        """Whether the status describes the current generation of the spec."""
        return self.status.observed_generation == self.metadata.generation
