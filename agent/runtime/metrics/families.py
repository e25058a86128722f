"""Builds metric families, and the label values that the metrics of a host and of the cluster share."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from agent.api.waits import Code, Wait
from agent.k0s.version import Version

# Maps a label value, or a tuple of them if the metric has several labels, to the sample's value.
Samples = Mapping[Any, float]


def _metric(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    text: str,
    value: Samples | float,
    *labels: str,
) -> Metric:
    """Build a metric family. `value` is a plain number if the metric has no labels."""
    family = kind(f"k0s_agent_{name}", text, labels=labels)
    for key, each in value.items() if isinstance(value, Mapping) else [((), value)]:
        family.add_metric(key if isinstance(key, tuple) else [key], each)
    return family


gauge = partial(_metric, GaugeMetricFamily)
counter = partial(_metric, CounterMetricFamily)


def version_sample(text: str | None) -> Samples:
    """Return the sample of an info metric for this k0s version, or no sample if the text is not a version."""
    return {str(version): 1} if text and (version := Version.of(text)) else {}


def wait_code(wait: Wait) -> str:
    """Return the wait's code as a label value. An unknown code becomes "Other", which bounds the number of series."""
    return wait.code if wait.code in list(Code) else "Other"
