import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.api.host import Result, Role
from agent.k0s.hazards import VersionChange, always_reads_token, hazards_of, point_of_no_return
from agent.k0s.version import Version

DROP_IN = "/etc/k0s/containerd.d/gpu.toml"


def found(running, target, role=Role.WORKER, **facts):
    move = VersionChange(Version.parse(f"{running}+k0s.0"), Version.parse(f"{target}+k0s.0"), role, **facts)
    return [(hazard.result, finding) for hazard, finding in hazards_of(move)]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("version = 2\n", "version = 2"),
        ("version=2 # old\r\n", "version = 2"),
        ('version = "3"\n', "version = '3'"),
        ('[plugins."io.containerd.grpc.v1.cri".registry]\n', 'a plugins."io.containerd.grpc.v1.cri" table'),
        ("[plugins]\n'io.containerd.grpc.v1.cri'.x = 1\n", 'a plugins."io.containerd.grpc.v1.cri" table'),
        ("[plugins\n", "not TOML"),
    ],
)
def test_an_old_drop_in_is_refused_by_name(text, fault):
    [(result, finding)] = found("1.35.2", "1.36.1", target_containerd="2.3.1", drop_ins={DROP_IN: text})

    assert result is Result.FAIL
    assert f"{DROP_IN} ({fault}" in finding


@pytest.mark.parametrize(
    ("containerd", "text"),
    [
        ("1.7.30", "version = 2\n"),
        ("", "version = 2\n"),
        ("2.3.1", "version = 3\n"),
        ("2.3.1", '# version = 2\n# [plugins."io.containerd.grpc.v1.cri"]\n'),
        ("2.3.1", "[debug]\nversion = 2\n"),
        ("2.3.1", ""),
    ],
)
def test_drop_ins_that_are_not_of_the_old_format_pass(containerd, text):
    assert found("1.35.2", "1.36.1", target_containerd=containerd, drop_ins={DROP_IN: text}) == []


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text('version=23[]."plugins\n# '))
def test_any_drop_in_is_either_accepted_or_named(text):
    hazards = found("1.35.2", "1.36.1", target_containerd="2.3.1", drop_ins={DROP_IN: text})

    assert all(result is Result.FAIL and DROP_IN in finding for result, finding in hazards)


@pytest.mark.parametrize(
    ("target", "role", "ignores", "allows", "refused"),
    [
        ("1.35.2", Role.WORKER, False, False, True),
        ("1.35.2", Role.SINGLE, True, False, True),
        ("1.36.1", Role.CONTROLLER_WORKER, False, True, True),
        ("1.35.2", Role.WORKER, True, True, False),
        ("1.35.2", Role.CONTROLLER, False, False, False),
        ("1.34.9", Role.WORKER, False, False, False),
    ],
)
def test_cgroup_v1_needs_both_overrides(target, role, ignores, allows, refused):
    hazards = found(
        "1.34.3", target, role, cgroup_v1=True, ignores_preflight=ignores, kubelet_allows_cgroup_v1=allows
    )

    finding = f"this host uses cgroup v1, on which v{target}+k0s.0 does not start a kubelet"
    assert hazards == ([(Result.FAIL, finding)] if refused else [])


@pytest.mark.parametrize(
    ("running", "target", "results"),
    [
        ("3.5.25", "3.6.5", [Result.FAIL, Result.WARN]),
        ("v3.5.9", "v3.6.5", [Result.FAIL, Result.WARN]),
        ("3.5.32", "3.6.5", [Result.WARN]),
        ("3.5.21", "3.5.27", []),
        ("3.6.5", "3.6.8", []),
        ("", "", []),
    ],
)
def test_etcd_is_judged_by_its_own_version(running, target, results):
    hazards = found("1.33.4", "1.34.3", Role.CONTROLLER, running_etcd=running, target_etcd=target)

    assert [result for result, _ in hazards] == results
    assert point_of_no_return(running, target) == bool(results)


@pytest.mark.parametrize(
    ("running", "target", "role", "noted"),
    [
        ("1.29.4", "1.30.0", Role.CONTROLLER_WORKER, True),
        ("1.29.4", "1.30.1", Role.CONTROLLER_WORKER, False),
        ("1.29.3", "1.29.4", Role.CONTROLLER_WORKER, False),
        ("1.29.4", "1.30.0", Role.WORKER, False),
    ],
)
def test_an_unfixed_target_is_noted_where_it_could_deadlock(running, target, role, noted):
    assert [result for result, _ in found(running, target, role)] == ([Result.WARN] if noted else [])


def test_a_release_newer_than_any_known_only_warns():
    [(result, finding)] = found("1.98.0", "1.99.0")

    assert result is Result.WARN
    assert finding.startswith("v1.99.0+k0s.0 is newer than ")


@pytest.mark.parametrize(
    ("version", "reads"),
    [
        ("v1.35.1+k0s.0", True),
        ("v1.35.1-rc.3+k0s.0", True),
        ("v1.35.1+k0s.1", False),
        ("v1.34.10+k0s.0", False),
    ],
)
def test_one_release_reads_its_token_at_every_start(version, reads):
    assert always_reads_token(Version.parse(version)) == reads
