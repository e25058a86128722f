"""`sysinfo`, and the same probes as the pre-flight checks of a start."""

import json
import os
import shutil
from pathlib import Path

from . import dropins
from .common import Failure
from .flags import Flags
from .release import since

_GIB = 2**30


def _probe(path: str, name: str, prop: str, category: str = "pass", message: str = "") -> dict:
    return {
        "path": path.split("/"),
        "displayName": name,
        "prop": prop,
        "message": message,
        "category": category,
        "error": None,
    }


def _amount(path: str, name: str, have: int, recommended: float) -> dict:
    prop = f"{have / _GIB:.1f} GiB"
    if have >= recommended * _GIB:
        return _probe(path, name, prop)
    return _probe(path, name, prop, "warning", f"{recommended:.1f} GiB recommended")


def _drop_ins() -> list[dict]:
    group, paths = "containerd:configSnippets", dropins.files()
    prop = str(dropins.FOLDER) if paths else "no config snippets found"
    results = [_probe(group, f"Containerd config snippets in {dropins.FOLDER}", prop)]
    for path in paths:
        reason, name = dropins.rejection(path), f"Containerd config snippet: {path.name}"
        category = "rejected" if reason else "pass"
        results.append(_probe(f"{group}/file:{path.name}", name, str(path), category, reason))
    return results


def probes(data_dir: str, controller: bool, worker: bool) -> list[dict]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    data = Path(data_dir).absolute()
    free = shutil.disk_usage(next(path for path in (data, *data.parents) if path.exists())).free
    results = [
        _amount("memory", "Total memory", memory, 1 if controller else 0.5),
        _amount("disk", f"Disk space available for {data}", free, 0.5 * controller + 1.3 * worker),
        _probe("os", "Operating system", "Linux"),
        _probe("os/kernelRelease", "Linux kernel release", os.uname().release),
    ]
    if worker and since("1.36"):
        results += _drop_ins()
    # Unlike real k0s, this asks for no cgroup controllers: the lab's kubelet runs without them.
    if worker and os.path.exists("/sys/fs/cgroup/cgroup.controllers"):
        results.append(_probe("os/cgroups", "Control Groups", "version 2"))
    elif worker and os.path.isdir("/sys/fs/cgroup/memory"):
        results.append(_probe("os/cgroups", "Control Groups", "version 1"))
    elif worker:
        results.append(_probe("os/cgroups", "Control Groups", "unavailable", "rejected", "not mounted"))
    return results


def _rejected(results: list[dict]) -> list[str]:
    return [result["displayName"] for result in results if result["category"] == "rejected"]


def preflight(flags: Flags, controller: bool, worker: bool) -> None:
    rejected = _rejected(probes(flags["data-dir"], controller, worker))
    if rejected and not flags["ignore-pre-flight-checks"]:
        raise Failure(f"pre-flight checks failed, check out `k0s sysinfo`: {', '.join(rejected)}")


def show(flags: Flags) -> None:
    results = probes(flags["data-dir"], flags["controller"], flags["worker"])
    if flags["output"] == "json":
        print(json.dumps(results, indent=2))
    elif flags["output"] in ("text", None):
        for result in results:
            verdict = ": ".join(filter(None, (result["category"], result["message"])))
            indent = "  " * (len(result["path"]) - 1)
            print(f"{indent}{result['displayName']}: {result['prop']} ({verdict})")
    else:
        raise Failure(f'unknown output format: "{flags["output"]}"')
    if _rejected(results):
        raise Failure("sysinfo failed")
