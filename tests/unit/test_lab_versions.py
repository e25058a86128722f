"""The lab takes the Kubernetes that conda-forge has on the day."""

import pytest

from tests.lab import cache, conda, kubernetes
from tests.lab.base import LabError


@pytest.fixture
def forge(tmp_path, monkeypatch):
    """The versions of each package on a channel that a test may change, behind an empty cache."""
    offered = {
        f"kubernetes-{name}": {"1.32.3", "1.33.2", "1.33.4", "1.34.3"}
        for name in ("server", "node", "client")
    }

    def fetch(specs, programs, into):
        for name, version in (spec.split("==") for spec in specs):
            if version not in offered[name]:
                raise LabError(f"conda-forge has no {name} {version}")
        for program in programs:
            (into / program).write_text(f"{program} v{version}.")

    monkeypatch.setattr(conda, "fetch", fetch)
    monkeypatch.setattr(conda, "versions", lambda *names: set.intersection(*map(offered.get, names)))
    monkeypatch.setattr(cache, "CACHE", tmp_path)
    monkeypatch.setattr(kubernetes, "CACHE", tmp_path)
    monkeypatch.setattr(kubernetes, "SHARE", tmp_path / "share")
    return offered


def kubelet(k0s_version):
    return (kubernetes.programs(kubernetes.nearest(k0s_version)) / "kubelet").read_text()


def test_a_patch_that_one_package_lacks_gives_way_to_the_nearest(forge):
    forge["kubernetes-node"].remove("1.33.2")

    assert kubelet("v1.33.2+k0s.0") == "kubelet v1.33.4."
    assert kubernetes.programs("1.33.2") == kubernetes.programs("1.33.4")


def test_what_was_fetched_stays_when_it_is_dropped(forge):
    assert kubelet("v1.33.1+k0s.0") == "kubelet v1.33.2."
    forge["kubernetes-node"].remove("1.33.2")

    assert kubelet("v1.33.1+k0s.0") == "kubelet v1.33.2."
    assert kubernetes.kube_proxy("v1.33.1+k0s.0").read_text() == "kube-proxy v1.33.4."


@pytest.mark.parametrize(("k0s", "reported"), [("v1.36.3+k0s.2", "1.36.3"), ("v1.35.12+k0s.0", "1.35.9")])
def test_a_later_minor_is_the_newest_under_its_own_version(forge, k0s, reported):
    assert kubernetes.nearest(k0s) == reported
    assert kubelet(k0s) == f"kubelet v{reported}."
    assert kubelet("v1.34.3+k0s.0") == "kubelet v1.34.3."


def test_a_minor_older_than_all_is_refused_by_name(forge):
    with pytest.raises(LabError, match=r"no Kubernetes 1\.29\.4"):
        kubernetes.nearest("v1.29.4+k0s.0")
