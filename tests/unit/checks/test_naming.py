"""The name that a host joined under, which tells that it has been renamed even outside a turn."""

import pytest

from agent.api.host import Role
from agent.host.health.node import joined_as


@pytest.mark.parametrize("node", ["w1", "ip-10-0-0-1.eu-west-1.compute.internal"])
def test_the_kubelets_certificate_tells_the_name_that_the_cluster_knows(make_host, node):
    host = make_host()
    host.issue_certificate(node)

    assert joined_as(host.install, host.process) == node


def test_a_controller_with_no_kubelet_has_joined_as_no_node(make_host):
    host = make_host(Role.CONTROLLER)

    assert joined_as(host.install, host.process) is None
