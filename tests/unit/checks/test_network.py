import ipaddress
import socket
import sys

import psutil
import pytest

from agent.api.errors import AgentError
from agent.host.health.network import Address, Network, Route, read_network, virtual_ips

OWN = Address("eth0", "192.0.2.8/24")


@pytest.mark.parametrize(
    "moving",
    [
        Address("eth0", "192.0.2.9/24", flags=0x01),
        Address("eth0", "2001:db8::5/64", flags=0x01),
        Address("eth0", "198.51.100.7/32"),
        Address("lo", "198.51.100.7/32"),
        Address("eth0", "203.0.113.1/24"),
        Address("kube-bridge", "10.244.0.1/24"),
        Address("kube-ipvs0", "10.96.0.1/32"),
        Address("vxlan.calico", "10.244.1.0/32"),
        Address("dummyvip0", "198.51.100.7/32"),
    ],
)
def test_what_may_move_is_left_out_of_the_baseline(moving):
    network = Network((OWN, moving), (Route("eth0", "192.0.2.1"),))

    assert network.lasting(["203.0.113.1"]) == ("address 192.0.2.8", "default route via 192.0.2.1")


def test_a_clouds_only_address_counts_though_it_is_a_32():
    network = Network((Address("eth0", "192.0.2.8/32"), Address("eth0", "2001:db8::5/64")), (Route("ppp0"),))

    assert network.lasting([]) == ("address 192.0.2.8", "address 2001:db8::5", "default route on ppp0")


def test_an_address_that_moved_to_a_bridge_is_not_lost():
    before = Network((OWN,), (Route("eth0", "192.0.2.1"),)).lasting([])

    assert Network((Address("br0", OWN.cidr),)).lacks(before) == ["default route via 192.0.2.1"]


def test_virtual_addresses_come_from_the_config():
    keepalived = {"vrrpInstances": [{"virtualIPs": ["192.0.2.100/24", "2001:DB8::1/64"]}, {}]}
    spec = {"network": {"controlPlaneLoadBalancing": {"keepalived": keepalived}}}

    assert virtual_ips(spec) == ["192.0.2.100", "2001:db8::1"]
    assert virtual_ips({"network": None}) == []


def test_the_child_sees_the_addresses_that_psutil_does():
    expected = {
        each.address
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and name != "lo"
        if not ipaddress.ip_address(each.address).is_link_local
    }

    assert read_network().lacks([f"address {each}" for each in expected]) == []


def test_a_failure_to_ask_the_kernel_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyroute2", None)

    with pytest.raises(AgentError, match="cannot read this host's addresses"):
        read_network()
