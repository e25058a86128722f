import base64
import gzip

import pytest

from agent.api.errors import AgentError, BadInput
from agent.api.host import Role
from agent.k0s.process import K0sStatus, read_status
from agent.k0s.settings import JoinToken, describe, known_api_servers, read_token, startup_config, uses_etcd
from tests.server import unix_listener

KUBECONFIG = "users:\n- name: kubelet-bootstrap\n  user: {token: abcdef.0123456789abcdef}\n"


def packed(text):
    return base64.b64encode(gzip.compress(text.encode(), mtime=0)).decode()


TOKEN = packed(KUBECONFIG)


@pytest.mark.parametrize("text", [TOKEN, f"\ufeff{TOKEN[:40]}\r\n{TOKEN[40:]}\r\n", f"# for w1\n {TOKEN} \n"])
def test_a_join_token_is_read_as_people_keep_it(text):
    token = read_token(text)
    assert token == JoinToken("kubelet-bootstrap", "abcdef", KUBECONFIG)
    assert "0123" not in repr(token)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "is empty"),
        ("# overwritten\n", "only a comment"),
        ("abcdef.0123456789abcdef", "not base64"),
        ("é", "not base64"),
        ("aGVsbG8h", "not gzip"),
        (TOKEN[:40], "cut short"),
        pytest.param(packed(" " * (2 << 20)), "more than 1 MiB", id="huge"),
        (packed("users: [abcdef.0123456789abcdef"), "does not hold a kubeconfig"),
    ],
)
def test_a_bad_token_is_explained_and_never_quoted(text, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        read_token(text)
    assert "0123" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        ("", {}),
        ("spec:\n", {}),
        ("\ufeff---\r\n# ours\r\nspec:\r\n  api: {port: 1}\r\n---\r\nspec: {}\r\n", {"api": {"port": 1}}),
    ],
)
def test_startup_config_is_the_first_document_s_spec(make_install, write, text, spec):
    write({"k0s.yaml": text})
    assert startup_config(make_install()) == spec


@pytest.mark.parametrize("files", [{}, {"k0s.yaml": "- a"}, {"k0s.yaml": "spec: ["}])
def test_a_bad_config_is_the_host_s_fault_and_not_the_upgrade_s(make_install, write, files):
    write(files)
    with pytest.raises(AgentError, match=r"k0s\.yaml") as refusal:
        startup_config(make_install())
    assert not isinstance(refusal.value, BadInput)


@pytest.mark.parametrize(
    ("role", "spec", "uses"),
    [
        (Role.CONTROLLER, "{}", True),
        (Role.WORKER, "{}", False),
        (Role.SINGLE, "{}", False),
        (Role.SINGLE, "{storage: {etcd: {}}}", True),
        (Role.CONTROLLER, "{storage: {type: kine}}", False),
        (Role.CONTROLLER, "{storage: {etcd: {externalCluster: {}}}}", False),
    ],
)
def test_uses_etcd(make_install, write, role, spec, uses):
    write({"k0s.yaml": f"spec: {spec}"})
    assert uses_etcd(make_install(role=role)) is uses


def test_a_controller_s_endpoint_is_its_own_address(make_install, write):
    write({"k0s.yaml": "spec: {api: {externalAddress: lb.example}}"})
    assert describe(make_install(), None).endpoint == ""
    spec = {
        "api": {"address": "2001:db8::1", "port": 7443, "externalAddress": "lb.example"},
        "storage": {"etcd": {"peerAddress": "192.0.2.1", "extraArgs": {"name": "member-a"}}},
    }
    machine = describe(make_install(), K0sStatus("v", 1, cluster_config={"spec": spec}))
    assert machine.endpoint == "https://[2001:db8::1]:7443"
    assert machine.aliases == ("2001:db8::1", "member-a", "192.0.2.1")


def test_known_api_servers(make_install, write):
    assert known_api_servers(make_install()) == []
    write(
        {"data/worker-profile.yaml": """data: {apiServerAddresses: '["192.0.2.1:6443","[::1]:1","a/b"]'}"""}
    )
    assert known_api_servers(make_install()) == ["https://192.0.2.1:6443", "https://[::1]:1"]


def test_the_status_socket(make_install, serve, tmp_path, monkeypatch):
    # A socket's path may be only about a hundred bytes long.
    monkeypatch.chdir(tmp_path)
    install = make_install(run_directory=".")
    with pytest.raises(AgentError, match=r"k0s gives no status on status\.sock"):
        read_status(install)
    said = {
        "Version": "v1",
        "Pid": 7,
        "Args": ["k0s"],
        "Role": "worker",
        "Workloads": True,
        "ClusterConfig": None,
    }
    answers = {"/status": (200, said)}
    serve(answers, unix_listener("status.sock"))
    assert read_status(install) == K0sStatus("v1", 7, ("k0s",), "worker", workloads=True)
    answers["/status"] = (200, {})
    with pytest.raises(AgentError, match="not as expected"):
        read_status(install)


@pytest.mark.parametrize(
    ("storage", "sole"),
    [
        (None, False),
        ({"type": "etcd", "kine": {"dataSource": "sqlite://db"}}, False),
        ({"type": "kine"}, True),
        ({"type": "kine", "kine": {"dataSource": "sqlite:///var/lib/k0s/db/state.db?mode=rwc"}}, True),
        ({"type": "kine", "kine": {"dataSource": "postgres://db.example/k0s"}}, False),
        ({"type": "kine", "kine": {"dataSource": "nats://?bucket=k0s"}}, True),
        ({"type": "kine", "kine": {"dataSource": "nats://nats.example?noEmbed"}}, False),
    ],
)
def test_a_controller_whose_datastore_cannot_be_shared_says_so(make_install, storage, sole):
    status = K0sStatus("v", 1, cluster_config={"spec": {"storage": storage}})

    assert describe(make_install(), status).sole_controller is sole
