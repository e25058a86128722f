"""The checks of credentials, and of what a start needs from the cluster."""

import base64
import gzip
import json
import time

import pytest

from agent.api.host import Result, Role
from agent.host.downloads.kept import remember
from agent.host.files import placement
from agent.host.health.certificates import expiries
from agent.k0s.commands import components
from agent.k0s.etcd import EtcdView

OLD, MINOR = "v1.33.4+k0s.0", "v1.34.3+k0s.0"
SECRET = "abcdef.0123456789abcdef"


def failing(findings):
    return [name for name, each in findings.items() if each.result is Result.FAIL]


def write_token(host, user="kubelet-bootstrap"):
    kubeconfig = host.kubeconfig(user, {"token": SECRET}, host.api)
    host.install.token_file.write_bytes(base64.b64encode(gzip.compress(kubeconfig.encode())))


@pytest.mark.parametrize("source", ["endpoints", "profile"])
def test_one_api_server_down_does_not_fail_a_worker(make_host, source):
    host = make_host()
    other = host.add_api_server(OLD)
    host.api.stop()
    if source == "profile":
        addresses = json.dumps([other.url.removeprefix("https://")])
        (host.folder / "data/worker-profile.yaml").write_text(f"data:\n  apiServerAddresses: '{addresses}'\n")

    findings = host.findings("v1.33.5+k0s.0", others=[other] if source == "endpoints" else [])

    assert {each.result for each in findings.values()} == {Result.PASS}


@pytest.mark.parametrize("starting", [0, 1])
def test_an_api_server_that_has_yet_to_load_the_roles_does_not_fail_a_worker(make_host, starting):
    host = make_host()
    servers = (host.api, host.add_api_server(OLD))
    servers[starting].answers = dict.fromkeys([*servers[starting].answers, "/version"], 403)

    findings = host.findings("v1.33.5+k0s.0", others=servers[1:])

    assert {each.result for each in findings.values()} == {Result.PASS}


@pytest.mark.parametrize("role", [Role.WORKER, Role.CONTROLLER_WORKER])
def test_no_api_at_all_is_one_clear_failure(make_host, role):
    host = make_host(role)
    host.api.stop()
    host.socket.stop()

    findings = host.findings(MINOR)

    assert failing(findings) == ["api"]
    assert findings["api"].finding.startswith(f"no API server answers: {host.api.url}: ")
    assert findings["worker-config"].finding == "not checked: no API server answers"


def test_the_overridden_name_is_looked_up_and_given_when_missing(make_host):
    host = make_host(flags=["--kubelet-extra-args=--hostname-override=ip-10-0-0-7"])
    host.edit_install(node_name="ip-10-0-0-7")
    host.issue_certificate("ip-10-0-0-7")

    finding = host.findings()["node-name"]
    assert (finding.result, finding.finding) == (Result.FAIL, "there is no Node ip-10-0-0-7")

    host.api.answers["/api/v1/nodes/ip-10-0-0-7"] = {}
    assert failing(host.findings()) == []


def test_a_renamed_host_is_refused(make_host):
    host = make_host()
    host.edit_install(hostname="renamed", node_name="renamed")

    finding = host.findings()["node-name"]

    assert finding.result is Result.FAIL
    assert "register the Node renamed, but the kubelet's certificate is for node-1" in finding.finding
    assert "--hostname-override=node-1" in finding.remedy


@pytest.mark.parametrize(
    ("days_left", "result"), [(40, Result.PASS), (30, Result.WARN), (-1, Result.FAIL)], ids=str
)
def test_the_certificate_is_judged_by_what_is_left_of_its_life(make_host, days_left, result):
    host = make_host()
    host.issue_certificate("node-1", days_left)

    outcome = host.preflight()

    assert [each.result for each in outcome.findings if each.name == "kubelet-certificate"] == [result]
    assert expiries(host.install)["kubelet"] == pytest.approx(time.time() + days_left * 86400, abs=600)


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda host: host.api.refused.add("kubelet"), "refuses the kubelet's certificate"),
        (lambda host: (host.folder / "kubelet.pem").unlink(), "kubelet.pem"),
    ],
)
def test_a_controllers_kubelet_is_checked_with_its_own_credentials(make_host, harm, words):
    host = make_host(Role.CONTROLLER_WORKER)
    harm(host)

    findings = host.findings()

    assert failing(findings) == ["kubelet-certificate"]
    assert words in findings["kubelet-certificate"].finding
    assert "Join the kubelet again" in findings["kubelet-certificate"].remedy


@pytest.mark.parametrize(
    ("running", "target", "result"),
    [
        (MINOR, "v1.35.1+k0s.0", Result.FAIL),
        ("v1.35.1+k0s.0", "v1.35.2+k0s.0", Result.FAIL),
        (MINOR, "v1.35.1+k0s.1", Result.PASS),
    ],
)
def test_a_blanked_token_matters_only_to_the_release_that_reads_it(make_host, running, target, result):
    host = make_host(version=running)
    host.edit_install(args=(*host.install.args, f"--token-file={host.folder}/token"))
    host.install.token_file.write_text("# overwritten after the join\n")
    assert host.findings(target)["join-token"].result is result

    write_token(host)
    host.api.refused.add(SECRET)
    assert host.findings(target)["join-token"].result is Result.PASS


@pytest.mark.parametrize(
    ("user", "refused", "result", "words"),
    [
        ("kubelet-bootstrap", [], Result.PASS, "the API accepts the token"),
        ("kubelet-bootstrap", [SECRET], Result.FAIL, "has expired or was revoked"),
        ("controller-bootstrap", [], Result.FAIL, "is not a worker's"),
    ],
)
def test_a_token_that_the_next_start_would_use_is_tried(make_host, user, refused, result, words):
    host = make_host()
    host.edit_install(args=(*host.install.args, f"--token-file={host.folder}/token"))
    host.install.kubelet_kubeconfig.unlink()
    write_token(host, user)
    host.api.refused.update(refused)

    findings = host.findings()

    assert findings["join-token"].result is result
    assert words in findings["join-token"].finding
    assert SECRET[7:] not in repr(findings)


def test_a_worker_defers_until_every_controller_is_upgraded(make_host):
    host = make_host()
    other = host.add_api_server(MINOR)

    def results():
        findings = host.findings(MINOR, others=[other])
        return findings["worker-config"].result, findings["skew"].result

    assert results() == (Result.DEFERRED, Result.DEFERRED)
    host.api.add_worker_config("1.34")
    assert results() == (Result.PASS, Result.DEFERRED)
    assert host.findings(MINOR, others=[other])["skew"].finding.endswith(f"at {host.api.url} (1.33)")
    host.api.answers["/version"] = {"gitVersion": "v1.34.3+k0s"}
    assert results() == (Result.PASS, Result.PASS)


def test_a_worker_config_that_upgraded_controllers_did_not_write_fails(make_host):
    host = make_host()
    host.api.answers["/version"] = {"gitVersion": "v1.34.3+k0s"}

    assert failing(host.findings(MINOR)) == ["worker-config"]


def test_a_rollback_needs_the_running_minors_worker_config(make_host):
    host = make_host(flags=["--profile=edge"])
    host.api.add_worker_config("1.34", "edge")

    finding = host.findings(MINOR)["worker-config"]

    assert finding.result is Result.FAIL
    assert "kube-system/worker-config-edge-1.33" in finding.finding


def test_a_fixed_target_needs_only_its_profile_in_the_config(make_host):
    host = make_host(Role.CONTROLLER_WORKER, flags=["--profile=edge"])
    host.api.add_worker_config("1.33", "edge")

    assert failing(host.findings(MINOR)) == ["worker-config"]
    assert failing(host.findings(MINOR, config={"workerProfiles": [{"name": "edge"}]})) == []


@pytest.mark.parametrize("role", [Role.CONTROLLER_WORKER, Role.SINGLE])
def test_an_unfixed_target_needs_its_worker_config_first(make_host, role):
    host = make_host(role, "v1.29.4+k0s.0")

    assert host.findings("v1.30.1+k0s.0")["worker-config"].result is Result.PASS
    assert host.findings("v1.30.0+k0s.0", stage=False)["worker-config"].result is Result.WARN
    assert failing(host.findings("v1.30.0+k0s.0")) == ["worker-config"]
    host.api.add_worker_config("1.30")
    assert failing(host.findings("v1.30.0+k0s.0")) == []


@pytest.mark.parametrize(
    ("target", "finding", "remedy"),
    [
        ("v1.33.3+k0s.0", "is a downgrade", f"Ask for {OLD} or later."),
        (
            "v1.35.2+k0s.0",
            "skips a minor version",
            "Go 1.33 -> 1.34 -> 1.35: list a binary of each in spec.binaries, with its version.",
        ),
    ],
)
def test_skew_refuses_a_downgrade_and_a_skipped_minor(make_host, target, finding, remedy):
    found = make_host(Role.CONTROLLER).findings(target)["skew"]

    assert (found.result, found.remedy) == (Result.FAIL, remedy)
    assert finding in found.finding


def test_etcd_needs_its_own_member_and_every_peer(make_host):
    host = make_host(Role.CONTROLLER)
    host.silent_peers = ["ctl-3"]
    finding = host.findings()["etcd"]
    assert (finding.result, finding.finding) == (Result.FAIL, "etcd members do not answer: ctl-3")

    host.etcd = EtcdView(problem="etcd is unhealthy: NOSPACE")
    finding = host.findings()["etcd"]
    assert (finding.result, finding.finding) == (Result.FAIL, "etcd is unhealthy: NOSPACE")


def test_each_controller_is_asked_itself_with_no_failover(make_host):
    host = make_host(Role.CONTROLLER)
    well, unready, down = others = [host.add_api_server(OLD) for _ in range(3)]
    unready.answers["/readyz"] = 500
    down.stop()

    findings = host.findings(others=others)

    assert failing(findings) == ["controllers"]
    assert f"{unready.url}: no (HTTP 500)" in findings["controllers"].finding
    assert f"{down.url}: " in findings["controllers"].finding
    assert f"{well.url}: " not in findings["controllers"].finding


def keep_older(host, version, etcd="3.5.27"):
    """As if the host had switched from that version to the one that it runs."""
    older = host.write_binary(host.binary.with_name("older"), version, etcd)
    remember(host.binary, placement.keep_binary(older, older), components(older), components(host.binary))


def test_a_worker_three_minors_behind_its_target_is_deferred_and_fails_nothing(make_host):
    findings = make_host().findings("v1.36.1+k0s.0")

    waiting = {
        name: each.result for name, each in findings.items() if each.result in (Result.DEFERRED, Result.FAIL)
    }
    assert waiting == {"skew": Result.DEFERRED, "worker-config": Result.DEFERRED}


def test_a_worker_goes_back_only_to_its_kept_version_once_that_has_a_config(make_host):
    host = make_host()
    keep_older(host, "v1.32.3+k0s.0")

    assert host.findings("v1.32.2+k0s.0")["skew"].result is Result.FAIL
    findings = host.findings("v1.32.3+k0s.0")
    assert (findings["skew"].result, findings["worker-config"].result) == (Result.PASS, Result.DEFERRED)
    host.api.add_worker_config("1.32")
    assert {each.result for each in host.findings("v1.32.3+k0s.0").values()} == {Result.PASS}


@pytest.mark.parametrize(("etcd", "result"), [("3.6.1", Result.PASS), ("3.5.27", Result.FAIL)])
def test_a_controller_goes_back_only_within_etcds_minor(make_host, etcd, result):
    host = make_host(Role.CONTROLLER, "v1.34.3+k0s.0", etcd="3.6.5")
    keep_older(host, OLD, etcd)

    findings = host.findings(OLD, etcd=etcd)
    assert (findings["skew"].result, findings["hazards"].result) == (result, Result.PASS)
