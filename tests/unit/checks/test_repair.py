"""The preflight of a host that goes back from a failed release."""

from pathlib import Path

import pytest

from agent.api.host import Result, Role
from agent.host.checks import Subject, preflight
from agent.host.downloads.kept import remember, stage_kept
from agent.host.files import placement
from agent.host.state.values import Kept
from agent.k0s.commands import components
from agent.k0s.etcd import EtcdView
from agent.k0s.install import EtcdMember
from agent.runtime.files import sha256_of

GOOD, FAILED = "v1.33.3+k0s.0", "v1.33.4+k0s.0"


def failures(host, etcd="3.5.33", repair=True):
    old = host.write_binary(host.folder / "bin/old", GOOD, etcd)
    placement.make_staging_folder(host.binary)
    remember(host.binary, Kept(sha256_of(old), str(old)), components(old), components(host.binary))
    staged = stage_kept(Path(host.binary), FAILED, GOOD)
    found = preflight(Subject(host.install, GOOD, staged, endpoints=(host.api.url,), repair=repair))
    return {each.name: each.finding for each in found.findings if each.result is Result.FAIL}


@pytest.mark.parametrize("role", Role)
def test_a_host_whose_k0s_is_down_may_be_repaired_and_nothing_else(make_host, role):
    host = make_host(role)
    host.stop()
    host.etcd, host.silent_peers = EtcdView(problem="etcd cannot be asked"), ["c2"]
    host.api.answers["/readyz"] = "not ready"

    assert failures(host) == {}
    assert "service" in failures(host, repair=False)


def test_a_working_etcd_member_is_not_repaired_at_the_cost_of_the_quorum(make_host):
    host = make_host(Role.CONTROLLER)
    host.etcd = EtcdView(
        "node-1", members=(EtcdMember("node-1", "1", ""), EtcdMember("c2", "2", "")), healthy=True
    )
    host.silent_peers = ["c2"]

    assert failures(host) == {"etcd": "etcd members do not answer: c2"}


def test_a_migrated_datastore_still_bars_the_way_back(make_host):
    host = make_host(Role.CONTROLLER, etcd="3.6.5")
    host.stop()

    assert "etcd has moved from 3.5 to 3.6" in failures(host)["skew"]
