"""The two decisions can be imported without any library that reaches the network or starts a process."""

import subprocess
import sys

import pytest

SCRIPT = """
import importlib, pkgutil, sys
package = importlib.import_module(sys.argv[1])
for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
    importlib.import_module(module.name)
print(*sys.modules)
"""


@pytest.mark.parametrize(
    ("package", "part"),
    [("agent.host.decide", "agent.host.decide.states"), ("agent.rollout", "agent.rollout.decide")],
)
def test_a_decision_loads_no_io(package, part):
    loaded = subprocess.check_output([sys.executable, "-c", SCRIPT, package], text=True).split()

    assert part in loaded
    assert not {"httpx", "psutil", "subprocess", "socket", "ssl", "agent.runtime.files"} & set(loaded)
