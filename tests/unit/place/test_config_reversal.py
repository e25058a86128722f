"""Removing fields of k0s's config, and taking a change back from the values that a controller has kept."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from agent.api.configpatch import merged, reversal
from agent.api.errors import AgentError
from agent.api.host import Host, HostSpec, Step, WantedConfig
from agent.api.upgrade import ConfigChange
from agent.host import work
from agent.host.files import compare, k0sconfig, swap
from agent.host.state.observation import Running
from agent.runtime import paths
from tests.unit.host.kit import OLD

A, B = {"name": "a", "chartname": "one/a", "version": "1"}, {"name": "b", "chartname": "two/b"}
ONE, TWO = {"name": "one", "url": "https://one.example"}, {"name": "two", "url": "https://two.example"}


def helm(**fields):
    return {"extensions": {"helm": fields}}


def flags(**values):
    return {"api": {"extraArgs": values}}


def profile(name="p", **values):
    return {"workerProfiles": [{"name": name, "values": values}]}


def removing(*fields, spec=None):
    return ConfigChange(spec, remove=fields).change


@pytest.mark.parametrize(
    ("before", "path", "after"),
    [
        (flags(v="2", w="3"), "api.extraArgs.v", flags(w="3")),
        (flags(**{"a.b": "2", "a": "3"}), r"api.extraArgs.a\.b", flags(a="3")),
        (helm(charts=[A, B]), "extensions.helm.charts.a", helm(charts=[B])),
        (helm(repositories=[ONE]), "extensions.helm.repositories.one", helm()),
        (profile(maxPods=9, podsPerCore=2), "workerProfiles.p.values.maxPods", profile(podsPerCore=2)),
    ],
)
def test_a_path_removes_its_field_alone(before, path, after):
    assert merged(before, removing(path)) == after


@pytest.mark.parametrize(
    "before", [{}, {"api": {"port": 1}}, helm(charts=[]), helm(charts=[B]) | profile("q")]
)
def test_removing_what_is_absent_changes_nothing(before):
    change = removing("api.extraArgs.v", "extensions.helm.charts.a", "workerProfiles.p.values.maxPods")

    assert merged(before, change) == before


def test_a_path_below_another_adds_nothing_to_it():
    assert removing("api.extraArgs.v", "api.extraArgs") == removing("api.extraArgs")


@pytest.mark.parametrize(
    ("before", "change"),
    [
        ({}, {"storage": {"etcd": {"extraArgs": {"v": "2"}}}}),
        ({}, profile(maxPods=9, evictionHard={"memory.available": "1Gi"})),
        ({}, helm(repositories=[ONE])),
        ({"api": {}}, flags(v="2")),
        ({"api": {"sans": ["a"]}}, {"api": {"sans": []}}),
        ({"telemetry": {"enabled": False}}, {"telemetry": {"enabled": True}}),
        (flags(v="1", w="2"), removing("api.extraArgs", spec={"api": {"port": 1}})),
        (helm(charts=[A]), removing("extensions.helm.charts.a")),
        (helm(charts=[A]), helm(charts=[{"name": "a", "version": "2", "values": "x: 1"}])),
    ],
)
def test_a_reversal_leads_back_exactly(before, change):
    assert merged(merged(before, change), reversal(before, change, {})) == before


def test_a_later_edit_of_a_section_that_the_change_made_stays():
    assert merged(flags(v="2", later="1"), reversal({}, flags(v="2"), {})) == flags(later="1")


def test_an_added_chart_stays_with_its_repository():
    before, change = helm(charts=[A]), helm(charts=[{"name": "a", "version": "2"}, B], repositories=[TWO])

    after = merged(merged(before, change), reversal(before, change, {}))

    assert after == helm(charts=[A, B], repositories=[TWO])


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "OLD_CONFIG_DIR", tmp_path / "old-config")
    (tmp_path / "k0s.yaml").write_text("spec: {api: {extraArgs: {v: new}}}")
    return SimpleNamespace(config_file=str(tmp_path / "k0s.yaml"), dynamic_config=False)


def test_within_a_series_the_first_values_are_kept_and_a_new_series_forgets_them(install):
    k0sconfig.save_old_values("k0s", "one", flags(v="first"), flags(v="second"))
    k0sconfig.save_old_values("k0s", "one", flags(v="second"), flags(v="third", w="1"))
    assert merged(flags(v="third", w="1"), k0sconfig.undo_of("k0s", "one")) == flags(v="first")

    k0sconfig.save_old_values("k0s", "two", flags(v="third"), flags(v="fourth"))
    assert (k0sconfig.undo_of("k0s", "one"), k0sconfig.undo_of("k0s", "two")) == (None, flags(v="third"))


def test_a_step_whose_old_values_are_lost_is_never_done(install):
    step = Step("hash", "k0s", 2, undo_config="one")
    step = compare.with_old_values(Host(spec=HostSpec(step=step))).spec.step

    assert not work.in_effect(step, Running(install, OLD, "v1.34.3+k0s.0"), switched=False)
    with pytest.raises(AgentError, match="no longer has the old values"):
        swap._keep_config(SimpleNamespace(step=step, install=install), None)


def test_the_file_is_read_only_when_it_changes_and_only_fields_are_reported(install, monkeypatch):
    reads, read = [], compare.startup_config
    monkeypatch.setattr(compare, "startup_config", lambda each: reads.append(each) or read(each))
    k0sconfig.save_old_values("k0s", "one", flags(v="secret"), flags(v="new"))
    host = Host(spec=HostSpec(configs=(WantedConfig("k0s", "hash", flags(v="new")),)))
    comparison = compare.ConfigComparison()

    (first,), _ = comparison.statuses(host, install), comparison.statuses(host, install)
    Path(install.config_file).write_text("spec: {api: {extraArgs: {v: secret}}}")
    (second,) = comparison.statuses(host, install)

    assert (first.differing, first.changed) == ((), ("api.extraArgs.v",))
    assert (second.differing, second.changed, len(reads)) == (("api.extraArgs.v",), (), 2)
