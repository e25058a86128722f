"""A whole upgrade of three controllers and six workers with no pods, by each tool in a new lab on real k0s."""

import functools
import json

from tests.bench import tools
from tests.bench.records import Measurement
from tests.lab.base import say


def plan(options):
    if not options.k0s:
        say("with no K0S, Autopilot and k0sctl are left out")
        return
    setup = {"k0s": "real", "from": options.old, "to": options.new}
    for number in range(1, options.samples + 1):
        for tool in tools.chosen(options, "released_no_probation", "agent", "k0sctl", "autopilot", "script"):
            yield Measurement(tool, setup, functools.partial(_upgrade, tool, options), number)


def _upgrade(tool, options):
    with tools.new_lab(tool, options, 3, 6, options.old, no_agent=["all"]) as lab:
        tools.until_autopilot_is_up(lab)
        tools.install(lab, tool)
        yield f"{tool}_s", tools.timed(lab, tool, options.new, options)
        yield f"workers_down_at_once_{tool}", _most_down(lab)


def _most_down(lab):
    """A worker is down from the last line of its old k0s until its new kubelet has reached the API."""
    spans = []
    for host in lab.workers:
        log = lab.on(host, "journalctl", "-ojson", f"_SYSTEMD_UNIT={lab.service(host)}.service").stdout
        lines = [(int(each["__MONOTONIC_TIMESTAMP"]), each) for each in map(json.loads, log.splitlines())]
        run = lines[-1][1]["_SYSTEMD_INVOCATION_ID"]
        stopped = max(at for at, each in lines if each["_SYSTEMD_INVOCATION_ID"] != run)
        spans.append((stopped, max(at for at, each in lines if "registered node" in str(each["MESSAGE"]))))
    return max(sum(stopped <= moment < back for stopped, back in spans) for moment, _ in spans)
