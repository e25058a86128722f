"""The released classes that the loop no longer uses still do their work, imported from their old paths."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from agent.host.directories.keeper import Keeper
from agent.host.drainhooks import BeforeDrain
from agent.host.journal import Journal
from agent.host.localrollback import LocalRollback
from agent.host.prepare import Preparation, Running
from agent.host.subject import Preflight
from agent.host.supplies import Supplies, needs_of
from agent.host.switch.runner import Runner
from msgspec.structs import replace

from agent.api.errors import AgentError, BadInput
from agent.api.host import (
    AgentInfo,
    DirectorySet,
    DirectoryStatus,
    DrainHooks,
    Host,
    HostSpec,
    Order,
    Outcome,
    State,
)
from agent.api.waits import Code, Wait
from agent.compat import hostparts
from agent.config import Config
from agent.host import standing
from agent.host.act import children, hooks
from tests.unit.host.kit import BEFORE, INSTALL, OLD, STAGED, STEP
from tests.unit.host.model import OLD_FILES, Model, Release

RUNNING = Running(INSTALL, OLD, BEFORE.components.k0s)


@pytest.fixture
def results(monkeypatch):
    """What the children find, in the order of their starts."""
    found = []

    def start(*_):
        result = found.pop(0)
        return SimpleNamespace(result=lambda: result, kill=lambda: None, progress=(0, 0))

    monkeypatch.setattr(children, "Job", start)
    return found


def test_a_preparation_stages_and_checks(results, tmp_path):
    results += [replace(STAGED, path=str(tmp_path)), Preflight(())]
    preparation, states = Preparation(STEP, Config(), print), []
    for _ in range(3):
        preparation.advance(RUNNING, HostSpec(step=STEP), False)
        states.append(preparation.state()[0])

    assert states == [State.STAGING, State.STAGING, State.PREPARED]
    assert (preparation.status().sha256, preparation.checks, preparation.done) == (STAGED.sha256, True, False)
    preparation.recheck()
    assert preparation.state()[0] is State.STAGING


def test_supplies_report_a_fault_and_rest(results):
    results.append(BadInput("its checksum is wrong"))
    supplies, needs = Supplies(Config(), print), needs_of(STEP, RUNNING.version)
    assert [supplies.advance(STEP, RUNNING, needs) for _ in range(2)] == [1, None]
    assert (supplies.complete, supplies.fault) == (False, "its checksum is wrong")
    assert supplies.state()[0] is State.BLOCKED


def test_a_keeper_names_what_is_missing(results, monkeypatch):
    wanted, lacking = DirectorySet("k0s", "1", ()), DirectoryStatus("k0s", "1", False, "ca.crt is missing")
    monkeypatch.setattr(hostparts, "in_place", lambda *_: lacking)
    results.append(lacking)
    keeper = Keeper(Config(), print)
    for _ in range(2):
        keeper.keep([wanted], "/nonexistent")
    assert (keeper.missing().reason, keeper.missing("other")) == ("ca.crt is missing", None)


def test_the_before_drain_hooks_run(results, monkeypatch):
    monkeypatch.setattr(hooks, "count_hooks", lambda _: 1)
    results.append("before-drain")
    before = BeforeDrain(60, print)
    for _ in range(2):
        before.advance(Host(spec=HostSpec(draining=1)), "worker", True)
    assert (before.status, before.hold) == (DrainHooks(1), None)


def switched(monkeypatch, **layout):
    host = Model(**layout).attach(monkeypatch)
    stand_ins = {"Observer": lambda *_: host, "load_journal": lambda _: host.journal}
    for name, stand_in in {**stand_ins, "uptime": lambda: host.now, "this_boot": lambda: "0"}.items():
        monkeypatch.setattr(hostparts, name, stand_in)
    runner = Runner("/nonexistent/journal.json", print, 40)
    runner.begin(Order(1, False, STEP.hash, 30, 20), STEP, INSTALL, STAGED)
    return host, runner


def run_out(host, runner):
    while (delay := runner.advance(None, (), False)) is not None:
        host.wait(bool(delay))
    return host.journal


def test_a_runner_rolls_a_crashing_release_back(monkeypatch):
    host, runner = switched(monkeypatch, new=Release(exits_after=2))
    assert (run_out(host, runner).outcome.outcome, host.runs) == (Outcome.ROLLED_BACK, OLD_FILES)


def test_a_runner_calls_a_switch_off_unless_it_cannot_record_that(monkeypatch):
    host, runner = switched(monkeypatch)
    host.disk_full = True
    with pytest.raises(AgentError, match="No space left"):
        runner.give_up_now(None)
    host.disk_full = False
    assert (runner.give_up_now(None), runner.problem) == (
        "The switch was called off before k0s was touched.",
        None,
    )


def test_a_local_rollback_takes_a_runner_at_rest_back(monkeypatch):
    (host, runner), replies, request = switched(monkeypatch), [], LocalRollback(print)
    assert run_out(host, runner).outcome.outcome is Outcome.SUCCEEDED

    request.ask(replies.append)
    while not replies:
        request.advance(runner, SimpleNamespace(client=None))
        request.deliver()

    assert (replies[0].refused, request.pending) == (False, False)
    assert (run_out(host, runner).state, host.runs) == (State.ROLLED_BACK, OLD_FILES)


def test_a_status_is_made_from_one_flat_record():
    lacking = Wait(Code.DIRECTORIES, "ca.crt is missing", "Put it there.")
    seen = standing.Seen(datetime.now(UTC), 100, AgentInfo("1"), Journal(), version="v1", missing=lacking)
    assert standing.state(None, seen) == (State.IDLE, lacking)

    said = standing.status(None, seen, accepting=False)
    assert (said.healthy, said.message, said.agent.version, said.directories) == (
        True,
        lacking.reason,
        "1",
        (),
    )
