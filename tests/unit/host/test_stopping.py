"""What a stop does about the programs that outlive k0s, and about an etcd that does not answer."""

import pytest
from msgspec.structs import replace

from agent.host.decide.states import decide
from agent.host.state.decision import Timers
from agent.host.state.journal import AttemptState
from tests.unit.host.kit import BEGAN, DOWN, MIGRATING, NEW, RESPAWNING, THIRD, at, gist, seen, table

LEFT = {"service": DOWN, "leftovers": {THIRD: "etcd"}}
ASKED = Timers(stop_asked=BEGAN, leftovers_asked=BEGAN)
LONE = replace(MIGRATING, etcd_peers=("c1",), etcd_data="/data/etcd")
BACK = at(AttemptState.STOP_NEW, before=LONE, failure="it exited", outgoing=NEW)
RESTORING = replace(BACK, restoring=True, backup="/backup")

CASES = {
    "no file changes beside them": (at(AttemptState.STOP), Timers(), seen(**LEFT), "Stop TERMINATE"),
    "nor is k0s started": (at(AttemptState.STOP), Timers(), seen(files="new", **LEFT), "Stop TERMINATE"),
    "nor a backup restored": (RESTORING, Timers(), seen(**LEFT), "StopNew TERMINATE"),
    "even in that state": (replace(RESTORING, state=AttemptState.RESTORE), Timers(), seen(**LEFT), "StopNew"),
    "the respawns are ended first": (
        at(AttemptState.STOP),
        Timers(),
        seen(**LEFT | {"service": RESPAWNING}),
        "Stop STOP",
    ),
    "they get time": (at(AttemptState.STOP), ASKED, seen(9, **LEFT), "Stop waits:Stopping"),
    "and are killed": (at(AttemptState.STOP), ASKED, seen(10, **LEFT), "Stop KILL"),
    "one that outlives that strands": (at(AttemptState.STOP), ASKED, seen(40, **LEFT), "Stranded START"),
    "unmigrated files go back": (
        BACK,
        Timers(),
        seen(service=DOWN, files="new", datastore="3.5.0"),
        "StopNew REVERT",
    ),
    "a silent etcd gets time": (
        BACK,
        Timers(),
        seen(29, process=NEW, files="new"),
        "StopNew waits:Stopping",
    ),
    "and is then stopped for a look": (BACK, Timers(), seen(30, process=NEW, files="new"), "StopNew STOP"),
    "unless it has peers": (
        replace(BACK, before=MIGRATING),
        Timers(),
        seen(30, process=NEW, files="new"),
        "Stranded",
    ),
    "files that do not say strand": (BACK, Timers(), seen(30, service=DOWN, files="new"), "Stranded START"),
}


@pytest.mark.parametrize(("attempt", "timers", "facts", "expected"), **table(CASES))
def test_nothing_of_k0s_runs_when_its_files_or_its_data_are_touched(attempt, timers, facts, expected):
    assert gist(decide(attempt, timers, facts)) == expected
