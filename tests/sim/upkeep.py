"""Restarts, reboots and worker profiles: what k0s and the operating system do, and what must come of them."""

from datetime import timedelta

import msgspec

from agent.api import kinds
from agent.api.host import Upkeep
from agent.api.meta import digest
from agent.api.profiles import lacking, profiles_in
from agent.api.units import moment
from agent.k0s.system import NAMESPACE, worker_config_name
from agent.k0s.version import Version
from agent.rollout.intent.configs import KUBELET, served_profiles
from tests.sim.violation import require

USUAL, RAISED = {"maxPods": 110}, {"maxPods": 200}
PROFILE = {"spec": {"workerProfiles": [{"name": "default", "values": RAISED}]}}
# Among a machine's bad releases, this stands for those values.
BAD_PROFILE = "the raised profile"
LIFE = timedelta(days=365)
_CHECKSUM = "k0s.k0sproject.io/stack-checksum"


def stamp(cluster, ahead=0):
    return f"{cluster.api.now + timedelta(seconds=ahead):%Y-%m-%dT%H:%M:%SZ}"


def upkeep_of(machine):
    """By its own clock, but for the date in a certificate."""
    skew, runs = timedelta(seconds=machine.skew), machine.process is not None
    return Upkeep(
        started=machine.started + skew if runs else None,
        booted=machine.booted + skew,
        certificates_expire=machine.expiry if runs and machine.role.controls else None,
        reboot_needed="/run/reboot-required exists" * machine.signal,
        profile="default" * machine.role.runs_kubelet,
    )


def publish_profile(cluster):
    """The first controller of each minor writes its ConfigMap, and then leaves it until its own values change."""
    running = [each for each in cluster.machines.values() if each.role.controls and each.process]
    for minor, machine in {Version.of(each.version).minor: each for each in reversed(running)}.items():
        values = USUAL | profiles_in(machine.runs[1]).get("default", {})
        name = worker_config_name("default", minor)
        stored = cluster.api.get(kinds.CONFIG_MAP, name, NAMESPACE)
        if not stored or stored.metadata.annotations[_CHECKSUM] != digest(values):
            data = {KUBELET: msgspec.json.encode(values).decode()}
            change = {"metadata": {"annotations": {_CHECKSUM: digest(values)}}, "data": data}
            cluster.api.put(kinds.CONFIG_MAP, name, change, NAMESPACE)


def fetch_profile(machine):
    name = worker_config_name("default", Version.of(machine.files[0]).minor)
    found = served_profiles(machine.cluster.api.get(kinds.CONFIG_MAP, name, NAMESPACE))
    # The first controller of a minor writes the ConfigMap that its own kubelet waits for.
    return (
        (found or USUAL | profiles_in(machine.files[1]).get("default", {}))
        if machine.role.runs_kubelet
        else {}
    )


def lacks_profile(machine, step):
    return machine.role.runs_kubelet and lacking(machine.kubelet, (step.profiles or {}).get("default", {}))


def shortfall(machine, attempt):
    if attempt.reboot and not attempt.rebooted:
        return "the host did not reboot"
    if attempt.reboot and attempt.step.reboot.when_needed and machine.signal:
        return "the host still needs a reboot"
    return "its kubelet does not have the profile" if lacks_profile(machine, attempt.step) else ""


def check_in_effect(spec, machine):
    """Of a host of an Upgrade that is Ready, once all has come to rest."""
    restart, reboot = spec.restart, spec.reboot
    # A host whose clock has been wrong has judged by that.
    for part, happened in (
        () if machine.clock_jumped else ((restart, machine.started), (reboot, machine.booted))
    ):
        late = part and part.after and happened < moment(part.after)
        require(not late, "upkeep", f"it is Ready, and {machine.name} has been up since before {part}")
    asks = reboot and reboot.when_needed and machine.signal
    require(not asks, "upkeep", f"it is Ready, and {machine.name} needs a reboot")
    if restart and restart.certificates_expire_within and machine.role.controls:
        renewed = machine.expiry > machine.cluster.api.now + timedelta(days=30)
        require(renewed, "upkeep", f"it is Ready, and the certificates of {machine.name} run out")
    if spec.config and machine.role.runs_kubelet:
        require(machine.kubelet == RAISED, "upkeep", f"it is Ready, and {machine.name} has {machine.kubelet}")
