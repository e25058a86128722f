"""Which two releases the contract tests run."""

from pathlib import Path

import pytest

from tests.lab import conda, kubernetes
from tests.lab.base import ARCH


@pytest.fixture(scope="session")
def old_and_new(pytestconfig: pytest.Config, k0s_dir: Path | None) -> list[str]:
    if asked := pytestconfig.getoption("--releases"):
        return asked.split(",")
    if not k0s_dir:
        return ["v1.35.4+k0s.0", "v1.36.3+k0s.2"]
    found = [path.name[len("k0s-") : -len(f"-{ARCH}")] for path in k0s_dir.glob(f"k0s-v*-{ARCH}")]
    ordered = sorted((conda.numbers(kubernetes.upstream(version)), version) for version in found)
    newest = list({numbers[:2]: version for numbers, version in ordered}.values())
    if len(newest) < 2:
        pytest.exit(f"the contract tests need releases of two minors in {k0s_dir}, which has {found}", 2)
    return newest[-2:]


@pytest.fixture(scope="session")
def old(old_and_new: list[str]) -> str:
    return old_and_new[0]


@pytest.fixture(scope="session")
def new(old_and_new: list[str]) -> str:
    return old_and_new[1]
