"""Several minors in one Upgrade, and the way back."""

import json
from itertools import groupby
from urllib.parse import urlsplit

import pytest

from tests.e2e import kit
from tests.e2e.witness import Witness
from tests.lab.network import RELEASES

FIRST = "v1.30.1+k0s.0"
STOPS = ["v1.30.2+k0s.0", "v1.31.4+k0s.0", "v1.32.3+k0s.0", kit.OLD]


@pytest.fixture(scope="module")
def lab(start_module_lab, request):
    if request.config.getoption("k0s"):
        pytest.skip("it needs a release of every minor")
    return start_module_lab(workers=2, openrc=["w2"], version=FIRST)


def far(lab, stops, **more):
    spec = kit.release_spec(lab, kit.NEW, **more)
    return {
        **spec,
        "binaries": [*spec["binaries"], *({**lab.release(each), "version": each} for each in stops)],
    }


def switches(witness):
    """Each host that was ordered to restart, with the version that it was to start.

    Workers that follow each other to one version are sorted, since the first to pass its deferred checks goes first.
    """
    orders = {}
    for moment in witness.moments:
        for name, host in moment.hosts.items():
            order = host["spec"].get("order", {})
            if not order.get("closed", True):
                orders.setdefault((name, order["id"]), (name, host["spec"]["step"]["version"]))
    waves = groupby(orders.values(), lambda each: (each[0].startswith("w"), each[1]))
    return [each for _, wave in waves for each in sorted(wave)]


def test_a_missing_minor_halts_the_run_and_prints_the_path(lab):
    with Witness(lab) as witness:
        ended = kit.run(lab, far(lab, [STOPS[1], STOPS[3]]), expect=1)

    assert "Go 1.31 -> 1.32 -> 1.33" in ended["message"]
    witness.assert_nothing_was_taken_out()


def test_a_bad_binary_for_a_later_stop_halts_the_run_before_the_first_restart(lab):
    spec = far(lab, STOPS)
    spec["binaries"][3]["sha256"] = "0" * 64

    with Witness(lab) as witness:
        ended = kit.run(lab, spec, expect=1)

    assert "0" * 64 in ended["message"]
    witness.assert_nothing_was_taken_out()


def test_all_hosts_take_each_minor_before_any_takes_the_next_and_a_revert_goes_workers_first(lab):
    spec = far(lab, STOPS, paused=True)
    for number, binary in enumerate(spec["binaries"]):
        binary["url"] = lab.serve(
            f"hops/{number}", (RELEASES / urlsplit(binary["url"]).path[1:]).read_bytes()
        )
    applied = json.dumps(kit.manifest(spec))
    forecast = lab.agentctl("apply", "-f", "-", "--dry-run", input=applied).stdout
    assert all(stop in forecast for stop in STOPS)

    with Witness(lab) as forward:
        kit.start(lab, spec)
        assert kit.until_phase(lab, "Paused")["run"]["path"] == STOPS
        # With the mirror emptied, only what is staged by now can be started.
        for number in range(len(spec["binaries"])):
            lab.serve(f"hops/{number}", b"")
        ended = kit.run(lab, {**spec, "paused": False})
    assert (ended["version"], ended["run"]["restarts"]) == (kit.NEW, 13)
    assert switches(forward) == [
        ("c1", STOPS[0]),
        *((host, version) for version in (*STOPS[1:], kit.NEW) for host in ("c1", "w1", "w2")),
    ]
    forward.assert_promises(lab.hosts)

    with Witness(lab) as refused:
        too_far = kit.run(lab, kit.release_spec(lab, STOPS[2]), expect=1)
    assert f"{kit.OLD}, which it has kept" in too_far["message"]
    refused.assert_nothing_was_taken_out()

    # No mirror is named, and the official one cannot be reached.
    with Witness(lab) as back:
        kit.run(lab, {"version": kit.OLD, **kit.QUICK})
    assert switches(back) == [("w1", kit.OLD), ("w2", kit.OLD), ("c1", kit.OLD)]
    back.assert_promises(lab.hosts)
    assert set(kit.versions(lab).values()) == {kit.OLD}
    kit.assert_at_rest(lab)


def test_rollback_all_takes_all_hosts_back_one_minor_at_a_time(lab):
    spec = kit.release_spec(lab, "v1.35.1+k0s.0")
    spec["binaries"].append({**lab.release(kit.NEW), "version": kit.NEW})
    kit.run(lab, spec)

    with Witness(lab) as back:
        lab.agentctl("rollback", "--all")

    assert switches(back) == [
        (host, version) for version in (kit.NEW, kit.OLD) for host in ("w1", "w2", "c1")
    ]
    back.assert_promises(lab.hosts)
    assert set(kit.versions(lab).values()) == {kit.OLD}
    kit.assert_at_rest(lab)
