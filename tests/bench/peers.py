"""A whole upgrade of three controllers and six workers, by each tool in a new lab on real k0s."""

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
from tests.bench import bare
from tests.bench.onlooker import NODES, Onlooker, is_ready_on
from tests.e2e import kit
from tests.faults.outside import UPGRADES, Outside
from tests.lab.base import ARCH, say, together
from tests.lab.cluster import LOGS, Lab

PLANS = "/apis/autopilot.k0sproject.io/v1beta2/plans"
CONTROL_NODES = "/apis/autopilot.k0sproject.io/v1beta2/controlnodes"
PATIENCE = 1200


def measure(options):
    if not options.k0s:
        say("with no K0S, Autopilot and k0sctl are left out")
        return
    for name, tool in [*tools(options, script=script).items()] * options.samples:
        with new_lab(name, options, 3, 6) as lab:
            until_autopilot_is_up(lab)
            yield f"{name}_s", timed(lab, tool, options)
            yield f"workers_down_at_once_{name}", _most_down(lab)


def tools(options, **more):
    """Those that can run, or of these the ones that were asked for."""
    present = {"agent": agent, "autopilot": options.k0s and autopilot, "k0sctl": options.k0sctl and k0sctl}
    present |= more
    return {name: tool for name, tool in present.items() if tool and name in (options.tool or present)}


@contextlib.contextmanager
def new_lab(tool, options, controllers, workers, **more):
    no_agent = () if tool == "agent" else ["all"]
    with Lab.up(controllers, workers, version=options.old, k0s=options.k0s, no_agent=no_agent, **more) as lab:
        try:
            yield lab
        finally:
            lab.save_logs(LOGS / f"bench-{tool}")


def timed(lab, tool, options):
    """Until the tool says that it is done, and every Node is Ready on the new version."""
    outside, release = Outside(lab), lab.release(options.new)
    began = tool(outside, release, options)

    def ready():
        return all(is_ready_on(node, options.new) for node in outside.ask(NODES)["items"])

    kit.eventually(ready, "the Nodes", PATIENCE)
    took = time.monotonic() - began
    kit.eventually(lambda: set(kit.versions(lab).values()) == {options.new}, "every host to run it")
    return took


def _most_down(lab):
    """A worker is down from the last line of its old k0s until its new kubelet has reached the API."""
    spans = []
    for host in lab.workers:
        log = lab.on(host, "journalctl", "-ojson", f"_SYSTEMD_UNIT={lab.service(host)}.service").stdout
        lines = [(int(each["__MONOTONIC_TIMESTAMP"]), each) for each in map(json.loads, log.splitlines())]
        run = lines[-1][1]["_SYSTEMD_INVOCATION_ID"]
        stopped = max(at for at, each in lines if each["_SYSTEMD_INVOCATION_ID"] != run)
        spans.append((stopped, max(at for at, each in lines if "registered node" in str(each["MESSAGE"]))))
    return max(sum(stopped <= moment < back for stopped, back in spans) for moment, _ in spans)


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


def agent(outside, release, options):
    began = time.monotonic()
    spec = {"version": options.new, "binaries": [release], "probation": "0s"}
    assert outside.ask(UPGRADES, "POST", kit.manifest(spec))
    ended = outside.until_ended(PATIENCE)
    assert ended["phase"] == "Complete", ended
    return began


def script(outside, release, options):
    """The floor for a tool that lets each host come back before the next one goes. It checks nothing else."""
    lab, began = outside.lab, time.monotonic()
    together(functools.partial(bare.stage, lab, host, release["url"]) for host in lab.hosts)
    for host in reversed(lab.controllers):
        bare.roll_controller(lab, host)
    bare.roll_workers(lab, Onlooker(lab), options.new)
    return began


def autopilot(outside, release, options):
    lab = outside.lab
    targets = {"controllers": lab.controllers, "workers": lab.workers}
    update = {
        "version": options.new,
        "platforms": {f"linux-{ARCH}": {"url": release["url"], "sha256": release["sha256"]}},
        "targets": {role: {"discovery": {"static": {"nodes": names}}} for role, names in targets.items()},
    }
    plan = {
        "apiVersion": "autopilot.k0sproject.io/v1beta2",
        "kind": "Plan",
        "metadata": {"name": "autopilot"},
        "spec": {"id": "bench", "timestamp": "now", "commands": [{"k0supdate": update}]},
    }

    def ended():
        status = outside.ask(f"{PLANS}/autopilot")["status"]
        return status["state"] not in ("", "Schedulable", "SchedulableWait") and status

    began = time.monotonic()
    assert outside.ask(PLANS, "POST", plan)
    status = kit.eventually(ended, "the Plan to end", PATIENCE)
    assert status["state"] == "Completed", status
    return began


def k0sctl(outside, release, options):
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
            "spec": {"hosts": hosts, "k0s": {"version": options.new, "config": config}},
        }
        Path(home, "k0sctl.yaml").write_text(json.dumps(cluster))
        command = lab.command("env", "-i", f"HOME={home}", "PATH=/usr/bin", options.k0sctl.resolve(), "apply")
        began = time.monotonic()
        done = subprocess.run(command, cwd=home, stdin=subprocess.DEVNULL, capture_output=True, text=True)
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
