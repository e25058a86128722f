"""A healthy host is never rolled back, though the machine is busy and its pods have probes."""

import contextlib
import os
import subprocess
import sys

from tests.e2e import services
from tests.e2e.kit import next_build, release_spec, run, versions

UPGRADES = 20


@contextlib.contextmanager
def busy_cores():
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())]
    try:
        yield
    finally:
        for each in spinners:
            each.kill()
            each.wait()


def test_twenty_upgrades_in_a_row_under_cpu_load_see_no_rollback(start_lab):
    lab = start_lab(workers=1, enable_worker=True, openrc=["w1"], system_pods=True, k0s=None)
    # A DaemonSet with a readiness probe, beside CoreDNS's.
    services.start(lab)
    with busy_cores():
        for _ in range(UPGRADES):
            version = next_build(lab)
            ended = run(lab, release_spec(lab, version, probation="10s"))
            assert (ended["phase"], set(versions(lab).values())) == ("Complete", {version})
    services.assert_up(lab, version)
