"""No command and no manifest acts on more than was meant. Each case is judged by what the hosts run."""

import json
import re
import shlex

import pytest

from tests.e2e import kit
from tests.terminal import on_a_terminal

EMPTY = {
    "hosts": None,
    "matchLabels": {"selector": {"matchLabels": None}},
    "label": {"selector": {"matchLabels": {"pool": None}}},
}


@pytest.fixture(scope="module")
def lab(start_module_lab):
    return start_module_lab(controllers=1, workers=1)


@pytest.fixture(autouse=True)
def no_upgrade_is_left(lab):
    yield
    lab.kubectl("delete", "upgrades.k0s-agent.dev", "--all")


def apply(lab, spec, *flags):
    return lab.kubectl("apply", *flags, "-f", "-", input=json.dumps(kit.manifest(spec)), check=False)


def test_a_server_side_apply_of_an_empty_key_is_refused(lab):
    spec = {"directories": [{"path": "/opt/a"}]}

    for stored in ({"names": ["w1"]}, {"selector": {}}):
        for key, hosts in EMPTY.items():
            refused = apply(lab, spec | {"hosts": hosts}, "--server-side")
            assert re.search(f"is invalid.*{key} .*(is empty|with no value)", refused.stderr), refused
        assert apply(lab, spec | {"hosts": stored}, "--server-side").returncode == 0

    assert kit.until_phase(lab, "Complete")["run"]["hosts"] == ["c1", "w1"]


@pytest.mark.parametrize("edit", [False, True])
def test_a_client_side_apply_of_an_empty_key_changes_no_host(lab, edit):
    before = kit.processes(lab)
    spec = kit.release_spec(lab, kit.next_build(lab))

    for key, hosts in EMPTY.items():
        if edit:
            apply(lab, {"directories": [{"path": "/opt/a"}], "hosts": {"names": ["w1"]}})
            kit.until_phase(lab, "Complete")
        apply(lab, spec | {"hosts": hosts})

        said = kit.until_phase(lab, "Halted", timeout=30)["message"]

        assert f"{key.replace('label', 'pool')} is empty" in said
        lab.kubectl("delete", "upgrades.k0s-agent.dev", "k0s")
    assert kit.processes(lab) == before


def test_on_a_terminal_hosts_restart_only_after_a_yes(lab):
    before = kit.processes(lab)

    declined = on_a_terminal(lab.command("agentctl", "reboot"), "\n")

    assert declined.returncode == 1
    assert re.search(r"Cluster: .*https://10\.77\.0\.11:6443", declined.stdout), declined.stdout
    assert "reboot 2 hosts: c1, w1" in declined.stdout
    assert kit.by_name(lab, "upgrades.k0s-agent.dev") == {}

    agreed = on_a_terminal(lab.command("agentctl", "restart", "--hosts", "w1", "--probation", "1s"), "y\n")

    assert agreed.returncode == 0, agreed.stdout
    assert [host for host, now in kit.processes(lab).items() if now != before[host]] == ["w1"]


def test_a_suggested_command_reaches_the_same_cluster_and_upgrade(lab, tmp_path):
    # Its current context leads nowhere, so only a command that carries both flags can work.
    config = json.loads(lab.kubectl("config", "view", "--raw", "-o", "json").stdout)
    config["contexts"][0]["name"], config["current-context"] = "prod eu", "gone"
    kubeconfig = tmp_path / "my kubeconfig"
    kubeconfig.write_text(json.dumps(config))
    version = kit.next_build(lab)
    kit.run(lab, {"directories": [{"path": "/opt/a"}]}, name="other")
    kit.start(lab, kit.release_spec(lab, version, paused=True))
    kit.until_phase(lab, "Paused")
    lab.agentctl("abort")
    kit.until_phase(lab, "Halted")
    lab.kubectl("patch", "upgrade", "k0s", "--type=merge", "-p", '{"spec": {"paused": false}}')

    said = lab.agentctl("--kubeconfig", kubeconfig, "--context", "prod eu", "why").stdout
    advice = shlex.split(re.search("`agentctl ([^`]*retry[^`]*)`", said)[1])
    lab.agentctl(*advice)

    assert advice == ["--kubeconfig", str(kubeconfig), "--context", "prod eu", "retry", "--upgrade", "k0s"]
    assert set(kit.versions(lab).values()) == {version}


def test_every_rollback_means_the_last_good_version(lab):
    good = kit.next_build(lab)
    kit.run(lab, kit.release_spec(lab, good))
    kit.assert_rolls_back(lab, "w1", kit.next_build(lab), "exit", "exited")
    before = kit.processes(lab)

    lab.agentctl("rollback", "w1")
    lab.agentctl("rollback", "--all")
    lab.on("w1", "agentctl", "rollback", "--local")

    assert kit.processes(lab) == before and before["w1"][1] == good


@pytest.mark.parametrize("local", [False, True])
def test_a_rollback_passes_over_a_release_of_a_halted_run(lab, local):
    good = kit.next_build(lab)
    kit.run(lab, kit.release_spec(lab, good))
    # The controller takes two releases, and neither run ends, since the worker may not restart.
    for _ in range(2):
        version = kit.next_build(lab)
        kit.start(lab, kit.release_spec(lab, version, restartOnly=["c1"]))
        kit.eventually(lambda version=version: kit.versions(lab)["c1"] == version, f"c1 to run {version}")
        kit.until_phase(lab, "Paused")
        kit.eventually(lambda: not kit.slots(lab), "c1's slot to be freed")
    lab.agentctl("abort")
    kit.until_phase(lab, "Halted")

    if local:
        lab.on("c1", "agentctl", "rollback", "--local")
    else:
        lab.agentctl("rollback", "c1")

    assert kit.versions(lab) == {"c1": good, "w1": good}
