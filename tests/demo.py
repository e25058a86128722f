"""`make demo`: upgrade a cluster by one minor version, then watch a broken release heal itself."""

import json
import os
import signal
import subprocess
import sys
import tempfile

from tests.e2e import kit, workloads
from tests.e2e.kit import NEW, OLD
from tests.lab.cluster import Lab, LabError

PROBATION = "5s"
REPLICAS = 5


def say(text):
    print(f"\n=== {text}", flush=True)


def show(lab, *command, expect=0):
    print(f"$ {' '.join(command)}", flush=True)
    if (status := subprocess.call(lab.command(*command))) != expect:
        raise LabError(f"`{' '.join(command)}` exited {status}, where {expect} was expected")


def apply(lab, spec, expect):
    with tempfile.NamedTemporaryFile("w", prefix="upgrade-", suffix=".json") as file:
        json.dump(kit.manifest({**spec, "probation": PROBATION}), file)
        file.flush()
        os.chmod(file.name, 0o644)
        show(lab, "agentctl", "apply", "--yes", "-f", file.name, expect=expect)


def upgrade_everything(lab):
    say(f"Upgrading from {OLD} to {NEW}. Probation is cut from 90s to {PROBATION} for the demo.")
    apply(lab, kit.release_spec(lab, NEW), expect=0)
    show(lab, "kubectl", "get", "nodes")


def main():
    real = os.environ.get("K0S") or None
    what = f"the real k0s in {real}" if real else "a stand-in k0s over real etcd, Kubernetes and containerd"
    say(f"Starting three controller+workers and two workers (w2 on OpenRC), with {what}.")
    with Lab.up(controllers=3, workers=2, enable_worker=True, openrc=["w2"], k0s=real) as lab:
        say(f"Starting a Deployment of {REPLICAS} pods, whose disruption budget lets one be away.")
        workloads.start_web(lab, REPLICAS)
        show(lab, "agentctl", "status", "--cluster")
        # A host never goes back a version, so with only two real releases the broken one must come first.
        if not real:
            upgrade_everything(lab)
        broken = NEW if real else kit.next_build(lab)
        say(f"Rolling out a build of {broken} that exits when it starts.")
        apply(lab, kit.release_spec(lab, broken, "exit"), expect=1)
        (healed,) = (name for name, host in kit.hosts(lab).items() if host["status"]["phase"] == "RolledBack")
        say(f"{healed} put the old k0s back by itself, the run halted, and no other host was touched.")
        print(
            f"{healed}$ agentctl status\n{lab.on(healed, 'agentctl', 'status', check=False).stdout}",
            flush=True,
        )
        show(lab, "agentctl", "status", "--cluster", expect=1)
        if real:
            upgrade_everything(lab)
        show(lab, "kubectl", "get", "deployment", "web")
        kit.assert_at_rest(lab)
    say("The cluster is removed.")


if __name__ == "__main__":
    # So that the lab is taken down on this signal too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        main()
    except LabError as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
