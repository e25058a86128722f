"""What the bundle adds to its Python, tried on this one with the same calls taken away."""

import subprocess
import sys

SCRIPT = """
import os, runpy, signal, subprocess, sys
for module, name in ((os, "memfd_create"), (os, "pidfd_open"), (signal, "pidfd_send_signal")):
    vars(module).pop(name, None)
runpy.run_path(sys.argv[1])

file = os.memfd_create("key")
print(os.readlink(f"/proc/self/fd/{file}"), os.get_inheritable(file))
child = subprocess.Popen(["sleep", "60"])
handle = os.pidfd_open(child.pid)
signal.pidfd_send_signal(handle, signal.SIGKILL)
print(child.wait())
try:
    signal.pidfd_send_signal(handle, signal.SIGKILL)
except ProcessLookupError:
    print("gone")
"""


def test_the_calls_that_the_bundled_python_lacks_work_as_pythons_own(pytestconfig):
    path = pytestconfig.rootpath / "packaging/bundle/sitecustomize.py"

    done = subprocess.run([sys.executable, "-c", SCRIPT, path], capture_output=True, text=True)

    assert (done.stdout.splitlines(), done.stderr) == (["/memfd:key (deleted) False", "-9", "gone"], "")
