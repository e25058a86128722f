import re

import pytest

from agent.k0s.version import Version
from tests.lab.base import ARCH

pytest.register_assert_rewrite(
    "tests.e2e.default_cluster",
    "tests.e2e.guide",
    "tests.e2e.kit",
    "tests.e2e.witness",
    "tests.e2e.schema_cases",
)


@pytest.fixture(scope="module")
def real_releases(k0s_dir):
    """The oldest and the newest release in the `--k0s` folder."""
    names = (path.name for path in k0s_dir.iterdir()) if k0s_dir else ()
    found = sorted(
        Version.parse(each[1]) for name in names if (each := re.fullmatch(f"k0s-(v.+)-{ARCH}", name))
    )
    if len(found) < 2 or found[-1].minor.minor - found[0].minor.minor != 1:
        pytest.skip("it needs real releases of two neighbouring minors: use --k0s DIR")
    return str(found[0]), str(found[-1])


@pytest.fixture(autouse=True)
def _no_upgrade_outlives_its_test(request):
    """In a module whose tests share a `lab`."""
    lab = request.getfixturevalue("lab") if "lab" in request.fixturenames else None
    yield
    if lab:
        from tests.e2e.kit import eventually, slots

        eventually(lambda: lab.kubectl("delete", "upgrades.k0s-agent.dev", "--all"), "the API")
        eventually(lambda: not slots(lab), "the slots to be free", 180)
        # The releases that failed in one test would be refused in the next.
        forget = ("delete", "configmap", "-n", "k0s-agent", "decisions", "--ignore-not-found")
        eventually(lambda: lab.kubectl(*forget), "the API")
