"""Identifies a downloaded file from its first bytes, without running it."""

import re
from pathlib import Path

from agent.api.errors import BadInput
from agent.api.masking import mask
from agent.runtime.files import as_text

# Maps ELF's e_machine values to the architecture names that Go and k0s use.
_MACHINES = {3: "386", 21: "ppc64le", 22: "s390x", 40: "arm", 62: "amd64", 183: "arm64", 243: "riscv64"}


def is_html(head: bytes) -> bool:
    """Whether the data is a web page, which a login portal or a file browser may send with status 200."""
    return bool(re.match(r"(?ais)\s*(?=<).*?<(!doctype html|html|head|body)\b", as_text(head[:1024])))


def check_architecture(path: Path, url: str, arch: str) -> None:
    with open(path, "rb") as file:
        head = file.read(1024)
    if len(head) < 20 or not head.startswith(b"\x7fELF"):
        kind = "an HTML page, not" if is_html(head) else "not"
        raise BadInput(
            f"{mask(url)} is {kind} a Linux (ELF) executable", "Give the URL of the k0s binary itself."
        )
    machine = int.from_bytes(head[18:20], "big" if head[5] == 2 else "little")
    found = _MACHINES.get(machine, f"ELF machine {machine}")
    if found != arch:
        raise BadInput(
            f"{mask(url)} is built for {found}, but this host's architecture is {arch}",
            f"Give the URL of the {arch} binary.",
        )
