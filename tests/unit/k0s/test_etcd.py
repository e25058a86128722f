import ssl

import pytest

from agent.k0s import etcd
from agent.k0s.etcd import EtcdView, cluster_version, etcd_view, silent_peers
from agent.k0s.install import EtcdMember
from tests.server import self_signed, server_tls

MEMBERS = (EtcdMember("ctl-1", "ff", "https://192.0.2.1:2380"), EtcdMember("10", "10", ""))


@pytest.fixture
def member(write, serve, tmp_path):
    """Serves answers to clients with a certificate. One self-signed certificate plays every part."""
    certificate, secret = self_signed(name="etcd")
    for each in ("etcd/ca", "etcd/peer", "apiserver-etcd-client"):
        write({f"data/pki/{each}.crt": certificate, f"data/pki/{each}.key": secret})
    tls = server_tls(tmp_path / "server.pem", certificate + secret)
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_verify_locations(tmp_path / "data/pki/etcd/ca.crt")
    return lambda answers: serve(answers, tls=tls).url


@pytest.mark.parametrize(
    ("leader", "health", "view"),
    [
        ({"leader": "255"}, (200, {"health": "true"}), EtcdView("ctl-1", True, MEMBERS, True)),
        ({"leader": "16"}, (200, {"health": "true"}), EtcdView("ctl-1", False, MEMBERS, True)),
        (
            {},
            (503, {"health": "false", "reason": "RAFT NO LEADER"}),
            EtcdView("ctl-1", False, MEMBERS, False, "etcd is unhealthy: RAFT NO LEADER"),
        ),
    ],
)
def test_the_view_of_the_local_member(member, make_install, monkeypatch, leader, health, view):
    listed = [{"ID": "255", "name": "ctl-1", "peerURLs": ["https://192.0.2.1:2380"]}, {"ID": "16"}]
    answers = {
        "/v3/maintenance/status": (200, {"header": {"member_id": "255"}, **leader}),
        "/v3/cluster/member/list": (200, {"members": listed}),
        "/health": health,
    }
    monkeypatch.setattr(etcd, "LOCAL_URL", member(answers))
    assert etcd_view(make_install()) == view


def test_missing_certificates_are_a_problem_and_not_a_crash(make_install):
    view = etcd_view(make_install())
    assert not view.healthy
    assert "pki/etcd/ca.crt: No such file" in view.problem


def saying(version):
    return {"/version": (200, {"etcdcluster": version})} if version else {}


def test_silent_peers(member, make_install):
    members = [
        EtcdMember("a", "1", member(saying("3.5.0"))),
        EtcdMember("b", "2", member({})),
        EtcdMember("c", "3", ""),
    ]
    assert silent_peers(make_install(), members) == ["b", "c"]


@pytest.mark.parametrize(
    ("local", "peers", "version"),
    [
        ("3.5.0", [], "3.5.0"),
        ("3.5.0", ["3.10.0", "3.6.0"], "3.10.0"),
        (None, ["not_decided", "3.5.0"], "3.5.0"),
        ("not_decided", [None], None),
    ],
)
def test_the_cluster_s_version_is_the_highest_answer(
    member, make_install, monkeypatch, local, peers, version
):
    monkeypatch.setattr(etcd, "LOCAL_URL", member(saying(local)))
    assert cluster_version(make_install(), [member(saying(peer)) for peer in peers]) == version
