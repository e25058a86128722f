"""A local rollback holds against whatever the cluster asked for while the host could not hear it."""

from types import SimpleNamespace

from msgspec.structs import replace

from agent.api.host import Host, HostSpec, State
from agent.api.meta import NAMESPACE
from agent.host import link
from agent.host.state.journal import Journal, Undone
from tests.unit.host.kit import INSTALL, STEP
from tests.unit.host.passes import Passes

UNDONE = Journal(order_id=1, rolled_back=True, undone=Undone("it was asked for"))
BEFORE_THE_OUTAGE, AFTER_IT = (Host(spec=HostSpec(step=replace(STEP, run=run))) for run in (1, 2))


class Reconnecting:
    """A cache whose watch comes back just after its Host has been read."""

    synced, refused, problem, host = True, 0, "no API server answers", BEFORE_THE_OUTAGE

    def start(self):
        pass

    def items(self):
        items = {f"{NAMESPACE}/{INSTALL.name}": self.host}
        self.host, self.problem = AFTER_IT, ""
        return items


def test_it_is_not_forgotten_when_the_watch_comes_back_in_mid_pass(monkeypatch):
    monkeypatch.setattr(link, "Cache", lambda *_, **__: Reconnecting())
    monkeypatch.setattr(link, "Client", lambda *_, **__: SimpleNamespace())
    line, agent, journal = link.Link(INSTALL, print), Passes(), UNDONE

    for _ in range(3):
        cluster = line.observe()
        journal = agent.once(cluster.host, current=cluster.current, journal=journal).journal

    assert (journal.undone.run, agent.status.phase, agent.jobs) == ("k0s/2", State.ROLLED_BACK, [])


def test_a_run_that_starts_after_the_host_has_been_heard_replaces_it():
    agent = Passes()
    journal = agent.once(BEFORE_THE_OUTAGE, journal=UNDONE).journal
    assert agent.once(AFTER_IT, journal=journal).journal.undone is None
