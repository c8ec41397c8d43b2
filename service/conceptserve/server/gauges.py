"""Gauges of the server's state, computed at each scrape.

So a series disappears as soon as its version or concept is no longer current.
"""

from collections.abc import Iterable

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from conceptserve.server.health import Health
from conceptserve.server.models.catalog import Catalog

# Each gauge's help text and labels.
_GAUGES = {
    "ready": ("1 while the server is ready for requests.", ""),
    "alive": ("0 once the runtime has stalled or the device has failed.", ""),
    "model_info": ("1 for each model version in memory.", "model version family device"),
    "gpu_options": ("1 for each GPU option that a version runs with.", "model version option"),
    "decoder_utilization": ("The busy share of a model's decoders, over 10 seconds.", "model"),
    "default_version": ("The version used when a request doesn't name one.", "model"),
    "alias_version": ("The version that an alias stands for.", "model alias"),
    "candidate_share": ("A candidate's share of requests; 0 for a shadow.", "model version"),
    "waiting_versions": ("Versions that are newer than the pinned default.", "model"),
    "rejected_versions": ("1 for each version that failed to load.", "model version reason"),
    "admitted_requests": ("Calls accepted and not yet answered.", "model"),
    "admitted_bytes": ("The size of those calls' requests.", "model"),
    "expected_wait_seconds": ("The estimated wait for a new request.", "model"),
    "queue_depth": ("Decoded inputs waiting for the model.", "model"),
    "drift": ("The largest concept_drift.", "model"),
    "concept_drift": (
        "How far a concept's recent activations are from those in training, in standard "
        "deviations, for the five that moved most.",
        "model concept direction",
    ),
}


class StateCollector(Collector):
    def __init__(self, catalog: Catalog, health: Health) -> None:
        self._catalog, self._health = catalog, health

    def collect(self) -> Iterable[GaugeMetricFamily]:
        gauges = {
            name: GaugeMetricFamily(f"conceptserve_{name}", text, labels=labels.split())
            for name, (text, labels) in _GAUGES.items()
        }

        def add(gauge: str, value: float, *labels: object) -> None:
            gauges[gauge].add_metric([str(label) for label in labels], value)

        add("ready", self._health.ready())
        add("alive", not self._health.fault())
        for name, model in self._catalog.models.items():
            add("default_version", model.default.bundle.version, name)
            add("waiting_versions", len(model.waiting), name)
            for alias, version in model.aliases.items():
                add("alias_version", version, name, alias)
            if model.trial:
                add("candidate_share", model.trial.share, name, model.trial.version)
            for version, loaded in model.loaded.items():
                add("model_info", 1, name, version, loaded.bundle.manifest.family, loaded.device)
                for option in sorted(loaded.gpu_options.names):
                    add("gpu_options", 1, name, version, option)
        for rejection in self._catalog.rejections:
            add("rejected_versions", 1, rejection.model, rejection.version, rejection.reason)
        for name, executor in self._catalog.executors.items():
            add("admitted_requests", executor.admission.requests, name)
            add("admitted_bytes", executor.admission.bytes, name)
            add("expected_wait_seconds", executor.admission.expected_wait(), name)
            add("decoder_utilization", executor.utilisation.of_decoders(), name)
            add("queue_depth", executor.batcher.depth(), name)
            for rank, (concept, shift) in enumerate(executor.recent.most_moved()):
                if rank == 0:
                    add("drift", shift.distance, name)
                add("concept_drift", shift.distance, name, concept, shift.direction)
        return gauges.values()
