import os
from pathlib import Path

import pytest

from tests.faults import results

pytest.register_assert_rewrite("tests.e2e.kit", "tests.e2e.witness", "tests.faults.outside")


@pytest.fixture(autouse=True)
def _no_upgrade_outlives_its_test(request):
    """In a lab that tests share."""
    outside = request.getfixturevalue("outside") if hasattr(request.module, "outside") else None
    yield
    if outside:
        outside.clear()


def pytest_runtest_logreport(report):
    """For `python -m tests.faults`, which names the file."""
    if (path := os.environ.get("FAULTS_RESULTS")) and (report.when == "call" or report.failed):
        result = {"passed": report.passed, "seconds": round(report.duration)}
        results.append(Path(path), "cluster", report.nodeid.partition("::")[2], result)
