"""The metrics of the whole cluster, which only the coordinator exports."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from prometheus_client.core import Metric

from agent.api.errors import AgentError
from agent.api.host import State
from agent.api.upgrade import Phase, Upgrade
from agent.rollout.cluster.snapshot import Cluster
from agent.runtime.metrics.families import gauge, version_sample, wait_code

# The most hosts (for each reason) and Freezes that a metric names, so that the number of series stays bounded
# however large or broken the cluster is.
MOST_NAMED_HOSTS = 50
MOST_NAMED_FREEZES = 50


def cluster_metrics(snapshot: Cluster) -> Iterator[Metric]:
    for group in (_upgrades, _upgrade_hosts, _outcomes, _freezes, _cluster, _hosts_needing_attention):
        yield from group(snapshot)


def _holds(upgrade: Upgrade, condition: str) -> bool:
    return any((each.type, each.status) == (condition, "True") for each in upgrade.status.conditions)


def _halt_code(upgrade: Upgrade) -> str:
    """Return a short label value that says why a Halted Upgrade has halted."""
    run = upgrade.status.run
    # An invalid spec halts the Upgrade without starting a run, so `status.run` may still describe an earlier run.
    if run is None or upgrade.status.invalid:
        return "InvalidSpec"
    return run.reason if re.fullmatch("[A-Za-z]{1,32}", run.reason) else "Other"


def _upgrades(snapshot: Cluster) -> Iterator[Metric]:
    """Yield the metrics of each Upgrade's phase and of what it waits for.

    The `host` label is empty for a wait that names no existing Host.
    """
    phases: dict[tuple[str, ...], float] = {}
    stalled: dict[str, float] = {}
    overdue: dict[tuple[str, ...], float] = {}
    waits = Counter[tuple[str, ...]]()
    for name, upgrade in snapshot.upgrades.items():
        status = upgrade.status
        phases |= {(name, phase): phase is status.phase for phase in Phase}
        stalled[name] = _holds(upgrade, "Stalled")
        for wait in status.waits:
            waits[name, wait_code(wait)] += 1
            if wait.overdue(snapshot.now):
                overdue[name, wait.host if wait.host in snapshot.hosts else "", wait_code(wait)] = 1
    by_host = ["upgrade", "host", "reason"]
    yield gauge(
        "upgrade_phase", "1 for each Upgrade's phase, and 0 for the others.", phases, "upgrade", "phase"
    )
    yield gauge("upgrade_stalled", "1 if the Upgrade is halted, or has an overdue wait.", stalled, "upgrade")
    yield gauge(
        "upgrade_waits",
        "How many of the waits in an Upgrade's status have each code.",
        waits,
        "upgrade",
        "reason",
    )
    yield gauge(
        "upgrade_wait_overdue",
        "1 for a wait that is past its deadline. A wait of the whole run has no host.",
        overdue,
        *by_host,
    )


def _upgrade_hosts(snapshot: Cluster) -> Iterator[Metric]:
    """Yield how many of each Upgrade's hosts are done, and which hosts no run is bringing to the spec."""
    progress: dict[tuple[str, ...], float] = {}
    behind: dict[tuple[str, ...], float] = {}
    for name, upgrade in snapshot.upgrades.items():
        status = upgrade.status
        done = re.match(r"[0-9]{1,9}", status.progress)
        progress[name, "done"] = int(done[0]) if done else 0
        groups = {"behind": status.behind, "skipped": status.skipped, "drift": status.drift}
        groups |= {"absent": status.absent} if upgrade.spec.workers.max_absent else {}
        for group, hosts in groups.items():
            progress[name, group] = len(hosts)
            # While a run makes progress, hosts that still wait for their turn do not count as left behind.
            if group != "behind" or _holds(upgrade, "Stalled"):
                # The status of a finished run still lists hosts that have since left the cluster.
                present = [host for host in hosts if host in snapshot.hosts]
                behind |= {(name, host, group): 1 for host in present[:MOST_NAMED_HOSTS]}
    yield gauge(
        "upgrade_hosts",
        "How many hosts are `done`, `behind`, `skipped`, in `drift` or `absent`.",
        progress,
        "upgrade",
        "progress",
    )
    yield gauge(
        "host_left_behind",
        "1 for a host that is `behind` in a stalled or halted run, `skipped`, `absent` or in `drift`.",
        behind,
        "upgrade",
        "host",
        "reason",
    )


def _outcomes(snapshot: Cluster) -> Iterator[Metric]:
    """Yield each Upgrade's target version, whether it is Ready or Halted, and the state of its `spec.follow`."""
    upgrades = snapshot.upgrades
    versions = {name: next(iter(version_sample(each.target)), "") for name, each in upgrades.items()}
    ready = {name: each.observed and _holds(each, "Ready") for name, each in upgrades.items()}
    halted = {
        (name, versions[name], _halt_code(each)): 1
        for name, each in upgrades.items()
        if each.status.phase is Phase.HALTED
    }
    asked = dict.fromkeys(versions.items(), 1)
    yield gauge("upgrade_info", "The k0s version that each Upgrade asks for.", asked, "upgrade", "version")
    yield gauge("upgrade_ready", "1 while the Upgrade's Ready condition holds.", ready, "upgrade")
    yield gauge(
        "upgrade_halted",
        "1 for a halted Upgrade, with the code of the cause.",
        halted,
        "upgrade",
        "version",
        "reason",
    )
    following = {name: found for name, each in upgrades.items() if (found := each.status.follow)}
    due = {(name, each.next): each.due.timestamp() for name, each in following.items() if each.due}
    usable = {name: not each.unusable for name, each in following.items()}
    yield gauge(
        "upgrade_next_due_timestamp_seconds",
        "When the soak of the next followed release ends.",
        due,
        "upgrade",
        "version",
    )
    yield gauge(
        "upgrade_source_usable",
        "1 if the Upgrade's list of releases and its provenBy can be used.",
        usable,
        "upgrade",
    )


def _freezes(snapshot: Cluster) -> Iterator[Metric]:
    """Yield the Freeze metrics.

    Free text is safe in these labels: its length is limited, and only someone who may write Freezes chooses
    it.
    """
    current = [each for _, each in sorted(snapshot.freezes.items()) if not each.spec.has_ended(snapshot.now)]
    active = [each for each in current if each.spec.in_force(snapshot.now)]
    named = sorted(current, key=lambda each: not each.spec.in_force(snapshot.now))[:MOST_NAMED_FREEZES]
    info = {
        (each.name, each.author, each.spec.reason, ",".join(each.spec.upgrades or ())): each in active
        for each in named
    }
    ends = {each.name: each.spec.until.timestamp() for each in named if each.spec.until}
    frozen = {name: any(each.spec.covers(name) for each in active) for name in snapshot.upgrades}
    labels = ("freeze", "author", "reason", "upgrades")
    yield gauge("freezes", "How many Freezes are in force.", len(active))
    yield gauge(
        "freeze_in_force",
        "1 for a Freeze in force, and 0 for one to come. `upgrades` is empty if it holds all Upgrades.",
        info,
        *labels,
    )
    yield gauge(
        "freeze_until_timestamp_seconds", "When a Freeze ends. Absent if it has no end time.", ends, "freeze"
    )
    yield gauge(
        "upgrade_frozen",
        "1 while a Freeze holds the Upgrade, whether or not it has a run.",
        frozen,
        "upgrade",
    )


def _cluster(snapshot: Cluster) -> Iterator[Metric]:
    statuses = {name: host.status for name, host in sorted(snapshot.hosts.items())}
    counts = Counter(status.state for status in statuses.values())
    yield gauge("hosts", "How many hosts are in each state.", {each: counts[each] for each in State}, "state")
    asking = [name for name, each in statuses.items() if each.upkeep and each.upkeep.reboot_needed]
    yield gauge("hosts_needing_reboot", "How many hosts ask for a reboot.", len(asking))
    yield gauge(
        "host_needs_reboot",
        "1 for a host that asks for a reboot.",
        dict.fromkeys(asking[:MOST_NAMED_HOSTS], 1),
        "host",
    )
    # An unreadable slots annotation on the Lease must not fail the whole scrape. The coordinator logs the cause.
    with suppress(AgentError):
        yield gauge("slots", "How many hosts are having their turn.", len(snapshot.ledger.slots))


def _hosts_needing_attention(snapshot: Cluster) -> Iterator[Metric]:
    statuses = {name: host.status for name, host in sorted(snapshot.hosts.items())}
    # The coordinator reports these hosts because Prometheus may not scrape them: a host may have no agent,
    # and service discovery drops a controller that is down.
    by_state = {
        State.NO_AGENT: [name for name, each in statuses.items() if each.state is State.NO_AGENT],
        State.UNKNOWN: [name for name, each in statuses.items() if each.state is State.UNKNOWN],
        # Use the last reported phase, since a stranded host is still stranded when its agent goes silent.
        State.STRANDED: [name for name, each in statuses.items() if each.phase is State.STRANDED],
    }
    named = {(name, state): 1 for state, names in by_state.items() for name in names[:MOST_NAMED_HOSTS]}
    yield gauge(
        "host_needs_attention", "1 for a host that is Unknown, NoAgent or Stranded.", named, "host", "state"
    )
    at_rest = (State.IDLE, State.STAGING, State.BLOCKED, State.PREPARED, State.ROLLED_BACK)
    ill = [name for name, each in statuses.items() if each.state in at_rest and not each.healthy]
    text = "1 for a host whose k0s is not healthy outside a restart."
    yield gauge("host_unhealthy", text, dict.fromkeys(ill[:MOST_NAMED_HOSTS], 1), "host")
