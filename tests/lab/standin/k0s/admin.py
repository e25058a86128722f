"""`k0s kubectl` and `k0s kubeconfig admin`."""

import os
import re
import subprocess

from . import config
from .flags import Flags
from .layout import Layout
from .supervisor import tool


def kubectl(args: list[str]) -> int:
    own = [word for word in args if word.startswith("--data-dir=")]
    flags = Flags(own, {})
    layout = Layout(flags)
    if layout.runtime_config.exists() and config.runtime(layout)["nodeConfig"]:
        layout, _ = config.running(flags)
    env = {"KUBECONFIG": str(layout.admin_conf)} | dict(os.environ)
    # A child and not an exec: the lab picks kubectl's version by its parent.
    return subprocess.run([tool("kubectl"), *(word for word in args if word not in own)], env=env).returncode


def kubeconfig(flags: Flags) -> None:
    layout, spec = config.running(flags)
    print(re.sub(r"server: \S+", f"server: {config.api_url(spec)}", layout.admin_conf.read_text()), end="")
