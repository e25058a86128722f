"""A lone controller crosses a minor of etcd. With `--k0s`, that takes these two releases, each with its etcd."""

import pytest

from tests.contract.observe import etcd, exists
from tests.e2e import kit

OLD, NEW = "v1.33.13+k0s.1", "v1.34.10+k0s.0"
UNITS = {
    "needs": "Requires=k0scontroller.service\nAfter=k0scontroller.service",
    "part": "PartOf=k0scontroller.service",
    "needs-part": "BindsTo=part.service",
    "unwanted": "PartOf=k0scontroller.service",
}
BACKUPS = "/var/lib/k0s-agent/backups"


@pytest.fixture(scope="module")
def lab(start_module_lab, k0s_dir):
    """As after k0s's quick start it has no k0s.yaml. Its /tmp is tiny, and its Lease has another name."""
    if k0s_dir and not all(any(k0s_dir.glob(f"k0s-{version}-*")) for version in (OLD, NEW)):
        pytest.skip(f"it needs {OLD} and {NEW}")
    lab = start_module_lab(workers=0, version=OLD, no_agent=["c1"])
    for name, ties in UNITS.items():
        unit = f"[Unit]\n{ties}\n[Service]\nExecStart=sleep infinity\n"
        lab.on("c1", "tee", f"/etc/systemd/system/{name}.service", input=unit)
    kit.service(lab, "c1", "stop")
    script = """
        rm /etc/k0s/k0s.yaml
        mount -t tmpfs -o size=64k tmpfs /tmp
        sed -i '/^ExecStart=/s/$/ --kubelet-extra-args=--hostname-override=Other/' \
            /etc/systemd/system/k0scontroller.service
        systemctl daemon-reload
        systemctl start k0scontroller needs part needs-part
    """
    lab.on("c1", "sh", "-ec", script)
    kit.eventually(lambda: kit.get(lab, "lease", "-n", "kube-node-lease", "k0s-ctrl-other"), "the Lease")
    lab.install_agent("c1")
    kit.eventually(lambda: kit.host_status(lab, "c1")["healthy"], "the agent")
    lab.kubectl("create", "secret", "generic", "treasure", "--from-literal=gold=1")
    return lab


def etcd_minor(lab):
    return etcd(lab, "c1", "/version")["etcdcluster"][:3]


def assert_whole(lab, version):
    assert kit.running(lab, "c1")[1] == version
    lab.kubectl("get", "secret", "treasure")
    states = lab.on("c1", "systemctl", "is-active", *UNITS, check=False).stdout.split()
    assert states == ["active", "active", "active", "inactive"]
    assert not exists(lab, "c1", "/etc/k0s/k0s.yaml")
    assert list(kit.hosts(lab)) == ["c1"]


def test_a_release_that_exits_before_etcd_is_rolled_back_with_no_restore(lab):
    fault = "exit" if lab.real else "exit-unmigrated"

    ended = kit.run(lab, kit.release_spec(lab, NEW, fault), expect=1)

    assert "c1 rolled back" in ended["message"] and "lost" not in ended["message"]
    assert_whole(lab, OLD)
    [backup] = lab.on("c1", "ls", "-A", BACKUPS).stdout.split()
    held = lab.on("c1", "tar", "tzf", f"{BACKUPS}/{backup}").stdout.split()
    assert {"etcd-snapshot.db", "k0s.yaml", "pki/ca.key"} <= set(held)


def test_a_release_that_fails_once_etcd_has_migrated_is_undone_from_the_backup(lab):
    fault = "late-crash" if lab.real else "migrate"

    ended = kit.run(lab, kit.release_spec(lab, NEW, fault, onFailure="Restore", probation="2m"), expect=1)

    assert "writes since that backup are lost" in ended["message"]
    assert_whole(lab, OLD)
    kit.eventually(lambda: etcd_minor(lab) == "3.5", "the old etcd")
    lab.on("c1", "sh", "-c", "grep -q 'clusterVersion3.[67]' /var/lib/k0s/etcd.replaced-*/member/snap/db")


def test_a_sound_release_migrates_etcd_and_there_is_no_way_back(lab):
    if not lab.real:
        pytest.skip("the stand-in has only one etcd")

    assert kit.run(lab, kit.release_spec(lab, NEW))["phase"] == "Complete"

    assert_whole(lab, NEW)
    kit.eventually(lambda: etcd_minor(lab) == "3.6", "the new etcd")
    refused = lab.on("c1", "agentctl", "rollback", "--local", "--yes", check=False)
    assert (refused.returncode, "etcd has moved from 3.5 to 3.6" in refused.stderr) == (1, True)
