"""Whole runs over pods that a drain must spare: running work, the only copy of data, and pods with nowhere to go."""

import dataclasses
from datetime import timedelta
from functools import partial

import msgspec
import pytest

from agent.api import kinds
from agent.api.host import KeptStatus
from agent.api.meta import Metadata
from agent.api.slots import DRAIN_ANNOTATION
from agent.api.upgrade import Upgrade, UpgradeSpec
from agent.rollout.cluster.snapshot import Workloads
from agent.rollout.executor.rollout import ZONE_LABEL
from agent.rollout.forecast.preview import preview
from tests.sim import computer
from tests.sim.api import merge
from tests.sim.cluster import NEW, SimCluster
from tests.sim.pods import NAMESPACE, pod
from tests.sim.promises import NOT_BALANCED
from tests.sim.scenario import GATE
from tests.sim.upkeep import stamp

DATA = {
    "volumes": [{"name": "data", "emptyDir": {}}],
    "containers": [{"volumeMounts": [{"name": "data", "mountPath": "/data"}]}],
}
HOUR = 3600
MINUTE = timedelta(minutes=1)


class Shop(SimCluster):
    def __init__(self, names="c1 w1 w2", **versions):
        super().__init__(names, **versions)
        self.upkeep = True
        for machine in self.machines.values():
            machine.crash_agent()
        self.wait(60)

    def run(self, name, node, owner="Job", ready=True, **spec):
        # The simulation's coordinator knows ReplicaSets, whatever kind a pod calls its owner.
        self.api.put(kinds.REPLICA_SET, name, {"spec": {"replicas": int(owner == "StatefulSet")}}, NAMESPACE)
        body = pod(node, name, (owner, self.api.get(kinds.REPLICA_SET, name, NAMESPACE)), ready)
        self.api.put(kinds.POD, name, merge(body, {"spec": spec}), NAMESPACE)
        return self

    def pinned(self, name, *nodes, **spec):
        for node in nodes:
            self.label(node, {name: "yes"})
        return self.run(name, nodes[0], "ReplicaSet", nodeSelector={name: "yes"}, **spec)

    def budget(self, name, allowed):
        spec = {"selector": {"matchLabels": {"app": name}}}
        self.api.put(kinds.BUDGET, name, {"spec": spec, "status": {"disruptionsAllowed": allowed}}, NAMESPACE)
        return self

    def finish(self, name):
        self.api.put(
            kinds.POD, name, {"status": pod("", ready=False, phase="Succeeded")["status"]}, NAMESPACE
        )
        return self.settle()

    def reboot_spec(self, hosts=None, **more):
        names = hosts.split() if hosts else [name for name in self.machines if name[0] != "c"]
        return {"reboot": {"after": stamp(self)}, "hosts": {"names": names}, **more}

    def reboot(self, hosts=None, **more):
        return self.apply(**self.reboot_spec(hosts, **more)).settle()

    def play(self):
        for _ in range(10):
            self.wait(10)
        return self

    def forecast(self, **spec):
        pods, budgets = (tuple(self.api.list(kind).values()) for kind in (kinds.POD, kinds.BUDGET))
        snapshot = dataclasses.replace(self.snapshot(), workloads=Workloads(pods, {}, budgets))
        return preview(Upgrade(Metadata("k0s"), msgspec.convert(spec, UpgradeSpec)), snapshot)

    @property
    def evicted(self):
        return [write.name for write in self.landed if write.kind is kinds.POD]

    @property
    def cordoned(self):
        return [name for name, node in self.api.list(kinds.NODE).items() if node.spec.unschedulable]


def test_a_restart_leaves_work_data_and_pinned_pods_running():
    shop = Shop(c1=NEW).run("job", "w1").run("db", "w1", "StatefulSet", **DATA).pinned("app", "w1")
    shop.budget("app", 0).apply(version=NEW).settle()

    assert (shop.status.phase, shop.restarts, shop.evicted) == ("Complete", ["w1", "w2"], [])


def test_a_pod_that_a_restarted_kubelet_would_kill_holds_its_host_until_the_label_is_back():
    shop = Shop(c1=NEW).run("app", "w1", "ReplicaSet", nodeSelector={"pool": "a"}).apply(version=NEW).settle()
    assert (shop.restarts, shop.waits, shop.slots) == (["w2"], [("NoOtherNode", "w1")], ())

    shop.label("w1", {"pool": "a"})
    assert (shop.settle().status.phase, shop.evicted) == ("Complete", [])


def test_a_reboot_takes_other_hosts_first_and_then_waits_for_the_job_with_nothing_disturbed():
    shop = Shop().run("job", "w1").run("web", "w1", "ReplicaSet")
    shop["w1"].drain_hooks = "pass"
    shop.reboot().play()
    assert (shop.restarts, shop.cordoned, shop.waits) == (["w2"], ["w1"], [("RunningWork", "w1")])
    assert (shop.evicted, shop.host("w1").spec.draining) == ([], 0)

    shop.finish("job").play()
    assert (shop.status.phase, shop.restarts, shop.evicted) == ("Complete", ["w2", "w1"], ["web"])


def test_the_wait_for_work_uses_up_none_of_the_drain_timeout():
    shop = Shop().run("job", "w1").run("web", "w1", "ReplicaSet").budget("web", 0)
    shop.reboot("w1").wait(HOUR - 1).finish("job").wait(599)
    assert shop.waits == [("Draining", "w1")]

    assert shop.wait(1).status.phase == "Halted"


def test_at_the_wait_timeout_the_slot_is_given_back_and_the_host_is_tried_again_later():
    shop = Shop().run("job", "w1").reboot("w1").wait(HOUR - 1)
    assert (shop.cordoned, "Stalled" in shop.holding) == (["w1"], False)

    for cordoned in ([], ["w1"], [], ["w1"], []):
        shop.wait(1)
        assert (shop.cordoned, shop.status.phase, "Stalled" in shop.holding) == (cordoned, "Rolling", True)
        writes = len(shop.landed)
        assert len(shop.wait(HOUR - 1).landed) == writes

    assert (shop.slots, shop.restarts) == ((), [])
    assert (shop.finish("job").play().status.phase, shop.restarts) == ("Complete", ["w1"])


def test_other_hosts_go_on_after_a_host_has_given_its_slot_back():
    shop = Shop().run("endless", "w1").run("short", "w2").reboot().wait(HOUR)
    assert (shop.cordoned, "Stalled" in shop.holding) == (["w2"], True)

    shop.finish("short").play()
    assert (shop.restarts, shop.waits, shop.cordoned) == (["w2"], [("RunningWork", "w1")], [])


def test_a_focused_decision_gives_no_busy_host_a_slot_before_an_idle_one_out_of_its_sight():
    workers = [f"w{number}" for number in range(10)]
    shop = Shop(" ".join(["c1", *workers]))
    for name in workers[1:8]:
        shop.run(f"job-{name}", name)

    # The simulation holds each focused decision against a whole one.
    assert (shop.reboot().play().restarts, shop.cordoned) == (["w0", "w8", "w9"], ["w1"])


def test_a_job_that_starts_between_the_grant_and_the_cordon_is_waited_for():
    shop = Shop()
    shop.apply(**shop.reboot_spec("w1")).until(lambda: shop.slots)
    assert shop.cordoned == []

    assert (shop.run("job", "w1").play().restarts, shop.waits) == ([], [("RunningWork", "w1")])


def test_an_order_that_is_not_accepted_yet_is_withdrawn_for_a_new_job():
    shop = Shop()
    shop.apply(**shop.reboot_spec("w1")).until(lambda: not shop.host("w1").spec.order.closed)
    shop.run("job", "w1", tolerations=[{"operator": "Exists"}]).coordinate()

    assert (shop.play().restarts, shop.waits) == ([], [("RunningWork", "w1")])


def test_a_reboot_that_becomes_due_after_a_drain_for_a_restart_still_waits_for_the_job():
    shop = Shop(c1=NEW).run("job", "w1")
    shop.apply(version=NEW, reboot={"whenNeeded": True}, hosts={"names": ["w1"]})
    shop.until(lambda: not shop.host("w1").spec.order.closed)
    assert shop.host("w1").spec.order.spares_pods == shop.slots[0].id
    shop["w1"].signal = True

    assert (shop.play().restarts, shop.waits) == ([], [("RunningWork", "w1")])


def test_lifting_the_cordon_by_hand_puts_the_turn_off():
    shop = Shop().run("job", "w1").reboot("w1").wait(HOUR / 2)
    shop.api.put(kinds.NODE, "w1", {"spec": {"unschedulable": None}})

    assert (shop.play().cordoned, shop.slots, shop.status.phase) == ([], (), "Rolling")


def test_a_host_does_not_reboot_after_its_window_because_a_job_ran_long():
    shop = Shop().run("job", "w1")
    window = {"start": f"{shop.api.now:%H:%M}", "end": f"{shop.api.now + 10 * MINUTE:%H:%M}"}
    assert shop.reboot("w1", windows=[window]).cordoned == ["w1"]

    shop.wait(900).finish("job")
    assert (shop.cordoned, shop.restarts, shop.waits) == ([], [], [("Window", "")])


def test_a_gate_that_closed_during_the_wait_for_a_job_holds_the_reboot():
    shop = Shop().run("job", "w1").reboot("w1", gates=[GATE])
    shop.gate_closed = "storage is degraded"
    assert shop.wait(900).cordoned == ["w1"]

    shop.finish("job")
    assert (shop.cordoned, shop.restarts, shop.waits) == ([], [], [("Gate", "")])


def test_a_pod_whose_budget_is_deleted_at_the_cordon_is_still_evicted():
    shop = Shop().run("manager", "w1", "InstanceManager", restartPolicy="Never").budget("manager", 0)
    assert shop.reboot("w1").waits == [("Draining", "w1")]

    shop.api.remove(kinds.BUDGET, "manager", NAMESPACE)
    assert (shop.play().status.phase, shop.evicted) == ("Complete", ["manager"])


@pytest.mark.parametrize("text", ["[", '{"step": 1}', '{"step": "STEP", "waited": 1e300}'])
def test_a_damaged_record_on_the_node_does_not_put_the_drain_timeout_off_for_ever(text):
    shop = Shop().run("web", "w1", "ReplicaSet").budget("web", 0).reboot("w1")
    annotations = {DRAIN_ANNOTATION: text.replace("STEP", shop.slots[0].step)}
    shop.api.put(kinds.NODE, "w1", {"metadata": {"annotations": annotations}})

    assert shop.wait(HOUR + 600).status.phase == "Halted"


@pytest.mark.parametrize(("order", "first"), [([], ["w2"]), (["a", "b"], [])])
def test_another_zone_goes_first_unless_the_spec_orders_the_zones(order, first):
    shop = Shop().run("job", "w1")
    shop.label("w1", {ZONE_LABEL: "a"})
    shop.label("w2", {ZONE_LABEL: "b"})

    assert shop.reboot(workers={"zoneOrder": order}).play().restarts == first


def test_workers_reboot_before_a_busy_controller_but_take_no_new_version_before_it():
    shop = Shop("b1 w1 w2").run("job", "b1").reboot(workers={"maxUnavailable": 2}).play()
    assert (shop.restarts, shop.cordoned) == (["w1", "w2"], ["b1"])
    assert shop.finish("job").play().status.phase == "Complete"

    shop = Shop("b1 w1").run("job", "b1").reboot(version=NEW).play()
    assert (shop.restarts, shop.cordoned) == ([], ["b1"])


def test_a_budget_on_the_only_copy_holds_a_reboot_before_the_cordon_while_others_go_on():
    shop = Shop().run("db", "w1", "StatefulSet", **DATA).budget("db", 0).reboot().play()
    assert (shop.restarts, shop.slots, shop.waits) == (["w2"], (), [("DisruptionBudget", "w1")])

    assert (shop.budget("db", 1).play().status.phase, shop.evicted) == ("Complete", [])


def test_the_slot_is_held_until_a_pod_that_stayed_is_ready_again():
    shop = Shop().run("db", "w1", "StatefulSet", **DATA)
    shop.apply(**shop.reboot_spec()).until(lambda: shop["w1"].rebooting)
    shop.run("db", "w1", "StatefulSet", ready=False, **DATA).play()

    assert (shop.restarts, shop.waits) == (["w1"], [("Workloads", "w1")])


def test_a_reboot_waits_for_the_cordon_that_leaves_a_pod_nowhere_to_go():
    shop = Shop().run("web", "w1", "ReplicaSet")
    shop.cordon("w2")
    shop.reboot("w1")
    assert (shop.status.message, shop.slots) == (
        "w1: no other Node would take shop/web while w2 is cordoned",
        (),
    )

    shop.promises.theirs.clear()
    shop.api.put(kinds.NODE, "w2", {"spec": {"unschedulable": None}})
    assert (shop.play().status.phase, shop.evicted) == ("Complete", ["web"])


def test_a_pod_with_nowhere_to_go_is_evicted_only_after_all_others():
    shop = Shop().pinned("app", "w1").run("web", "w1", "ReplicaSet").budget("web", 0).reboot("w1")
    assert (shop.waits, shop.evicted) == ([("Draining", "w1")], [])

    assert shop.budget("web", 1).play().evicted == ["web", "app"]


def test_a_pinned_pod_under_a_budget_gets_its_cordon_and_holds_back_the_pinned_pods_without():
    shop = Shop().pinned("app", "w1").pinned("db", "w1").budget("db", 0).reboot("w1")
    assert (shop.cordoned, shop.evicted) == (["w1"], [])

    assert shop.budget("db", 1).play().evicted == ["db", "app"]


def test_a_pod_with_nowhere_to_go_does_not_wait_for_the_storage_that_waits_for_it():
    claim = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
    shop = Shop().pinned("app", "w1").pinned("db", "w1", volumes=[claim])
    shop.run("manager", "w1", "InstanceManager", restartPolicy="Never").budget("manager", 0)

    assert shop.reboot("w1").evicted == ["db"]


def test_two_nodes_that_are_each_others_only_refuge_do_not_reboot_together():
    shop = Shop("c1 w1 w2 w3").pinned("a", "w2", "w3").pinned("b", "w3", "w2")
    shop.apply(**shop.reboot_spec(workers={"maxUnavailable": 3}))
    shop.until(lambda: "w2" in [slot.host for slot in shop.slots])

    assert [slot.host for slot in shop.slots] == ["w2"]
    assert shop.play().status.phase == "Complete"


def test_a_rollback_that_stops_containers_waits_for_no_pod_and_names_them(monkeypatch):
    old, new = "v1.35.3+k0s.0", "v1.36.1+k0s.0"
    monkeypatch.setattr(computer, "KeptStatus", partial(KeptStatus, caveat="containerd 1 kills them"))
    shop = Shop(version=old, c1=new).apply(version=new).settle()
    shop.run("job", "w1").run("web", "w1", "ReplicaSet").budget("web", 0).request(rollback="w1").settle()

    assert (shop["w1"].version, shop.evicted) == (old, [])
    notes = [write.note.message for write in shop.landed if write.note]
    assert "w1 may restart k0s, which interrupts shop/job, shop/web" in notes


def test_the_forecast_gives_each_pods_fate_and_the_order_of_the_real_run():
    shop = Shop().run("job", "w1").run("db", "w1", "StatefulSet", **DATA).pinned("app", "w2")

    restart, reboot = shop.forecast(version=NEW), shop.forecast(**shop.reboot_spec())

    assert {each.pod: (each.action, each.cause, each.interrupted) for each in restart.pods} == {
        "shop/job": ("Stay", "Job", False),
        "shop/db": ("Stay", "OnlyCopy", False),
        "shop/app": ("Stay", "NoOtherNode", False),
    }
    assert {each.pod: (each.action, each.interrupted) for each in reboot.pods} == {
        "shop/job": ("Wait", False),
        "shop/db": ("Stay", True),
        "shop/app": ("EvictLast", True),
    }
    assert "away for five minutes" in next(each.why for each in reboot.pods if each.pod == "shop/db")
    assert (reboot.order, reboot.blockers, reboot.losing_data) == (("w2", "w1"), (), ())


def test_the_forecast_names_a_budget_that_holds_a_reboot_and_none_that_holds_nothing():
    shop = Shop().run("db", "w1", "StatefulSet", **DATA).budget("db", 0)

    restart, reboot = shop.forecast(version=NEW), shop.forecast(**shop.reboot_spec())

    assert (restart.blockers, restart.blocking_budgets) == ((), ())
    assert [each.code for each in reboot.blockers] == ["DisruptionBudget"]
    assert ([each.budget for each in reboot.blocking_budgets], reboot.reboots) == (["shop/db"], ("w2", "w1"))


def test_a_node_leaves_load_balancers_only_once_its_running_work_has_ended():
    shop = Shop().run("game", "w1")
    shop.apps.deploy("web", ["w1"], min_available=1)
    node = shop.apply(**shop.reboot_spec("w1")).settle().node("w1")
    assert (node.spec.unschedulable, NOT_BALANCED in node.metadata.labels) == (True, False)

    node = shop.finish("game").node("w1")

    assert (shop.waits, NOT_BALANCED in node.metadata.labels) == ([("Draining", "w1")], True)


def test_a_node_stays_in_load_balancers_if_the_label_would_kill_a_pod_that_stays():
    term = {"matchExpressions": [{"key": NOT_BALANCED, "operator": "DoesNotExist"}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    shop = Shop(c1=NEW).run("report", "w1", affinity={"nodeAffinity": required})

    for _ in shop.apply(version=NEW).turns():
        assert NOT_BALANCED not in shop.node("w1").metadata.labels

    assert shop.status.phase == "Complete"


def test_a_node_stays_in_load_balancers_while_a_workload_is_served_from_it_alone():
    shop = Shop(c1=NEW).run("ingress", "w1", "DaemonSet")
    left = set()

    for _ in shop.apply(version=NEW).turns():
        left.update(name for name in ("w1", "w2") if NOT_BALANCED in shop.node(name).metadata.labels)

    assert (left, shop.status.phase) == ({"w2"}, "Complete")
