"""A relocatable CPython with the agent's dependencies, trimmed and precompiled. It is kept between builds."""

import json
import re
import shutil
import tomllib
from pathlib import Path

from builder import journald, notices
from builder.tools import (
    ARCHITECTURES,
    CHECKOUT,
    GLIBC,
    NATIVE,
    PINS,
    PREFIX,
    BuildError,
    cached,
    pip,
    run,
    toolchain,
    tools_python,
    write,
)

MINOR = "3.13"
PYTHON = f"bin/python{MINOR}"
STDLIB = f"lib/python{MINOR}"
SITE = f"{STDLIB}/site-packages"
NOTICES = "LICENSES.txt"

# Modules that need any other library are left out: readline, which is under the GPL, tkinter, lzma...
_CONDA = (
    f"python =={MINOR}.15 *_cp{MINOR.replace('.', '')}",
    "libffi ==3.7.0",
    "libmpdec ==4.0.0",
    # The agent opens no database, but pyroute2 cannot be imported without it.
    "libsqlite ==3.52.0",
    "libzlib ==1.3.2",
    "openssl ==3.6.5",
)
_ON_EVERY_HOST = re.compile(r"(lib(c|m|dl|rt|util|pthread|gcc_s)\.so|ld-linux).*")
_UNUSED = (
    *("__pycache__", "site-packages", "config-3*", "test", "_test*", "_xx*", "xx*", "_ctypes_test*"),
    *("curses", "dbm", "ensurepip", "idlelib", "pydoc_data", "tkinter", "turtle*", "venv"),
)
# Only the child that sends a notification loads these. It can spare the seconds that compiling them takes, and
# their bytecode would add 3 MB to each package.
_FOR_NOTIFICATIONS = "apprise|charset_normalizer|markdown|oauthlib|requests|requests_oauthlib|urllib3|yaml"
# cffi and pycparser are needed only to build cryptography.
_NOT_PRECOMPILED = f"/site-packages/({_FOR_NOTIFICATIONS}|cffi|pycparser)/"


def runtime(arch: str) -> Path:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["daemon"]]

    def fill(root: Path) -> None:
        conda = _conda(arch)
        _copy_python(conda / "prefix", root, arch)
        _install_wheels(wanted, root / SITE, arch)
        parts = [
            notices.of_conda_package(conda, **record)
            for record in json.loads((conda / "records.json").read_text())
        ]
        parts += map(notices.of_wheel, (root / SITE).glob("*.dist-info"))
        parts.append(journald.build(conda / f"prefix/include/python{MINOR}", root / SITE, arch))
        write(root / NOTICES, notices.render(parts, arch))
        precompile(root, STDLIB)

    sources = (Path(__file__), Path(journald.__file__), Path(notices.__file__))
    return cached(f"runtime-{arch}", (*sources, *PINS, GLIBC, str(PREFIX), *wanted), fill)


def native_python() -> Path:
    """The bundled version, in a build that runs on this machine."""
    return _conda(NATIVE) / "prefix" / PYTHON


def precompile(root: Path, folder: str) -> None:
    # Unchecked, because copying the bundle changes the sources' times.
    options = ("-q", "--invalidation-mode=unchecked-hash", "-s", root, "-p", PREFIX)
    run(native_python(), "-I", "-m", "compileall", "-x", _NOT_PRECOMPILED, *options, root / folder)


def _conda(arch: str) -> Path:
    script = Path(__file__).with_name("conda.py")

    def fill(folder: Path) -> None:
        records = run(tools_python(), script, folder, ARCHITECTURES[arch].conda, PREFIX, *_CONDA)
        write(folder / "records.json", records)

    return cached(f"conda-{arch}", (script, str(PREFIX), *_CONDA), fill)


def _copy_python(prefix: Path, root: Path, arch: str) -> None:
    shutil.copytree(prefix / STDLIB, root / STDLIB, ignore=shutil.ignore_patterns(*_UNUSED))
    (root / "bin").mkdir()
    shutil.copy(prefix / PYTHON, root / PYTHON)
    if _libraries(root / PYTHON, arch):
        raise BuildError(f"this build of Python needs {', '.join(_libraries(root / PYTHON, arch))}")
    for module in (root / STDLIB / "lib-dynload").glob("*.so"):
        libraries = [prefix / "lib" / name for name in _libraries(module, arch)]
        if all(library.exists() for library in libraries):
            for library in libraries:
                shutil.copy(library, root / "lib")
        else:
            module.unlink()
    # Not the wheels' libraries, whose headers were patched in ways that strip can break.
    run(toolchain(arch, "strip"), "--strip-unneeded", root / PYTHON, *root.glob("lib/**/*.so*"))


def _libraries(program: Path, arch: str) -> list[str]:
    dynamic = run(toolchain(arch, "readelf"), "--dynamic", program)
    return [name for name in re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic) if not _ON_EVERY_HOST.match(name)]


def _install_wheels(wanted: list[str], site: Path, arch: str) -> None:
    tags = (f"manylinux_2_{minor}" for minor in range(int(GLIBC.split(".")[1]), 16, -1))
    platforms = (f"--platform={tag}_{ARCHITECTURES[arch].machine}" for tag in (*tags, "manylinux2014"))
    target = ("--only-binary=:all:", f"--python-version={MINOR}", *platforms)
    pip("install", "--no-compile", "--target", site, *target, *wanted)
    shutil.rmtree(site / "bin", ignore_errors=True)
    shutil.rmtree(site / "Cryptodome/SelfTest")
    # rich needs these only to show source code and Markdown.
    for unused in ("pygments*", "markdown_it*", "mdurl*"):
        for folder in site.glob(unused):
            shutil.rmtree(folder)
    # Notifications are in English and carry no icon. The two compiled modules only speed up Python ones.
    for unused in ("apprise/i18n", "apprise/assets/themes"):
        shutil.rmtree(site / unused)
    for module in (*site.glob("yaml/*.so"), *site.glob("charset_normalizer/*.so")):
        module.unlink()
    # These link to nothing that a wheel bundles, so their headers were not patched.
    run(toolchain(arch, "strip"), "--strip-debug", *site.glob("Cryptodome/**/*.so"))
    run(toolchain(arch, "strip"), "--strip-unneeded", *site.glob("cryptography/**/*.so"))
