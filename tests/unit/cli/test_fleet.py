"""--context, and one line for each cluster."""

import json
import threading

import pytest

from agent.cli.cluster import access, fleet, freezes

OLD, NEW = "v1.33.4+k0s.0", "v1.34.3+k0s.0"


@pytest.fixture
def clusters(api, machine, monkeypatch):
    """`staging` is the current context, and `prod` stands in a second file. Nothing listens for `gone`."""
    prod, gone = type(api)(), type(api)()
    prod.host("c1", version=NEW, agent={"version": "0.2.0"})
    gone.stop()
    files = {"staging": api.url, "prod": prod.url, "gone": gone.url}
    for name, url in files.items():
        config = {
            "current-context": name,
            "clusters": [{"name": name, "cluster": {"server": url}}],
            "contexts": [{"name": name, "context": {"cluster": name}}],
        }
        (machine / name).write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", ":".join(str(machine / name) for name in files))
    yield prod
    prod.stop()


def test_each_cluster_has_a_line_and_one_that_cannot_be_read_is_named(api, clusters, agentctl):
    api.host("w1", version=NEW, agent={"version": "0.2.0"})
    api.upgrade("Halted")

    done = agentctl("status", "--cluster", "--all-contexts")

    _, gone, prod, staging, _, last, *_ = (" ".join(line.split()) for line in done.out.splitlines())
    assert gone.startswith("gone - - - - not read: no API server answers")
    assert prod == f"prod 1 {NEW} 0.2.0 - nothing is wrong"
    assert staging == f"staging 2 {OLD} (1), {NEW} (1) 0.1.0 (1), 0.2.0 (1) k0s: Halted Upgrade k0s is Halted"
    assert (last, done.status) == ("Not read: gone", 1)
    assert "Agents:      0.1.0; 0.2.0 on w1" in agentctl("status", "--cluster").out


def test_a_cluster_that_was_not_read_is_not_ok(clusters, agentctl):
    found = json.loads(agentctl("status", "--cluster", "--all-contexts", "-o", "json").out)

    assert (found["ok"], found["unreachable"]) == (False, ["gone"])
    assert [each["ok"] for each in found["clusters"]] == [False, True, True]


def test_the_clusters_are_read_side_by_side(clusters, agentctl, monkeypatch):
    together, judged = threading.Barrier(3, timeout=60), fleet.judged
    monkeypatch.setattr(fleet, "judged", lambda cluster: (together.wait(), judged(cluster))[1])

    assert "Not read: gone" in agentctl("status", "--cluster", "--all-contexts").out


@pytest.mark.parametrize(
    "words", ["--context prod upgrade V --no-wait", "upgrade V --no-wait --context=prod"]
)
def test_a_write_goes_to_the_chosen_context_alone(api, clusters, agentctl, words):
    assert agentctl(*words.replace("V", NEW).split()).status == 0

    assert (list(clusters.objects["upgrades"]), api.writes) == (["k0s"], [])


def test_this_hosts_own_servers_do_not_answer_for_a_context_that_is_down(
    api, clusters, agentctl, monkeypatch
):
    monkeypatch.setattr(access, "saved_endpoints", lambda: (api.url,))

    done = agentctl("status", "--cluster", "--context", "gone")

    assert (done.status, done.out) == (1, "")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("status --cluster --context prd", "no context named 'prd' (it has: staging, prod, gone)"),
        ("status --context prod", "Add --cluster"),
        ("--context prod check", "takes no --context"),
        ("rollback --local --context prod", "--context"),
        ("status --cluster --all-contexts --context prod", "takes no --context"),
    ],
)
def test_a_context_that_cannot_apply_is_refused(clusters, agentctl, words, cause):
    done = agentctl(*words.split())

    assert done.status == 2
    assert cause in done.err


def test_an_upgrade_starts_in_each_cluster_though_one_is_down(api, clusters, agentctl):
    done = agentctl("upgrade", "1.34", "--all-contexts")

    gone, prod, staging = sorted(" ".join(line.split()) for line in done.out.splitlines())
    assert gone.startswith("gone failed: no API server answers") and "1 of 3 clusters: gone" in done.err
    assert (prod, staging) == tuple(
        f"{each} Upgrade k0s created. Its version is {NEW}." for each in ("prod", "staging")
    )
    assert done.status == 1 and all(each.objects["upgrades"]["k0s"]["spec"] for each in (api, clusters))


def test_one_question_names_every_clusters_hosts_and_no_changes_nothing(api, clusters, agentctl, type_in):
    type_in("n\n")

    done = agentctl("upgrade", NEW, "--all-contexts")

    assert "2 hosts: c1, w1" in done.err and "no host restarts" in done.err and done.err.count("Go on?") == 1
    assert (done.status, api.writes, clusters.writes) == (1, [], [])


def test_each_cluster_is_paused_and_resumed_and_its_remedy_names_it(api, clusters, agentctl, monkeypatch):
    def acknowledged(_, freeze):
        return freeze

    monkeypatch.setattr(freezes, "until_acknowledged", acknowledged)

    found = agentctl("pause", "--all-contexts", "--reason", "incident", "-o", "json").json()
    assert (found["ok"], found["failed"]) == (False, ["gone"])
    assert "`agentctl --context prod resume`" in found["clusters"][1]["freeze"]["remedy"]
    assert [len(each.objects["freezes"]) for each in (api, clusters)] == [1, 1]

    assert agentctl("resume", "--all-contexts").out.count("Deleted Freeze") == 2
    assert [each.objects["freezes"] for each in (api, clusters)] == [{}, {}]
    assert agentctl("pause", "--all-contexts", "--context", "prod").status == 2
