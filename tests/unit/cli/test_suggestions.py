"""A suggested command works as printed, and no command guesses its Upgrade."""

import re
import shlex
from pathlib import Path

import pytest

from agent.cli.main import build_parser
from agent.cli.output import ASK_A_CLUSTER, Scope, completed

PROD = Scope("prod", upgrade="k0s")


@pytest.mark.parametrize(
    ("scope", "written", "printed"),
    [
        (PROD, "agentctl rollback --all", "agentctl --context prod rollback --all --upgrade k0s"),
        (PROD, "agentctl abort --upgrade other", "agentctl --context prod abort --upgrade other"),
        (PROD, "agentctl status --cluster", "agentctl --context prod status --cluster"),
        (PROD, "agentctl resume", "agentctl --context prod resume"),
        (PROD, "kubectl get nodes", "kubectl --context prod get nodes"),
        (PROD, "kubectl config use-context", None),
        (PROD, "agentctl status", None),
        (PROD, "agentctl check", None),
        (PROD, "agentctl rollback --local", None),
        (PROD, "agentctl --context edge why", None),
        (PROD, "k0s etcd leave", None),
        (Scope("a b; c"), "agentctl why", "agentctl --context 'a b; c' why"),
        (Scope("-a"), "agentctl why", "agentctl --context=-a why"),
        (
            Scope(kubeconfig=Path("/my files/c")),
            "kubectl get csr",
            "kubectl --kubeconfig '/my files/c' get csr",
        ),
        (
            Scope(admin_kubeconfig=Path("/admin.conf")),
            "kubectl get csr",
            "kubectl --kubeconfig /admin.conf get csr",
        ),
        (Scope(admin_kubeconfig=Path("/admin.conf")), "agentctl why", None),
    ],
)
def test_a_command_gets_the_flags_that_it_takes(scope, written, printed):
    assert completed(f"Run `{written}` now.", scope) == f"Run `{printed or written}` now."


def test_every_command_that_asks_a_cluster_is_known():
    (commands,) = (action.choices for action in build_parser()._actions if action.dest == "command")
    with_a_context = {name for name, parser in commands.items() if "--context" in parser.format_usage()}

    assert with_a_context == ASK_A_CLUSTER | {"status", "check"}


@pytest.mark.parametrize(
    "words", ["why", "status --cluster", "why -o json", "status --cluster -o json", "history"]
)
def test_advice_from_the_cluster_reaches_the_upgrade_that_gave_it(api, agentctl, monkeypatch, machine, words):
    api.upgrade("Halted", name="aborted")
    api.upgrade(name="k0s")
    api.status(
        "Halted", "Run `agentctl retry --no-wait`.", run={"message": "Run `agentctl retry --no-wait`."}
    )
    monkeypatch.delenv("KUBECONFIG")

    said = agentctl("--kubeconfig", machine / "kubeconfig", "--context", "test", *words.split()).out
    advice = re.search("`agentctl ([^`]*--no-wait[^`]*)`", said)[1]

    assert "--context test" in advice and agentctl(*shlex.split(advice)).status == 0
    assert [write[:2] for write in api.writes] == [("upgrades", "k0s")]


def test_the_fleet_table_names_the_cluster_in_its_advice(api, agentctl):
    api.upgrade("Halted")

    assert (
        "`agentctl --context test status --cluster`" in agentctl("status", "--cluster", "--all-contexts").out
    )


@pytest.mark.parametrize(
    ("phases", "words"),
    [
        (("Rolling", None), "abort"),
        (("Rolling", None), "skip w1"),
        (("Halted", "Halted"), "retry"),
        (("Complete", "Halted"), "rollback --all"),
    ],
)
def test_a_command_that_could_mean_two_upgrades_refuses_and_lists_them(api, agentctl, phases, words):
    api.upgrade(phases[0])
    api.upgrade(phases[1], name="other")

    done = agentctl(*words.split())

    assert (done.status, api.writes) == (2, [])
    assert re.search(r"k0s \(\w+\), other \(\w+\)", done.err)


def test_retry_does_not_choose_between_drift_and_an_aborted_reboot(api, agentctl):
    api.upgrade()
    api.status("Complete", drift=["w1"])
    api.upgrade("Halted", name="reboot")

    assert (agentctl("retry").status, api.writes) == (2, [])
