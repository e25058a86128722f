"""`restart` and `reboot` inherit nothing, and take nothing away from a run or a policy."""

from datetime import UTC, datetime

import pytest

from agent.api.requests import REQUESTS_ANNOTATION

EARLIER = "2025-01-01T09:00:00Z"


def earlier_reboot(api, phase, **more):
    spec = {"version": None, "reboot": {"after": EARLIER}} | more
    api.upgrade(name="reboot", **spec)
    api.status(phase, name="reboot", run={"rebootAfter": EARLIER})


@pytest.mark.parametrize("phase", ["Complete", "Halted"])
def test_a_second_reboot_keeps_no_flag_skip_or_status_of_the_first(api, agentctl, phase):
    earlier_reboot(api, phase, hosts={"names": ["c1", "w1"]}, probation="1s", drain={"force": True})
    api.put(
        "upgrades", "reboot", {"metadata": {"annotations": {REQUESTS_ANNOTATION: '{"run":1,"skip":["w1"]}'}}}
    )

    assert agentctl("reboot", "--hosts", "w1", "--no-wait").out == "Upgrade reboot replaced.\n"

    stored = api.objects["upgrades"]["reboot"]
    assert (stored["spec"].keys(), stored["spec"]["hosts"]) == ({"reboot", "hosts"}, {"names": ["w1"]})
    assert "status" not in stored and REQUESTS_ANNOTATION not in stored["metadata"]["annotations"]


@pytest.mark.parametrize(
    ("phase", "more", "said"),
    [
        ("Rolling", {}, "has not ended"),
        ("Paused", {}, "has not ended"),
        ("Complete", {"reboot": {"after": "2099-01-01T00:00:00Z"}}, "has not ended"),
        ("Complete", {"reboot": {"whenNeeded": True}}, "standing policy (reboot.whenNeeded)"),
        ("Complete", {"version": "v1.33.4+k0s.0"}, "standing policy (version)"),
    ],
)
@pytest.mark.parametrize("flag", ["--no-wait", "--dry-run"])
def test_an_unfinished_run_or_a_policy_is_not_replaced(api, agentctl, phase, more, said, flag):
    earlier_reboot(api, phase, **more)

    done = agentctl("reboot", flag)

    assert (done.status, api.writes) == (1, []) and said in done.err


def test_a_run_that_begins_in_between_is_not_deleted(api, agentctl):
    earlier_reboot(api, "Complete")
    api.before_write = [lambda: api.status("Rolling", name="reboot", run={"id": 2})]

    assert (agentctl("reboot", "--no-wait").status, api.writes) == (1, [])


def test_the_time_of_the_request_is_the_api_servers(api, agentctl):
    api.time = datetime(2099, 1, 1, tzinfo=UTC)

    agentctl("restart", "--no-wait")

    assert api.objects["upgrades"]["restart"]["spec"] == {"restart": {"after": "2099-01-01T00:00:01Z"}}
