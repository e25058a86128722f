"""The arm64 packages on a lab host, under qemu's user-mode emulation.

The emulator is registered only in the lab's user namespace, which needs Linux 6.7 or later.
"""

import pytest

from agent import __version__
from tests.e2e import kit
from tests.e2e.packages import serve_folder, turn_into_rpm_host
from tests.lab import addons
from tests.lab.base import ARCH, CHECKOUT

pytestmark = pytest.mark.skipif(ARCH != "amd64", reason="the other tests run the arm64 packages natively")

EMULATE = """
    mkdir /run/binfmt
    mount -t binfmt_misc binfmt_misc /run/binfmt
    # This package has the emulator, but not the link that its rule names.
    sed 's|/usr/libexec/[^:]*|/usr/bin/qemu-aarch64|' /usr/share/qemu/binfmt.d/qemu-aarch64.conf >/run/binfmt/register
"""
# The host's databases say amd64, so dpkg and rpm are told to overlook that.
PACKAGES = {
    "deb": (
        f"dpkg -i --force-architecture,depends k0s-agent_{__version__}_arm64.deb",
        "dpkg -P k0s-agent:arm64",
    ),
    "rpm": (f"rpm -U --ignorearch k0s-agent-{__version__}-1.aarch64.rpm", "rpm -e k0s-agent"),
    "tarball": (
        f"tar -C /root -xf k0s-agent-{__version__}-linux-arm64.tar.gz; /root/k0s-agent-*/install.sh",
        "/opt/k0s-agent/current/uninstall.sh",
    ),
}


@pytest.fixture(scope="module")
def lab(dist, start_module_lab):
    lab = start_module_lab(controllers=1, workers=1, no_agent=["w1"])
    serve_folder(lab, "arm64", [*dist.glob("*arm64*"), *dist.glob("*aarch64*")])
    turn_into_rpm_host(lab, "w1")
    lab.on("w1", *addons.unpacking("qemu-user", "libstdc++6:arm64", "libsystemd0:arm64"))
    lab.on("w1", "sh", "-ec", EMULATE)
    return lab


@pytest.fixture
def installed(lab, request):
    """The folder of the bundle, once that package's agent has reported to the cluster."""
    install, remove = PACKAGES[request.param]
    lab.on("w1", "sh", "-ec", f"cd /opt/lab-releases/arm64; {install}", timeout=300)

    kit.eventually(lambda: kit.host_status(lab, "w1")["healthy"], "the emulated agent", 300)
    yield "/opt/k0s-agent/current" if request.param == "tarball" else "/usr/lib/k0s-agent"
    lab.on("w1", "sh", "-ec", remove, timeout=300)
    kit.until_host(lab, "w1", "Unknown")


@pytest.mark.parametrize("installed", PACKAGES, indirect=True)
def test_the_package_installs_an_arm64_agent_that_reports_a_healthy_host(lab, installed):
    found = kit.host_status(lab, "w1")

    assert (found["machine"]["arch"], found["version"]) == ("arm64", kit.running(lab, "w1")[1])


@pytest.mark.parametrize("installed", ["deb"], indirect=True)
def test_every_library_loads_and_the_agent_carries_out_a_turn(lab, installed):
    selftest = (CHECKOUT / "packaging/builder/selftest.py").read_text()
    lab.on("w1", f"{installed}/bin/python", "-", input=selftest, timeout=600)
    before = kit.running(lab, "w1")

    lab.agentctl("restart", "--hosts=w1", "--probation=1s")

    assert kit.running(lab, "w1") != before
    kit.assert_at_rest(lab)
