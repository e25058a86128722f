"""`agentctl why`: what each run waits for, since when, until when, and what to do."""

import argparse
from collections.abc import Sequence

from agent.api.host import Host
from agent.api.upgrade import Phase, Upgrade
from agent.cli.cluster.access import START_AN_AGENT, connect
from agent.cli.cluster.freezes import freeze_rows, freezes_json
from agent.cli.cluster.hostrows import failure_lines
from agent.cli.cluster.judgement import Judgement, UpgradeState, is_valid
from agent.cli.cluster.reading import judged
from agent.cli.output import FAILED, json_about, labelled, now, say, say_json, suggested, wait_rows
from agent.cli.suggestions import for_upgrade

_UNKNOWN_REMEDY = "Check that it is on, and run `agentctl status` there."
_UNATTENDED_REMEDY = "See the log of the coordinator's agent, which `agentctl status --cluster` names."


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
                "coordinatorProblem": found.unled,
                "upgrades": [json_about(each.upgrade.name, _as_json(each)) for each in waiting],
                "freezes": freezes_json(found.freezes),
                "unknown": {row.name: row.message for row in found.unknown},
            }
        )
    else:
        _say_cluster(found)
        _say_upgrades(found, waiting)
    return FAILED if found.unled or found.unknown or any(map(_left_alone, waiting)) else 0


def _say_cluster(found: Judgement) -> None:
    if found.unled:
        say(f"Nothing can move: {found.unled}.", START_AN_AGENT, colour="red")
    for row in found.unknown:
        say(f"{row.name} is Unknown: {row.message}. {_UNKNOWN_REMEDY}", colour="red")
    say(*labelled(freeze_rows(found.freezes)), colour="yellow")


def _say_upgrades(found: Judgement, waiting: Sequence[UpgradeState]) -> None:
    for each in waiting:
        say(*(for_upgrade(each.upgrade.name, line) for line in _lines(each, found.hosts)))
        if not (each.attended or found.unled):
            say(_UNATTENDED_REMEDY)
    if not waiting:
        say("Nothing waits: " + ("every run is Complete." if found.upgrades else "there is no Upgrade."))
    for upgrade in (each.upgrade for each in found.upgrades):
        warnings = (for_upgrade(upgrade.name, text) for text in upgrade.status.warnings)
        say(*(f"warning: {upgrade.name}: {text}" for text in warnings))


def _left_alone(standing: UpgradeState) -> bool:
    """Return whether no coordinator is handling the Upgrade, or it is no longer Ready and no run will fix that."""
    return not standing.attended or (standing.phase is Phase.COMPLETE and not standing.ready)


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


def _as_json(standing: UpgradeState) -> dict[str, object]:
    return {
        "name": standing.upgrade.name,
        "phase": standing.phase,
        "ready": standing.ready,
        "message": standing.message,
        "remedy": after_a_halt(standing.upgrade) if standing.phase is Phase.HALTED else "",
        "waits": standing.waits,
    }


def _lines(standing: UpgradeState, hosts: Sequence[Host]) -> list[str]:
    lines = [standing.sentence]
    if standing.phase is Phase.HALTED:
        lines += [*failure_lines(standing.upgrade, hosts), after_a_halt(standing.upgrade)]
    return lines + labelled(row for wait in standing.waits for row in wait_rows(wait, now()))
