"""A controller with no Node shows that it lives by the Lease that its k0s renews."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import msgspec

from agent.api.core import Lease
from agent.coordinator import builder

START = datetime(2030, 1, 1, tzinfo=UTC)


def lease(name, renewed):
    spec = {"holderIdentity": "x", "leaseDurationSeconds": 60, "renewTime": renewed.isoformat()}
    return msgspec.convert({"metadata": {"name": name}, "spec": spec}, Lease)


def test_one_that_is_not_renewed_lapses_and_a_slow_clock_does_not_count(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(builder, "time", SimpleNamespace(monotonic=lambda: clock.seconds))

    def get(_kind, name, _namespace=""):
        an_hour_slow = START + timedelta(seconds=clock.seconds - 3600)
        return lease(name, START if name == "k0s-ctrl-dead" else an_hour_slow)

    listed = [get(None, name) for name in ("k0s-ctrl-dead", "k0s-ctrl-slow", "w1")]
    leases = builder.ControllerLeases(SimpleNamespace(list=lambda *_: listed, get=get))
    leases.live(START)

    found = {}
    for clock.seconds in range(0, 60, 10):
        found[clock.seconds] = leases.renewed(
            {"dead", "slow", "w1"}, START + timedelta(seconds=clock.seconds)
        )

    assert found[40] == {"dead": True, "slow": True}
    assert found[50] == {"dead": False, "slow": True}
