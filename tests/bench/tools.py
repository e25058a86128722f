"""The tools that upgrade a cluster, each with its default drain and concurrency, and the clock that times them."""

import contextlib
import functools
import json
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from agent.runtime.documents import load_documents
from tests.bench import bare, floor
from tests.bench.onlooker import NODES, Onlooker, is_ready_on
from tests.e2e import kit
from tests.faults.outside import HOSTS, Outside
from tests.lab import agent_build, formation
from tests.lab.base import ARCH, together
from tests.lab.cluster import LOGS, Lab

PLANS = "/apis/autopilot.k0sproject.io/v1beta2/plans"
CONTROL_NODES = "/apis/autopilot.k0sproject.io/v1beta2/controlnodes"
PATIENCE = 1800
RELEASED = "d10b22e"


def able(options):
    """The names of the tools that can run."""
    needs = {"autopilot": options.k0s, "k0sctl": options.k0sctl, "k0sctl_no_drain": options.k0sctl}
    return {name for name in TOOLS if needs.get(name, True)}


def chosen(options, *names):
    return [name for name in names if name in (options.tool or able(options))]


@contextlib.contextmanager
def new_lab(logs, options, controllers, workers, version, **more):
    """A lab whose hosts' logs are kept in a folder named for `logs`."""
    with Lab.up(controllers, workers, version=version, k0s=options.k0s, **more) as lab:
        try:
            yield lab
        finally:
            lab.save_logs(LOGS / f"bench-{logs}")


def install(lab, tool):
    """Install the agent that the tool needs, if it needs one."""
    if not tool.startswith(("agent", "released")):
        return
    venv = agent_build.venv_of(RELEASED) if tool.startswith("released") else agent_build.venv()
    together(functools.partial(formation.install_agent, host, venv) for host in lab.layout.hosts)

    def all_healthy():
        hosts = Outside(lab).ask(HOSTS)["items"]
        return sum(each["status"]["healthy"] for each in hosts) == len(lab.hosts)

    kit.eventually(all_healthy, "every agent to report", 300)


def timed(lab, tool, version, options):
    """The seconds until the tool says that it is done, and the cluster is on the version."""
    began = TOOLS[tool](Outside(lab), version, lab.release(version), options)
    return until_on(lab, version) - began


def until_on(lab, version, patience=PATIENCE):
    """Return the time at which every Node was Ready on the version, and k0s had replaced its system pods."""
    outside = Outside(lab)

    def ready():
        return all(is_ready_on(node, version) for node in outside.ask(NODES)["items"])

    kit.eventually(ready, f"the Nodes to be Ready on {version}", patience)
    if lab.layout.system_pods:
        images = lab.images(version)
        kit.eventually(lambda: _are_replaced(outside, images), f"the system pods of {version}", patience)
    ended = time.monotonic()
    kit.eventually(lambda: set(kit.versions(lab).values()) == {version}, f"every host to run {version}")
    return ended


def _are_replaced(outside, images):
    """The peers end without waiting for this."""

    def is_done(path, image, wanted, present, updated, ready):
        owner = outside.ask(f"/apis/apps/v1/namespaces/kube-system/{path}")
        counts = owner["status"] | {"wanted": owner["spec"].get("replicas")}
        return (
            owner["spec"]["template"]["spec"]["containers"][0]["image"] == image
            and counts["observedGeneration"] == owner["metadata"]["generation"]
            and counts[wanted] == counts.get(present) == counts.get(updated) == counts.get(ready)
        )

    proxies = ("desiredNumberScheduled", "currentNumberScheduled", "updatedNumberScheduled", "numberReady")
    name_servers = ("wanted", "replicas", "updatedReplicas", "readyReplicas")
    return is_done("daemonsets/kube-proxy", images["kube-proxy"], *proxies) and is_done(
        "deployments/coredns", images["coredns"], *name_servers
    )


def until_autopilot_is_up(lab):
    """On the first controller it gives up for good if it starts while the second is joining etcd."""
    if not lab.real:
        return
    outside = Outside(lab)

    def registered():
        return {each["metadata"]["name"] for each in outside.ask(CONTROL_NODES).get("items", ())}

    kit.eventually(lambda: registered() >= set(lab.controllers[1:]), "the ControlNodes")
    if "c1" not in registered():
        kit.service(lab, "c1", "restart")
        kit.eventually(lambda: "c1" in registered(), "Autopilot on c1")


# Each tool returns when it is done, and gives the time at which it was started.


def agent(outside, version, release, options, **settings):
    """Whichever agent the hosts have."""
    began = time.monotonic()
    outside.start({"version": version, "binaries": [release], **settings})
    ended = outside.until_ended(PATIENCE)
    assert ended["phase"] == "Complete", ended
    return began


def script(outside, version, release, options):
    """The floor for a tool that lets each host come back before the next one goes. It checks nothing else."""
    lab, began = outside.lab, time.monotonic()
    together(functools.partial(bare.stage, lab, host, release["url"]) for host in lab.hosts)
    for host in reversed(lab.controllers):
        bare.roll_controller(lab, host)
    bare.roll_workers(lab, Onlooker(lab), version)
    return began


def autopilot(outside, version, release, options):
    lab = outside.lab
    targets = {"controllers": lab.controllers, "workers": lab.workers}
    update = {
        "version": version,
        "platforms": {f"linux-{ARCH}": {"url": release["url"], "sha256": release["sha256"]}},
        "targets": {role: {"discovery": {"static": {"nodes": names}}} for role, names in targets.items()},
    }
    plan = {
        "apiVersion": "autopilot.k0sproject.io/v1beta2",
        "kind": "Plan",
        "metadata": {"name": "autopilot"},
        "spec": {"id": f"bench-{time.time_ns()}", "timestamp": "now", "commands": [{"k0supdate": update}]},
    }

    def ended():
        status = outside.ask(f"{PLANS}/autopilot")["status"]
        return status["state"] not in ("", "Schedulable", "SchedulableWait") and status

    began = time.monotonic()
    kit.eventually(lambda: outside.ask(PLANS, "POST", plan) or outside.ask(f"{PLANS}/autopilot"), "the Plan")
    status = kit.eventually(ended, "the Plan to end", PATIENCE)
    assert status["state"] == "Completed", status
    return began


def k0sctl(outside, version, release, options, flags=()):
    lab, key = outside.lab, Ed25519PrivateKey.generate()
    public = key.public_key().public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    )
    (config,) = load_documents(lab.on("c1", "cat", "/etc/k0s/k0s.yaml").stdout, "k0s.yaml")
    # k0sctl fills these in for each controller.
    del config["spec"]["api"]["address"], config["spec"]["storage"]["etcd"]["peerAddress"]
    with tempfile.TemporaryDirectory() as home:
        Path(home, "key").write_bytes(private)
        Path(home, "key").chmod(0o600)
        hosts = [_ssh_host(lab, host, public.decode(), f"{home}/key", release["url"]) for host in lab.hosts]
        cluster = {
            "apiVersion": "k0sctl.k0sproject.io/v1beta1",
            "kind": "Cluster",
            "metadata": {"name": "k0s"},
            "spec": {"hosts": hosts, "k0s": {"version": version, "config": config}},
        }
        Path(home, "k0sctl.yaml").write_text(json.dumps(cluster))
        program = ("env", "-i", f"HOME={home}", "PATH=/usr/bin", options.k0sctl.resolve())
        command = lab.command(*program, "apply", *flags)
        began = time.monotonic()
        done = subprocess.run(command, cwd=home, input="", capture_output=True, text=True, timeout=PATIENCE)
    LOGS.mkdir(parents=True, exist_ok=True)
    (LOGS / "k0sctl.log").write_text(done.stdout)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return began


def _ssh_host(lab, host, public_key, key_file, url):
    """Lets k0sctl in. It rewrites the unit, so a drop-in holds on to the flags that the lab needs."""
    unit = f"/etc/systemd/system/{lab.service(host)}.service"
    script = f"""
        mkdir -p /root/.ssh {unit}.d
        echo {shlex.quote(public_key)} >/root/.ssh/authorized_keys
        {{ echo '[Service]'; echo 'ExecStart='; grep -E '^(ExecStart|Environment)=' {unit}; }} >{unit}.d/lab.conf
        # A user namespace may not set the login id, as PAM would.
        echo 'UsePAM no' >/etc/ssh/sshd_config.d/lab.conf
        systemctl daemon-reload
        systemctl start ssh
    """
    lab.on(host, "sh", "-ec", script)
    both = lab.layout.enable_worker and host in lab.controllers
    return {
        "role": "controller+worker" if both else "controller" if host in lab.controllers else "worker",
        "noTaints": both,
        "ssh": {"address": lab.address(host), "user": "root", "keyPath": key_file},
        "privateAddress": lab.address(host),
        "k0sDownloadURL": url,
    }


TOOLS = {
    # The peers have no probation.
    "agent": functools.partial(agent, probation="0s"),
    "agent_defaults": agent,
    "released": agent,
    "released_no_probation": functools.partial(agent, probation="0s"),
    "autopilot": autopilot,
    "k0sctl": k0sctl,
    "k0sctl_no_drain": functools.partial(k0sctl, flags=["--no-drain"]),
    "script": script,
    "floor": floor.in_the_agents_order,
    "floor_defaults": functools.partial(floor.in_the_agents_order, probation=True),
}
