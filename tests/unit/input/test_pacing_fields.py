import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.api.errors import BadInput
from agent.api.upgrade import Binary, Bundle, RestartSpec, UpgradeSpec, Window
from agent.api.upgradekinds import FREEZE
from agent.api.validation import checked
from agent.cli.manifests import load_manifests, manifest
from agent.k0s.version import Version
from agent.runtime.documents import dump_yaml
from tests.pacing_samples import CAUGHT, GOOD, NOT_CAUGHT, ONE_O_CLOCK, STOP, prometheus
from tests.samples import MIRROR, SHA, VERSION

BAD = CAUGHT + NOT_CAUGHT
versions = st.from_regex(r"v1\.(9|10)\.(2|11)(-(alpha|beta|rc)\.(2|10))?\+k0s\.(2|10)", fullmatch=True)


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "upgrade.yaml").write_text(text)
        return load_manifests(str(tmp_path / "upgrade.yaml"))[0]

    return load


@pytest.mark.parametrize("good", dict(GOOD).values(), ids=dict(GOOD))
def test_a_good_upgrade_is_printed_in_a_form_that_reads_back_the_same(load, good):
    (upgrade,) = load(json.dumps(good))

    assert load(dump_yaml(manifest(upgrade))) == [upgrade]


@pytest.mark.parametrize(("bad", "cause"), [each[1:] for each in BAD], ids=[each[0] for each in BAD])
def test_a_bad_upgrade_is_refused_with_its_cause(load, bad, cause):
    with pytest.raises(BadInput) as caught:
        load(json.dumps(bad))

    assert cause in str(caught.value)


def test_each_value_gets_its_one_spelling():
    spec = checked(
        UpgradeSpec(
            VERSION,
            binaries=(Binary("amd64", MIRROR, SHA, VERSION[1:]), Binary("amd64", MIRROR, SHA, STOP[1:])),
            bundles=(Bundle("x86_64", MIRROR, f"sha256:{SHA.upper()}"),),
            windows=(Window("2:00", "4:30", ("SATURDAY", "sun")),),
        )
    )

    assert [binary.version for binary in spec.binaries] == [None, STOP]
    assert spec.bundles == (Bundle("amd64", MIRROR, SHA),)
    assert spec.windows == (Window("02:00", "04:30", ("Sat", "Sun")),)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(versions, versions)
def test_what_is_above_the_target_agrees_with_releases(stop, target):
    try:
        checked(UpgradeSpec(target, (Binary("amd64", MIRROR, SHA, stop),)))
    except BadInput:
        assert Version.parse(stop) > Version.parse(target)
    else:
        assert Version.parse(stop) <= Version.parse(target)


@pytest.mark.parametrize("field", [{"url": "ftp://me:hunter2@example"}, {"ca": "PRIVATE KEY hunter2"}])
def test_a_refusal_quotes_no_secret(load, field):
    with pytest.raises(BadInput) as caught:
        load(json.dumps(prometheus(**field)))

    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("written", "days"),
    [
        ("Mon-Fri", "Mon Tue Wed Thu Fri"),
        ("friday-MONDAY", "Fri Sat Sun Mon"),
        ("Tue-Tue", "Tue"),
        ("Sun Mon-Tue Tue-Wed", "Sun Mon Tue Wed"),
    ],
)
def test_a_range_of_days_covers_both_of_its_ends(written, days):
    spec = checked(UpgradeSpec(VERSION, windows=(Window("2:00", "4:30", tuple(written.split())),)))

    assert spec.windows[0].days == tuple(days.split())


@pytest.mark.parametrize("time", ONE_O_CLOCK)
def test_each_spelling_of_a_time_means_the_same_in_an_upgrade_and_in_a_freeze(tmp_path, time):
    freeze = {"apiVersion": FREEZE.api_version, "kind": "Freeze", "metadata": {"name": "a"}}
    (file := tmp_path / "freeze.yaml").write_text(json.dumps(freeze | {"spec": {"until": time}}))

    (validated,), stored = load_manifests(str(file))[1], FREEZE.decode(file.read_bytes())

    assert validated.spec.until == stored.spec.until == datetime(2027, 1, 10, 1, tzinfo=UTC)
    assert checked(UpgradeSpec(restart=RestartSpec(time))).restart.after == "2027-01-10T01:00:00Z"
