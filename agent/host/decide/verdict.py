"""Judges the health of a restarted k0s over time, and decides whether it stays or is rolled back."""

import dataclasses

from msgspec.structs import replace

from agent.api.host import Outcome
from agent.api.units import spoken
from agent.api.waits import Code
from agent.host.decide.moves import enter, give_up, without_reboot
from agent.host.state.decision import BY_ITSELF, TimedWait, Timers, Transition
from agent.host.state.journal import Attempt, AttemptState
from agent.host.state.observation import Facts
from agent.k0s.containerd import lost_containers
from agent.k0s.version import Version

# Seconds that an init system may take to spawn the process of a service that it reports as started.
SPAWN_GRACE = 5
# Seconds that an init system may take to notice an exit and report its cause.
EXIT_GRACE = 2
# Probes get lost on a busy host, and a new kubelet takes a moment to find its pods Ready. So probation
# restarts only once k0s has been unhealthy for a total of BLIP seconds within BLIPS_WITHIN seconds. A crash
# of one of k0s's programs counts at once.
BLIP = 10
BLIPS_WITHIN = 60
# k0s is rolled back once it has become unhealthy again this many times.
MOST_LAPSES = 3
# The most exits of k0s that may be blamed on an API outage.
MOST_EXCUSES = 3
# A worker waits this many health timeouts for an API server. The wait is limited because the new k0s may
# itself be the reason that none answers.
OUTAGE_TIMEOUTS = 3
# Seconds for which a stranded host must be healthy to count as repaired.
MENDED_AFTER = 60
STRANDED_PATIENCE = 600
# Seconds that a rollback requested on the host waits for an API server, before it ends unverified.
UNVERIFIED_AFTER = 15


def judge(attempt: Attempt, timers: Timers, facts: Facts) -> Transition:
    """The next move in the Verify and Probation legs."""
    now, process = facts.now, facts.process
    ill_since = now if timers.failing_since is None else timers.failing_since
    waiting_since = attempt.state_began if attempt.state is AttemptState.VERIFY else ill_since
    last_chance = waiting_since + OUTAGE_TIMEOUTS * attempt.health_timeout
    if not facts.api_answers:
        if attempt.asked and now >= attempt.state_began + UNVERIFIED_AFTER:
            doubt = "no API server answers, and a worker cannot start, or be verified, without one"
            return _rolled_back(attempt, facts, doubt)
        timers = dataclasses.replace(timers, outage=now)
    exited = process != attempt.incoming if attempt.incoming else _never_came(attempt, facts)
    excusable = timers.excused if facts.api_answers else now < last_chance
    if exited and excusable and attempt.tolerated_exits < MOST_EXCUSES:
        # With no API server a worker cannot start on any version, so this exit says nothing of the release.
        if facts.api_answers:
            again = replace(attempt, incoming=None, starts=0, tolerated_exits=attempt.tolerated_exits + 1)
            return Transition(enter(again, AttemptState.START, facts))
        timers = dataclasses.replace(timers, excused=True)
    elif exited:
        seen = now if timers.exit_seen is None else timers.exit_seen
        if attempt.incoming and facts.service.pid == attempt.incoming.pid and now < seen + EXIT_GRACE:
            hold = TimedWait(Code.VERIFYING, f"{_subject(attempt)} has exited", BY_ITSELF, seen + EXIT_GRACE)
            return Transition(attempt, dataclasses.replace(timers, exit_seen=seen), wait=hold)
        how = facts.service.exit or "the init system does not say how"
        return give_up(attempt, facts, f"{_subject(attempt)} exited ({how})")
    elif process and attempt.incoming is None:
        return Transition(replace(attempt, incoming=process), timers)
    problem = "k0s is not running" if exited or process is None else facts.problem
    if problem:
        return _unhealthy(attempt, timers, facts, problem, last_chance)
    return _healthy(attempt, timers, facts)


def _never_came(attempt: Attempt, facts: Facts) -> bool:
    """Whether the service was started, but has exited or timed out without any k0s process being seen."""
    service = facts.service
    late = facts.now - attempt.state_began >= SPAWN_GRACE
    return not (facts.process or service.pid or service.changing) and (bool(service.exit) or late)


def _subject(attempt: Attempt) -> str:
    """How messages refer to the k0s that is being judged."""
    if attempt.going_back:
        return "the old k0s"
    step = attempt.step
    if attempt.staged:
        return f"k0s {step.version}"
    if (step.restart or step.reboot) and not (step.config or step.profiles):
        return "k0s after the reboot" if attempt.rebooted else "k0s"
    return f"k0s with the {'old' if step.undo_config else 'new'} config"


def _unhealthy(
    attempt: Attempt, timers: Timers, facts: Facts, problem: str, last_chance: float
) -> Transition:
    """Wait for k0s to become healthy, and give up at the deadline or after too many relapses."""
    now = facts.now
    failing_since = now if timers.failing_since is None else timers.failing_since
    timers = dataclasses.replace(timers, failing_since=failing_since)
    ill_for = sum(length for _, length in _blips(timers, now))
    if timers.healthy_since is not None and (facts.crashed or ill_for >= BLIP or not facts.api_answers):
        # Probation starts again. An outage of the API is not held against the release.
        lapses = timers.lapses + facts.api_answers
        timers = dataclasses.replace(timers, healthy_since=None, blips=(), lapses=lapses)
    if timers.lapses >= MOST_LAPSES:
        return give_up(attempt, facts, f"{_subject(attempt)} keeps becoming unhealthy: {problem}")
    deadline = attempt.state_began + attempt.health_timeout
    if timers.outage is not None:
        since_outage = min(timers.outage + attempt.health_timeout, last_chance)
        deadline = since_outage if facts.api_answers else last_chance
    deadline = max(deadline, failing_since + BLIP)
    if attempt.asked and not facts.api_answers:
        deadline = attempt.state_began + UNVERIFIED_AFTER
    if now >= deadline and attempt.local and facts.process:
        # The cause may be the cluster, as when etcd has no quorum. A local rollback has no slot to keep, so
        # it ends here, and the Host's status goes on reporting the problem.
        return _rolled_back(attempt, facts, f"it runs, and was not seen healthy: {problem}")
    if now >= deadline:
        cause = f"{_subject(attempt)} was not healthy after {spoken(now - attempt.state_began)}: {problem}"
        return give_up(attempt, facts, cause)
    then = "waits for a person" if attempt.going_back else "puts the old k0s back"
    if attempt.local or (attempt.asked and not facts.api_answers):
        then = "says what it could not verify"
    if not facts.api_answers:
        reason = "no API server answers, and no worker can start without one"
        remedy = f"Fix the API. At the deadline the host {then}."
        return Transition(attempt, timers, wait=TimedWait(Code.NO_API, reason, remedy, deadline))
    remedy = facts.remedy or f"None needed: at the deadline the host {then}."
    return Transition(attempt, timers, wait=TimedWait(Code.VERIFYING, problem, remedy, deadline))


def _blips(timers: Timers, now: float) -> tuple[tuple[float, float], ...]:
    """The recent unhealthy periods in this probation, including the current one, as (end, length)."""
    recent = tuple(each for each in timers.blips if each[0] > now - BLIPS_WITHIN)
    if timers.healthy_since is None or timers.failing_since is None:
        return recent
    return (*recent, (now, now - timers.failing_since))


def _own_error(log: tuple[str, ...]) -> list[str]:
    """A sentence quoting the log's last fatal k0s error or Go panic, or an empty list if there is none."""
    fatal = [line for line in log if line.startswith(("Error: ", "panic: ")) or "level=fatal" in line]
    return [f'The last error in its log is "{line}"' for line in fatal[-1:]]


def _rolled_back(attempt: Attempt, facts: Facts, doubt: str = "") -> Transition:
    """End the rollback, once any `after-rollback` hooks have run. `doubt` says what could not be verified."""
    assert attempt.before is not None
    if AttemptState.AFTER_ROLLBACK in attempt.hooks:
        return Transition(enter(attempt, AttemptState.AFTER_ROLLBACK, facts))
    old = attempt.before.components.k0s
    sentences = [
        attempt.failure,
        *_own_error(attempt.log),
        f"{old} is back in place, but {doubt}" if doubt else f"{old} is running again",
    ]
    if attempt.set_aside:
        sentences.append(
            f"The datastore was restored from {attempt.backup}, so all writes since that backup are lost. "
            f"The data that it replaced is in {attempt.set_aside}"
        )
    if attempt.staged and attempt.install.runs_containerd:
        lost = lost_containers(Version.of(attempt.staged.components.k0s), Version.of(old))
        sentences += [f"Pods here may have restarted: {lost}"] if lost else []
    sentences += [f"Also, {failure}" for failure in attempt.hook_failures]
    message = " ".join(f"{sentence.rstrip('.')}." for sentence in sentences)
    return Transition(attempt, outcome=Outcome.ROLLED_BACK, message=message)


def _healthy(attempt: Attempt, timers: Timers, facts: Facts) -> Transition:
    if attempt.going_back:
        return _rolled_back(attempt, facts)
    if AttemptState.AFTER_SWITCH in attempt.hooks:
        return Transition(enter(attempt, AttemptState.AFTER_SWITCH, facts))
    since = facts.now if timers.healthy_since is None else timers.healthy_since
    if facts.now >= since + attempt.probation:
        if facts.replaced:
            message = (
                f"{_subject(attempt)} is healthy and stays, but someone else has changed {facts.replaced}, "
                "so its next start may differ"
            )
            return Transition(attempt, outcome=Outcome.FAILED, message=message)
        if facts.shortfall:
            message = f"{_subject(attempt)} is healthy, but {facts.shortfall}."
            return Transition(attempt, outcome=Outcome.FAILED, message=message)
        if attempt.hook_failures:
            # A hook's failure is no reason to restart a healthy k0s, but it must stop the run before the next
            # host.
            message = f"{_subject(attempt)} is healthy and stays, but {attempt.hook_failures[0]}"
            return Transition(attempt, outcome=Outcome.FAILED, message=message)
        if attempt.postponed_reboot:
            return without_reboot(attempt, attempt.postponed_reboot)
        return Transition(attempt, outcome=Outcome.SUCCEEDED, message=f"{_subject(attempt)} is healthy")
    ended = dataclasses.replace(timers, failing_since=None, outage=None, excused=False)
    timers = dataclasses.replace(ended, healthy_since=since, blips=_blips(timers, facts.now))
    if attempt.state is AttemptState.VERIFY:
        attempt = enter(attempt, AttemptState.PROBATION, facts)
    reason = f"healthy, and on probation for {spoken(attempt.probation)}"
    return Transition(
        attempt, timers, wait=TimedWait(Code.PROBATION, reason, "None needed.", since + attempt.probation)
    )


def stranded(attempt: Attempt, timers: Timers, facts: Facts) -> Transition:
    """Wait for a person to repair k0s, and end the attempt once k0s is healthy. This leg restarts nothing."""
    assert attempt.before is not None
    if facts.process != attempt.incoming:
        return Transition(replace(attempt, incoming=facts.process))
    well = facts.process is not None and not facts.problem
    since = (facts.now if timers.healthy_since is None else timers.healthy_since) if well else None
    if facts.probing:
        since = timers.healthy_since
    elif since is not None and (facts.released or facts.now - since >= MENDED_AFTER):
        outcome = Outcome.ROLLED_BACK if facts.old_files else Outcome.FAILED
        message = f"{attempt.failure}. k0s has become healthy since."
        if attempt.set_aside:
            message += " The datastore was restored from that backup, so all writes since it are lost."
        return Transition(attempt, outcome=outcome, message=message)
    remedy = facts.remedy or f"Fix k0s on this host: the old binary is {attempt.before.kept.binary}."
    if not attempt.local:
        remedy += (
            f" The slot frees once k0s has been healthy for {spoken(MENDED_AFTER)}, "
            f"or with `agentctl release {attempt.install.name}`."
        )
    hold = TimedWait(Code.STRANDED, attempt.failure, remedy, attempt.state_began + STRANDED_PATIENCE)
    return Transition(attempt, Timers(healthy_since=since), wait=hold)
