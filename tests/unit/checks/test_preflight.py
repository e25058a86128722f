"""The registry, and the checks of the host itself."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from agent.api.errors import AgentError
from agent.api.host import Finding, Result, Role
from agent.host.checks import CHECKS, service
from agent.host.downloads.kept import record_file
from agent.host.state.tasks import Preflight
from agent.k0s.init.service import ServiceState

PATCH, MINOR = "v1.33.5+k0s.0", "v1.34.3+k0s.0"
COMMON = {"service", "flags", "placement", "disk", "arguments", "sysinfo", "api", "skew", "hazards"}
KUBELET = {"node-name", "kubelet-certificate", "worker-config", "host-paths"}
CLUSTER_CONFIG = "/apis/k0s.k0sproject.io/v1beta1/namespaces/kube-system/clusterconfigs/k0s"


def faults(findings):
    return {name: each.result for name, each in findings.items() if each.result is not Result.PASS}


@pytest.mark.parametrize(
    ("role", "names"),
    [
        (Role.WORKER, COMMON | KUBELET | {"join-token"}),
        (Role.CONTROLLER, COMMON | {"config", "etcd", "controllers"}),
        (Role.CONTROLLER_WORKER, COMMON | KUBELET | {"config", "etcd", "controllers"}),
        (Role.SINGLE, COMMON | KUBELET | {"config", "controllers"}),
    ],
)
def test_a_sound_host_passes_the_checks_of_its_role_the_same_way_twice(make_host, role, names):
    host = make_host(role)

    first = host.preflight(PATCH)

    assert [(each.name, each.result) for each in first.findings] == [
        (name, Result.PASS) for name in CHECKS if name in names
    ]
    assert first.running.k0s == "v1.33.4+k0s.0"
    assert msgspec.json.decode(msgspec.json.encode(host.preflight(PATCH)), type=Preflight) == first


def test_a_restart_is_judged_with_the_running_binary_and_changes_nothing(make_host):
    host = make_host(Role.CONTROLLER_WORKER)
    before = {path: path.stat().st_mtime_ns for path in host.folder.rglob("*")}

    assert faults(host.findings(config={"api": {"sans": ["api.example"]}})) == {}
    assert {path: path.stat().st_mtime_ns for path in host.folder.rglob("*")} == before


def test_with_no_staged_binary_only_what_needs_it_is_left_unchecked(make_host):
    findings = make_host(Role.CONTROLLER, etcd="3.5.21").findings(MINOR, stage=False)

    assert faults(findings) == {"config": Result.WARN, "sysinfo": Result.WARN, "hazards": Result.WARN}
    assert findings["sysinfo"].finding == f"not checked: the binary of {MINOR} has not been downloaded"
    assert findings["hazards"].finding.startswith("etcd 3.5.21 runs here")


@pytest.mark.parametrize(("name", "result"), [("disk", Result.FAIL), ("host-paths", Result.WARN)])
def test_a_check_that_raises_becomes_a_finding(make_host, monkeypatch, name, result):
    monkeypatch.setitem(CHECKS, name, replace(CHECKS[name], run=lambda _: 1 // 0))

    findings = make_host().findings()

    assert faults(findings) == {name: result}
    assert "ZeroDivisionError" in findings[name].finding


def test_the_daemons_modules_load_nothing_heavy():
    code = "import sys, agent.host.health, agent.host.state.tasks\n"
    code += "print({'cryptography', 'pyroute2'} & {*sys.modules})"

    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[3]) == b"set()\n"


def test_a_stopped_k0s_fails_one_check(make_host):
    host = make_host(Role.CONTROLLER_WORKER)
    host.stop()

    findings = host.findings(PATCH)

    assert [name for name, result in faults(findings).items() if result is Result.FAIL] == ["service"]
    assert findings["service"].finding == "the service k0scontroller is not running k0s (last: exit status 1)"


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda host: host.socket.stop(), "k0s gives no status"),
        (lambda host: host.socket.answers["/status"].update(Pid=1), "process 1 answers on the status socket"),
        (lambda host: host.binary.unlink(), "which does not exist"),
        (lambda host: host.write_binary(host.binary, MINOR), "is not the binary that runs"),
        (lambda host: setattr(host, "service", ServiceState(False, False, None, "")), "does not control"),
    ],
)
def test_service_fails_unless_the_unit_and_the_process_agree(make_host, harm, words):
    host = make_host()
    harm(host)

    finding = host.findings(PATCH)["service"]

    assert finding.result is Result.FAIL
    assert words in finding.finding


@pytest.mark.parametrize("on_disk", [PATCH, "v1.33.4+k0s.0"])
def test_the_target_or_a_copy_on_disk_under_the_old_process_may_go_on(make_host, on_disk):
    host = make_host()
    host.write_binary(host.binary, on_disk)

    findings = host.findings(PATCH)

    assert faults(findings) == {}
    assert findings["skew"].finding == f"v1.33.4+k0s.0 may go to {PATCH}"


def test_the_installs_warnings_are_passed_on(make_host):
    host = make_host()
    host.edit_install(warnings=("k0scontroller is installed too",))

    assert host.findings()["service"] == Finding("service", Result.WARN, "k0scontroller is installed too")


def test_a_recorded_pid_of_another_program_is_reported(make_host):
    host = make_host(Role.CONTROLLER)
    runtime = host.folder / "run/k0s.yaml"
    runtime.write_text(f"kind: RuntimeConfig\nspec:\n  pid: {host.process.pid}\n")
    assert host.findings()["service"].result is Result.PASS

    host.stop()
    runtime.write_text(f"kind: RuntimeConfig\nspec:\n  pid: {os.getpid()}\n")
    finding = host.findings()["service"]

    assert finding.result is Result.FAIL
    assert finding.finding.startswith(f"{runtime} records process {os.getpid()}, which is now ")
    assert finding.remedy.startswith(f"Delete {runtime}.")


@pytest.mark.parametrize(
    ("added", "result", "words"),
    [
        ("--labels=a=b", Result.WARN, "the service has --labels=a=b, but k0s runs with no --labels"),
        ("--enable-worker=false", Result.FAIL, "would change this host's role"),
        ("--data-dir=/srv/k0s", Result.FAIL, "would change this host's data directory"),
        ("--kubelet-extra-args=--hostname-override=edge", Result.FAIL, "would change this host's Node name"),
        ("--kubelet-extra-args=--hostname-override=Node-1", Result.WARN, "would apply other flags"),
    ],
)
def test_flags_that_a_restart_would_change_are_listed(make_host, added, result, words):
    host = make_host(Role.CONTROLLER_WORKER)
    host.edit_install(args=(*host.install.args, added))

    finding = host.findings()["flags"]

    assert finding.result is result
    assert words in finding.finding


def test_a_script_that_computes_flags_must_be_older_than_the_k0s_that_it_started(make_host, monkeypatch):
    host = make_host()
    monkeypatch.setattr("agent.runtime.paths.STATE_DIR", host.folder)
    host.edit_install(computed_by={"/bin/sh": "a digest"})
    assert host.findings()["flags"].result is Result.PASS
    assert (host.folder / "command.json").exists()

    monkeypatch.setattr("agent.runtime.paths.STATE_DIR", host.folder / "absent")
    assert "cannot write" in host.findings()["flags"].finding

    host.edit_install(computed_by={str(shutil.copy2("/bin/sh", host.folder / "start")): "a digest"})
    finding = host.findings()["flags"]
    assert finding.result is Result.FAIL and "start was changed after k0s started" in finding.finding


def test_a_pending_reload_warns_and_fails_if_the_unit_names_another_file(make_host):
    host = make_host()
    host.service = ServiceState(True, False, host.process.pid, "", needs_reload=True)
    assert faults(host.findings()) == {"flags": Result.WARN}

    host.edit_install(binary=str(shutil.copy(host.binary, host.folder / "k0s-moved")))

    assert host.findings()["service"].remedy == "Run `systemctl daemon-reload`."


@pytest.mark.parametrize(("version", "result"), [(PATCH, Result.FAIL), ("", Result.WARN)])
def test_a_binary_that_cannot_be_replaced_stops_only_an_upgrade(make_host, monkeypatch, version, result):
    monkeypatch.setattr(service, "cannot_replace", lambda _: AgentError("read-only", "Remount."))

    assert make_host().findings(version)["placement"] == Finding("placement", result, "read-only", "Remount.")


def test_a_newer_agents_record_of_kept_binaries_stops_an_upgrade(make_host):
    host = make_host()
    record_file(host.binary).parent.mkdir(exist_ok=True)
    record_file(host.binary).write_text('{"format": 2}')

    found = host.findings(PATCH)["placement"]

    assert (found.result, found.remedy) == (Result.FAIL, "Upgrade k0s-agent on this host.")


def test_disk_counts_a_backup_only_across_a_point_of_no_return(make_host, monkeypatch):
    host = make_host(Role.CONTROLLER)
    for name in ("data/bin/etcd", "data/etcd/member/snap/db"):
        (host.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (host.folder / name).touch()
        os.truncate(host.folder / name, 200 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=300 << 20))

    assert host.findings(MINOR)["disk"].result is Result.PASS
    finding = host.findings(MINOR, etcd="3.6.5")["disk"]
    assert finding.result is Result.FAIL
    assert finding.finding.endswith(
        "896 MiB free that is needed for the programs that k0s unpacks and a backup"
    )


def test_a_config_that_the_target_rejects_is_refused_with_its_message(make_host):
    host = make_host(Role.CONTROLLER)
    host.config.write_text("spec: {}\n# unknown to v1.34\n")

    assert host.findings(PATCH)["config"].result is Result.PASS
    assert host.findings(MINOR)["config"] == Finding(
        "config", Result.FAIL, f"{MINOR} rejects {host.config}: unknown field", "Correct the file."
    )


def test_the_change_is_validated_by_the_new_binary_alone_and_the_file_by_the_old(make_host):
    host = make_host(Role.CONTROLLER)

    assert host.findings(MINOR, config={"x": "unknown to v1.33"})["config"].result is Result.PASS
    assert "spec.config: unknown" in host.findings(MINOR, config={"x": "unknown to v1.34"})["config"].finding
    host.config.write_text("spec: {}\n# unknown to v1.33\n")
    assert "a rollback could not start" in host.findings(MINOR)["config"].finding


def test_a_config_file_that_is_gone_fails(make_host):
    host = make_host(Role.CONTROLLER)
    host.config.unlink()

    finding = host.findings()["config"]

    assert finding.result is Result.FAIL
    assert str(host.config) in finding.finding


def test_a_change_to_the_cluster_config_is_validated_though_the_file_stays(make_host):
    host = make_host(Role.CONTROLLER, flags=["--enable-dynamic-config"])
    host.api.answers[CLUSTER_CONFIG] = {"spec": {"telemetry": {"enabled": True}}}

    assert host.findings(config={"telemetry": {"enabled": False}})["config"].result is Result.PASS
    refused = host.findings(config={"telemetry": {"x": "unknown to v1.33"}})["config"]
    assert (refused.result, refused.remedy) == (Result.FAIL, "Correct spec.config.")


def test_a_field_that_k0s_would_ignore_is_refused_by_name(make_host):
    finding = make_host(Role.CONTROLLER).findings(config={"api": {"sans": ["a"], "snas": ["a"]}})["config"]

    assert finding.result is Result.FAIL
    assert finding.finding == "v1.33.4+k0s.0 does not know spec.api.snas, and would ignore it"


@pytest.mark.parametrize(
    ("section", "result"),
    [
        ("telemetry: {enabled: false}", Result.PASS),
        ("konnectivity: {adminPort: 8133, agentPort: 8132}", Result.PASS),
        ("scheduler: {}", Result.PASS),
        ("telemetry: {enabled: true}", Result.WARN),
        ("konnectivity: {agentPort: 9132}", Result.WARN),
    ],
)
def test_a_default_that_k0s_leaves_out_of_the_cluster_config_is_no_difference(make_host, section, result):
    host = make_host(Role.CONTROLLER, flags=["--enable-dynamic-config"])
    host.config.write_text(f"spec:\n  {section}\n")
    host.api.answers[CLUSTER_CONFIG] = {"spec": {"network": {"provider": "kuberouter"}}}

    assert host.findings()["config"].result is result


def test_only_cluster_wide_fields_are_compared_with_the_cluster_config(make_host):
    host = make_host(Role.CONTROLLER, flags=["--enable-dynamic-config"])
    host.config.write_text("spec:\n  api: {port: 7443}\n  telemetry: {enabled: false}\n")
    host.api.answers[CLUSTER_CONFIG] = {"spec": {"telemetry": {"enabled": True}}}

    finding = host.findings()["config"]

    assert finding.result is Result.WARN
    assert finding.finding.endswith("kube-system/k0s in spec.telemetry.enabled")


@pytest.mark.parametrize(
    ("flags", "result"), [([], Result.FAIL), (["--ignore-pre-flight-checks"], Result.WARN)]
)
def test_sysinfo_rejections_stop_a_host_unless_k0s_ignores_them(make_host, flags, result):
    host = make_host(flags=flags)
    (host.folder / "rejections").write_text("Memory: 1 GiB (pass)\nCgroups: none (rejected: missing)\n")

    finding = host.findings(PATCH)["sysinfo"]

    assert finding.result is result
    assert finding.finding == f"{PATCH} rejects this host: Cgroups: none (rejected: missing)"


@pytest.mark.parametrize(
    ("flags", "result"),
    [
        ([], Result.FAIL),
        (["--ignore-pre-flight-checks"], Result.FAIL),
        (["--cri-socket=remote:/run/crio.sock"], Result.FAIL),
        (["--cri-socket=remote:/run/crio.sock", "--ignore-pre-flight-checks"], Result.PASS),
    ],
)
def test_drop_ins_count_wherever_k0s_or_its_containerd_reads_them(make_host, flags, result):
    host = make_host(version="v1.35.2+k0s.0", flags=flags)
    (host.folder / "containerd.d/gpu.toml").write_text("\ufeffversion = 2\r\n")
    (host.folder / "containerd.d/old.toml.bak").write_text("version = 2\n")

    finding = host.findings("v1.36.1+k0s.0")["hazards"]

    assert finding.result is result
    assert finding.finding.endswith("gpu.toml (version = 2)") == (result is Result.FAIL)


@pytest.mark.parametrize("role", [Role.WORKER, Role.CONTROLLER_WORKER])
def test_the_override_is_read_from_the_profile_of_the_next_start(make_host, role):
    host = make_host(role, MINOR, ["--ignore-pre-flight-checks"], etcd="3.5.33")
    (host.folder / "cgroup/memory").mkdir()
    (host.folder / "cgroup/memory/tasks").touch()
    assert host.findings("v1.35.2+k0s.0")["hazards"].result is Result.FAIL

    if role is Role.WORKER:
        host.api.add_worker_config("1.34", kubeletConfiguration='{"failCgroupV1": false}')
    else:
        host.config.write_text("spec:\n  workerProfiles: [{name: default, values: {failCgroupV1: false}}]\n")

    assert host.findings("v1.35.2+k0s.0")["hazards"].result is Result.PASS


def test_host_paths_names_each_daemon_set_whose_path_must_exist(make_host):
    host = make_host()
    absent = f"{host.folder}/absent"

    def pod(owner, path, type, kind="DaemonSet"):
        owners = [{"kind": kind, "name": owner, "controller": True}]
        volumes = [{"emptyDir": {}}, {"hostPath": {"path": path, "type": type}}]
        return {"metadata": {"namespace": "ns", "ownerReferences": owners}, "spec": {"volumes": volumes}}

    host.api.answers["/api/v1/pods"]["items"] = [
        pod("keys", absent, "Directory"),
        pod("mistaken", str(host.folder), "File"),
        pod("present", str(host.folder), "Directory"),
        pod("creates", absent, "DirectoryOrCreate"),
        pod("untyped", absent, ""),
        pod("web", absent, "Directory", kind="ReplicaSet"),
    ]

    finding = host.findings()["host-paths"]

    assert finding.result is Result.WARN
    assert finding.finding == (
        f"DaemonSet ns/keys needs the Directory {absent}, "
        f"DaemonSet ns/mistaken needs the File {host.folder}, which this host lacks"
    )


@pytest.mark.parametrize(
    "setting", ["extraArgs: {experimental-x: '1'}", "rawArgs: [--name, a, --experimental-x=1]"]
)
@pytest.mark.parametrize(("target", "refused"), [("v1.37.0+k0s.0", True), ("v1.36.3+k0s.2", False)])
def test_an_experimental_flag_is_refused_before_etcd_3_7(make_host, setting, target, refused):
    host = make_host(Role.CONTROLLER, "v1.36.1+k0s.0", etcd="3.6.12")
    host.config.write_text(f"spec:\n  storage:\n    etcd:\n      {setting}\n")

    finding = host.findings(target, etcd="3.7.0" if refused else "3.6.14")["hazards"]

    assert (finding.result is Result.FAIL) == refused
    assert ("does not start with --experimental-x" in finding.finding) == refused
    assert ("etcd goes from 3.6 to 3.7" in finding.finding) == refused


def test_an_agent_that_would_stop_with_k0s_is_refused(make_host):
    host = make_host()
    host.tied = ("k0s-agent.service",)
    assert host.findings()["service"].result is Result.FAIL
