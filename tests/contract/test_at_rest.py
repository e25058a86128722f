"""What a running cluster looks like. No test here changes k0s."""

import base64
import gzip
import json
import re
import shlex
import zipfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

import pytest

from tests.contract.observe import (
    DATA,
    K0S,
    KUBELET_PEM,
    RUN,
    as_kubelet,
    await_object,
    await_status,
    etcd,
    exists,
    main_pid,
    minor,
    pids,
    read,
)
from tests.lab.base import wait_for
from tests.lab.cluster import Lab

HOSTS = ("c1", "c2", "w1", "w2")
PATCH = ("-XPATCH", "-HContent-Type: application/merge-patch+json", "-d")


@pytest.fixture(scope="module", params=["old", "new"])
def lab(request, old: str, new: str, start_module_lab: Callable[..., Lab]) -> Iterator[Lab]:
    """Both roles under both init systems. One Node is not named after its host."""
    with start_module_lab(
        controllers=2,
        workers=2,
        enable_worker=True,
        openrc=("c2", "w2"),
        names={"c1": "Ctl-A"},
        version=old if request.param == "old" else new,
        no_agent="all",
    ) as started:
        yield started


def from_1_36(lab: Lab) -> bool:
    return int(lab.layout.version.split(".")[1]) >= 36


@pytest.mark.parametrize(("host", "role"), [("c1", "controller"), ("w1", "worker")])
def test_systemd_unit_restarts_k0s_for_ever_and_spares_its_children(lab: Lab, host: str, role: str):
    lines = read(lab, host, f"/etc/systemd/system/k0s{role}.service").splitlines()

    wanted = {"KillMode=process", "Delegate=yes", "Restart=always", "RestartSec=10"}
    assert {*wanted, f"ConditionFileIsExecutable={K0S}"} <= set(lines)
    assert [line for line in lines if line.startswith(f"ExecStart={K0S} {role} ")]
    assert not [line for line in lines if line.startswith("Type=")]
    assert lab.on(host, "systemctl", "is-enabled", f"k0s{role}").stdout == "enabled\n"


def test_systemd_unit_has_flags_with_values_and_quoted_environment(lab: Lab):
    unit = read(lab, "c1", "/etc/systemd/system/k0scontroller.service")

    assert {"--enable-worker=true", "--kubelet-extra-args=--hostname-override=Ctl-A"} <= set(unit.split())
    assert re.search(r'^Environment="K0S_UPDATE_SERVER=http://\S+"$', unit, re.MULTILINE)


@pytest.mark.parametrize(("host", "role"), [("c2", "controller"), ("w2", "worker")])
def test_openrc_script_quotes_each_argument_for_supervise_daemon(lab: Lab, host: str, role: str):
    script = read(lab, host, f"/etc/init.d/k0s{role}")
    arguments = re.search(r'^command_args="(.*)"$', script, re.MULTILINE)

    assert {"supervisor=supervise-daemon", f"command={K0S}"} <= set(script.splitlines())
    assert arguments and arguments[1].startswith(f"'{role}' '--")
    assert [K0S, *shlex.split(arguments[1])] == await_status(lab, host)["Args"]
    assert ("\nexport K0S_UPDATE_SERVER=http://" in script) == (role == "controller")
    assert exists(lab, host, f"/etc/runlevels/default/k0s{role}")
    assert "level=info" in read(lab, host, "/var/log/k0s.log")
    assert exists(lab, host, "/var/log/k0s.err")


def test_install_takes_the_flag_that_ignores_pre_flight_checks_only_from_1_36(lab: Lab):
    refused = lab.on("w1", K0S, "install", "worker", "--ignore-pre-flight-checks", check=False)

    assert refused.returncode == 1
    assert ("already exists" if from_1_36(lab) else "unknown flag") in refused.stderr


@pytest.mark.parametrize("host", HOSTS)
def test_status_names_the_process_that_the_init_system_runs(lab: Lab, host: str):
    status = await_status(lab, host)
    role = "controller" if host in lab.controllers else "worker"

    assert (status["Version"], status["Role"], status["Args"][:2]) == (lab.layout.version, role, [K0S, role])
    assert (status["Workloads"], status["SingleNode"]) == (True, False)
    assert status["WorkerToAPIConnectionStatus"] == {"Message": "", "Success": True}
    assert status["Pid"] == main_pid(lab, host)
    assert lab.on(host, "readlink", f"/proc/{status['Pid']}/exe").stdout == f"{K0S}\n"


@pytest.mark.parametrize("host", ["c1", "w1"])
def test_status_gives_the_same_paths_on_every_role(lab: Lab, host: str):
    paths = {
        "DataDir": DATA,
        "RunDir": RUN,
        "BinDir": f"{DATA}/bin",
        "CertRootDir": f"{DATA}/pki",
        "EtcdCertDir": f"{DATA}/pki/etcd",
        "AdminKubeConfigPath": f"{DATA}/pki/admin.conf",
        "KubeletAuthConfigPath": f"{DATA}/kubelet.conf",
        "KubeletRootDir": f"{DATA}/kubelet",
        "OCIBundleDir": f"{DATA}/images",
        "ManifestsDir": f"{DATA}/manifests",
        "StartupConfigPath": "/etc/k0s/k0s.yaml",
    }
    variables = await_status(lab, host)["K0sVars"]

    assert {name: variables.get(name) for name in paths} == paths
    assert variables["InvocationID"]


def test_status_has_the_config_with_defaults_on_controllers_only(lab: Lab):
    spec = await_status(lab, "c1")["ClusterConfig"]["spec"]

    assert (spec["api"]["address"], spec["api"]["port"]) == (lab.address("c1"), 6443)
    assert (spec["storage"]["type"], spec["storage"]["etcd"]["peerAddress"]) == ("etcd", lab.address("c1"))
    assert [profile["name"] for profile in spec["workerProfiles"]] == ["default"]
    assert await_status(lab, "w1")["ClusterConfig"] is None


@pytest.mark.parametrize("child", ["etcd", "kube-apiserver", "containerd", "kubelet"])
def test_children_have_pid_files(lab: Lab, child: str):
    assert {int(read(lab, "c1", f"{RUN}/{child}.pid"))} == pids(lab, "c1", child)


def test_the_join_api_is_a_second_process_of_the_same_executable(lab: Lab):
    pid = int(lab.on("c1", "pgrep", "-fx", f"{K0S} api.*").stdout)

    assert pid != main_pid(lab, "c1")
    assert lab.on("c1", "readlink", f"/proc/{pid}/exe").stdout == f"{K0S}\n"


def test_only_controllers_have_an_admin_kubeconfig_and_before_1_36_a_runtime_config(lab: Lab):
    runtime = [f"{RUN}/k0s.yaml", f"{RUN}/k0s.yaml.lock"]
    files = (*runtime, f"{DATA}/pki/admin.conf", f"{DATA}/pki/ca.crt")
    on_workers = runtime if from_1_36(lab) else []

    assert [path for path in files if not exists(lab, "c2", path)] == []
    assert [path for path in files if exists(lab, "w1", path)] == on_workers


def test_admin_kubeconfig_is_inline_and_points_at_localhost(lab: Lab):
    view = ("kubectl", "config", "view", "--raw", "-ojson", f"--kubeconfig={DATA}/pki/admin.conf")
    config = json.loads(lab.on("c2", *view).stdout)
    whoami = json.loads(lab.kubectl("auth", "whoami", "-ojson").stdout)

    assert config["clusters"][0]["cluster"]["server"] == "https://localhost:6443"
    assert set(config["users"][0]["user"]) == {"client-certificate-data", "client-key-data"}
    assert "system:masters" in whoami["status"]["userInfo"]["groups"]


@pytest.mark.parametrize("host", ["c1", "w1"])
def test_kubelet_kubeconfig_has_the_ca_inline_and_refers_to_the_rotating_certificate(lab: Lab, host: str):
    view = ("kubectl", "config", "view", "--raw", "-ojson", f"--kubeconfig={DATA}/kubelet.conf")
    config = json.loads(lab.on(host, *view).stdout)
    cluster = config["clusters"][0]["cluster"]
    subject = lab.on(host, "openssl", "x509", "-noout", "-subject", "-in", KUBELET_PEM).stdout

    assert cluster["server"] == f"https://{'localhost' if host == 'c1' else lab.address('c1')}:6443"
    assert cluster["certificate-authority-data"]
    assert config["users"][0]["user"] == {"client-certificate": KUBELET_PEM, "client-key": KUBELET_PEM}
    assert lab.on(host, "readlink", KUBELET_PEM).stdout.startswith(f"{DATA}/kubelet/pki/kubelet-client-2")
    assert subject.strip().endswith(f"CN=system:node:{lab.node_name(host)}")
    assert not exists(lab, host, f"{DATA}/kubelet-bootstrap.conf")


def test_worker_keeps_its_last_profile_with_api_addresses(lab: Lab):
    to_json = "import json, sys, yaml; json.dump(yaml.safe_load(sys.stdin), sys.stdout)"
    text = read(lab, "w1", f"{DATA}/worker-profile.yaml")
    profile = json.loads(lab.on("w1", "python3", "-c", to_json, input=text).stdout)

    assert profile["name"] == "default"
    assert f"{lab.address('c1')}:6443" in json.loads(profile["data"]["apiServerAddresses"])


def test_version_names_the_components_that_really_run(lab: Lab):
    parts = json.loads(lab.on("c1", K0S, "version", "--json").stdout)
    node = await_object(lab, "node", "w1")

    assert lab.on("c1", K0S, "version").stdout == f"{lab.layout.version}\n"
    # A build leaves out what it was given no version of.
    assert set(parts) - {"kine", "konnectivity"} == {"k0s", "runc", "containerd", "kubernetes", "etcd"}
    assert parts["k0s"] == lab.layout.version
    assert parts["etcd"] == etcd(lab, "c1", "/version")["etcdserver"]
    assert node["status"]["nodeInfo"]["kubeletVersion"] == f"v{parts['kubernetes']}+k0s"
    assert (
        json.loads(lab.kubectl("get", "--raw=/version").stdout)["gitVersion"] == f"v{parts['kubernetes']}+k0s"
    )
    assert minor(parts["kubernetes"]) == minor(lab.layout.version)


def test_sysinfo_exits_1_exactly_when_a_probe_is_rejected_or_fails(lab: Lab):
    text = lab.on("c1", K0S, "sysinfo", f"--data-dir={DATA}", check=False)
    listed = lab.on("c1", K0S, "sysinfo", "-o", "json", check=False)
    probes = json.loads(listed.stdout)

    assert re.search(r"^Total memory: .+ \(pass\)$", text.stdout, re.MULTILINE)
    assert text.returncode == bool(re.search(r"\(rejected(: .*)?\)$|: error: ", text.stdout, re.MULTILINE))
    assert {*probes[0]} == {"path", "displayName", "prop", "message", "category", "error"}
    assert listed.returncode == any(probe["category"] in ("rejected", "error") for probe in probes)
    assert lab.on("c1", K0S, "sysinfo", "--worker=false", check=False).returncode == 0


def test_config_validate_needs_a_file_and_refuses_unknown_fields(lab: Lab):
    validate = (K0S, "config", "validate")
    config = read(lab, "c1", "/etc/k0s/k0s.yaml")
    unknown = lab.on("c1", *validate, "--config", "-", input=f"{config}  nonsense: 1\n", check=False)

    assert lab.on("c1", *validate, "--config", "/etc/k0s/k0s.yaml", check=False).returncode == 0
    assert lab.on("c1", *validate, check=False).returncode == 1
    assert unknown.returncode == 1
    assert 'unknown field "nonsense"' in unknown.stderr


@pytest.mark.parametrize(
    ("section", "known"),
    [("api", "port"), ("images", "repository"), ("network", "kubeProxy"), ("storage", "type")],
)
def test_config_validate_ignores_unknown_fields_in_some_sections_but_no_wrong_type(lab: Lab, section, known):
    def accepts(field):
        config = {
            "apiVersion": "k0s.k0sproject.io/v1beta1",
            "kind": "ClusterConfig",
            "spec": {section: {field: [[True]]}},
        }
        return (
            lab.on(
                "c1", K0S, "config", "validate", "--config", "-", input=json.dumps(config), check=False
            ).returncode
            == 0
        )

    assert (accepts("nonsense"), accepts(known)) == (True, False)


def test_backup_holds_the_datastore_the_keys_and_the_config(lab: Lab):
    directory = lab.on("c1", "mktemp", "-d").stdout.strip()
    lab.on("c1", K0S, "backup", f"--data-dir={DATA}", "--save-path", directory)
    name = lab.on("c1", "ls", directory).stdout.strip()
    members = lab.on("c1", "tar", "tzf", f"{directory}/{name}").stdout.split()

    assert re.fullmatch(r"k0s_backup_.+\.tar\.gz", name)
    assert {"etcd-snapshot.db", "pki/ca.key", "k0s.yaml"} <= set(members)


def test_etcd_members_are_named_after_hostnames_not_nodes(lab: Lab):
    peers = {host: f"https://{lab.address(host)}:2380" for host in lab.controllers}
    members = etcd(lab, "c1", "/v3/cluster/member/list", "-d{}")["members"]

    assert json.loads(lab.on("c1", K0S, "etcd", "member-list").stdout) == {"members": peers}
    assert {member["name"]: member["peerURLs"][0] for member in members} == peers


def test_etcd_tells_its_health_leader_and_cluster_version_on_loopback_only(lab: Lab):
    leader = etcd(lab, "c2", "/v3/maintenance/status", "-d{}")["leader"]
    version = wait_for("etcd", lambda: (v := etcd(lab, "c2", "/version"))["etcdcluster"][0] == "3" and v)

    assert etcd(lab, "c2", "/health")["health"] == "true"
    assert leader in [
        member["ID"] for member in etcd(lab, "c2", "/v3/cluster/member/list", "-d{}")["members"]
    ]
    assert version["etcdcluster"].split(".")[:2] == version["etcdserver"].split(".")[:2]
    with pytest.raises(ConnectionRefusedError):
        lab.connect(lab.address("c2"), 2379)


def test_etcd_peers_tell_their_version_to_the_peer_certificate(lab: Lab):
    pki = f"{DATA}/pki/etcd"
    tls = ("--cacert", f"{pki}/ca.crt", "--cert", f"{pki}/peer.crt", "--key", f"{pki}/peer.key")
    # The peer port offers HTTP/2 in the handshake, and then does not speak it.
    url = f"https://{lab.address('c2')}:2380/version"
    answer = lab.on("c1", "curl", "-fsm5", "--http1.1", *tls, url).stdout

    assert json.loads(answer)["etcdserver"] == etcd(lab, "c2", "/version")["etcdserver"]


def test_join_token_is_a_gzipped_kubeconfig_backed_by_a_secret(lab: Lab):
    token = lab.on("c1", K0S, "token", "create", "--role=worker", "--expiry=1h").stdout
    kubeconfig = gzip.decompress(base64.b64decode(token)).decode()
    found = re.search(r"token: ([a-z0-9]{6})\.[a-z0-9]{16}$", kubeconfig, re.MULTILINE)

    assert found and "name: kubelet-bootstrap" in kubeconfig
    assert f"server: https://{lab.address('c1')}:6443" in kubeconfig
    secret = await_object(lab, "-nkube-system", "secret", f"bootstrap-token-{found[1]}")
    assert secret["type"] == "bootstrap.kubernetes.io/token"
    assert datetime.fromisoformat(base64.b64decode(secret["data"]["expiration"]).decode()) > datetime.now(UTC)


def test_node_names_are_lower_cased_and_controllers_label_theirs(lab: Lab):
    nodes = await_object(lab, "nodes")["items"]
    roles = {n["metadata"]["name"]: n["metadata"]["labels"].get("node.k0sproject.io/role") for n in nodes}

    assert roles == {"ctl-a": "control-plane", "c2": "control-plane", "w1": None, "w2": None}


@pytest.mark.parametrize("host", ["c1", "c2"])
def test_controller_lease_is_named_after_the_node_and_held_by_this_start(lab: Lab, host: str):
    lease = await_object(lab, "-nkube-node-lease", "lease", f"k0s-ctrl-{lab.node_name(host)}")["spec"]

    assert lease["holderIdentity"] == await_status(lab, host)["K0sVars"]["InvocationID"]
    assert lease["leaseDurationSeconds"] == 60


def test_every_api_server_is_in_the_endpoints_and_the_worker_config(lab: Lab):
    addresses = {lab.address(host) for host in lab.controllers}

    def published() -> set[str]:
        data = await_object(
            lab, "-nkube-system", "configmap", f"worker-config-default-{minor(lab.layout.version)}"
        )["data"]
        return set(json.loads(data["apiServerAddresses"]))

    wait_for("both addresses", lambda: published() == {f"{address}:6443" for address in addresses}, every=0.5)
    subset = await_object(lab, "endpoints", "kubernetes")["subsets"][0]
    assert {entry["ip"] for entry in subset["addresses"]} == addresses


def test_worker_config_is_labelled_and_leased_by_minor(lab: Lab):
    config = await_object(
        lab, "-nkube-system", "configmap", f"worker-config-default-{minor(lab.layout.version)}"
    )

    assert config["metadata"]["labels"] == {
        "app.kubernetes.io/name": "k0s",
        "app.kubernetes.io/managed-by": "k0s",
        "app.kubernetes.io/component": "worker-config",
        "app.kubernetes.io/version": lab.layout.version.replace("+", "-"),
        "k0s.k0sproject.io/stack": f"k0s-worker-config-{minor(lab.layout.version)}",
        "k0s.k0sproject.io/worker-profile": "default",
    }
    assert "k0s.k0sproject.io/stack-checksum" in config["metadata"]["annotations"]
    assert json.loads(config["data"]["kubeletConfiguration"])["kind"] == "KubeletConfiguration"
    assert await_object(lab, "-nkube-node-lease", "lease", f"k0s-worker-config-{minor(lab.layout.version)}")[
        "spec"
    ]["holderIdentity"]


def test_worker_config_role_grants_exactly_the_names_of_its_minor(lab: Lab):
    name = f"system:bootstrappers:worker-config-{minor(lab.layout.version)}"
    (rule,) = await_object(lab, "-nkube-system", "role", name)["rules"]
    subjects = await_object(lab, "-nkube-system", "rolebinding", name)["subjects"]
    path = "/api/v1/namespaces/kube-system/configmaps/worker-config-default"

    assert rule["resourceNames"] == [
        f"worker-config-default-{minor(lab.layout.version)}",
        f"worker-config-default-windows-{minor(lab.layout.version)}",
    ]
    assert rule["verbs"] == ["get", "list", "watch"]
    assert {subject["name"] for subject in subjects} == {"system:bootstrappers", "system:nodes"}
    assert as_kubelet(lab, "w1", f"{path}-{minor(lab.layout.version)}") == 200
    assert as_kubelet(lab, "w1", f"{path}-1.99") == 403


def test_kubelet_credentials_work_on_every_api_server_and_nothing_works_without(lab: Lab):
    anonymous = ("curl", "-kso/dev/null", "-w%{http_code}", f"https://{lab.address('c1')}:6443/readyz")

    assert [as_kubelet(lab, "w1", "/readyz", server=host) for host in lab.controllers] == [200, 200]
    assert lab.on("w1", *anonymous).stdout == "401"


def test_kubelet_credentials_reach_their_own_node_lease_and_pods_only(lab: Lab):
    annotate = (*PATCH, '{"metadata": {"annotations": {"contract": "yes"}}}')
    leases = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
    await_object(lab, "-nkube-node-lease", "lease", "w1", "w2")

    assert as_kubelet(lab, "w1", "/api/v1/nodes/w1", *annotate) == 200
    assert as_kubelet(lab, "w1", "/api/v1/nodes/w2", *annotate) == 403
    assert as_kubelet(lab, "w1", f"{leases}/w1") == 200
    assert as_kubelet(lab, "w1", f"{leases}/w2", *annotate) == 403
    assert as_kubelet(lab, "w1", "/api/v1/pods?fieldSelector=spec.nodeName%3Dw1") == 200


def test_from_1_36_the_binary_ends_in_a_zip_of_programs_that_check_their_flags(lab: Lab):
    servers = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet")
    with open(lab.layout.host("c1").reach(K0S), "rb") as file:
        members = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
    if not from_1_36(lab):
        assert not {*servers, "etcd"} & {*members}
        return
    extract = f"import zipfile; zipfile.ZipFile('{K0S}').extract('kube-scheduler', '/var/tmp')"
    lab.on("c1", "python3", "-c", extract)
    lab.on("c1", "chmod", "755", "/var/tmp/kube-scheduler")
    kubernetes = json.loads(lab.on("c1", K0S, "version", "--json").stdout)["kubernetes"]
    refused = lab.on("c1", "/var/tmp/kube-scheduler", "--no-such-flag", "--version", check=False)

    assert {*servers, "etcd"} <= {*members}
    assert lab.on("c1", "/var/tmp/kube-scheduler", "--version").stdout.startswith(f"Kubernetes v{kubernetes}")
    assert refused.returncode != 0
    assert "unknown flag: --no-such-flag" in refused.stderr
