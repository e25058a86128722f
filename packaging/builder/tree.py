"""The bundle: the runtime, the agent and its launchers in one folder that runs from anywhere."""

import shutil
import tomllib
import zipfile
from pathlib import Path

from builder.runtime import PYTHON, SITE, native_python, precompile, runtime
from builder.tools import CHECKOUT, NATIVE, PACKAGING, run, tools_python, write

# Under share/, where each shell looks.
COMPLETIONS = {
    "bash": "bash-completion/completions/{}",
    "zsh": "zsh/site-functions/_{}",
    "fish": "fish/vendor_completions.d/{}.fish",
}

_PYTHON = f"""\
#!/bin/sh
# Isolated from PYTHON* variables and the user's site folder, and writing no bytecode.
exec "${{0%/*/*}}/{PYTHON}" -IB "$@"
"""
# Both a shell script and a Python one, since a #! line cannot hold a relative path.
_COMMAND = """\
#!/bin/sh
''':'
self=$(readlink -f "$0")
exec "${{self%/*}}/python" "$self" "$@"
'''
import sys

from {module} import {function}

sys.exit({function}())
"""


def commands() -> dict[str, str]:
    """Each command's `module:function`."""
    scripts: dict[str, str] = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["scripts"]
    return scripts


def wheel(work: Path) -> Path:
    run(tools_python(), "-m", "hatchling", "build", "-t", "wheel", "-d", work, cwd=CHECKOUT)
    return next(work.glob("*.whl"))


def bundle(work: Path, wheel: Path, arch: str) -> Path:
    root = work / "k0s-agent"
    run("cp", "-al", runtime(arch), root)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(root / SITE)
    shutil.copyfile(PACKAGING / "bundle/sitecustomize.py", root / SITE / "sitecustomize.py")
    precompile(root, f"{SITE}/agent")
    precompile(root, f"{SITE}/sitecustomize.py")
    shutil.copyfile(CHECKOUT / "LICENSE", root / "LICENSE")
    write(root / "share/upgrade.schema.json", (PACKAGING / "schema/upgrade.json").read_text())

    write(root / "bin/python", _PYTHON, 0o755)
    for name, entry in commands().items():
        module, function = entry.split(":")
        write(root / "bin" / name, _COMMAND.format(module=module, function=function), 0o755)
        for shell, place in COMPLETIONS.items():
            write(root / "share" / place.format(name), _output(root, name, "completion", shell))
    run("chmod", "-R", "u+w,go-w,a+rX", root)
    if arch == NATIVE:
        run(root / "bin/python", Path(__file__).with_name("selftest.py"))
    return root


def _output(root: Path, command: str, *words: str) -> str:
    """Of the bundle's agent, on the native runtime: the bundle's own may be of another architecture."""
    path = f"{runtime(NATIVE) / SITE}:{root / SITE}"
    return run(native_python(), "-BSP", root / "bin" / command, *words, PYTHONPATH=path)
