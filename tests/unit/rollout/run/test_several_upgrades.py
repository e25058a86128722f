"""Upgrades that share hosts: the latest decision sets the version, and runs give way to each other."""

from datetime import timedelta

import pytest

from agent.api import kinds, records
from agent.api.errors import AgentError
from agent.api.meta import NAMESPACE
from agent.api.upgrade import Binary, Release
from agent.api.upgradekinds import UPGRADE
from agent.api.waits import Code
from agent.k0s.version import RELEASE_LIST
from agent.rollout.cluster.snapshot import Listing
from agent.rollout.intent.follow import lists_to_read
from tests.sim.cluster import SimCluster
from tests.sim.upkeep import BAD_PROFILE, PROFILE, RAISED, stamp

A, B, C, D = (f"v1.33.{patch}+k0s.0" for patch in (4, 5, 6, 7))
WHEN_NEEDED = {"whenNeeded": True}
# The simulation begins on a Tuesday.
SATURDAY = [{"days": ["Sat"], "start": "02:00", "end": "06:00"}]
DAY = 24 * 3600


def cluster_of(names="c1 w1 w2"):
    cluster = SimCluster(names, A)
    cluster.upkeep = True
    for machine in cluster.machines.values():
        machine.crash_agent()
    return cluster.wait(60)


def play_out(cluster, rounds=20):
    for _ in range(rounds):
        cluster.wait(30)
    return cluster


def versions(cluster):
    return [machine.version for machine in cluster.machines.values()]


def status(cluster, name):
    return cluster.upgrade(name).status


def ready(cluster, name="k0s"):
    return next(each for each in status(cluster, name).conditions if each.type == "Ready")


def only(*hosts):
    return {"names": list(hosts)}


def read(cluster, *releases):
    listed = tuple(Release(each) if isinstance(each, str) else each for each in releases)
    cluster.listings = {RELEASE_LIST: Listing(cluster.api.now, listed)}
    return cluster.settle()


def build(version, digit):
    return Release(version, (Binary("amd64", f"https://mirror.example/{digit}", digit * 64),))


@pytest.mark.parametrize("later", [C, "v1.34.1+k0s.0"])
@pytest.mark.parametrize("deleted", [False, True])
def test_a_reboot_signal_takes_no_host_back_to_the_version_of_its_upgrade(later, deleted):
    cluster = (
        cluster_of().apply(version=B, reboot=WHEN_NEEDED).settle().apply("later", version=later).settle()
    )
    if deleted:
        cluster.api.remove(UPGRADE, "later")
    cluster.restarts.clear()
    cluster["w1"].signal = True

    play_out(cluster)

    assert (versions(cluster), cluster.restarts, cluster["w1"].boots) == ([later] * 3, ["w1"], 1)


def test_a_host_that_is_ahead_does_not_hold_up_the_renewal_of_certificates():
    cluster = cluster_of("c1 w1").apply(version=A, restart={"certificatesExpireWithin": "720h"}).settle()
    cluster.join("w2", B)
    cluster["c1"].expiry = cluster.api.now + timedelta(hours=721)

    play_out(cluster.wait(3700))

    assert (cluster.restarts, cluster.status.phase, cluster["w2"].version) == (["c1"], "Complete", B)


def test_a_dead_worker_that_asks_for_a_reboot_starts_no_run_until_it_returns():
    cluster = cluster_of().apply(reboot=WHEN_NEEDED, workers={"maxAbsent": 1, "maxUnavailable": 2}).settle()
    cluster["w1"].signal = cluster["w1"].ill = True
    assert play_out(cluster).status.run.id == 1
    assert "once the Node is Ready" in cluster.status.message

    cluster["w1"].ill = False
    assert (play_out(cluster).status.run.id, cluster.restarts) == (2, ["w1"])


def test_two_converging_upgrades_agree_on_each_host_and_name_each_other():
    cluster = cluster_of().apply(version=B, converge=True, reboot=WHEN_NEEDED).settle()
    play_out(cluster.apply("pin", version=A, hosts=only("w2"), converge=True))
    cluster["w1"].signal = True

    play_out(cluster)

    assert (versions(cluster), cluster.restarts) == ([B, B, A], ["c1", "w1", "w2", "w2", "w1"])
    assert (cluster.status.decided_by, cluster.status.drift) == ({"pin": ("w2",)}, ())
    assert "Upgrade pin decides the version of w2" in cluster.status.message


def test_a_new_version_takes_a_host_from_an_older_decision_and_a_retry_does_not():
    cluster = cluster_of().apply(version=B).settle().apply("canary", version=C, hosts=only("w1")).settle()
    assert versions(cluster.request(retry=True).settle()) == [B, C, B]

    assert versions(cluster.apply(version=D).settle()) == [D] * 3
    assert (ready(cluster, "canary").status, ready(cluster, "canary").reason) == ("False", "Superseded")


def test_a_run_under_way_leaves_alone_the_hosts_that_a_later_upgrade_decides():
    cluster = cluster_of()
    cluster.apply(version=B).until(lambda: cluster.restarts)

    cluster.apply("later", version=C, hosts=only("w2")).settle()

    assert (versions(cluster), cluster.restarts) == ([B, B, C], ["c1", "w1", "w2"])


def test_deleting_an_upgrade_leaves_its_hosts_as_they_are_until_a_retry():
    cluster = cluster_of().apply(version=B, converge=True).settle()
    cluster.apply("pin", version=A, hosts=only("w2")).settle().api.remove(UPGRADE, "pin")
    assert (versions(play_out(cluster)), cluster.status.drift) == ([B, B, A], ("w2",))

    assert versions(cluster.request(retry=True).settle()) == [B] * 3


def test_a_retry_that_waits_in_line_takes_no_host_that_is_abandoned_meanwhile():
    cluster = cluster_of().apply(version=B).settle().apply("canary", version=C, hosts=only("w1")).settle()
    cluster.apply("restart", restart={"after": stamp(cluster, 1)}, probation="60s").wait(1)
    cluster.request(retry=True).settle().api.remove(UPGRADE, "canary")

    assert (versions(play_out(cluster)), cluster.status.run.id) == ([B, C, B], 2)


def test_a_rollback_goes_before_a_reboot_that_waits_for_its_window():
    cluster = cluster_of().apply(version=B).settle()
    cluster.apply("reboot", reboot={"after": stamp(cluster)}, windows=SATURDAY).wait(1)
    assert status(cluster, "reboot").waits[0].code == Code.WINDOW

    assert versions(cluster.request(rollback="*").settle()) == [A] * 3

    play_out(cluster.wait(4 * DAY + 3 * 3600))
    assert (status(cluster, "reboot").phase, versions(cluster)) == ("Complete", [A] * 3)


def test_a_rollback_goes_between_the_turns_of_a_run_that_is_moving():
    cluster = cluster_of().apply(version=B).settle().wait(5)
    cluster.restarts.clear()
    cluster.apply("restart", restart={"after": stamp(cluster)}).until(lambda: cluster.restarts)

    cluster.request(rollback="w2").settle()

    assert (cluster.restarts, cluster["w2"].version) == (["c1", "w2", "w1"], A)


def test_a_reboot_in_five_days_that_waits_for_a_dead_worker_holds_up_no_other_upgrade():
    cluster = cluster_of()
    cluster["w2"].ill = True
    cluster.wait(60).apply("reboot", reboot={"after": stamp(cluster, 5 * DAY)}, version=A).settle()

    cluster.apply(version=B, hosts=only("c1")).settle()

    assert (cluster.status.phase, cluster["c1"].version) == ("Complete", B)


def test_a_run_whose_host_is_blocked_gives_way_and_later_goes_on():
    cluster = cluster_of()
    cluster["w2"].blocked = True
    cluster.apply(version=B, hosts=only("w2")).settle().apply("other", version=B, hosts=only("c1", "w1"))
    assert (versions(play_out(cluster, 4)), status(cluster, "other").phase) == ([B, B, A], "Complete")

    cluster["w2"].blocked = False
    assert (versions(play_out(cluster)), cluster.status.phase, cluster.status.run.id) == (
        [B] * 3,
        "Complete",
        1,
    )


def test_another_upgrades_converge_does_not_undo_a_rollback():
    cluster = cluster_of().apply(version=B).settle().apply("other", version=B, converge=True).settle()

    play_out(cluster.request(rollback="w1"))

    assert versions(cluster) == [B, A, B]


def test_a_halted_upgrade_for_a_later_version_does_not_erase_the_last_good_one():
    cluster = cluster_of()
    cluster["c1"].bad = {D: "crashes"}
    cluster.apply("later", version=D).settle().apply(version=B).settle()
    assert (status(cluster, "later").phase, versions(cluster)) == ("Halted", [B] * 3)

    assert versions(cluster.request(rollback="*").settle()) == [A] * 3


def test_a_failed_release_is_not_tried_under_another_name_without_a_retry():
    cluster = cluster_of()
    cluster["c1"].bad = {B: "crashes"}
    cluster.apply(version=B).settle().api.remove(UPGRADE, "k0s")
    cluster["c1"].bad = {}

    other = status(cluster.apply("other", version=B).settle(), "other")
    assert (other.run.reason, cluster.restarts) == ("ReleaseFailed", ["c1"])
    assert f"{B} failed in run 1 of Upgrade k0s" in other.message

    assert versions(cluster.request("other", retry=True).settle()) == [B] * 3


def test_a_retry_of_one_upgrade_does_not_forgive_the_failed_config_of_another():
    cluster = cluster_of()
    cluster["w1"].bad[BAD_PROFILE] = "ails"
    play_out(cluster.apply(config=PROFILE, healthTimeout="30s"))
    assert [each.version for each in cluster.status.failed] == ["config"]

    cluster.apply("other", directories=[{"path": "/etc/kubernetes/a"}]).settle().request("other", retry=True)

    assert [each.version for each in cluster.settle().status.failed] == ["config"]


def test_a_rollback_that_had_to_give_way_is_back_within_a_minute():
    cluster = cluster_of().apply(version=B).settle().wait(5)
    cluster["w2"].blocked = True
    cluster.request(rollback="w2").settle()
    cluster.apply("restart", restart={"after": stamp(cluster)}, hosts=only("c1", "w1"), probation="90s").wait(
        61
    )
    assert cluster["c1"].journal.attempt
    cluster["w2"].blocked = False
    cluster.restarts.clear()

    play_out(cluster, 4)

    assert cluster.restarts[0] == "w2"


def test_a_release_that_is_withdrawn_while_its_run_waits_for_a_window_is_not_installed():
    cluster = read(cluster_of().apply(follow={"soak": "0s"}, windows=SATURDAY), A)
    read(cluster.wait(60), A, B)
    assert (cluster.status.run.version, cluster.waits) == (B, [(Code.WINDOW, "")])
    assert lists_to_read(cluster.snapshot())[RELEASE_LIST][0] == 60

    read(cluster.wait(DAY), A)
    assert cluster.status.run.due == f"{B} was withdrawn from the list"

    read(cluster.wait(3 * DAY + 3 * 3600), A)
    assert (cluster.restarts, ready(cluster).status, cluster.upgrade().target) == ([], "True", A)


def test_a_coordinator_that_has_just_taken_over_reads_the_list_before_the_first_restart():
    cluster = read(cluster_of().apply(follow={"soak": "0s"}, windows=SATURDAY), A, B)
    cluster.listings = {}

    assert (cluster.wait(4 * DAY + 3 * 3600).restarts, cluster.waits) == ([], [(Code.SOURCE, "")])


def test_a_run_that_has_restarted_a_host_goes_on_though_its_release_is_withdrawn():
    cluster = read(cluster_of().apply(follow={"soak": "0s"}, restartOnly=["c1"]), A, B)

    read(cluster.wait(60), A).apply(restartOnly=None).settle()

    assert versions(cluster) == [B] * 3


def test_a_list_that_is_corrected_after_a_typo_is_not_stale():
    cluster = read(cluster_of().apply(follow={"soak": "0s"}), A)
    cluster["w1"].download_hangs = True
    read(cluster.wait(60), "v1.33.44+k0s.0")
    cluster["w1"].download_hangs = False

    read(cluster, B).wait(60)

    assert (versions(read(cluster, B)), cluster.status.follow.problem) == ([B] * 3, "")


@pytest.mark.parametrize("failing", ["c1", "w1"])
def test_a_failed_release_that_is_built_again_soaks_whatever_is_edited(failing):
    cluster = read(cluster_of().apply(follow={"soak": "1h"}), A)
    cluster[failing].bad = {B: "crashes"}
    read(read(cluster, build(B, "a")).wait(3600), build(B, "a"))
    assert cluster.status.phase == "Halted"
    cluster[failing].bad = {}
    cluster.restarts.clear()

    read(cluster.wait(60), build(B, "b")).apply(directories=[{"path": "/etc/kubernetes/a"}]).wait(60)

    assert cluster.restarts == []
    assert cluster.status.follow.next == B


def test_a_worker_that_returns_gets_a_static_worker_profile_with_no_controller_in_its_run():
    cluster = cluster_of()
    cluster["w2"].power_off()
    cluster.apply(config=PROFILE, converge=True, workers={"maxAbsent": 1, "maxUnavailable": 2})
    assert (play_out(cluster).status.phase, cluster.status.absent) == ("Complete", ("w2",))

    cluster["w2"].power_on()

    assert (play_out(cluster).status.phase, cluster.status.run.hosts) == ("Complete", ("w2",))
    assert cluster["w2"].kubelet == RAISED


def test_no_turn_is_granted_until_the_record_of_decisions_is_stored():
    cluster = cluster_of()
    cluster.api.refuses[f"ConfigMap {NAMESPACE}/{records.DECISIONS_NAME}"] = 403
    cluster.apply(version=B).settle()
    assert (cluster.restarts, cluster.waits) == ([], [(Code.WRITE_REFUSED, "")])

    cluster.api.refuses.clear()
    assert versions(cluster.wait(1)) == [B] * 3


def test_a_record_that_was_deleted_is_rebuilt_in_the_same_order_and_starts_no_run():
    cluster = cluster_of().apply(version=B, converge=True).settle().wait(5)
    cluster.apply("pin", version=A, hosts=only("w2")).settle().wait(5).request(retry=True).settle()

    cluster.api.remove(kinds.DECISIONS, records.DECISIONS_NAME, NAMESPACE)

    assert (versions(play_out(cluster)), cluster.status.run.id) == ([B, B, A], 2)


@pytest.mark.parametrize(("text", "said"), [('{"format": 2}', "has format 2"), ("[", "is damaged")])
def test_a_record_that_cannot_be_read_stops_every_write(text, said):
    cluster = cluster_of()
    cluster.api.put(
        kinds.DECISIONS, records.DECISIONS_NAME, {"data": {records.DECISIONS_KEY: text}}, NAMESPACE
    )

    with pytest.raises(AgentError, match=said):
        cluster.decide()


def test_a_run_does_not_wait_for_the_image_list_of_a_controller_whose_version_another_upgrade_decides():
    cluster = cluster_of("c1 w1").apply(version=B, directories=[{"path": "/opt/a"}])

    play_out(cluster.apply("later", version=C, hosts=only("c1")))

    assert (cluster.status.phase, versions(cluster)) == ("Complete", [C, B])


def test_a_local_rollback_halts_a_run_that_waits_in_line():
    cluster = cluster_of("c1 w1").apply(version=B).settle()
    cluster.apply("later", version=C, windows=SATURDAY).wait(60)
    cluster.apply("reboot", reboot={"after": stamp(cluster)}, windows=SATURDAY).wait(1)
    assert cluster.host("w1").spec.step.upgrade == "reboot"

    assert cluster["w1"].roll_back_by_hand()
    play_out(play_out(cluster).wait(4 * DAY + 3 * 3600))

    assert (status(cluster, "later").phase, versions(cluster)) == ("Halted", [B, A])
    assert "`agentctl rollback --local` was run on w1" in status(cluster, "later").message


def test_two_upgrades_that_renew_the_same_certificates_make_one_run():
    renewal = {"certificatesExpireWithin": "720h"}
    cluster = cluster_of("c1 w1").apply(restart=renewal).wait(5).apply("other", restart=renewal).wait(5)
    cluster["c1"].expiry = cluster.api.now + timedelta(hours=721)

    play_out(cluster.wait(3700))

    assert (cluster.restarts, cluster.status.run.id + status(cluster, "other").run.id) == (["c1"], 3)


def test_a_release_that_another_upgrade_follows_does_not_undo_a_rollback():
    cluster = read(cluster_of().apply("patches", follow={"soak": "1h"}), A, B)
    cluster.apply(version=B, hosts=only("w1")).settle().request(rollback="w1").settle()

    play_out(read(cluster.wait(3601), A, B))

    assert (versions(cluster), status(cluster, "patches").decided_by) == ([B, A, B], {"k0s": ("w1",)})


def test_another_upgrades_failed_release_does_not_stop_following():
    cluster = read(cluster_of("c1 w1").apply("patches", follow={"soak": "0s"}), A, B)
    cluster.apply(version=A, hosts=only("w1")).settle()
    cluster["w1"].bad[D] = "crashes"
    play_out(cluster.apply(version=D))
    assert (cluster.host("w1").status.phase, versions(cluster)) == ("RolledBack", [B, A])

    assert versions(play_out(read(cluster, A, B, C))) == [C, C]


def test_a_withdrawn_release_that_never_ran_is_not_installed_by_a_retry():
    cluster = read(cluster_of("c1 w1").apply("patches", follow={"soak": "0s"}, windows=SATURDAY), A, B)
    cluster.apply(version=A).settle().api.remove(UPGRADE, "k0s")
    assert status(cluster.settle(), "patches").phase == "Complete"

    read(cluster.wait(60), A).request("patches", retry=True).settle()
    play_out(cluster.wait(4 * DAY + 3 * 3600))

    assert versions(cluster) == [A, A]


def test_two_rollbacks_that_wait_for_the_same_dead_worker_do_not_keep_trading_places():
    cluster = cluster_of("c1 w1")
    cluster.heartbeats = True
    cluster.apply(version=B).settle().apply("other", version=B).settle()
    cluster["w1"].power_off()
    play_out(cluster)
    for name in ("k0s", "other"):
        play_out(cluster.request(name, rollback="*"), rounds=30)
    cluster.landed.clear()

    play_out(cluster)

    assert [write.key for write in cluster.landed if write.kind is UPGRADE] == []
    cluster["w1"].power_on()
    assert versions(play_out(cluster)) == [A, A]


def test_a_rollback_and_an_upgrade_that_both_wait_for_the_budget_do_not_keep_trading_places():
    cluster = cluster_of("c1 w1 w2 w3")
    cluster.heartbeats = True
    cluster.apply(version=B, hosts=only("w1")).settle()
    cluster["w3"].power_off()
    play_out(cluster.apply("other", version=B, hosts=only("w2")).request(rollback="*"), rounds=30)
    cluster.landed.clear()

    play_out(cluster, rounds=30)

    assert [write.key for write in cluster.landed if write.kind is UPGRADE] == []
    cluster["w3"].power_on()
    assert versions(play_out(cluster)) == [A, A, B, A]


def test_a_run_does_not_give_way_for_a_long_pause_that_has_just_ended():
    cluster = cluster_of().freeze().apply(version=B, hosts=only("w1")).settle().wait(7200)

    cluster.thaw().apply("other", version=B, hosts=only("w2")).settle()

    assert cluster.restarts == ["w1", "w2"]


def test_a_retry_takes_forward_a_rolled_back_host_that_a_followed_release_passed_over():
    cluster = read(cluster_of().apply("patches", follow={"soak": "1h"}), A, B)
    cluster.apply(version=B, hosts=only("w1")).settle().request(rollback="w1").settle()
    play_out(read(cluster.wait(3601), A, B))

    play_out(cluster.request(retry=True))

    assert (versions(cluster), cluster.status.drift) == ([B, B, B], ())


def stranded_w2(**spec):
    """c1, w1 and w2 have had their turns, and w2 can start neither version."""
    cluster = cluster_of("c1 w1 w2")
    cluster.apply(version=B, **spec).until(lambda: cluster["w2"].switching)
    cluster["w2"].bad = {A: "crashes", B: "crashes"}
    assert play_out(cluster).waits == [("Stranded", "w2")]
    return cluster


def test_a_rollback_counts_a_stranded_host_against_the_budget_and_does_not_wait_for_its_slot():
    cluster = stranded_w2(workers={"maxUnavailable": 2})

    play_out(cluster.request(rollback="*"))

    assert (cluster["c1"].version, cluster["w1"].version) == (A, A)
    assert ([slot.host for slot in cluster.slots], cluster.node("w2").spec.unschedulable) == (["w2"], True)


def test_a_rollback_restarts_no_healthy_worker_while_a_stranded_one_uses_up_the_budget():
    cluster = stranded_w2()

    play_out(cluster.request(rollback="*"))
    assert (cluster["w1"].version, cluster.waits[0][0]) == (B, "Budget")

    cluster["w2"].bad.clear()
    cluster["w2"].start_k0s()
    assert (versions(play_out(cluster)), cluster.status.run.result, cluster.at_rest) == (
        [A] * 3,
        "Complete",
        True,
    )
