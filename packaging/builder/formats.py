"""Packs the bundle as a deb, an rpm and a tarball. All use gzip, which is quick and which every host reads."""

import re
from pathlib import Path

from builder.runtime import NOTICES
from builder.tools import ARCHITECTURES, CHECKOUT, GLIBC, PACKAGING, PREFIX, run, write
from builder.tree import COMPLETIONS, commands

_SUMMARY = "Host daemon that upgrades k0s, and rolls a failed host back"
_DESCRIPTION = "It carries its own Python. Installing, upgrading or removing it never restarts k0s."

_CONTROL = """\
Package: k0s-agent
Version: {version}
Architecture: {arch}
Maintainer: The k0s-agent authors
Installed-Size: {size}
Depends: libc6 (>= {glibc}), libgcc-s1 | libgcc1, libstdc++6
Recommends: ca-certificates
Section: admin
Priority: optional
Description: {summary}
 {description}
"""
# On abort-remove, which follows a refused removal, the agent was never stopped.
_DEB_SCRIPTS = {
    "preinst": 'if [ "$1" = upgrade ]; then before_upgrade; fi',
    "postinst": 'case "$1" in configure | abort-upgrade) after_install ;; esac',
    "prerm": 'if [ "$1" = remove ]; then before_removal; fi',
    "postrm": 'case "$1" in remove) after_removal ;; purge) purge ;; esac',
}

_SPEC = """\
%global __os_install_post %{{nil}}
%global debug_package %{{nil}}
%global _build_id_links none
%global _binary_payload w6.gzdio

Name: k0s-agent
Version: {version}
Release: 1
Summary: {summary}
License: Apache-2.0, and those in {prefix}/{notices}
AutoReqProv: no
Requires: glibc >= {glibc}, libgcc_s.so.1()(64bit), libstdc++.so.6()(64bit)
Recommends: ca-certificates

%description
{description}

%install
cp -al "{root}/." "%{{buildroot}}"

%files
%defattr(-,root,root,-)
{files}
"""
# $1 counts the versions that will be installed. The old version's files are gone only by posttrans.
_RPM_SCRIPTS = {
    "pre": 'if [ "$1" -gt 1 ]; then before_upgrade; fi',
    "posttrans": "after_install",
    "preun": 'if [ "$1" = 0 ]; then before_removal; fi',
    "postun": 'if [ "$1" = 0 ]; then after_removal; fi',
}


def deb(bundle: Path, version: str, arch: str, dist: Path) -> Path:
    root = _system_tree(bundle, "deb")
    # Debian's zsh looks here.
    (root / "usr/share/zsh/site-functions").rename(root / "usr/share/zsh/vendor-completions")
    write(root / "usr/share/doc/k0s-agent/copyright", (bundle / NOTICES).read_text())
    size = run("du", "-sk", "--apparent-size", root).split()[0]
    files = sorted(
        path.relative_to(root) for path in root.rglob("*") if path.is_file() and not path.is_symlink()
    )
    write(root / "DEBIAN/md5sums", run("md5sum", *files, cwd=root))
    write(root / "DEBIAN/control", _CONTROL.format(**_fields(version), arch=arch, size=size))
    for name, call in _DEB_SCRIPTS.items():
        write(root / "DEBIAN" / name, f"#!/bin/sh\n{_script(call)}", 0o755)
    package = dist / f"k0s-agent_{version}_{arch}.deb"
    run("dpkg-deb", "--root-owner-group", "-Zgzip", "-z6", "--build", root, package)
    return package


def rpm(bundle: Path, version: str, arch: str, dist: Path) -> Path:
    root = _system_tree(bundle, "rpm")
    installed = (Path("/") / path.relative_to(root) for path in root.rglob("*") if not path.is_dir())
    files = [PREFIX, *sorted(path for path in installed if not path.is_relative_to(PREFIX))]
    spec = _SPEC.format(**_fields(version), root=root, files="\n".join(map(str, files)))
    spec += "".join(f"\n%{name}\n{_script(call).replace('%', '%%')}" for name, call in _RPM_SCRIPTS.items())
    top = bundle.parent / "rpmbuild"
    write(top / "k0s-agent.spec", spec)
    machine = ARCHITECTURES[arch].machine
    package = dist / f"k0s-agent-{version}-1.{machine}.rpm"
    macros = {"_topdir": top, "_rpmdir": dist, "_build_name_fmt": package.name, "_buildhost": "localhost"}
    defines = (f"--define={name} {value}" for name, value in macros.items())
    run("rpmbuild", "-bb", f"--target={machine}-linux", *defines, top / "k0s-agent.spec")
    return package


def tarball(bundle: Path, version: str, arch: str, dist: Path) -> Path:
    # With the version in its name, so that it is never unpacked over the files of another.
    root = bundle.parent / f"tarball/k0s-agent-{version}"
    root.parent.mkdir()
    run("cp", "-al", bundle, root)
    for name in ("install.sh", "uninstall.sh"):
        write(root / name, (PACKAGING / "bundle" / name).read_text(), 0o755)
    package = dist / f"k0s-agent-{version}-linux-{arch}.tar.gz"
    run("tar", "-czf", package, "--sort=name", "--owner=root:0", "--group=root:0", root.name, cwd=root.parent)
    return package


def _system_tree(bundle: Path, name: str) -> Path:
    root = bundle.parent / name
    write(
        root / "usr/lib/systemd/system/k0s-agent.service",
        (CHECKOUT / "systemd/k0s-agent.service").read_text(),
    )
    run("cp", "-al", bundle, root / PREFIX.relative_to("/"))
    (root / "usr/bin").mkdir()
    for command in commands():
        (root / "usr/bin" / command).symlink_to(Path("..") / PREFIX.relative_to("/usr") / "bin" / command)
        for place in COMPLETIONS.values():
            completion = Path("share", place.format(command))
            write(root / "usr" / completion, (bundle / completion).read_text())
    return root


def _script(call: str) -> str:
    return f"set -e\n{(PACKAGING / 'scripts/service.sh').read_text()}\n{call}\n"


def _fields(version: str) -> dict[str, object]:
    return {
        # To dpkg and rpm, 1.0rc1 comes after 1.0, and 1.0~rc1 before it.
        "version": re.sub(r"\.?(a|b|rc|dev)(?=[0-9])", r"~\1", version),
        "summary": _SUMMARY,
        "description": _DESCRIPTION,
        "glibc": GLIBC,
        "prefix": PREFIX,
        "notices": NOTICES,
    }
