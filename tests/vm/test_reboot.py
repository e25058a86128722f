"""A turn that reboots a machine with a kernel of its own."""

from tests.vm.cuts import PATIENCE


def test_a_signal_and_a_new_version_cost_one_reboot(rig):
    rig.prepare()
    boot_id, spec = rig.boot_id(), rig.spec()
    rig.host.run("touch", "/run/reboot-required")

    rig.outside.start({**spec, "reboot": {"whenNeeded": True}})
    ended = rig.outside.until_ended(PATIENCE)

    assert (ended["phase"], ended["run"]["id"]) == ("Complete", 1), ended
    assert rig.boot_id() != boot_id
    assert rig.running() == (spec["version"], spec["binaries"][0]["sha256"])
    assert rig.at_rest()["upkeep"]["rebootNeeded"] == ""
