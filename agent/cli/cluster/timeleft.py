"""Estimates the remaining time of a run in progress."""

from collections.abc import Sequence
from datetime import datetime
from math import ceil

from agent.api.host import Host, State
from agent.api.run import Run
from agent.api.units import seconds, spoken
from agent.api.upgrade import Phase, Upgrade, UpgradeSpec
from agent.api.validation import checked
from agent.api.waits import Code


def time_left(upgrade: Upgrade, hosts: Sequence[Host], current: datetime) -> str:
    """Describe the run's remaining time, or return "" if there is no estimate.

    The estimate uses the pace of the hosts that have finished. If that pace is unknown or unreliable, the sum
    of the remaining probations is given as a minimum.
    """
    status, run = upgrade.status, upgrade.status.run
    if not (run and run.ready and run.restarts) or run.rollback or status.phase is not Phase.ROLLING:
        return ""
    # An unfinished run has a message only if it is halting.
    if run.message or not status.behind:
        return ""
    spec = checked(upgrade.spec)
    selected, names = set(run.hosts) - {*status.skipped, *status.absent}, set(status.behind)
    ours = [host for host in hosts if host.name in selected]
    behind = [host for host in ours if host.name in names]
    ended = {host.name: at for host in ours if host.name not in names and (at := _turn_ended(host, run))}
    done = [host for host in ours if host.name in ended]
    budget = spec.workers.budget(sum(not host.spec.controller for host in ours))
    past = _probations(spec, done, budget, canary=True)
    coming = _probations(spec, behind, budget, canary=all(host.spec.controller for host in done))
    serving = [rest for host in behind if (rest := probation_left(host, current)) is not None]
    if serving:
        coming[0] = max(serving)
    if past and _pace_holds(upgrade, run):
        last = max(ended.values())
        # The average time that a host's turn takes apart from probation: the drain, the restart and the checks.
        work = max((last - run.ready).total_seconds() - sum(past), 0) / len(past)
        this_turn = 0 if serving else max(work - (current - last).total_seconds(), 0)
        if (left := sum(coming) + this_turn + work * (len(coming) - 1)) >= 1:
            return f"about {spoken(left)} left"
    return f"at least {spoken(sum(coming))} left" if sum(coming) >= 1 else ""


def probation_left(host: Host, current: datetime) -> float | None:
    """Return the host's remaining seconds of probation, or None unless it is healthy and on probation."""
    wait = host.status.wait
    if host.status.phase is State.PROBATION and wait and wait.code == Code.PROBATION and wait.deadline:
        return max(wait.deadline.timestamp() - current.timestamp(), 0)
    return None


def _turn_ended(host: Host, run: Run) -> datetime | None:
    order = host.spec.order
    return order.at if order.closed and order.at and run.ready and order.at >= run.ready else None


def _probations(spec: UpgradeSpec, hosts: Sequence[Host], budget: int, canary: bool) -> list[float]:
    """Return the probation of each turn in seconds, in order. Workers that go down together count as one turn."""
    trial, later = seconds(spec.probation), seconds(spec.workers.probation)
    workers = sum(not host.spec.controller for host in hosts)
    first = [max(trial, later)] if canary and workers else []
    return [trial] * (len(hosts) - workers) + first + [later] * ceil((workers - len(first)) / budget)


def _pace_holds(upgrade: Upgrade, run: Run) -> bool:
    """Return whether the run's pace so far predicts the rest.

    It does not if the Upgrade has maintenance windows, if the run passes through intermediate releases, or if
    the elapsed time includes a pause or a stall.
    """
    resumed = (each.last_transition_time for each in upgrade.status.conditions if each.type == "Reconciling")
    interrupted = any(run.ready and at > run.ready for at in resumed)
    return not (upgrade.spec.windows or run.path or interrupted)
