"""Argo CD's health check, run by Lua 5.1 on the statuses that the coordinator writes."""

from pathlib import Path

import pytest
from lupa.lua51 import LuaRuntime

from agent.api.meta import GROUP, to_json
from agent.api.upgradekinds import UPGRADE
from agent.runtime.documents import load_documents
from tests.sim.cluster import NEW, NEWER, SimCluster

FILE = Path(__file__).parents[3] / "packaging/argocd/health.yaml"
(PATCH,) = load_documents(FILE.read_text(), FILE.name)
SCRIPT = PATCH["data"][f"resource.customizations.health.{GROUP}_{UPGRADE.name}"]


def health(upgrade):
    lua = LuaRuntime()
    # Argo CD gives a custom script none of these libraries.
    lua.execute('getmetatable("").__index = nil; string, math, io, os, coroutine, debug = nil')
    lua.globals().obj = lua.table_from(to_json(upgrade), recursive=True)
    result = lua.execute(SCRIPT)
    return result.status, result.message


def test_an_upgrade_is_healthy_only_when_its_present_spec_is_complete():
    cluster = SimCluster().apply(version=NEW)
    assert health(cluster.upgrade())[0] == "Progressing"

    cluster.until(lambda: cluster["w1"].switching)
    assert health(cluster.upgrade()) == ("Progressing", cluster.status.message)

    assert health(cluster.settle().upgrade()) == ("Healthy", f"{NEW} runs on 3 hosts")
    assert health(cluster.apply(version=NEWER).upgrade())[0] == "Progressing"


@pytest.mark.parametrize("stored", [{"metadata": {"generation": 1}}, {"metadata": {}, "status": {}}])
def test_an_upgrade_with_no_status_is_progressing(stored):
    assert health(stored)[0] == "Progressing"


def test_a_halted_run_is_degraded_with_its_cause():
    cluster = SimCluster()
    cluster["w1"].bad[NEW] = "crashes"

    status, message = health(cluster.apply(version=NEW).settle().wait(300).upgrade())

    assert status == "Degraded" and message.startswith("w1 rolled back")


def test_an_invalid_spec_is_degraded():
    status, message = health(SimCluster().apply(version="latest").settle().upgrade())

    assert status == "Degraded" and "spec.version must be" in message


def test_a_wait_is_degraded_once_it_is_past_its_deadline():
    cluster = SimCluster()
    cluster["w2"].blocked = True
    assert health(cluster.apply(version=NEW).settle().upgrade())[0] == "Progressing"

    status, message = health(cluster.wait(601).upgrade())
    assert status == "Degraded" and "w2" in message


def test_a_paused_run_is_suspended():
    assert health(SimCluster().apply(version=NEW, paused=True).settle().upgrade())[0] == "Suspended"


def test_a_complete_upgrade_is_degraded_when_k0s_stops_on_one_of_its_hosts():
    cluster = SimCluster().apply(version=NEW).settle()
    cluster["w2"].stop_k0s()

    status, message = health(cluster.settle().upgrade())

    assert (cluster.status.phase, status) == ("Complete", "Degraded") and "w2" in message


def test_a_reboot_that_is_still_to_come_is_progressing():
    upgrade = to_json(SimCluster().apply(version=NEW).settle().upgrade())
    (ready,) = (each for each in upgrade["status"]["conditions"] if each["type"] == "Ready")
    ready |= {"status": "False", "reason": "Due"}

    assert health(upgrade)[0] == "Progressing"
