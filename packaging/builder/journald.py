"""systemd-python, which has no wheel and no conda-forge build, compiled for either architecture.

It uses the host's own libsystemd. Where there is none the import fails, and the agent does without.
"""

import re
import shutil
import tempfile
from pathlib import Path

from builder.notices import Part
from builder.tools import NATIVE, pip, run, toolchain

# RHEL 8's. The binding then calls nothing that came later.
_OLDEST_SYSTEMD = "239"
# As in its setup.py, which cannot cross-compile.
_MODULES = {"_daemon": ["util.c"], "_journal": [], "_reader": ["strv.c"], "id128": []}


def build(headers: Path, site: Path, arch: str) -> Part:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # pip runs setup.py to learn the version, and that asks pkg-config.
        no_pkg_config = {"PKG_CONFIG": "true", "LIBSYSTEMD_VERSION": _OLDEST_SYSTEMD}
        sdist = ("--no-deps", "--use-pep517", "--no-binary=systemd-python", "systemd-python")
        pip("download", "--dest", folder, *sdist, **no_pkg_config)
        (archive,) = folder.glob("*.tar.gz")
        version = archive.name.removesuffix(".tar.gz").rpartition("-")[2]
        run("tar", "-xf", archive, "--strip-components=1", cwd=folder)

        (site / "systemd").mkdir()
        for source in (folder / "systemd").glob("*.py"):
            shutil.copyfile(source, site / "systemd" / source.name)
        flags = (
            *("-shared", "-fPIC", "-O2", "-s", "-std=c99", "-fstack-protector-strong", f"-I{headers}"),
            *("-Werror=implicit-function-declaration", "-Werror=incompatible-pointer-types"),
            *(f"-DLIBSYSTEMD_VERSION={_OLDEST_SYSTEMD}", f'-DPACKAGE_VERSION="{version}"'),
        )
        library = _link_stub(folder, arch)
        for module, more in _MODULES.items():
            sources = (f"{module}.c", "pyutil.c", *more)
            output = site / f"systemd/{module}.so"
            run(toolchain(arch, "gcc"), *flags, *sources, library, "-o", output, cwd=folder / "systemd")
        return Part("systemd-python", version, "LGPL-2.1-or-later", (folder / "LICENSE.txt").read_text())


def _link_stub(folder: Path, arch: str) -> Path:
    """A library with libsystemd's name and symbols, to link against: Debian installs only the native one."""
    native = run(toolchain(NATIVE, "gcc"), "-print-file-name=libsystemd.so").strip()
    symbols = re.findall(r" T (sd_\w+)", run(toolchain(NATIVE, "nm"), "--dynamic", native))
    (folder / "stub.c").write_text("".join(f"void {symbol}(void) {{}}\n" for symbol in set(symbols)))
    soname = "-Wl,-soname,libsystemd.so.0"
    run(toolchain(arch, "gcc"), "-shared", "-fPIC", soname, "stub.c", "-o", "stub.so", cwd=folder)
    return folder / "stub.so"
