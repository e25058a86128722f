"""One controller and six workers: a rollout, a rollback, and then what an idle agent costs."""

import functools
import itertools
import json
import time

from tests.bench import bare, footprint
from tests.bench.onlooker import Onlooker, poll, unit_time
from tests.bench.records import Measurement
from tests.e2e import kit
from tests.faults.outside import HOSTS, UPGRADES
from tests.lab.base import together
from tests.lab.cluster import Lab


def plan(options):
    setup = {"k0s": "real" if options.k0s else "stand-in", "from": options.old, "to": options.new}
    yield Measurement("agent", setup, functools.partial(_measure, options))


def _measure(options):
    with Lab.up(workers=6, version=options.old, k0s=options.k0s) as lab:
        kit.install_by_hand(lab, "c1", options.new)
        workers = Workers(lab, options.old, options.new)
        for _ in range(options.samples):
            yield "restart_s", workers.restart("w1")
            yield "rollback_s", workers.rollback("w1")
        # Looking at memory costs time, so this rollout is not timed. It also warms the caches.
        with footprint.Peaks(lab, lab.workers[:3]) as peaks:
            workers.by_agent()
        yield from peaks.samples()
        for _ in range(options.samples):
            workers.reset()
            yield "floor_s", workers.by_script(every_socket=True)
            workers.reset()
            yield "lean_floor_s", workers.by_script()
            workers.reset()
            yield "rollout_s", workers.by_agent()
            yield from (("handoff_s", seconds) for seconds in workers.handoffs())
        yield from footprint.idle(lab, workers.onlooker)
        yield from footprint.beyond_our_reach(lab, "w1")
        yield from footprint.status(lab, "w1")
        yield from footprint.staging(lab, "w1", options.new)


class Workers:
    def __init__(self, lab, old, new):
        self.lab, self.old, self.new = lab, old, new
        self.onlooker = Onlooker(lab)

    def restart(self, host):
        began = time.monotonic()
        kit.service(self.lab, host, "restart")
        return self.onlooker.healthy_at(host, self.old) - began

    def rollback(self, host):
        began = self._run([host], "exit", "Halted")
        log = self.lab.on(host, "journalctl", "-o", "json", f"UNIT={self.lab.service(host)}.service").stdout
        lines = (line for line in map(json.loads, log.splitlines()) if line.get("EXIT_STATUS") == "1")
        exits = (int(line["__MONOTONIC_TIMESTAMP"]) / 1e6 for line in lines)
        return self.onlooker.healthy_at(host, self.old) - next(each for each in exits if each > began)

    def by_agent(self):
        began = self._run(self.lab.workers, None, "Complete")
        return time.monotonic() - began

    def by_script(self, every_socket=False):
        for host in self.lab.workers:
            bare.stage(self.lab, host, self.lab.release(self.new)["url"])
        began = time.monotonic()
        bare.roll_workers(self.lab, self.onlooker, self.new, every_socket)
        return time.monotonic() - began

    def handoffs(self):
        """Of the rollout that has just ended."""
        stopped = {host: unit_time(self.lab, host, "ActiveExit") for host in self.lab.workers}
        order = sorted(stopped, key=stopped.get)
        return [
            stopped[later] - self.onlooker.healthy_at(earlier, self.new, status=earlier == order[0])
            for earlier, later in itertools.pairwise(order)
        ]

    def reset(self):
        """Every worker back on the old version, and its agent at rest."""
        self.onlooker.ask(UPGRADES, "DELETE")
        url = self.lab.release(self.old)["url"]

        def back(host):
            bare.stage(self.lab, host, url)
            bare.swap(self.lab, host)
            self.onlooker.healthy_at(host, self.old)

        together(functools.partial(back, host) for host in self.lab.workers)
        poll(lambda: self._all_say(self.lab.workers, version=self.old, healthy=True), "the agents to see it")

    def _all_say(self, hosts, **wanted):
        said = {each["metadata"]["name"]: each["status"] for each in self.onlooker.ask(HOSTS)["items"]}
        return all(wanted.items() <= said[host].items() for host in hosts)

    def _run(self, hosts, fault, ends):
        """Stage, then roll until the run ends. Gives the time at which it was let go."""
        ask = self.onlooker.ask
        # One at a time, as the script goes, so that each turn has a handoff.
        settings = {"probation": "0s", "paused": True, "workers": {"maxUnavailable": 1}}
        spec = kit.release_spec(self.lab, self.new, fault, on=hosts, **settings)

        def phase():
            return ask(f"{UPGRADES}/k0s").get("status", {}).get("phase")

        ask(UPGRADES, "DELETE")
        ask(UPGRADES, "POST", kit.manifest(spec))
        poll(lambda: phase() in ("Paused", "Halted"), "the hosts to be ready")
        if fault and phase() == "Halted":
            # The cluster remembers that this release failed in the last sample.
            ask(f"{UPGRADES}/k0s", "PATCH", {"spec": {"retry": "again"}})
        poll(lambda: phase() == "Paused", "the hosts to be ready", 60)
        began = time.monotonic()
        ask(f"{UPGRADES}/k0s", "PATCH", {"spec": {"paused": False}})
        poll(lambda: phase() in ("Complete", "Halted"), "the run to end")
        assert phase() == ends, ask(f"{UPGRADES}/k0s")["status"]
        return began
