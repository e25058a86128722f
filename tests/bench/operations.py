"""The other runs that users wait for, once each: on the cluster that the part `pods` has, and on a simulated fleet."""

import contextlib
import functools
import time

from tests.bench import pods, scale, shop, tools
from tests.bench.records import Measurement
from tests.lab.base import say

FLEET = 1000
_MINOR_BEFORE = "v1.35.0+k0s.0"


def plan(options):
    new = options.releases[-1]
    below = [each for each in options.releases if each.minor[1] == new.minor[1] - 1]
    if not below:
        say(f"the part `operations` is left out, since there is no release of the minor before {new}")
        return
    old, new = str(below[-1]), str(new)
    setup = pods.setup_of(options, old, new)
    yield Measurement("minor", setup, functools.partial(_up_a_minor_and_back, options, old, new))
    yield Measurement("reboot", setup, functools.partial(_reboot, options, new))


@contextlib.contextmanager
def _cluster(name, options, version):
    size = (options.controllers, options.workers)
    with tools.new_lab(name, options, *size, version, system_pods=True) as lab, shop.Shop(lab) as users:
        yield lab, users


def _up_a_minor_and_back(options, old, new):
    with _cluster("minor", options, old) as (lab, users):
        yield "minor_upgrade_s", tools.timed(lab, "agent_defaults", new, options)
        users.until_ready()
        yield "rollback_all_s", _timed(lab, old, "rollback", "--all")


def _reboot(options, version):
    with _cluster("reboot", options, version) as (lab, _):
        before = _boots(lab)
        seconds = _timed(lab, version, "reboot")
        assert not before & _boots(lab), "a host did not reboot"
        yield "reboot_all_s", seconds


def _boots(lab):
    return {(host, lab.on(host, "cat", "/proc/sys/kernel/random/boot_id").stdout) for host in lab.hosts}


def _timed(lab, version, *words):
    """The seconds until an agentctl command has followed its run to the end, and the cluster is on the version."""
    began = time.monotonic()
    lab.agentctl(*words, timeout=tools.PATIENCE)
    return tools.until_on(lab, version) - began


def plan_fleet(options):
    yield scale.measurement(FLEET, scale.CURRENT, _on_a_fleet, staying=0, installed=_MINOR_BEFORE)


async def _on_a_fleet(runs):
    """Time a minor upgrade, its rollback and a reboot, with no probation and a tenth of the workers at once."""
    workers = runs.fleet.workers.values()
    for each in workers:
        # A reboot needs the workers to report when they booted.
        each.cluster.upkeep = True
    upgrade = (await runs.measured())["run_s"]
    runs.tenants.target = _MINOR_BEFORE
    rollback, _ = await runs.agentctl("rollback", "--all")
    assert {each.version for each in workers} == {_MINOR_BEFORE}
    boots = [each.boots for each in workers]
    reboot, _ = await runs.agentctl("reboot", "--probation=0s", f"--max-unavailable={scale.SHARE}")
    assert [each.boots - 1 for each in workers] == boots
    times = {"minor_upgrade": upgrade, "rollback_all": rollback, "reboot_all": reboot}
    return [(f"{name}_s_{runs.size}", seconds) for name, seconds in times.items()]
