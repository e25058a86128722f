"""From raw samples to the figures that have targets. Samples are lists of numbers, by name."""

from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Figure:
    name: str
    # None for a figure that is only there to compare with.
    target: float | None
    # The samples whose median it is, and those by which they are divided first.
    of: str
    over: str = ""
    at_least: bool = False
    # Whether it is the largest sample instead.
    worst: bool = False

    def value(self, samples):
        """None unless all that it needs was measured."""
        if not all(samples.get(name) for name in filter(None, (self.of, self.over))):
            return None
        return (max if self.worst else median)(self._each(samples))

    def spread(self, samples):
        return min(self._each(samples)), max(self._each(samples))

    def _each(self, samples):
        """Two sides are measured by turns, and compared round by round, since a machine's speed can drift."""
        of, over = samples[self.of], samples[self.over] if self.over else [1]
        if len(of) != len(over):
            return [one / other for one in of for other in over]
        return [one / other for one, other in zip(of, over, strict=True)]

    def verdict(self, value):
        if self.target is None:
            return ""
        holds = value >= self.target if self.at_least else value <= self.target
        return f"{'>=' if self.at_least else '<='} {self.target:g}{'' if holds else ', missed'}"


def _plain(*names, worst=False):
    """Samples that are figures as they are, with no target."""
    return [Figure(name, None, name, worst=worst) for name in names]


_OTHERS = (
    "released",
    "autopilot",
    "k0sctl",
    "k0sctl_no_drain",
    "floor",
    "floor_defaults",
)
_OPERATIONS = ("minor_upgrade", "rollback_all", "reboot_all")
_COMMANDS = ("status_cluster", "dry_run", "why", "history")

FIGURES = (
    Figure("k0sctl_vs_agent_pods", 2, "k0sctl_pods_s", "agent_pods_s", at_least=True),
    Figure("k0sctl_no_drain_vs_agent_pods", None, "k0sctl_no_drain_pods_s", "agent_pods_s"),
    Figure("autopilot_vs_agent_pods", 4, "autopilot_pods_s", "agent_pods_s", at_least=True),
    Figure("autopilot_vs_agent_defaults", 1.5, "autopilot_pods_s", "agent_defaults_pods_s", at_least=True),
    Figure("released_vs_agent_defaults", 2, "released_pods_s", "agent_defaults_pods_s", at_least=True),
    Figure("k0sctl_vs_floor_pods", None, "k0sctl_pods_s", "floor_pods_s"),
    Figure("autopilot_vs_floor_pods", None, "autopilot_pods_s", "floor_pods_s"),
    Figure("autopilot_vs_floor_defaults", None, "autopilot_pods_s", "floor_defaults_pods_s"),
    Figure("pods_moved_vs_k0sctl", 0.15, "pods_moved_agent", "pods_moved_k0sctl"),
    Figure("failed_requests", 0, "failed_requests", worst=True),
    *_plain(*(f"failed_requests_{tool}" for tool in _OTHERS), worst=True),
    *_plain(*(f"{tool}_pods_s" for tool in ("agent", "agent_defaults", *_OTHERS))),
    Figure("time_100_vs_12", 1.5, "defaults_s_100", "defaults_s_12"),
    *_plain(*(f"{run}_s{size}" for size in ("", "_1000") for run in _OPERATIONS)),
    *_plain(*(f"{command}_s_{size}" for command in _COMMANDS for size in (10, 1000))),
    Figure("rollout_vs_floor", 1.1, "rollout_s", "floor_s"),
    Figure("rollout_vs_lean_floor", None, "rollout_s", "lean_floor_s"),
    Figure("handoff_s", 0.3, "handoff_s"),
    Figure("autopilot_vs_agent", 3, "autopilot_s", "agent_s", at_least=True),
    Figure("k0sctl_vs_agent", 1.0, "k0sctl_s", "agent_s", at_least=True),
    Figure("agent_vs_released", 1.1, "agent_s", "released_no_probation_s"),
    Figure("k0sctl_vs_script", None, "k0sctl_s", "script_s"),
    Figure("autopilot_vs_script", None, "autopilot_s", "script_s"),
    Figure("rollback_vs_restart", 2.5, "rollback_s", "restart_s"),
    Figure("stage_vs_curl", 1.0, "stage_s", "curl_and_sync_s"),
    Figure("worker_rss_mib", 42, "worker_rss_mib"),
    Figure("worker_peak_pss_mib", 120, "worker_peak_pss_mib"),
    Figure("idle_cpu_percent", 0.1, "idle_cpu_percent"),
    Figure("idle_writes_per_min", 0.2, "idle_writes_per_min"),
    Figure("status_vs_python", 6, "status_s", "python_s"),
    Figure("hosts_per_s", 6, "hosts_per_s_1000", at_least=True),
    Figure("requests_per_host_growth", 1.1, "requests_per_host_1000", "requests_per_host_100"),
    Figure("cpu_per_host_growth", 1.5, "cpu_per_host_s_1000", "cpu_per_host_s_100"),
    Figure("cpu_per_host_growth_fixed_budget", 1.5, "cpu_per_host_s_1000_fixed", "cpu_per_host_s_100_fixed"),
    Figure("cpu_per_host_growth_queued", 1.5, "cpu_per_host_s_1000_queued", "cpu_per_host_s_100_queued"),
    Figure("cpu_per_host_growth_5000", 1.5, "cpu_per_host_s_5000", "cpu_per_host_s_1000"),
    Figure("coordinator_rss_mib", 100, "coordinator_rss_mib_1000"),
)


def values(samples):
    found = {figure.name: figure.value(samples) for figure in FIGURES}
    return {name: round(value, 3) for name, value in found.items() if value is not None}


def table(samples):
    rows = [("figure", "median", "spread", "target")]
    for figure in FIGURES:
        if (value := figure.value(samples)) is not None:
            rows.append((figure.name, f"{value:.3g}", _range(*figure.spread(samples)), figure.verdict(value)))
    rows += [("", "", "", ""), ("samples", "median", "spread", "count")]
    rows += [
        (name, f"{median(each):.3g}", _range(min(each), max(each)), str(len(each)))
        for name, each in samples.items()
    ]
    return "\n".join("{:<36}{:>9}  {:<22}{}".format(*row).rstrip() for row in rows)


def described(setups):
    """A line for each part, which says what its figures are of."""
    for part, setup in setups.items():
        facts = [f"{key} {value}" for key, value in setup.items() if key not in ("measured", "standard")]
        rounds = [f"{subject} x{each['rounds']}" for subject, each in setup["measured"].items()]
        caveat = "" if setup.get("standard", True) else " The targets are for another cluster."
        yield f"{part}: {', '.join(facts + rounds)}.{caveat}"


def _range(least, most):
    return f"{least:.3g} to {most:.3g}"
