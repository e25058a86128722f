"""What one worker's credentials can do, where secrets end up, and how the agent's service is confined."""

import base64
import gzip
import json
import re

import pytest

from tests.e2e import kit

GROUP = "/apis/k0s-agent.dev/v1alpha1"
HOSTS = f"{GROUP}/namespaces/k0s-agent/hosts"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/k0s-agent/leases"
RBAC = "/apis/rbac.authorization.k8s.io/v1/namespaces/k0s-agent"
KUBELET_KEY = "/var/lib/k0s/kubelet/pki/kubelet-client-current.pem"
AUTHORITY = "/root/ca.crt"
JOIN_TOKEN = "/etc/k0s/join-token"
NOTE = {"metadata": {"annotations": {"example.org/note": "x"}}}


@pytest.fixture(scope="module")
def lab(start_module_lab):
    lab = start_module_lab(controllers=1, workers=2)
    lab.on(
        "w1", "sh", "-c", f"cat > {AUTHORITY}", input=lab.on("c1", "cat", "/var/lib/k0s/pki/ca.crt").stdout
    )
    return lab


def as_w1(lab, method, path, body=None):
    """The HTTP status of a request with the certificate of w1's kubelet."""
    media = "application/merge-patch+json" if method == "PATCH" else "application/json"
    options = ["--cacert", AUTHORITY, "--cert", KUBELET_KEY, "-X", method]
    options += ["-H", f"Content-Type: {media}", "--data-binary", "@-"] if body else []
    url = f"https://{lab.address('c1')}:6443{path}"
    quiet = ("-sS", "-o", "/dev/null", "-w", "%{http_code}")
    return int(lab.on("w1", "curl", *quiet, *options, url, input=json.dumps(body)).stdout)


@pytest.fixture
def silenced(lab):
    """w1's agent is stopped, so that it does not correct what a test writes."""
    kit.service(lab, "w1", "stop", "k0s-agent")
    yield
    kit.service(lab, "w1", "start", "k0s-agent")

    def corrected():
        found = kit.host_status(lab, "w1")
        return found["machine"]["hostname"] == "w1" and "wait" not in found and "etcd" not in found

    kit.eventually(corrected, "w1's agent to correct its status", 30)


@pytest.mark.telling
def test_a_worker_may_read_its_host_and_write_its_status_and_nothing_else(lab):
    allowed = [
        ("GET", f"{HOSTS}/w1"),
        ("GET", f"{HOSTS}?fieldSelector=metadata.name=w1"),
        ("PATCH", f"{HOSTS}/w1/status", {"status": {"message": "mine"}}),
    ]
    refused = [
        ("PATCH", f"{HOSTS}/w1", {"spec": {"controller": True}}),
        ("PATCH", f"{HOSTS}/w1", {"metadata": {"annotations": {"k0s-agent.dev/released": "1"}}}),
        ("DELETE", f"{HOSTS}/w1"),
        ("GET", HOSTS),
        ("POST", HOSTS, {"metadata": {"name": "w9"}}),
        *(("GET", f"{HOSTS}/{other}") for other in ("c1", "w2")),
        *(("PATCH", f"{HOSTS}/{other}{part}", NOTE) for other in ("c1", "w2") for part in ("", "/status")),
        ("DELETE", f"{HOSTS}/w2"),
        ("GET", f"{LEASES}/coordinator"),
        ("PATCH", f"{LEASES}/coordinator", NOTE),
        ("DELETE", f"{LEASES}/coordinator"),
        ("GET", f"{GROUP}/upgrades"),
        ("POST", f"{GROUP}/upgrades", kit.manifest({"version": kit.NEW})),
        *(("PATCH", f"{GROUP}/upgrades/k0s{part}", NOTE) for part in ("", "/status")),
        ("PATCH", f"{RBAC}/roles/host:w1", NOTE),
        ("DELETE", f"{RBAC}/rolebindings/host:w2"),
        ("POST", f"{RBAC}/rolebindings", {"metadata": {"name": "more"}}),
        ("PATCH", "/api/v1/nodes/w2", NOTE),
    ]

    assert [each for each in allowed if as_w1(lab, *each) != 200] == []
    assert [each for each in refused if as_w1(lab, *each) != 403] == []


def test_nothing_but_the_status_gets_in_through_the_status(lab):
    before = kit.hosts(lab)["w1"]
    metadata = {"labels": {"pool": "a"}, "finalizers": ["example.org/stay"], **NOTE["metadata"]}
    body = {"metadata": metadata, "spec": {"controller": True, "order": {"id": 9, "closed": False}}}

    assert as_w1(lab, "PATCH", f"{HOSTS}/w1/status", body) == 200

    after = kit.hosts(lab)["w1"]
    assert after["spec"] == before["spec"]
    assert [after["metadata"].get(key) for key in metadata] == [
        before["metadata"].get(key) for key in metadata
    ]


POSING = {
    "machine": {"hostname": "w2", "aliases": ["c1"], "role": "controller", "endpoint": "https://w1.invalid"},
    "etcd": {"member": "w1", "leader": True, "members": ["c1", "w1", "ghost"]},
    "message": "x" * 200_000,
}
# The API server takes the year 0, and Python does not.
UNREADABLE = {"wait": {"code": "Turn", "reason": "", "remedy": "", "since": "0000-01-01T00:00:00Z"}}


@pytest.mark.parametrize(
    ("name", "status"), [("posing", POSING), ("unreadable", UNREADABLE)], ids=["posing", "unreadable"]
)
def test_a_false_status_moves_nothing_else(lab, silenced, name, status):
    endpoints = kit.hosts(lab)["w2"]["spec"]["endpoints"]
    processes = {host: kit.running(lab, host) for host in lab.hosts}

    assert as_w1(lab, "PATCH", f"{HOSTS}/w1/status", {"status": status}) == 200
    kit.start(lab, {"hosts": {"names": ["c1", "w2"]}, "directories": [{"path": f"/opt/{name}"}]})

    assert kit.until_phase(lab, "Complete", timeout=40)["run"]["hosts"] == ["c1", "w2"]
    specs = {name: host["spec"] for name, host in kit.hosts(lab).items()}
    assert {name: spec["controller"] for name, spec in specs.items()} == {
        "c1": True,
        "w1": False,
        "w2": False,
    }
    assert specs["w2"]["endpoints"] == endpoints
    assert {host: kit.running(lab, host) for host in lab.hosts} == processes


def test_no_token_or_key_reaches_logs_status_events_or_metrics(lab):
    token = lab.on("w2", "cat", JOIN_TOKEN).stdout.strip()
    bootstrap = re.search(r"token: \w{6}\.(\w{16})", gzip.decompress(base64.b64decode(token)).decode())[1]
    keys = [
        lab.on(*place).stdout
        for place in (("w2", "cat", KUBELET_KEY), ("c1", "cat", "/var/lib/k0s/pki/admin.key"))
    ]
    secrets = [token[40:80], bootstrap, "hunter2hunter2", "5ignature5ignature"]
    secrets += [re.search(r"PRIVATE KEY-----\n.*\n(.{40})", key)[1] for key in keys]
    spec = kit.release_spec(lab, kit.next_build(lab), "exit", on=["w2"])
    (binary,) = spec["binaries"]
    url = binary["url"].replace("://", "://me:hunter2hunter2@") + "?X-Amz-Signature=5ignature5ignature"
    # k0s's log goes into the status of a host that rolls back, so the service is made to print them.
    lab.on("w2", "sh", "-c", "cat > /etc/k0s/planted", input=f"planted {token}\nabcdef.{bootstrap}\n{url}\n")
    drop_in = "[Service]\nExecStartPre=/bin/cat /etc/k0s/planted\nExecStopPost=/bin/cat /etc/k0s/planted\n"
    folder = "/etc/systemd/system/k0sworker.service.d"
    lab.on(
        "w2",
        "sh",
        "-ec",
        f"mkdir -p {folder}; cat > {folder}/planted.conf; systemctl daemon-reload",
        input=drop_in,
    )

    missing = kit.run(lab, spec | {"binaries": [binary | {"url": url.replace("?", ".none?")}]}, expect=1)
    rolled_back = kit.run(lab, spec | {"binaries": [binary | {"url": url}]}, expect=1)

    assert "404" in missing["message"]
    assert "w2 rolled back" in rolled_back["message"]
    assert "planted ***" in kit.host_status(lab, "w2")["order"]["log"]
    kit.eventually(lambda: "rolled back" in json.dumps(kit.get(lab, "events")), "the Event")
    seen = {
        "the Upgrade's status": json.dumps([missing, rolled_back]),
        "the Hosts' status": json.dumps([host["status"] for host in kit.hosts(lab).values()]),
        "Events": json.dumps(kit.get(lab, "events", "-A")),
        "the Lease": json.dumps(kit.get(lab, "leases", "-n", "k0s-agent")),
    }
    for host in ("c1", "w2"):
        seen[f"{host}'s log"] = lab.on(host, "journalctl", "-u", "k0s-agent", "-o", "cat").stdout
        seen[f"{host}'s metrics"] = str(kit.metrics(lab, host))
        seen[f"{host}'s local status"] = lab.on(host, "agentctl", "status", "-o", "json", check=False).stdout
    assert all("rolled back" in seen[place] for place in ("Events", "c1's log"))
    assert [(place, secret) for place, text in seen.items() for secret in secrets if secret in text] == []


def test_the_agent_is_confined_and_the_k0s_that_it_restarted_is_not(lab):
    def confinement(pid):
        fields = dict(re.findall(r"(\w+):\s*(.*)", lab.on("w2", "cat", f"/proc/{pid}/status").stdout))
        may_load_modules = bool(int(fields["CapBnd"], 16) >> 16 & 1)
        mounts = lab.on("w2", "readlink", f"/proc/{pid}/ns/mnt").stdout
        return may_load_modules, int(fields["Seccomp_filters"]), mounts

    init, agent, k0s = map(confinement, (1, kit.agent_pid(lab, "w2"), kit.running(lab, "w2")[0]))

    assert k0s == init
    assert (agent[0], agent[1] > init[1], agent[2]) == (False, True, init[2])


def test_an_agent_that_meets_a_newer_journal_says_so_and_touches_nothing(lab):
    path, journal = "/var/lib/k0s-agent/journal.json", '{"format": 2, "orders": []}'
    process = kit.running(lab, "w1")
    lab.on("w1", "sh", "-c", f"cat > {path}", input=journal)
    kit.service(lab, "w1", "restart", "k0s-agent")

    directories = [{"path": "/opt/newer"}]
    kit.start(lab, kit.release_spec(lab, kit.next_build(lab), on=["w1"], directories=directories))

    kit.eventually(lambda: "has format 2" in json.dumps(kit.host_status(lab, "w1")), "w1 to say so", 30)
    kit.eventually(lambda: kit.hosts(lab)["w1"]["spec"].get("step"), "w1 to be given its step", 30)
    kit.throughout(
        lambda: not lab.on("w1", "find", "/opt/newer", "/usr/local/bin/.k0s-agent", check=False).stdout,
        "nothing is made",
        3,
    )
    assert (lab.on("w1", "cat", path).stdout, kit.running(lab, "w1")) == (journal, process)
    assert kit.status(lab)["phase"] == "Preparing"
