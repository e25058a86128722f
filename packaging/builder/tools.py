"""What every step of the build shares: its places, its cache, and the programs that it runs."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

PACKAGING = Path(__file__).resolve().parents[1]
CHECKOUT = PACKAGING.parent
WORK = CHECKOUT / "build/packages"
PINS = (CHECKOUT / "requirements-dev.txt", PACKAGING / "requirements.txt")
# Where the deb and the rpm put the bundle.
PREFIX = Path("/usr/lib/k0s-agent")
# The oldest that the bundled wheels may ask for: RHEL 8, Debian 10, Ubuntu 20.04.
GLIBC = "2.28"


class Architecture(NamedTuple):
    machine: str
    conda: str


ARCHITECTURES = {
    "amd64": Architecture("x86_64", "linux-64"),
    "arm64": Architecture("aarch64", "linux-aarch64"),
}
NATIVE = "arm64" if platform.machine() == "aarch64" else "amd64"


class BuildError(Exception):
    """The message says what failed."""


def say(message: str) -> None:
    print(f"packages: {message}", file=sys.stderr, flush=True)


def run(*command: object, cwd: Path | None = None, **env: str) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    if done.returncode:
        output = (done.stdout + done.stderr)[-4000:]
        raise BuildError(f"`{shlex.join(words)[:300]}` exited with {done.returncode}:\n{output}")
    return done.stdout


def toolchain(arch: str, program: str) -> str:
    return f"{ARCHITECTURES[arch].machine}-linux-gnu-{program}"


def prepare_machine(arch: str) -> None:
    needs = {"rpmbuild": ["rpm"], "/usr/include/systemd/sd-daemon.h": ["libsystemd-dev"]}
    for each in {arch, NATIVE}:
        cross = [f"gcc-{ARCHITECTURES[each].machine.replace('_', '-')}-linux-gnu", f"libc6-dev-{each}-cross"]
        needs[toolchain(each, "gcc")] = ["gcc", "libc6-dev"] if each == NATIVE else cross
    provide(needs)


def provide(needs: dict[str, list[str]]) -> None:
    """Install the Debian packages of each program or file that this machine lacks."""
    # The modes of the files that are made become those of the files that are installed or served.
    os.umask(0o022)
    missing = [
        package
        for need, packages in needs.items()
        if not (shutil.which(need) or os.path.exists(need))
        for package in packages
    ]
    if not missing:
        return
    if os.geteuid() or not shutil.which("apt-get"):
        raise BuildError(f"install Debian's {' '.join(missing)}, or run this as root on Debian")
    say(f"installing {', '.join(missing)}")
    run("apt-get", "update")
    run("apt-get", "install", "-y", "--no-install-recommends", *missing, DEBIAN_FRONTEND="noninteractive")


def cached(name: str, inputs: tuple[Path | str, ...], fill: Callable[[Path], object]) -> Path:
    """A folder that is filled again only when an input has changed, or the last try did not end."""
    parts = (each.read_bytes() if isinstance(each, Path) else each.encode() for each in inputs)
    key = hashlib.sha256(b"\0".join(parts)).hexdigest()
    folder, stamp = WORK / "cache" / name, WORK / "cache" / f"{name}.key"
    if not (stamp.exists() and stamp.read_text() == key):
        say(f"preparing {name}")
        stamp.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        fill(folder)
        stamp.write_text(key)
    return folder


def tools_python() -> Path:
    """The interpreter of the build's own venv, which has pip, py-rattler and hatchling."""

    def fill(folder: Path) -> None:
        run(sys.executable, "-m", "venv", folder)
        pins = (f"--constraint={each}" for each in PINS)
        run(folder / "bin/python", "-m", "pip", "install", *pins, "py-rattler", "hatchling")

    return cached("tools", (*PINS, sys.version, str(WORK)), fill) / "bin/python"


def pip(*words: object, **env: str) -> None:
    pins = (f"--constraint={each}" for each in PINS)
    run(tools_python(), "-m", "pip", *words, *pins, cwd=WORK, **env)


def write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def write_checksums(dist: Path) -> None:
    """Sum every file of the agent in the folder, since the architectures are built one after the other."""
    files = sorted(dist.glob("k0s[-_]agent*"))
    lines = (f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in files)
    (dist / "SHA256SUMS").write_text("".join(lines))
