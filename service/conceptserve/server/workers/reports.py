"""A worker's report to its supervisor, and merging the workers' metrics."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.samples import Sample

from conceptserve.server.telemetry.recent import REPORTED_CONCEPTS

# How each gauge is merged. Other gauges take the maximum. Counters and histograms are summed.
_GAUGES: dict[str, Callable[[list[float]], float]] = {
    "conceptserve_admitted_requests": sum,
    "conceptserve_admitted_bytes": sum,
    "conceptserve_queue_depth": sum,
    "conceptserve_default_version": min,  # a new version shows once every worker has it
    "conceptserve_process_open_fds": sum,
    "conceptserve_process_max_fds": sum,
    "conceptserve_process_resident_memory_bytes": sum,
    "conceptserve_process_virtual_memory_bytes": sum,
    "conceptserve_process_start_time_seconds": min,
}


class Report(NamedTuple):
    ready: bool
    fault: str  # why the worker needs a restart, or ""
    counts: list[Metric]  # counters and histograms
    gauges: list[Metric] | None  # only when asked for, since drift is costly


def merge_metrics(families: Iterable[Metric]) -> list[Metric]:
    """One family for each name, with one sample for each set of labels."""
    kinds: dict[str, Metric] = {}
    values: defaultdict[tuple[str, str, tuple[tuple[str, str], ...]], list[float]]
    values = defaultdict(list)
    for family in families:
        kinds.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        for sample in family.samples:
            values[family.name, sample.name, tuple(sample.labels.items())].append(sample.value)
    # A histogram's buckets stay adjacent, since a worker reports all of a series' buckets or none.
    for (name, series, labels), found in values.items():
        combine: Callable[[list[float]], float] = min if series.endswith("_created") else sum
        if kinds[name].type == "gauge":
            combine = _GAUGES.get(name, max)
        kinds[name].add_sample(series, dict(labels), combine(found))
    if drift := kinds.get("conceptserve_concept_drift"):
        drift.samples = _most_moved(drift.samples)
    return list(kinds.values())


def _most_moved(samples: list[Sample]) -> list[Sample]:
    """Each worker names its own few concepts, and two may see one move in opposite directions."""
    by_model: defaultdict[str, dict[str, Sample]] = defaultdict(dict)
    for sample in sorted(samples, key=lambda one: -one.value):
        if len(kept := by_model[sample.labels["model"]]) < REPORTED_CONCEPTS:
            kept.setdefault(sample.labels["concept"], sample)
    return [sample for kept in by_model.values() for sample in kept.values()]
