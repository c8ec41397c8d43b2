"""Prometheus counters and histograms. Every label comes from a bundle, never from a client."""

import collections
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache, partial
from operator import mul
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector

from conceptserve.batch_result import BatchResult
from conceptserve.columns import Repeated, Struct, as_dicts, to_list
from conceptserve.errors import SumMismatchError

# The label for any model name that isn't served. No real name can start with an underscore.
UNKNOWN_MODEL = "_unknown"

# The buckets start at 25 µs, since a table model answers far faster than the default first bucket,
# 5 ms.
_SECONDS = (*(step * 10.0**power for power in range(-5, 1) for step in (2.5, 5, 10)), 30)
_BUCKETS = tuple(float(f"{bound:.2g}") for bound in _SECONDS)

M = TypeVar("M", bound=Counter | Histogram)


class _Histogram(Histogram):
    def observe_many(self, amount: float, count: int) -> None:
        """Records one value `count` times. `observe` costs more than explaining an input does."""
        self._sum.inc(amount * count)
        self._buckets[bisect_left(self._upper_bounds, amount)].inc(count)

    def observe_each(self, amounts: Sequence[float], counts: Sequence[int]) -> None:
        """As `observe_many` for each pair, but it takes each bucket's lock once."""
        by_bucket: dict[int, int] = collections.defaultdict(int)
        for amount, count in zip(amounts, counts, strict=True):
            by_bucket[bisect_left(self._upper_bounds, amount)] += count
        self._sum.inc(sum(map(mul, amounts, counts)))
        for bucket, count in by_bucket.items():
            self._buckets[bucket].inc(count)


class Metrics:
    """One server's metrics, in a registry of their own. Thread-safe."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._process = ProcessCollector(namespace="conceptserve", registry=self.registry)
        self._all: list[tuple[Counter | Histogram, str]] = []  # each with its labels
        self._request_series: dict[tuple[str, str], tuple[Counter, _Histogram]] = {}
        counter = partial(self._add, Counter)
        seconds = partial(self._add, _Histogram, buckets=_BUCKETS)
        self.requests = counter("requests", "Calls for predictions, by gRPC status.", "model code")
        self.request_seconds = seconds(
            "request_duration_seconds",
            "Time from receiving a call for predictions to having its answer.",
        )
        self.failed_batch_inputs = counter(
            "failed_batch_inputs",
            "Inputs that failed within a successful call for many, by gRPC status.",
            "model code",
        )
        self.stage_seconds = seconds(
            "stage_duration_seconds",
            "Time in each stage: decode, queue and explain for an input, compute for a batch.",
            "model stage",
        )
        self.batch_size = self._add(
            _Histogram,
            "batch_size",
            "Inputs in each run of the model, before any padding.",
            buckets=[2**power for power in range(13)],
        )
        self.predictions = counter("predictions", "Predictions, by predicted class.", "model label")
        self.unfamiliar = counter(
            "unfamiliar_inputs", "Predictions whose input was flagged as unlike the training data."
        )
        self.sum_failures = counter(
            "sum_failures", "Replies withheld because their terms didn't add up to the logit."
        )
        self.refusals = counter(
            "refusals", "Work refused for overload, by the limit that it reached.", "model reason"
        )
        self.loads = counter("loads", "Versions loaded or rejected.", "model outcome")
        self.comparisons = counter(
            "comparisons",
            "Inputs on which a candidate and the default agreed or disagreed, or whose second run "
            "failed or was dropped.",
            "model candidate outcome",
        )
        self.compared_differences = counter(
            "compared_differences",
            "The sum of the absolute differences between their predicted numbers.",
            "model candidate",
        )
        self.lost_log_lines = counter(
            "lost_log_lines", "Log lines dropped because stderr wasn't being read fast enough.", ""
        )
        self._decisions = counter(
            "decision_log_records",
            "Decisions written to the decision log or lost, and those unindexed for feedback.",
            "outcome",
        )

    def _add(self, kind: type[M], name: str, help: str, labels: str = "model", **more: Any) -> M:
        metric = kind(f"conceptserve_{name}", help, labels.split(), registry=self.registry, **more)
        self._all.append((metric, labels))
        return metric

    def count_request(self, model: str, code: str, seconds: float) -> None:
        if (series := self._request_series.get((model, code))) is None:
            series = self.requests.labels(model, code), self.request_seconds.labels(model)
            self._request_series[model, code] = series
        series[0].inc()
        series[1].observe_many(seconds, 1)

    def counts(self) -> list[Metric]:
        """The counters and histograms, without the gauges."""
        kept = [metric for metric, _ in self._all]
        families = (family for one in (*kept, self._process) for family in one.collect())
        return [family for family in families if family.type != "gauge"]

    def count_decisions(self, outcome: str, count: int) -> None:
        self._decisions.labels(outcome).inc(count)

    def forget(self, model: str) -> None:
        """Drops the series of a model that is no longer served."""
        self._request_series = {}
        for metric, labels in self._all:
            if "model" in labels:
                metric.remove_by_labels({"model": model})


class ModelMetrics:
    """One model's series. They are looked up once, and exported as zero from the start."""

    def __init__(self, metrics: Metrics, name: str) -> None:
        self.decode, self.queue, self.compute, self.explain = (
            metrics.stage_seconds.labels(name, stage)
            for stage in ("decode", "queue", "compute", "explain")
        )
        self.batch_size = metrics.batch_size.labels(name)
        self.sum_failures = metrics.sum_failures.labels(name)
        self.unfamiliar = metrics.unfamiliar.labels(name)
        self.predictions = cache(partial(metrics.predictions.labels, name))  # by class
        metrics.requests.labels(name, "OK")

    def count_run(
        self, results: Sequence[BatchResult], rows: int, compute: float, explain: float
    ) -> None:
        """Records one run of the model. `compute` and `explain` are in seconds."""
        self.batch_size.observe_many(rows, 1)
        self.compute.observe_many(compute, 1)
        self.explain.observe_many(explain / rows, rows)
        for columns, start, stop in _answered_rows(results):
            # Count the prediction before any interventions, or each of several labels.
            fields = columns.fields
            labels, first, last = (fields["original"] or columns).fields["label"], start, stop
            if type(several := fields["labels"]) is Repeated:
                labels, first, last = several.items, several.offsets[start], several.offsets[stop]
            for label, count in collections.Counter(to_list(labels, first, last, as_dicts)).items():
                self.predictions(label).inc(count)
            if unfamiliar := sum(to_list(fields["unfamiliar"], start, stop, as_dicts)):
                self.unfamiliar.inc(unfamiliar)
        errors = [error for result in results for error in result.errors().values()]
        if failures := sum([isinstance(error, SumMismatchError) for error in errors]):
            self.sum_failures.inc(failures)


def _answered_rows(results: Sequence[BatchResult]) -> list[tuple[Struct, int, int]]:
    """Columns, each with a start and a stop. The rows of calls that ran together are joined."""
    joined: list[tuple[Struct, int, int]] = []
    for result in results:
        for run in result.answered_runs():
            start = run.start
            if joined and joined[-1][0] is result.columns and joined[-1][2] == start:
                start = joined.pop()[1]
            joined.append((result.columns, start, run.stop))
    return joined
