"""The list of what a package bundles, with the text of each licence."""

import re
from collections.abc import Iterable
from importlib.metadata import Distribution
from pathlib import Path
from typing import NamedTuple

from builder.tools import GLIBC, BuildError

_LICENCE_FILE = re.compile(r"LICEN[CS]E|COPYING|NOTICE", re.IGNORECASE)


class Part(NamedTuple):
    name: str
    version: str
    licence: str
    text: str


def of_conda_package(folder: Path, name: str, version: str, licence: str, texts: str) -> Part:
    text = _joined((folder / texts).rglob("*"))
    if name == "libsqlite":
        # It is in the public domain, and says so only at the top of its sources.
        text = (folder / "prefix/include/sqlite3.h").read_text().partition("*****")[0]
    return Part(name, version, licence, text)


def of_wheel(dist_info: Path) -> Part:
    metadata = Distribution.at(dist_info).metadata
    classifiers = [each for each in metadata.get_all("Classifier", []) if each.startswith("License ::")]
    # Some put the whole text in the License field.
    short = [each for each in metadata.get_all("License", []) if "\n" not in each]
    names = (
        metadata.get_all("License-Expression") or short or [each.split(" :: ")[-1] for each in classifiers]
    )
    files = (path for path in dist_info.rglob("*") if _LICENCE_FILE.search(str(path.relative_to(dist_info))))
    return Part(metadata["Name"], metadata["Version"], " OR ".join(names), _joined(files))


def render(parts: Iterable[Part], arch: str) -> str:
    ordered = sorted(parts, key=lambda part: part.name.lower())
    if unknown := [part.name for part in ordered if not (part.licence and part.text.strip())]:
        raise BuildError(f"no licence was found for {', '.join(unknown)}")
    lines = [
        f"k0s-agent for linux/{arch} is under Apache-2.0 (see LICENSE), and bundles:",
        "",
        *(f"  {part.name:<20}{part.version:<20}{part.licence}" for part in ordered),
        "",
        f"It uses the host's glibc ({GLIBC} or later), libgcc_s and libstdc++, and its libsystemd if there is one.",
        "cryptography holds its own OpenSSL and Rust crates, which its dist-info/sboms folder lists.",
    ]
    for part in ordered:
        lines += ["", "=" * 78, f"{part.name} {part.version}", "=" * 78, "", part.text.strip("\n")]
    return "\n".join(lines) + "\n"


def _joined(paths: Iterable[Path]) -> str:
    return "\n\n".join(path.read_text(errors="replace") for path in sorted(paths) if path.is_file())
