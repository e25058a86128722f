"""Results are appended to a file as they come, so that parts can be run apart, and run again."""

import itertools
import json

from tests.faults.steps import INITS, KINDS, ROLES, steps_of


def append(path, part, name, result):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps({"part": part, "name": name, "result": result}) + "\n")


def latest(path, part):
    """By name, the last result of each test of one part."""
    lines = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {line["name"]: line["result"] for line in lines if line["part"] == part}


def summary(path):
    cuts, cluster, fuzz, sim = (latest(path, part) for part in ("sweep", "cluster", "fuzz", "sim"))
    lanes = itertools.product(ROLES, INITS, KINDS)
    due = [f"{role}-{init}-{kind}-{step}" for role, init, kind in lanes for step in steps_of(role)]
    failed = [name for name, cut in cuts.items() if not cut["recovered"]]
    failed += [name for name, result in (cluster | fuzz | sim).items() if not result["passed"]]
    return {
        "schedules": sim.get("sim", {}).get("schedules", 0),
        "scenarios": sim.get("scenarios", {}).get("scenarios", 0),
        "cuts": list(cuts.values()),
        "cutsNotMade": [name for name in due if name not in cuts],
        "cluster": cluster,
        "fuzz": fuzz.get("fuzz"),
        "simulation": sim.get("sim"),
        "productSimulation": sim.get("scenarios"),
        "failed": failed,
    }


def in_words(summary):
    cuts, tests, fuzz = summary["cuts"], summary["cluster"].values(), summary["fuzz"]
    return (
        f"Cuts: {sum(cut['recovered'] for cut in cuts)} of {len(cuts)} recovered, "
        f"and {len(summary['cutsNotMade'])} not made. "
        f"Cluster failures: {sum(test['passed'] for test in tests)} of {len(tests)} passed. "
        f"Fuzzing: {'not run' if not fuzz else 'passed' if fuzz['passed'] else 'failed'}. "
        f"Schedules: {summary['schedules']}. Scenarios: {summary['scenarios']}."
    )
