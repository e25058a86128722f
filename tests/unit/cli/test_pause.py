"""`pause` and `resume`, Freezes from a file, and where a Freeze is shown."""

import json
from datetime import UTC, datetime

import pytest

from agent.api.freeze import PAUSE_LABEL

NEW = "v1.34.3+k0s.0"
UNTIL = "2099-01-05T00:00:00Z"


@pytest.fixture
def api(api):
    api.script = [api.acknowledge] * 10
    return api


def specs(api):
    return [each["spec"] for each in api.objects["freezes"].values()]


def declare(api, **spec):
    api.put("freezes", "holidays", {"spec": {"reason": "year end", **spec}})
    api.acknowledge()


def test_pause_freezes_an_idle_cluster_and_says_who_why_and_until_when(api, agentctl):
    api.time = datetime(2099, 1, 1, tzinfo=UTC)

    done = agentctl("pause", "--for", "4d", "--reason", "incident")

    assert (done.status, specs(api)) == (0, [{"until": UNTIL, "reason": "incident"}])
    assert "set by ada (" in done.out and f"until {UNTIL}: incident" in done.out
    assert [write[2]["metadata"]["labels"] for write in api.writes] == [{PAUSE_LABEL: "true"}]


def test_pause_fails_unless_a_coordinator_acknowledges_it(api, agentctl):
    api.script = []

    done = agentctl("pause")

    assert (done.status, specs(api)) == (1, [{}]) and "hosts may still restart" in done.err


def test_pause_fails_where_the_agents_know_no_freezes(api, agentctl):
    del api.objects["freezes"]

    done = agentctl("pause")

    assert done.status == 1 and "paused: true" in done.err


@pytest.mark.parametrize(
    "flags",
    [
        "--for 0",
        "--for soon",
        "--for 9999999d",
        "--until 2001-01-01T00:00:00Z",
        "--until 2099-01-01",
        "--upgrade k8s",
    ],
)
def test_a_pause_that_makes_no_sense_writes_nothing(api, agentctl, flags):
    assert (agentctl("pause", *flags.split()).status, api.writes) == (2, [])


def test_a_short_pause_does_not_cut_a_long_one_short_and_a_repeated_one_adds_nothing(api, agentctl):
    for flags in ([], ["--until", UNTIL], []):
        agentctl("pause", *flags)

    assert specs(api) == [{}, {"until": UNTIL}]
    assert (agentctl("resume").status, specs(api)) == (0, [])


def test_pause_and_resume_are_events_of_the_upgrades_that_they_hold(api, agentctl):
    api.upgrade("Rolling")
    api.upgrade("Complete", name="other")

    agentctl("pause", "--upgrade", "k0s")
    agentctl("resume")

    assert [(each["reason"], each["involvedObject"]["name"]) for each in api.events] == [
        ("PauseRequested", "k0s"),
        ("ResumeRequested", "k0s"),
    ]


def test_resume_leaves_a_declared_freeze_and_names_it(api, agentctl):
    declare(api)
    agentctl("pause")

    first, second = agentctl("resume"), agentctl("resume")

    assert (first.status, second.status, list(api.objects["freezes"])) == (0, 1, ["holidays"])
    assert "Still in force: Freeze holidays" in first.out and "kubectl delete freeze holidays" in second.err


def test_resume_ends_no_more_than_was_meant(api, agentctl):
    for name in ("a", "b"):
        api.upgrade("Rolling", name=name)
        agentctl("pause", "--upgrade", name)
    assert agentctl("resume").status == 2
    agentctl("pause")

    agentctl("resume", "--upgrade", "a")
    assert specs(api) == [{"upgrades": ["b"]}, {}]
    assert agentctl("resume", "--upgrade", "a").status == 1
    agentctl("resume")
    assert specs(api) == [{"upgrades": ["b"]}]


@pytest.mark.parametrize(("phase", "status"), [("Paused", 1), ("Complete", 0)])
def test_resume_asks_on_a_terminal_if_hosts_would_restart(api, agentctl, type_in, phase, status):
    api.upgrade(phase)
    agentctl("pause")
    type_in("n\n")

    assert (agentctl("resume").status, len(specs(api))) == (status, status)


@pytest.mark.parametrize(
    "words", ["status --cluster", "why", "status --cluster --all-contexts", f"upgrade {NEW} --dry-run"]
)
@pytest.mark.parametrize("output", ["text", "json"])
def test_a_freeze_shows_on_an_idle_cluster(api, agentctl, words, output):
    agentctl("pause", "--until", UNTIL, "--reason", "incident")

    done = agentctl(*words.split(), "-o", output)

    assert all(part in done.out for part in ("ada (", "incident", UNTIL))


def test_a_freeze_that_has_ended_is_not_shown(api, agentctl):
    declare(api, until="2001-01-01T00:00:00Z")

    assert "holidays" not in agentctl("status", "--cluster").out


def test_a_user_who_may_not_list_freezes_is_not_told_that_there_are_none(api, agentctl):
    api.forbidden = {"freezes"}

    assert "may not list Freezes" in agentctl("status", "--cluster").out
    assert agentctl("status", "--cluster", "-o", "json").json()["freezes"] is None


@pytest.mark.parametrize("words", ["retry", "upgrade v1.34.4+k0s.0", "restart", "reboot"])
def test_a_command_says_that_a_freeze_holds_it_and_leaves_the_freeze(api, agentctl, words):
    api.upgrade("Halted")
    declare(api)

    done = agentctl(*words.split(), "--no-wait")

    assert "restarts no host during Freeze holidays" in done.err and len(specs(api)) == 1


@pytest.fixture
def file(tmp_path):
    def write(freeze, upgrade=None):
        documents = [("Upgrade", "k0s", upgrade)] if upgrade else []
        objects = (
            {"apiVersion": "k0s-agent.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}
            for kind, name, spec in [*documents, ("Freeze", "holidays", freeze)]
        )
        (tmp_path / "f.yaml").write_text("\n---\n".join(map(json.dumps, objects)))
        return tmp_path / "f.yaml"

    return write


def test_apply_replaces_the_spec_of_a_freeze(api, agentctl, file):
    agentctl("apply", "-f", file({"until": UNTIL, "upgrades": ["k0s"]}))

    done = agentctl("apply", "-f", file({"reason": "longer"}))

    assert (done.out, specs(api)) == ("Freeze holidays changed.\n", [{"reason": "longer"}])


def test_apply_writes_no_upgrade_until_the_freeze_beside_it_holds(api, agentctl, file):
    api.script = []

    assert agentctl("apply", "-f", file({}, {"version": NEW}), "--no-wait").status == 1
    assert api.objects["upgrades"] == {}


@pytest.mark.parametrize(
    ("spec", "fault"),
    [
        ({"from": UNTIL, "until": UNTIL}, "later than spec.from"),
        ({"until": "2099-01-05T00:00:00"}, "with its zone"),
        ({"until": "soon"}, "spec.until"),
        ({"upgrades": []}, "spec.upgrades is empty"),
        ({"untill": UNTIL}, "until"),
    ],
)
def test_validate_refuses_a_bad_freeze(agentctl, file, spec, fault):
    done = agentctl("validate", file(spec))

    assert done.status == 2 and fault in done.err


def test_validate_takes_a_freeze_with_unquoted_times(agentctl, tmp_path):
    head = "apiVersion: k0s-agent.dev/v1alpha1\nkind: Freeze\nmetadata: {name: holidays}\n"
    (tmp_path / "f.yaml").write_text(f"{head}spec:\n  from: 2098-12-20T00:00:00Z\n  until: {UNTIL}\n")

    found = agentctl("validate", tmp_path / "f.yaml", "-o", "json").json()

    assert found["spec"] == {"from": "2098-12-20T00:00:00Z", "until": UNTIL}
