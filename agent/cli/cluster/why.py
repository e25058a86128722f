"""`agentctl why`: what each run waits for, since when, until when, and what to do."""

import argparse
from collections.abc import Sequence

from agent.api.errors import BadInput
from agent.api.host import Host
from agent.api.upgrade import Phase, Upgrade
from agent.api.validation import checked
from agent.api.waits import Wait
from agent.cli.cluster.access import START_AN_AGENT, connect, coordinator_problem, message_of, phase_of
from agent.cli.cluster.hostrows import failure_lines
from agent.cli.output import FAILED, labelled, now, say, say_json, suggested, wait_rows


def why(args: argparse.Namespace) -> int:
    with connect(args) as cluster:
        hosts, upgrades, lease = cluster.hosts(), cluster.upgrades(args.upgrade), cluster.lease()
    problem = coordinator_problem(lease)
    # A finished Upgrade may still wait, for a slot or for a new host's directories.
    waiting = [each for each in upgrades if phase_of(each) is not Phase.COMPLETE or each.status.waits]
    if args.json:
        say_json({"coordinatorProblem": problem, "upgrades": [_as_json(upgrade) for upgrade in waiting]})
    else:
        if problem:
            say(f"Nothing can move: {problem}.", START_AN_AGENT, colour="red")
        for upgrade in waiting:
            say(*_lines(upgrade, hosts))
        if not waiting:
            say("Nothing waits: " + ("every run is Complete." if upgrades else "there is no Upgrade."))
        say(*(f"warning: {each.name}: {text}" for each in upgrades for text in each.status.warnings))
    return FAILED if problem else 0


def after_a_halt(upgrade: Upgrade) -> str:
    retry, run = suggested("agentctl", "retry", "--upgrade", upgrade.name), upgrade.status.run
    if run and run.rollback and not run.cause and run.result == "Complete":
        return (
            f"To go forward again, run {retry}. To take every host back, set spec.version to {run.version}."
        )
    try:
        checked(upgrade.spec)
    except BadInput:
        return "Correct the Upgrade's spec. No retry can help until then."
    return (
        f"Mend the cause, then run {retry} or change spec.retry. "
        "Of other edits, only one of version, binaries, bundles, hosts, directories or config starts a run, "
        "and a release that has failed is tried again only by a retry."
    )


def _waits(upgrade: Upgrade) -> tuple[Wait, ...]:
    return upgrade.status.waits if upgrade.observed else ()


def _as_json(upgrade: Upgrade) -> dict[str, object]:
    return {
        "name": upgrade.name,
        "phase": phase_of(upgrade),
        "message": message_of(upgrade),
        "remedy": after_a_halt(upgrade) if phase_of(upgrade) is Phase.HALTED else "",
        "waits": _waits(upgrade),
    }


def _lines(upgrade: Upgrade, hosts: Sequence[Host]) -> list[str]:
    lines = [f"Upgrade {upgrade.name} is {phase_of(upgrade)}: {message_of(upgrade)}"]
    if phase_of(upgrade) is Phase.HALTED:
        lines += [*failure_lines(upgrade, hosts), after_a_halt(upgrade)]
    return lines + labelled(row for wait in _waits(upgrade) for row in wait_rows(wait, now()))
