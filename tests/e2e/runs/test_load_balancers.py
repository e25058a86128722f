"""A Node leaves external load balancers while it is drained."""

from tests.e2e import workloads
from tests.e2e.kit import by_name, create, eventually, next_build, release_spec, start, status, until_phase


def test_a_node_is_out_of_load_balancers_during_its_drain_and_back_after_an_abort(start_lab):
    lab = start_lab(workers=3)
    label = "node.kubernetes.io/exclude-from-external-load-balancers"
    lab.kubectl("label", "node", lab.node_name("w3"), f"{label}=")
    template = workloads.pod("db", affinity=workloads.preferring(lab.node_name("w1")))
    create(lab, workloads.deployment(template, 1), workloads.budget("db", 1))
    workloads.until_ready(lab, "db", 1)

    start(lab, release_spec(lab, next_build(lab), on=["w1"], drain={"enabled": True}))
    eventually(lambda: "disruption budget" in status(lab).get("message", ""), "the drain to be held")
    assert set(by_name(lab, "nodes", "-l", label)) == {lab.node_name("w1"), lab.node_name("w3")}

    lab.agentctl("abort")
    until_phase(lab, "Halted")
    assert set(by_name(lab, "nodes", "-l", label)) == {lab.node_name("w3")}
