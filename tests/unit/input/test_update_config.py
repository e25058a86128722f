"""An Autopilot UpdateConfig, imported."""

import pytest

from agent.api.errors import BadInput
from agent.api.upgrade import Follow, Window
from agent.cli.autopilot import upgrade_for_config

PERIODIC = {
    "type": "periodic",
    "periodic": {"days": ["Tuesdays", "Friday"], "startTime": "13:00", "length": "2h"},
}
EVERY = {"discovery": {"selector": {}}}


def imported(**spec):
    document = {"apiVersion": "autopilot.k0sproject.io/v1beta2", "kind": "UpdateConfig", "spec": spec}
    upgrade, warnings = upgrade_for_config("it", document)
    return upgrade.spec, " ".join(warnings)


def test_the_channel_the_window_the_pace_and_the_bundles_carry_over():
    targets = {"controllers": EVERY, "workers": EVERY | {"limits": {"concurrent": 3}}}
    commands = [{"k0supdate": {"targets": targets}}, {"airgapupdate": {"workers": EVERY}}]

    spec, said = imported(
        channel="stable/v1.36",
        updateServer="m.example/",
        upgradeStrategy=PERIODIC,
        planSpec={"commands": commands},
    )

    assert spec.follow == Follow("1.36", "https://m.example/stable/v1.36/index.yaml", bundles=True)
    assert [(each.start, each.end, len(each.days)) for each in spec.windows] == [("13:00", "15:00", 2)]
    assert (spec.hosts, spec.workers.max_unavailable) == (None, 3)
    assert "Delete the UpdateConfig" in said and "set its timeZone" in said


def test_the_abandoned_server_gives_way_to_the_official_list():
    spec, said = imported(upgradeStrategy={"cron": "0 12 * * TUE"})

    assert (spec.follow, spec.windows, spec.paused) == (Follow(), (), True)
    assert "ends at k0s 1.29" in said and "add spec.windows" in said


def test_a_window_ends_at_midnight_as_autopilots_does():
    late = {"type": "periodic", "periodic": {"startTime": "23:00", "length": "4h"}}

    assert imported(upgradeStrategy=late)[0].windows == (Window("23:00", "24:00"),)


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"upgradeStrategy": {"type": "periodic"}}, "needs a startTime"),
        ({"planSpec": {"commands": [{"airgapupdate": {}}]}}, "only an airgapupdate"),
        ({"chanel": "stable"}, "channel"),
    ],
)
def test_what_cannot_be_converted_is_refused(spec, said):
    with pytest.raises(BadInput, match=said):
        imported(**spec)
