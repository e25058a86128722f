"""Who holds the Lease."""

import random
from datetime import timedelta

import pytest

from agent.api import kinds
from agent.api.meta import NAMESPACE
from agent.api.slots import LEASE_NAME
from agent.coordinator import loop
from agent.coordinator.election import DURATION, RENEW_EVERY, Election
from agent.coordinator.loop import is_newer
from tests.sim.api import Api


@pytest.fixture
def api():
    return Api()


def lease(api):
    return api.get(kinds.LEASE, LEASE_NAME, NAMESPACE)


def due(api, election, clock, skew=0):
    election.observe(lease(api), clock)
    return election.due(lease(api), clock, api.now + timedelta(seconds=clock + skew))


def leads(api, election, clock):
    election.observe(lease(api), clock)
    return election.leads(lease(api), clock)


def campaign(api, election, clock, skew=0):
    if write := due(api, election, clock, skew):
        api.apply(write)
    return leads(api, election, clock)


def test_of_two_that_race_for_it_one_wins(api):
    a, b = Election("a"), Election("b")
    writes = [due(api, a, 0), due(api, b, 0)]

    assert [api.apply(write) for write in writes] == [200, 409]
    assert (leads(api, a, 0), leads(api, b, 0)) == (True, False)


def test_the_holder_renews_only_when_it_is_time(api):
    a = Election("a")
    campaign(api, a, 0)

    assert [bool(due(api, a, clock)) for clock in (RENEW_EVERY - 1, RENEW_EVERY)] == [False, True]


def test_a_holder_that_cannot_renew_stops_leading_by_the_time_that_another_starts(api):
    a, b = Election("a"), Election("b")
    campaign(api, a, 0)
    campaign(api, b, 0)
    late = due(api, a, RENEW_EVERY)

    assert (leads(api, a, DURATION - 1), campaign(api, b, DURATION - 1)) == (True, False)
    assert (leads(api, a, DURATION), campaign(api, b, DURATION)) == (False, True)
    assert api.apply(late) == 409


@pytest.mark.parametrize("skew", [-86400, 86400])
def test_a_wrong_wall_clock_neither_loses_the_lease_nor_keeps_it(api, skew):
    a, b = Election("a"), Election("b")

    assert all(campaign(api, a, clock, skew) and not campaign(api, b, clock) for clock in range(61))
    assert campaign(api, b, 60 + DURATION)


def test_a_resignation_hands_over_at_once_and_keeps_the_slots(api):
    a, b = Election("a"), Election("b")
    campaign(api, a, 0)
    api.put(kinds.LEASE, LEASE_NAME, {"metadata": {"annotations": {"slots": "kept"}}}, NAMESPACE)
    assert b.resignation(lease(api)) is None

    api.apply(a.resignation(lease(api)))
    assert (campaign(api, b, 1), leads(api, a, 1)) == (True, False)
    assert lease(api).metadata.annotations == {"slots": "kept"}


@pytest.mark.parametrize("takes", [6, 10, 30])
def test_where_writes_are_slow_the_lease_outlasts_a_write_of_slots_and_a_renewal(api, takes):
    a, b = Election("a"), Election("b")
    campaign(api, a, 0)
    api.apply(a.due(lease(api), 0, api.now, takes) or a.due(lease(api), RENEW_EVERY, api.now, takes))
    leads(api, a, 0), leads(api, b, 0)
    longest = RENEW_EVERY + 2 * takes

    assert (leads(api, a, longest), campaign(api, b, longest)) == (True, False)
    assert a.due(lease(api), 0, api.now, takes) is None

    # It is short again as soon as writes are quick.
    campaign(api, a, longest)
    assert lease(api).spec.lease_duration_seconds == DURATION


def test_a_write_of_slots_is_no_renewal(api):
    a, b = Election("a"), Election("b")
    campaign(api, a, 0)
    campaign(api, b, 0)
    api.put(kinds.LEASE, LEASE_NAME, {"metadata": {"annotations": {"slots": "new"}}}, NAMESPACE)

    assert campaign(api, b, DURATION)


def test_two_coordinators_on_cloned_hosts_never_both_lead(api, monkeypatch):
    # Both are made on this one machine, so they share its hostname, machine id and even their process id.
    monkeypatch.setattr(loop.Cache, "start", lambda cache: None)
    clones = [loop.Coordinator(client=None)._election for _ in range(2)]
    dice, clock, leaders = random.Random(4), 0, set()

    for _ in range(500):
        clock += dice.choice((1, 1, RENEW_EVERY, DURATION))
        campaign(api, dice.choice(clones), clock)
        leading = [each.identity for each in clones if leads(api, each, clock)]
        assert len(leading) <= 1
        leaders.update(leading)

    assert len(leaders) == 2


@pytest.mark.parametrize(
    ("theirs", "newer"), [("0.10.0", True), ("1.0.0", True), ("0.9.0", False), ("0.2.9", False), ("", False)]
)
def test_only_the_crds_of_a_newer_agent_are_left_alone(theirs, newer):
    assert is_newer(theirs, "0.9.0") == newer
