"""On a terminal, a command that restarts hosts names the cluster and the hosts, and asks."""

import json

import pytest

OLD, NEW, NEWER = "v1.33.4+k0s.0", "v1.34.3+k0s.0", "v1.34.4+k0s.0"
RESTARTING = {
    f"upgrade {NEWER} --hosts w1": f"install {NEWER} on and restart k0s on 1 host: w1.",
    "apply -f FILE": "2 hosts: c1, w1.",
    "restart": "restart k0s on 2 hosts: c1, w1.",
    "reboot": "reboot 2 hosts: c1, w1.",
    "retry": "1 host: c1.",
    "rollback w1": f"Back to {OLD}: w1.",
    "rollback --all": f"Back to {OLD}: w1.",
}


@pytest.fixture
def command(api, agentctl, tmp_path):
    api.host("w1", spec={"lastGood": {"version": OLD}}, version=NEW, kept={"version": OLD})
    api.upgrade("Halted")

    def run(words, spec=None):
        manifest = {"apiVersion": "k0s-agent.dev/v1alpha1", "kind": "Upgrade", "metadata": {"name": "k0s"}}
        (tmp_path / "u.json").write_text(json.dumps(manifest | {"spec": spec or {"version": NEWER}}))
        words = words.replace("FILE", str(tmp_path / "u.json"))
        return agentctl("--context", "test", *words.split(), "--no-wait")

    return run


@pytest.mark.parametrize("words", RESTARTING)
def test_nothing_is_written_unless_the_answer_is_yes(api, command, type_in, words):
    type_in("\n")
    declined = command(words)

    assert (declined.status, api.writes) == (1, [])
    assert f"Cluster: test at {api.url}" in declined.err and RESTARTING[words] in declined.err

    type_in("y\n")
    assert (command(words).status, len(api.writes)) == (0, 1)


@pytest.mark.parametrize("words", RESTARTING)
def test_yes_spares_the_question(api, command, type_in, words):
    type_in("n\n")

    assert (command(f"{words} --yes").status, len(api.writes)) == (0, 1)


@pytest.mark.parametrize("words", RESTARTING)
def test_a_script_is_not_asked(api, command, words):
    assert (command(words).status, len(api.writes)) == (0, 1)


@pytest.mark.parametrize("spec", [{"directories": [{"path": "/opt/a"}]}, {"version": NEWER, "paused": True}])
def test_a_spec_that_restarts_nothing_is_applied_without_a_question(api, command, type_in, spec):
    type_in("n\n")

    assert (command("apply -f FILE", spec).status, len(api.writes)) == (0, 1)
