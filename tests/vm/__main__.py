"""Runs the tests on the virtual machine, and sums their results up in build/vm.json."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.faults import results
from tests.lab.base import CHECKOUT
from tests.vm.cuts import STEPS

RESULTS = CHECKOUT / "build/vm.jsonl"
PARTS = [path.stem.removeprefix("test_") for path in sorted(Path(__file__).parent.glob("test_*.py"))]


def latest():
    return {part: results.latest(RESULTS, part) for part in PARTS}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.vm", description=__doc__)
    parser.add_argument(
        "-k", metavar="EXPRESSION", help="the tests to run, as for pytest (default: all, afresh)"
    )
    parser.add_argument("--resume", action="store_true", help="leave out the tests that have passed")
    options = parser.parse_args()
    if not options.k and not options.resume:
        RESULTS.unlink(missing_ok=True)
    left_out = [
        f"--deselect=tests/vm/test_{part}.py::{name}"
        for part, tests in latest().items()
        for name, result in tests.items()
        if options.resume and result["passed"]
    ]
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "tests/vm", "-k", options.k or "test_"]
    status = subprocess.call(
        [*command, *left_out], cwd=CHECKOUT, env={**os.environ, "VM_RESULTS": str(RESULTS)}
    )

    found = latest()
    failed = [name for tests in found.values() for name, result in tests.items() if not result["passed"]]
    made = [cut["step"] for result in found["cuts"].values() for cut in result.get("cuts", ())]
    not_made = [step for step in STEPS if step not in made]
    RESULTS.parent.mkdir(exist_ok=True)
    summary = {**found, "cutsNotMade": not_made, "failed": failed}
    RESULTS.with_suffix(".json").write_text(json.dumps(summary, indent=1) + "\n")
    for part, tests in found.items():
        print(f"{part}: {sum(result['passed'] for result in tests.values())} of {len(tests)} passed")
    # 5 means that no test was left to run.
    return int(bool(failed) or not (status == 0 or (status == 5 and left_out)))


if __name__ == "__main__":
    sys.exit(main())
