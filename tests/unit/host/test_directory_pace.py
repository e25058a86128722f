"""How often the hooks around a Host's directories run while something is wrong."""

from agent.api.host import DirectorySet, DirectoryStatus, Host, HostSpec
from agent.host.decide.spec import PROVIDE_AGAIN, WHILE_MISSING
from agent.host.state.observation import Files
from tests.unit.host.passes import Passes

WANTED = DirectorySet("k0s", "1", ())
THERE, LACKING = DirectoryStatus("k0s", "1", True), DirectoryStatus("k0s", "1", False, "ca.crt is missing")


def look(agent, found, after=0):
    agent.now += after
    agent.settle(Host(spec=HostSpec(directories=(WANTED,))), files=Files(directories={WANTED: found}))
    return len(agent.jobs)


def test_a_hook_that_fails_with_the_directories_in_place_is_not_run_in_a_rush():
    look(agent := Passes(), LACKING)
    agent.jobs[0].result = DirectoryStatus("k0s", "1", False, "the hook failed")

    assert [look(agent, THERE, after) for after in (0, PROVIDE_AGAIN - 1, 1)] == [1, 1, 2]
    assert agent.status.wait.reason == "the hook failed"


def test_files_that_a_person_supplies_are_taken_up_soon():
    look(agent := Passes(), LACKING)
    agent.jobs[0].result = LACKING

    assert [look(agent, LACKING), look(agent, LACKING, WHILE_MISSING), look(agent, THERE)] == [1, 1, 2]
    agent.jobs[1].result = THERE
    assert (look(agent, THERE), agent.status.directories) == (2, (THERE,))
