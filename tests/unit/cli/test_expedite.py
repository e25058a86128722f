"""Abbreviated versions, --now, and `agentctl upgrade` on an Upgrade that follows a list."""

import json

import pytest

from agent.api.requests import EXPEDITE_ANNOTATION
from tests.unit.cli.conftest import NEW, OLD

WINDOWS = [{"days": ["mon"], "start": "01:00", "end": "01:01"}]


def annotations(api, name="k0s"):
    return api.objects["upgrades"][name]["metadata"].get("annotations", {})


def answering(api, name="k0s", **answer):
    """The coordinator answers at the command's first look. Gives a list that then holds the request."""
    seen = []

    def coordinate():
        seen.append(json.loads(annotations(api, name)[EXPEDITE_ANNOTATION]))
        status = {"expedited": {"id": seen[0]["id"], "askedBy": "ada", **answer}}
        api.put("upgrades", name, {"status": status | {"follow": {"source": "", "chosen": {"version": NEW}}}})

    api.script.append(coordinate)
    return seen


@pytest.mark.parametrize(("given", "found"), [("1.34", "v1.34.10+k0s.0"), ("v1.34.3", "v1.34.3+k0s.1")])
def test_an_abbreviated_version_is_the_newest_final_release(api, agentctl, given, found):
    api.releases += ["v1.34.3+k0s.1", "v1.34.10+k0s.0", "v1.34.11-rc.1+k0s.0", "v1.35.0+k0s.0"]

    assert agentctl("upgrade", given, "--no-wait").status == 0
    assert api.objects["upgrades"]["k0s"]["spec"] == {"version": found}


@pytest.mark.parametrize(
    ("given", "said"), [("1.3", "no final release 1.3"), ("1.33", "below the version on w1")]
)
def test_an_abbreviated_version_never_guesses_or_goes_down(api, agentctl, given, said):
    api.host("w1", version="v1.33.5+k0s.0")

    done = agentctl("upgrade", given)

    assert (done.status, api.writes) == (2, []) and said in done.err


def test_under_follow_the_spec_is_not_written_and_no_request_is_left(api, agentctl):
    api.upgrade(name="patches", version=None, follow={}, windows=WINDOWS)
    seen = answering(api, "patches", run=2, now=True)

    done = agentctl("upgrade", "1.34", "--now", "--no-wait")

    assert (done.status, done.out) == (
        0,
        f"Run 2 of Upgrade patches goes to {NEW}, and ignores the windows.\n",
    )
    assert (seen[0]["release"], seen[0]["now"], annotations(api, "patches")) == ("1.34", True, {})
    assert list(api.objects["upgrades"]) == ["patches"] and not any("spec" in body for *_, body in api.writes)


def test_a_refusal_or_no_answer_fails_and_leaves_no_request(api, agentctl):
    api.upgrade(version=None, follow={})
    answering(api, refusal="it follows 1.33")

    for said in ("refuses: it follows 1.33", "no answer came"):
        done = agentctl("upgrade", "1.34")
        assert (done.status, annotations(api)) == (1, {}) and said in done.err


def test_under_follow_flags_that_edit_and_a_choice_of_upgrades_are_refused(api, agentctl):
    api.upgrade(name="a", version=None, follow={})
    assert "--hosts would edit" in agentctl("upgrade", NEW, "--hosts", "w1").err
    api.upgrade(name="b", version=None, follow={})
    assert "could be meant: a, b" in agentctl("upgrade", NEW).err
    assert api.writes == []


def test_now_never_edits_what_flux_applies(api, agentctl):
    api.upgrade(version=OLD, windows=WINDOWS)
    owner = {"manager": "kustomize-controller", "time": "2025-01-01T10:00:00Z", "fieldsV1": {"f:spec": {}}}
    api.put("upgrades", "k0s", {"metadata": {"managedFields": [owner]}})

    done = agentctl("upgrade", NEW, "--now")
    assert (done.status, api.writes) == (1, []) and f"Commit version {NEW}" in done.err

    api.upgrade(version=NEW.removeprefix("v"))
    answering(api, run=2, now=True)
    assert agentctl("upgrade", NEW, "--now", "--no-wait").status == 0
    assert not any("spec" in body for *_, body in api.writes)


def test_the_forecast_of_now_has_no_window_to_wait_for(api, agentctl):
    api.upgrade(version=OLD, windows=[{"start": "03:00", "end": "03:01", "days": ["Sun"]}])

    later, at_once = (
        agentctl("upgrade", NEW, "--dry-run", "-o", "json", *flag).json() for flag in ([], ["--now"])
    )

    assert later["nextWindow"] and not at_once["nextWindow"] and not at_once["waits"]
    assert (at_once["order"], api.writes) == (["c1", "w1"], [])
