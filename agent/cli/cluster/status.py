"""`agentctl status --cluster` shows every Freeze, Upgrade and host, and `agentctl why` what each run waits for."""

import argparse
from collections import Counter
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from agent.api.host import Host, State
from agent.api.masking import mask
from agent.api.units import some
from agent.api.upgrade import Following, Phase, Upgrade
from agent.api.waits import Code
from agent.cli.cluster.access import START_AN_AGENT, connect
from agent.cli.cluster.freezes import freeze_rows, freezes_json
from agent.cli.cluster.hostrows import HostRow, failure_lines, remark, route_of
from agent.cli.cluster.judgement import Judgement, UpgradeState, is_valid, judged
from agent.cli.output import (
    FAILED,
    for_upgrade,
    json_about,
    labelled,
    moment,
    now,
    say,
    say_json,
    suggested,
    table,
    wait_rows,
)
from agent.rollout.intent.follow import url_of

_MOST_IN_A_HEADLINE = 6

_UNKNOWN_REMEDY = "Check that it is on, and run `agentctl status` there."
_UNATTENDED_REMEDY = "See the log of the coordinator's agent, which `agentctl status --cluster` names."


def overview(args: argparse.Namespace) -> int:
    """Run `agentctl status --cluster`, which exits with a failure if anything is wrong."""
    with connect(args) as cluster:
        found = judged(cluster)
    wrong, rows = found.troubles, found.rows
    if args.json:
        say_json(
            {
                "ok": not wrong,
                "troubles": wrong,
                "coordinator": found.coordinator,
                "coordinatorProblem": found.no_coordinator or "",
                "upgrades": [json_about(each.upgrade.name, _upgrade_json(each)) for each in found.upgrades],
                "freezes": freezes_json(found.freezes),
                "hosts": rows,
                "slots": found.slots,
            }
        )
    else:
        headline = some(wrong, _MOST_IN_A_HEADLINE) or "nothing is wrong"
        say(*labelled([("Cluster", headline)]), colour="red" if wrong else "green")
        say(*labelled(freeze_rows(found.freezes)), colour="yellow")
        remedy = found.no_coordinator and START_AN_AGENT
        say(*labelled([("Coordinator", found.coordinator or found.no_coordinator), ("  remedy", remedy)]))
        say(*labelled([("Agents", _agents(rows))]))
        for state in found.upgrades:
            say(*(for_upgrade(state.upgrade.name, line) for line in _upgrade_lines(state)))
        header = ("HOST", "ROLE", "VERSION", "TARGET", "STATE", "HEALTHY", "KEPT", "MESSAGE")
        say("", *table([header, *map(_host_cells, rows)]))
        say(*(f"warning: {row.name}: {each}" for row in rows for each in row.warnings), colour="yellow")
    return FAILED if wrong else 0


def _agents(rows: list[HostRow]) -> str:
    """Describe the agents' versions: the most common one, then each other version with the hosts that run it."""
    common = Counter(row.agent for row in rows if row.agent).most_common()
    others = (f"{each} on {some(row.name for row in rows if row.agent == each)}" for each, _ in common[1:])
    return "; ".join([common[0][0], *others]) if common else ""


def _upgrade_json(state: UpgradeState) -> dict[str, object]:
    """Return an Upgrade's status for `-o json`, with the phase, message and readiness as agentctl judges them."""
    upgrade = state.upgrade
    # Override stored Ready and Complete conditions that say True when agentctl judges the Upgrade not ready.
    conditions = [
        replace(each, status="False", reason="Unknown", message=state.message)
        if each.type in ("Ready", "Complete") and each.status == "True" and not state.ready
        else each
        for each in upgrade.status.conditions
    ]
    return {
        "name": upgrade.name,
        "target": upgrade.target,
        **msgspec.to_builtins(upgrade.status),
        "conditions": conditions,
        "phase": state.phase,
        "message": state.message,
        "ready": state.ready,
    }


def _upgrade_lines(state: UpgradeState) -> list[str]:
    """Return the labelled lines that `agentctl status --cluster` prints for one Upgrade."""
    upgrade, status = state.upgrade, state.upgrade.status
    target = f" to {upgrade.target}" if upgrade.target else ""
    progress = f", {status.progress} hosts done" if status.progress else ""
    run = status.run if upgrade.observed else None
    # A Pending Upgrade's status may still hold the previous run, which is not shown.
    run = None if run and run.ended and state.phase is Phase.PENDING else run
    found = status.follow
    return labelled(
        [
            ("Upgrade", f"{upgrade.name}{target}: {state.title}{progress}"),
            ("", state.message),
            ("  stops", ", ".join(run.path) if run else ""),
            ("  rollback", f"{some(run.hosts)} {route_of(run)}" if run and run.rollback else ""),
            ("  behind", some(status.behind)),
            ("  skipped", some(status.skipped)),
            ("  absent", some(status.absent)),
            ("  follows", _follows(upgrade)),
            ("  proof", _proof(found)),
            ("  next", f"{found.next}, due {moment(found.due, now())}" if found and found.due else ""),
            ("  drift", some(status.drift)),
            ("  failed", some(dict.fromkeys(each.version for each in status.failed))),
            *(("  warning", warning) for warning in status.warnings),
        ]
    )


def _follows(upgrade: Upgrade) -> str:
    """Say which minor version and release list the Upgrade follows, or return "" if it follows none."""
    follow, found = upgrade.spec.follow, upgrade.status.follow
    if follow is None:
        return ""
    read = f"last read {moment(found.checked, now())}" if found and found.checked else "not read yet"
    return f"{follow.minor or 'its minor'} in {mask(url_of(follow))}, {read}"


def _proof(following: Following | None) -> str:
    """Say how current the releases read from `follow.provenBy`, another cluster, are. Return "" if it is not set."""
    if following is None or (proof := following.proof) is None:
        return ""
    if proof.problem:
        return f"{proof.source} cannot be used: {proof.problem}"
    return (
        f"{proof.source}, made {moment(proof.made, now())}" if proof.made else f"{proof.source}, not read yet"
    )


def _host_cells(row: HostRow) -> tuple[str, ...]:
    # A controller that is stopping its own API server cannot report that it is down, so its health is unknown.
    stale = row.phase is State.UNKNOWN or (row.healthy and row.code == Code.STOPPING)
    health = {True: "yes", False: "no", None: "unknown"}[None if stale else row.healthy]
    health = "-" if row.phase is State.NO_AGENT else health
    cells = (row.name, row.role, row.version, row.target, row.state, health, row.kept)
    return (*(cell or "-" for cell in cells), remark(row))


def why(args: argparse.Namespace) -> int:
    """Explain what each run is waiting for.

    The exit status is 0 if the explanation is complete and current, even if it describes a halted run.
    """
    with connect(args) as cluster:
        found = judged(cluster, args.upgrade)
    # A finished Upgrade may still be waiting, for a slot or for a new host's directories.
    waiting = [each for each in found.upgrades if not each.ready or each.waits or each.trouble]
    if args.json:
        say_json(
            {
                "coordinatorProblem": found.no_coordinator or "",
                "upgrades": [json_about(each.upgrade.name, _explanation_json(each)) for each in waiting],
                "freezes": freezes_json(found.freezes),
                "unknown": {row.name: row.message for row in found.unknown},
            }
        )
    else:
        _say_cluster(found)
        _say_upgrades(found, waiting)
    return FAILED if found.no_coordinator or found.unknown or any(map(_needs_a_person, waiting)) else 0


def _say_cluster(found: Judgement) -> None:
    if found.no_coordinator:
        say(f"Nothing can move: {found.no_coordinator}.", START_AN_AGENT, colour="red")
    for row in found.unknown:
        say(f"{row.name} is Unknown: {row.message}. {_UNKNOWN_REMEDY}", colour="red")
    say(*labelled(freeze_rows(found.freezes)), colour="yellow")


def _say_upgrades(found: Judgement, waiting: Sequence[UpgradeState]) -> None:
    for each in waiting:
        say(*(for_upgrade(each.upgrade.name, line) for line in _explanation_lines(each, found.hosts)))
        if not (each.attended or found.no_coordinator):
            say(_UNATTENDED_REMEDY)
    if not waiting:
        say("Nothing waits: " + ("every run is Complete." if found.upgrades else "there is no Upgrade."))
    for upgrade in (each.upgrade for each in found.upgrades):
        warnings = (for_upgrade(upgrade.name, text) for text in upgrade.status.warnings)
        say(*(f"warning: {upgrade.name}: {text}" for text in warnings))


def _needs_a_person(state: UpgradeState) -> bool:
    """Return whether no coordinator is handling the Upgrade, or it is no longer Ready and no run will fix that."""
    return not state.attended or (state.phase is Phase.COMPLETE and not state.ready)


def after_a_halt(upgrade: Upgrade) -> str:
    """Return advice on what to do next with a Halted Upgrade."""
    retry, run = suggested("agentctl", "retry", "--upgrade", upgrade.name), upgrade.status.run
    if run and run.rollback and not run.cause and run.result == "Complete":
        if upgrade.spec.follow:
            return f"No release is taken until you run {retry}. That goes to the newest one that is due."
        if run.back_to:
            return f"To go forward again, run {retry}. To stay, set spec.version to {run.version}."
        return (
            f"To go forward again, run {retry}. To take every host back, set spec.version to {run.version}."
        )
    if not is_valid(upgrade):
        return "Correct the Upgrade's spec. No retry can help until then."
    if upgrade.spec.follow:
        return (
            f"No release is taken until you run {retry}, or change spec.retry. "
            "That goes to the newest one that is due, or else tries this one again."
        )
    return (
        f"Fix the cause, then run {retry} or change spec.retry. "
        "Of other edits, only one of version, binaries, bundles, hosts, directories, config, restart or reboot "
        "starts a run, "
        "and a release that has failed is tried again only by a retry."
    )


def _explanation_json(state: UpgradeState) -> dict[str, object]:
    return {
        "name": state.upgrade.name,
        "phase": state.phase,
        "ready": state.ready,
        "message": state.message,
        "remedy": after_a_halt(state.upgrade) if state.phase is Phase.HALTED else "",
        "waits": state.waits,
    }


def _explanation_lines(state: UpgradeState, hosts: Sequence[Host]) -> list[str]:
    lines = [state.sentence]
    if state.phase is Phase.HALTED:
        lines += [*failure_lines(state.upgrade, hosts), after_a_halt(state.upgrade)]
    return lines + labelled(row for wait in state.waits for row in wait_rows(wait, now()))
