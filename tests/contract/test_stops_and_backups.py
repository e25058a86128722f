"""What k0s 1.35 leaves behind when it stops, and what its backups need. The tests share a host, in order."""

import subprocess

import pytest

from tests.contract.observe import DATA, K0S, RUN, await_object, await_status, exists, pids, read, service
from tests.lab.base import wait_for

VERSION = "v1.35.4+k0s.0"
CONFIG = "/etc/k0s/k0s.yaml"


@pytest.fixture(scope="module")
def lab(start_module_lab, k0s_dir):
    if k0s_dir and not any(k0s_dir.glob(f"k0s-{VERSION}-*")):
        pytest.skip(f"it needs {VERSION}")
    return start_module_lab(workers=0, version=VERSION, no_agent="all")


def test_a_backup_is_built_in_tmpdir(lab):
    lab.on("c1", "sh", "-ec", "mkdir /small /saved; mount -t tmpfs -o size=16k tmpfs /small")
    backup = (K0S, "backup", "--save-path=/saved")

    assert "space left" in lab.on("c1", "env", "TMPDIR=/small", *backup, check=False).stderr
    lab.on("c1", *backup)


def test_a_tmpdir_whose_path_contains_that_of_the_data_directory_misnames_the_snapshot(lab):
    lab.on("c1", "mkdir", f"{DATA}-other")
    script = f"TMPDIR={DATA}-other {K0S} backup --save-path={DATA}-other; tar tzf {DATA}-other/*.gz"

    assert "etcd-snapshot.db" not in lab.on("c1", "sh", "-ec", script).stdout.split()


def test_a_backup_needs_the_config_file_that_k0s_can_do_without(lab):
    lab.on("c1", "mv", CONFIG, "/root")
    failed = lab.on("c1", K0S, "backup", "--save-path=/saved", check=False)
    lab.on("c1", "mv", "/root/k0s.yaml", CONFIG)

    assert failed.returncode and CONFIG in failed.stderr


def test_a_stop_gives_up_on_an_api_server_with_an_open_watch_and_forgets_its_pid(lab):
    [pid] = pids(lab, "c1", "kube-apiserver")
    assert "_K0S_MANAGED=yes" in read(lab, "c1", f"/proc/{pid}/environ").split("\0")
    assert lab.on("c1", "readlink", f"/proc/{pid}/cwd").stdout.strip() == DATA

    with lab.popen("kubectl", "get", "namespaces", "--watch", stdout=subprocess.PIPE) as watch:
        try:
            watch.stdout.readline()
            left = lab.on("c1", "sh", "-c", "systemctl stop k0scontroller; ps -eo comm").stdout.split()
        finally:
            watch.kill()

    assert "kube-apiserver" in left and "k0s" not in left
    assert not exists(lab, "c1", f"{RUN}/kube-apiserver.pid")
    lab.on("c1", "kill", "-KILL", pid, check=False)
    wait_for("etcd to end", lambda: not pids(lab, "c1", "etcd"))


def test_a_restore_needs_the_config_under_the_name_k0s_yaml(lab):
    repack = "mkdir /x; cd /x; tar xzf /saved/*; mv k0s.yaml other.yaml; tar czf /other.tar.gz *"
    lab.on("c1", "sh", "-ec", repack)

    failed = lab.on("c1", K0S, "restore", "--data-dir=/restored", "/other.tar.gz", check=False)

    assert failed.returncode and "k0s.yaml" in failed.stderr


def test_a_pure_controller_names_its_lease_by_the_kubelets_hostname_override(lab):
    flag = "--kubelet-extra-args=--hostname-override=Other"
    lab.on("c1", "sed", "-i", f"/^ExecStart=/s/$/ {flag}/", "/etc/systemd/system/k0scontroller.service")
    lab.on("c1", "systemctl", "daemon-reload")
    service(lab, "c1", "start")
    await_status(lab, "c1")

    assert await_object(lab, "lease", "-n", "kube-node-lease", "k0s-ctrl-other")["spec"]["holderIdentity"]
