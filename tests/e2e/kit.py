"""What the lab tests share: an operator's view of the cluster, through kubectl and agentctl."""

import json
import re
import time

import pytest

OLD = "v1.33.4+k0s.0"
NEW = "v1.34.3+k0s.0"
# Short, so that the suite ends. A test of probation sets its own.
QUICK = {"probation": "1s", "healthTimeout": "3m"}


def eventually(probe, what, timeout=120):
    """The first true result of `probe`. The timeout only ends a test that would hang."""
    deadline, error = time.monotonic() + timeout, None
    while time.monotonic() < deadline:
        try:
            if found := probe():
                return found
        except Exception as raised:
            error = raised
        time.sleep(0.3)
    raise AssertionError(f"gave up waiting for {what}") from error


def throughout(probe, what, seconds):
    """For what must not happen."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert probe(), f"no longer true: {what}"
        time.sleep(0.5)


def stand_in_only(lab, why="it needs a release or a fault that only the stand-in has"):
    if lab.real:
        pytest.skip(why)


def get(lab, *what):
    return json.loads(lab.kubectl("get", *what, "-o", "json").stdout)


def by_name(lab, *what):
    return {item["metadata"]["name"]: item for item in get(lab, *what)["items"]}


def hosts(lab):
    return by_name(lab, "hosts.k0s-agent.dev", "-n", "k0s-agent")


def host_status(lab, host):
    return hosts(lab)[lab.node_name(host)].get("status", {})


def create(lab, *objects):
    lab.kubectl("apply", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))


def manifest(spec, name="k0s"):
    return {
        "apiVersion": "k0s-agent.dev/v1alpha1",
        "kind": "Upgrade",
        "metadata": {"name": name},
        "spec": spec,
    }


def release_spec(lab, version, fault=None, on=None, **more):
    """The spec of an Upgrade to a release that the lab serves, `on` the hosts named or else on all."""
    spec = {"version": version, "binaries": [lab.release(version, fault)], **QUICK, **more}
    return {**spec, "hosts": {"names": on}} if on else spec


def start(lab, spec, name="k0s"):
    lab.agentctl("apply", "-f", "-", "--no-wait", input=json.dumps(manifest(spec, name)))


def run(lab, spec, name="k0s", expect=0):
    """Apply it and follow it to its end, as an operator does. Gives the Upgrade's status."""
    done = lab.agentctl(
        "apply", "-f", "-", "-o", "json", input=json.dumps(manifest(spec, name)), check=False, timeout=1800
    )
    assert done.returncode == expect, done.stderr
    return json.loads(done.stdout)["status"]


def status(lab, name="k0s"):
    """Empty until the coordinator has seen the spec as it is."""
    upgrade = get(lab, "upgrades.k0s-agent.dev", name)
    found = upgrade.get("status", {})
    return found if found.get("observedGeneration") == upgrade["metadata"]["generation"] else {}


def until_phase(lab, phase, name="k0s", timeout=300):
    return eventually(lambda: (found := status(lab, name)).get("phase") == phase and found, phase, timeout)


def until_wait(lab, code, name="k0s", timeout=120):
    def find():
        return next((wait for wait in status(lab, name).get("waits", ()) if wait["code"] == code), None)

    return eventually(find, f"the run to wait with {code}", timeout)


def until_host(lab, host, *phases, timeout=180):
    def find():
        return (found := host_status(lab, host)).get("phase") in phases and found

    return eventually(find, f"{host} to be {' or '.join(phases)}", timeout)


def conditions(found):
    return {each["type"]: each["status"] == "True" for each in found["conditions"]}


def slots(lab):
    annotations = get(lab, "lease", "-n", "k0s-agent", "coordinator")["metadata"].get("annotations", {})
    return [
        slot["host"] for slot in json.loads(annotations.get("k0s-agent.dev/slots", "{}")).get("slots", ())
    ]


def coordinator(lab):
    return (
        get(lab, "lease", "-n", "k0s-agent", "coordinator")["spec"]
        .get("holderIdentity", "")
        .partition("_")[0]
    )


def cordoned(lab):
    return sorted(name for name, node in by_name(lab, "nodes").items() if node["spec"].get("unschedulable"))


def assert_at_rest(lab):
    assert cordoned(lab) == []
    assert slots(lab) == []


def running(lab, host):
    """The pid and version of the host's k0s, from k0s itself."""
    socket = ("--unix-socket", "/run/k0s/status.sock", "http://k0s/status")
    found = json.loads(lab.on(host, "curl", "-sS", "--max-time", "10", *socket).stdout)
    return found["Pid"], found["Version"]


def processes(lab):
    """By host, the pid and version of its k0s. A restart changes them."""
    return {host: running(lab, host) for host in lab.hosts}


def versions(lab):
    return {host: running(lab, host)[1] for host in lab.hosts}


def next_build(lab):
    """A version that is newer than any that runs, and brings the controllers' Kubernetes."""
    stand_in_only(lab)
    base = running(lab, "c1")[1].rpartition(".")[0]
    lab.builds = getattr(lab, "builds", 0) + 1
    return f"{base}.{lab.builds}"


def sha256(lab, host, path="/usr/local/bin/k0s"):
    return lab.on(host, "sha256sum", path).stdout.split()[0]


def service(lab, host, verb, name=None):
    """Of k0s, unless another is named."""
    name = name or lab.service(host)
    lab.on(host, *(("systemctl", verb, name) if lab.init(host) == "systemd" else ("rc-service", name, verb)))


def agent_pid(lab, host):
    processes = lab.on(host, "ps", "-eo", "pid,args").stdout
    return int(re.search(r"^ *(\d+) \S*python\S* .*k0s-agent run", processes, re.MULTILINE)[1])


def metrics(lab, host):
    text = lab.on(host, "curl", "-sS", "http://127.0.0.1:9853/metrics").stdout
    return {name: float(value) for name, value in re.findall(r"^(k0s_agent_.*) (\S+)$", text, re.MULTILINE)}


def install_by_hand(lab, host, version):
    """What an upgrade with no agent does: rename over the binary, and restart."""
    url = lab.release(version)["url"]
    service(lab, host, "stop")
    lab.on(
        host, "sh", "-ec", f"cd /usr/local/bin; curl -sSfo k0s.new '{url}'; chmod 755 k0s.new; mv k0s.new k0s"
    )
    service(lab, host, "start")
    eventually(lambda: running(lab, host)[1] == version, f"{host} to run {version}")


def assert_rolls_back(lab, host, version, fault, cause, **more):
    """Roll a faulty release out to one host, and see that host heal itself and the run halt."""
    before, binary = running(lab, host)[1], sha256(lab, host)
    name = lab.node_name(host)

    ended = run(lab, release_spec(lab, version, fault, on=[name], **more), expect=1)

    assert ended["phase"] == "Halted"
    assert f"{name} rolled back" in ended["message"]
    assert cause in ended["message"]
    assert conditions(ended)["Failed"] and not conditions(ended)["Complete"]
    assert (running(lab, host)[1], sha256(lab, host)) == (before, binary)
    found = host_status(lab, host)
    assert (found["phase"], found["version"], found["healthy"]) == ("RolledBack", before, True)
    assert ended["version"] == before
    assert_at_rest(lab)
    return found
