from unittest.mock import Mock

from tests.bench.figures import table, values
from tests.bench.fleet import Worker
from tests.sim.cluster import NEW, OLD, SimCluster


def test_a_machine_that_slows_down_in_the_second_round_does_not_turn_a_ratio():
    assert values({"k0sctl_s": [40, 100, 100], "agent_s": [80, 80, 200]}) == {"k0sctl_vs_agent": 0.5}


def test_a_peer_that_was_not_measured_is_left_out():
    assert values({"agent_s": [50], "autopilot_s": [200]}) == {"autopilot_vs_agent": 4}


def test_one_sample_that_loses_requests_is_not_hidden_by_a_median():
    assert values({"failed_requests": [0, 7, 0]}) == {"failed_requests": 7}


def test_the_table_gives_the_spread_and_names_a_miss():
    rows = table({"agent_s": [40, 60], "autopilot_s": [120], "k0sctl_s": [120]}).splitlines()

    assert " ".join(rows[1].split()) == "autopilot_vs_agent 2.5 2 to 3 >= 3, missed"
    assert " ".join(rows[2].split()) == "k0sctl_vs_agent 2.5 2 to 3 >= 1"


def test_a_worker_of_the_simulated_fleet_takes_its_turn():
    cluster = SimCluster("c1 w1", c1=NEW).apply(version=NEW)
    cluster.until(lambda: cluster.host("w1").status.order)
    worker = Worker(Mock(tasks=Mock(create_task=lambda coming_up: coming_up.close())), "w1", OLD)

    for _ in range(5):
        worker.work(cluster.host("w1"))

    assert (worker.version, worker.starts) == (NEW, 2)
