"""Prometheus metrics. Every label value comes from a bundle, never from a client."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from conceptserve.predictor import Predictor

# Stands for every name that isn't being served. `train` allows no name that starts like it.
UNKNOWN_MODEL = "_unknown"

# From 25 µs, since a table model answers far below the default buckets' 5 ms.
_SECONDS = (*(step * 10.0**power for power in range(-5, 1) for step in (2.5, 5, 10)), 30)
_BUCKETS = tuple(float(f"{bound:.2g}") for bound in _SECONDS)


class Metrics:
    """One server's metrics, in a registry of their own. Thread-safe."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(namespace="conceptserve", registry=registry)
        self.requests = Counter(
            "conceptserve_requests_total",
            "Predict and PredictBatch calls, by gRPC status.",
            ["model", "code"],
            registry=registry,
        )
        self.request_seconds = Histogram(
            "conceptserve_request_duration_seconds",
            "Time from receiving a Predict or PredictBatch call to having its answer.",
            ["model"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self.failed_batch_inputs = Counter(
            "conceptserve_failed_batch_inputs_total",
            "Inputs that failed alone within a PredictBatch call, by gRPC status.",
            ["model", "code"],
            registry=registry,
        )
        self.stage_seconds = Histogram(
            "conceptserve_stage_duration_seconds",
            "Time in each stage: decode, queue and explain for an input, compute for a batch.",
            ["model", "stage"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self.batch_size = Histogram(
            "conceptserve_batch_size",
            "Inputs in each run of the model, before any padding.",
            ["model"],
            buckets=[2**power for power in range(9)],
            registry=registry,
        )
        self.queue_depth = Gauge(
            "conceptserve_queue_depth",
            "Decoded inputs waiting for the model.",
            ["model"],
            registry=registry,
        )
        self.predictions = Counter(
            "conceptserve_predictions_total",
            "Predictions, by predicted class.",
            ["model", "label"],
            registry=registry,
        )
        self.sum_failures = Counter(
            "conceptserve_sum_failures_total",
            "Replies withheld because their terms didn't add up to the logit.",
            ["model"],
            registry=registry,
        )
        self.model_info = Gauge(
            "conceptserve_model_info",
            "1 for each model version being served.",
            ["model", "version", "family", "device"],
            registry=registry,
        )


class ModelMetrics:
    """One model's series, looked up once and present from the start."""

    def __init__(self, metrics: Metrics, predictor: Predictor, depth: Callable[[], int]) -> None:
        bundle, name = predictor.bundle, predictor.bundle.name
        self.decode, self.queue, self.compute, self.explain = (
            metrics.stage_seconds.labels(name, stage)
            for stage in ("decode", "queue", "compute", "explain")
        )
        self.batch_size = metrics.batch_size.labels(name)
        self.sum_failures = metrics.sum_failures.labels(name)
        self.predictions = {
            label: metrics.predictions.labels(name, label) for label in bundle.manifest.classes
        }
        metrics.requests.labels(name, "OK")
        metrics.queue_depth.labels(name).set_function(depth)
        family = bundle.manifest.family
        metrics.model_info.labels(name, bundle.version, family, predictor.device).set(1)
