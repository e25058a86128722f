import json

import pytest

from agent.api.errors import BadInput
from agent.api.meta import Requirement, Selector
from agent.api.upgrade import Binary, Bundle, HostSelection
from agent.api.validation import checked
from agent.cli.autopilot import upgrade_for_plan
from agent.cli.manifests import load_objects
from tests.samples import MIRROR, OFFICIAL, SHA, VERSION

ROLE = "k0s-agent.dev/role"
PLAN = """\
apiVersion: autopilot.k0sproject.io/v1beta2
kind: Plan
metadata: {name: autopilot}
spec:
  commands:
  - k0supdate:
      version: v1.34.2+k0s.0
      platforms:
        linux-amd64: {url: "https://files.example.org/k0s"}
      targets:
        controllers: {discovery: {static: {nodes: [ctl-1]}}}
        workers: {discovery: {static: {}}}
"""
NOBODY = {"discovery": {"static": {}}}


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "plan.yaml").write_text(text)
        return upgrade_for_plan(*load_objects(str(tmp_path / "plan.yaml")))

    return load


def selecting(**selector):
    return {"discovery": {"selector": selector}}


def naming(*nodes):
    return {"discovery": {"static": {"nodes": nodes}}}


def update(controllers=NOBODY, workers=NOBODY, **fields):
    platforms = {"linux-amd64": {"url": MIRROR, "sha256": SHA}}
    targets = {"controllers": controllers, "workers": workers}
    return {"k0supdate": {"version": VERSION, "platforms": platforms, "targets": targets} | fields}


def plan(*commands):
    head = {
        "apiVersion": "autopilot.k0sproject.io/v1beta2",
        "kind": "Plan",
        "metadata": {"name": "autopilot"},
    }
    return json.dumps(
        head | {"spec": {"id": 1, "timestamp": "now", "commands": commands}, "status": {"a": 1}}
    )


@pytest.mark.parametrize("static", ["{}", "{nodes: []}", "{nodes: }"])
def test_an_empty_static_list_selects_no_workers(load, static):
    upgrade, _ = load(PLAN.replace("static: {}", f"static: {static}"))
    assert (upgrade.name, upgrade.spec.version) == ("autopilot", "v1.34.2+k0s.0")
    assert upgrade.spec.hosts == HostSelection(("ctl-1",))


def test_an_empty_selector_selects_every_worker(load):
    upgrade, _ = load(PLAN.replace("static: {}", "selector: {}"))
    assert upgrade.spec.hosts == HostSelection(("ctl-1",), Selector({ROLE: "worker"}))


def test_a_static_list_wins_over_a_selector(load):
    upgrade, warnings = load(PLAN.replace("static: {}", "static: {}, selector: {}"))
    assert upgrade.spec.hosts == HostSelection(("ctl-1",))
    assert "selector is left out" in warnings[0]


def test_a_mirror_without_checksum_imports_with_a_warning_and_installs_nothing(load):
    upgrade, (warning,) = load(PLAN)
    assert upgrade.spec.binaries == (Binary("amd64", "https://files.example.org/k0s"),)
    assert "linux-amd64 has no sha256" in warning
    with pytest.raises(BadInput, match="sha256 is missing"):
        checked(upgrade.spec)


def test_the_official_release_needs_no_checksum(load):
    upgrade, warnings = load(plan(update(naming("c1"), platforms={"linux-amd64": {"url": OFFICIAL}})))
    assert (checked(upgrade.spec), warnings) == (upgrade.spec, [])


C1 = HostSelection(("c1",))
CONTROLLERS = HostSelection(selector=Selector({ROLE: "controller"}))
EXPRESSIONS = (
    Requirement("b", "NotIn", ("2",)),
    Requirement("c", "In", ("x", "y")),
    Requirement("d", "NotIn", ("z",)),
    Requirement("e", "Exists"),
    Requirement("f", "DoesNotExist"),
    Requirement("a", "In", ("3",)),
)


@pytest.mark.parametrize(
    ("controllers", "workers", "hosts", "warning"),
    [
        (selecting(), selecting(), None, ""),
        (naming("c1"), naming("w1", "c1", 7), HostSelection(("c1", "w1", "7")), ""),
        (selecting(), naming("w1"), HostSelection(("w1",), CONTROLLERS.selector), ""),
        (NOBODY, selecting(fields="metadata.name=w2"), HostSelection(("w2",)), ""),
        (
            NOBODY,
            selecting(labels="a == 1,b!=2, c in (x, y),d notin (z),e,!f,a=3"),
            HostSelection(selector=Selector({ROLE: "worker", "a": "1"}, EXPRESSIONS)),
            "",
        ),
        (naming("c1"), None, C1, "no worker is selected"),
        (
            naming("c1"),
            selecting(fields="metadata.name!=w2"),
            C1,
            "fields (metadata.name!=w2) is not carried",
        ),
        (
            naming("c1"),
            selecting(labels="a=1", fields="metadata.name=w2"),
            HostSelection(("c1",), Selector({ROLE: "worker", "a": "1", "kubernetes.io/hostname": "w2"})),
            "now matches the label kubernetes.io/hostname",
        ),
        (selecting(labels="a=1", fields="metadata.name=c1"), NOBODY, C1, "(a=1) is left out"),
        (naming("c1"), selecting(labels="a=1,cores>4"), C1, "(a=1,cores>4) is not understood"),
        (selecting(), selecting(labels="a=1"), CONTROLLERS, "for the workers with a=1"),
        (
            selecting(labels="a=1"),
            selecting(labels="a=1"),
            HostSelection(None, Selector({"a": "1"})),
            "ControlNodes",
        ),
        (naming("c1") | {"limits": {"concurrent": 2}}, NOBODY, C1, "controllers go one at a time"),
    ],
)
def test_targets_never_select_more_hosts_in_silence(load, controllers, workers, hosts, warning):
    upgrade, warnings = load(plan(update(controllers, workers)))
    assert upgrade.spec.hosts == hosts
    assert [warning in each for each in warnings] == ([True] if warning else [])


def test_whatever_is_not_carried_over_is_named(load):
    platforms = {"linux-arm64": {"url": MIRROR, "sha256": SHA.upper()}, "windows-amd64": {"url": MIRROR}}
    workers = selecting() | {"limits": {"concurrent": 5}}
    first = update(selecting(), workers, forceupdate=True, platforms=platforms, version=VERSION[1:])
    upgrade, warnings = load(plan({"airgapupdate": {"version": "v1.30.0+k0s.0"}}, first, update()))
    assert (upgrade.spec.version, upgrade.spec.workers.max_unavailable) == (VERSION, 5)
    assert upgrade.spec.binaries == (Binary("arm64", MIRROR, SHA),)
    assert [each.split()[0] for each in warnings] == [
        "spec.commands[2].k0supdate",
        "spec.commands[0].airgapupdate",
        "forceupdate",
        "platforms.windows-amd64",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (plan(update()), "selects no host"),
        (
            plan(update(workers=selecting(fields="spec.unschedulable=false"))),
            "selects no host.*unschedulable",
        ),
        (plan({"airgapupdate": {}}), "no k0supdate command, and no bundle"),
        (plan(update(naming("c1"), {"limits": {"concurrent": 0}})), "at least 1"),
        (PLAN.replace("nodes", "node"), r"line 11.*did you mean nodes"),
        (PLAN.replace("+k0s.0", ""), "a full k0s version"),
        (PLAN.replace("autopilot.k0sproject.io", "upgrade.cattle.io"), "no Autopilot Plan, only Plan"),
        (f"{PLAN}---\n{PLAN}", "2 Plans"),
    ],
)
def test_a_plan_that_gives_no_upgrade_is_refused(load, text, cause):
    with pytest.raises(BadInput, match=cause):
        load(text)


def airgap(workers, **platforms):
    named = {name.replace("_", "-"): each for name, each in platforms.items()}
    return {"airgapupdate": {"version": VERSION, "platforms": named, "workers": workers}}


def test_an_airgap_update_becomes_bundles(load):
    bundle = airgap(selecting(), linux_amd64={"url": f"{MIRROR}.tar", "sha256": SHA})
    upgrade, warnings = load(plan(bundle, update(selecting(), selecting())))
    assert (upgrade.spec.bundles, warnings) == ((Bundle("amd64", f"{MIRROR}.tar", SHA),), [])


def test_what_a_bundle_cannot_carry_is_named(load):
    bundle = airgap(naming("w1"), linux_arm64={"url": MIRROR}, windows_amd64={"url": MIRROR, "sha256": SHA})
    upgrade, warnings = load(plan(update(selecting(), selecting()), bundle))
    assert upgrade.spec.bundles == ()
    assert [each.split()[0].removeprefix("spec.commands[1].airgapupdate.") for each in warnings] == [
        "platforms.linux-arm64",
        "platforms.windows-amd64",
        "workers",
    ]


@pytest.mark.parametrize(
    ("workers", "hosts"),
    [
        (selecting(), None),
        (naming("w1"), HostSelection(("w1",))),
        (selecting(labels="a=1"), HostSelection(None, Selector({"a": "1"}))),
    ],
)
def test_an_airgap_update_alone_brings_bundles_and_no_version(load, workers, hosts):
    upgrade, warnings = load(plan(airgap(workers, linux_amd64={"url": MIRROR, "sha256": SHA})))

    assert upgrade.spec.bundles == (Bundle("amd64", MIRROR, SHA),)
    assert (upgrade.spec.version, upgrade.spec.hosts, warnings) == (None, hosts, [])


def test_an_airgap_update_for_nobody_is_not_taken_for_everybody(load):
    with pytest.raises(BadInput, match="selects no host"):
        load(plan(airgap(NOBODY, linux_amd64={"url": MIRROR, "sha256": SHA})))
