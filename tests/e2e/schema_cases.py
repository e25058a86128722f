"""Holds a real API server, with the CRDs installed, to the same table as `agentctl validate`."""

import json

from tests import pacing_samples, samples

# A lost connection fails too, and must not pass for a refusal.
REFUSALS = ("is invalid", "unknown field")


def _freeze(start, until):
    return samples.upgrade(**{"from": start, "until": until}) | {"kind": "Freeze"}


_TIMES = pacing_samples.ONE_O_CLOCK
GOOD = samples.GOOD + pacing_samples.GOOD
BAD = samples.BAD + [(name, manifest) for name, manifest, _ in pacing_samples.CAUGHT]
GOOD += [(f"freeze-from-{time}", _freeze(time, "2027-01-10T01:00:01Z")) for time in _TIMES]
GOOD += [(f"freeze-until-{time}", _freeze("2027-01-10T00:59:59Z", time)) for time in _TIMES]
BAD += [(f"empty-freeze-{time}", _freeze(time, "2027-01-10T01:00:00Z")) for time in _TIMES]
BAD += [
    (f"freeze-until-{time}", _freeze(_TIMES[0], time)) for time in ("2027-02-30 00:00Z", "2027-02-01 00:00")
]


def check_schema(kubectl):
    def apply(manifest):
        # Under a name of its own, so that it is not merged with an Upgrade that the cluster has.
        if manifest["metadata"]["name"] == "k0s":
            manifest = manifest | {"metadata": {"name": "schema-case"}}
        return kubectl("apply", "--dry-run=server", "-f", "-", input=json.dumps(manifest), check=False)

    wrong = []
    for name, manifest in GOOD:
        if (result := apply(manifest)).returncode:
            wrong.append(f"{name} was refused: {result.stderr}")
    for name, manifest in BAD:
        if name not in samples.BEYOND_SCHEMA:
            result = apply(manifest)
            if not (result.returncode and any(words in result.stderr for words in REFUSALS)):
                wrong.append(f"{name} was not refused: {result.stdout}{result.stderr}")
    assert not wrong, "\n".join(wrong)
