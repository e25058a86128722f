import os
from pathlib import Path

import pytest

from tests.faults import results

pytest.register_assert_rewrite("tests.e2e.kit", "tests.faults.outside", "tests.vm.cuts", "tests.vm.rig")


@pytest.fixture(scope="session")
def rig(start_session_lab):
    from tests.vm.rig import NAME, Rig

    return Rig(start_session_lab(vm=NAME, k0s=None))


def pytest_runtest_logreport(report):
    """For `python -m tests.vm`, which names the file."""
    if (path := os.environ.get("VM_RESULTS")) and (report.when == "call" or report.failed):
        file, _, name = report.nodeid.partition("::")
        result = {"passed": report.passed, "seconds": round(report.duration), **dict(report.user_properties)}
        results.append(Path(path), Path(file).stem.removeprefix("test_"), name, result)
