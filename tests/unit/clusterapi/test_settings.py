"""What a site sets once."""

import pytest

from agent.api.errors import BadInput
from agent.api.upgrade import UpgradeSpec
from agent.clusterapi.settings import UpgradeTarget, read_settings, upgrade_spec
from agent.k0s.version import Version
from tests.samples import OFFICIAL, SHA, VERSION

MIRROR = "mirror: https://mirror.example/{version}/k0s-{arch}"
SUMS = f"checksums: {{{VERSION}: {{amd64: {SHA}}}}}"


def spec(*texts, downloads=True):
    settings = read_settings((f"layer {number}", text) for number, text in enumerate(texts))
    aim = UpgradeTarget(Version.parse(VERSION), ("w1", "w2"), ("w1",), downloads)
    return upgrade_spec(settings, aim, UpgradeSpec(paused=True, retry="1"))


@pytest.mark.parametrize(
    ("texts", "downloads", "binaries"),
    [
        ([], True, []),
        (["# nothing yet"], True, []),
        ([SUMS], True, [(OFFICIAL, SHA)]),
        ([MIRROR, SUMS], True, [(f"https://mirror.example/{VERSION}/k0s-amd64", SHA)]),
        ([MIRROR], False, []),
    ],
)
def test_where_the_binary_comes_from(texts, downloads, binaries):
    found = spec(*texts, downloads=downloads).binaries

    assert [(each.url.replace("%2B", "+"), each.sha256) for each in found] == binaries


def test_a_later_layer_overrides_field_by_field_and_replaces_a_list():
    gate = "gates: [{name: %s, prometheus: {url: 'https://p.example', query: up}}]"

    found = spec("drain: {force: true, timeout: 1m}", gate % "a", "drain: {timeout: 2m}", gate % "b")

    assert (found.drain.force, found.drain.timeout) == (True, "2m")
    assert [each.name for each in found.gates] == ["b"]


def test_a_site_can_waive_the_wait_for_removed_apis():
    assert spec('allowRemovedApis: "1.32"').allow_removed_apis == "1.32"


def test_what_a_person_set_in_the_upgrade_stays():
    assert (spec().paused, spec().retry, spec("retry: '2'").retry) == (True, "1", "2")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (MIRROR, f"no checksums for {VERSION}"),
        ("mirror: https://mirror.example/k0s", "has no {version}"),
        ("probaton: 1m", "did you mean probation"),
        ("probation: soon", "a duration"),
        ("version: v1.35.0+k0s.0", "version"),
        (SUMS.replace(SHA, "abc"), "64 hexadecimal digits"),
        (SUMS.replace("+k0s.0", ""), "is not a k0s version"),
        ("probation: 1m\n---\nprobation: 2m", "2 YAML documents"),
        ("gates: [", "layer 0"),
        ("- a list", "layer 0"),
    ],
)
def test_a_fault_is_named(text, said):
    with pytest.raises(BadInput) as raised:
        spec(text)

    assert said in str(raised.value)
