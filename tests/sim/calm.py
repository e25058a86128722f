"""The calm after a storm: every host is mended, every read is fresh, and all must come to rest."""

from agent.api import kinds
from agent.api.requests import requests_for
from agent.api.upgrade import Phase
from agent.api.upgradekinds import UPGRADE
from agent.api.waits import Code
from agent.host.state.journal import AttemptState
from tests.sim.upkeep import BAD_PROFILE
from tests.sim.violation import Violation, require


def calm(storm, abort):
    """With `abort` a person ends the runs, which costs far less than seeing them through."""
    cluster = storm.cluster
    storm.mend()
    for _ in range(100):
        _step_in(cluster, abort)
        for _ in cluster.turns():
            if abort:
                _step_in(cluster, abort)
        revision = cluster.api.revision
        while storm.in_flight:
            storm.deliver()
        if cluster.api.revision == revision:
            if _ended(cluster):
                break
            cluster.tick(cluster.next_event() or 600)
    else:
        said = [each.status.message for each in cluster.api.list(UPGRADE).values()]
        nodes = cluster.api.list(kinds.NODE)
        left = {name: cluster.promises.leftovers(node) for name, node in nodes.items()}
        raise Violation(f"rest: {said}, with slots for {[slot.host for slot in cluster.slots]}, and {left}")
    for name, machine in cluster.machines.items():
        require(machine.healthy, "promise 3", f"{name} is left on {machine.files[0]}, not healthy")
    cluster.promises.at_rest()


def _step_in(cluster, abort):
    """A person does only what a remedy asks for, unless they are to abort."""
    cluster.thaw()
    for name, upgrade in cluster.api.list(UPGRADE).items():
        status, run = upgrade.status, upgrade.status.run
        if not run or run.ended:
            continue
        # Workers wait for a controller that was left out, and one host cannot go back past all others.
        partial = status.skipped or run.rollback or upgrade.spec.hosts
        stuck = partial and any(wait.code in (Code.VERSION_SKEW, Code.PROFILE) for wait in status.waits)
        requests = requests_for(upgrade)
        if (abort or stuck) and not requests.abort:
            cluster.request(name, abort=True)
        elif not abort and upgrade.spec.paused:
            cluster.apply(name, paused=False)
        if any(wait.code == Code.NO_OTHER_NODE for wait in status.waits):
            cluster.lift_cordons()
    for machine in cluster.machines.values():
        if machine.bad and machine.journal.attempt and machine.journal.attempt.state is AttemptState.STRANDED:
            machine.bad.clear()
            machine.start_k0s()
        # A kubelet that starts outside its turn takes the new profile, with nobody to take it back.
        if BAD_PROFILE in machine.bad and not (machine.healthy or machine.journal.attempt):
            del machine.bad[BAD_PROFILE]


def _ended(cluster):
    phases = {each.status.phase for each in cluster.api.list(UPGRADE).values()}
    return phases <= {Phase.COMPLETE, Phase.HALTED} and cluster.at_rest and not cluster.busy
