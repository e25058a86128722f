"""A power cut at each step that changes a file harms none that the agent relied on, and the run goes on.

One run is cut at one step after another, so the host has to recover from each cut to come to the next.
"""

import time

from tests.lab.base import say
from tests.vm.cuts import PATIENCE, STEPS, cut_at


def cut_at_each(rig, spec, record_property, going_back):
    """Gives the Upgrade's status and the Host's, once the run has ended."""
    made = []
    record_property("cuts", made)
    for name, step in STEPS.items():
        if step.goes_back == going_back:
            cut = cut_at(rig.outside, rig.host, step, spec)
            made.append({"step": name, "lostTheRename": cut.lost_the_rename, "harmed": sorted(cut.harmed)})
            say(f"{time.strftime('%X')} {made[-1]}")
            assert not cut.harmed, cut
            rig.host.boot()
    return rig.outside.until_ended(PATIENCE), rig.at_rest()


def test_an_upgrade_completes(rig, record_property):
    rig.prepare()
    old, spec = rig.running()[0], rig.spec()

    ended, said = cut_at_each(rig, spec, record_property, going_back=False)

    assert ended["phase"] == "Complete", ended
    assert rig.running() == (spec["version"], spec["binaries"][0]["sha256"])
    assert (said["version"], said["kept"]["version"]) == (spec["version"], old)


def test_a_faulty_release_is_rolled_back(rig, record_property):
    rig.prepare()
    old = rig.running()

    ended, said = cut_at_each(rig, rig.spec("exit"), record_property, going_back=True)

    assert ended["phase"] == "Halted", ended
    assert (rig.running(), said["version"], said["phase"]) == (old, old[0], "RolledBack")
