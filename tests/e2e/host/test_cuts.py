"""A sample of the sweep that `make faults` runs whole."""

import pytest

from tests.faults.sweep import Lane, sweep
from tests.lab.base import together
from tests.lab.cluster import Lab

SAMPLE = {
    Lane("single", "openrc", "kill"): ["Stop+swapped", "Verify"],
    Lane("worker", "systemd", "power"): ["Stop+swapped", "back/Stop"],
}


@pytest.mark.telling
def test_a_host_that_is_cut_mid_switch_or_mid_rollback_ends_healthy(k0s_dir):
    if k0s_dir:
        pytest.skip("it needs releases that only the stand-in has")
    cuts = []

    with Lab.empty():
        together(
            lambda number=number, lane=lane: sweep(lane, number, SAMPLE[lane], cuts.append)
            for number, lane in enumerate(SAMPLE, 1)
        )

    assert {(cut["role"], cut["step"]): cut["endedOn"] for cut in cuts} == {
        ("single", "Stop+swapped"): "new",
        ("single", "Verify"): "new",
        ("worker", "Stop+swapped"): "new",
        ("worker", "back/Stop"): "old",
    }
