"""What the idle daemon keeps in memory."""

import subprocess
import sys


def test_a_workers_daemon_loads_nothing_that_only_its_children_need(tmp_path):
    script = """
import sys
import agent.cli.service, agent.runtime.daemon
agent.runtime.daemon.run = lambda config: 0
assert agent.cli.service.main(["run", "--config", sys.argv[1]]) == 0
import httpcore
from agent.runtime.documents import load_documents
assert load_documents("a: 1", "f") == [{"a": 1}]
print(*{name.partition(".")[0] for name, module in sys.modules.items() if module})
"""
    (config := tmp_path / "config.yaml").write_text("{}")
    command = [sys.executable, "-c", script, config]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    heavy = {"rich", "click", "grpc", "cryptography", "pyroute2", "ctypes", "tomllib", "anyio"}
    assert "httpx" in loaded.split() and not heavy.intersection(loaded.split())


def test_a_workers_daemon_loads_no_code_that_coordinates_or_downloads():
    script = "import sys, agent.cli.service, agent.runtime.daemon; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout

    assert "agent.host.loop" in loaded.split()
    unneeded = {"agent.rollout", "agent.coordinator", "agent.api.upgrade", "agent.host.downloads.remote"}
    assert not unneeded.intersection(loaded.split())


def test_a_coordinator_leaves_apprise_to_its_children():
    script = "import sys, agent.runtime.daemon, agent.coordinator.loop; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout

    assert "agent.coordinator.notifier" in loaded.split()
    assert not {"apprise", "requests"}.intersection(loaded.split())


def test_the_commands_leave_out_optional_modules_that_other_code_can_still_import():
    script = """
import sys, agent.cli.main, agent.cli.service, agent.runtime.daemon
print(sorted({"typing_extensions", "bz2", "lzma"} & sys.modules.keys()))
import bz2, lzma, typing_extensions
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
