"""The metrics keep their names, types and labels, with one process and with workers."""

import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

import conceptserve
from released.cases import PENGUIN, packed_penguins
from released.programs import eventually, fetch, serving
from released.records import assert_kept, each_entry

# Dashboards and alerts select by the values of these labels.
_FIXED_LABELS = ("code", "stage", "reason", "outcome")
# Each of these comes from another thread or process, at its own time after the calls.
_LATE_SAMPLES = ('outcome="written"} 210', 'code="NOT_FOUND"', "conceptserve_feedback_outcomes{")


def observe_metrics(folder):
    return {name: _metrics(name, folder / name) for name in ("one process", "workers")}


def _metrics(name, folder):
    """Starts a server, and gives every metric a sample by making calls of each kind."""
    folder.mkdir(exist_ok=True)
    flags = ["--workers=2"] if name == "workers" else []
    with serving(folder, *flags, f"--decision-log={folder / 'decisions.jsonl'}") as server:
        with conceptserve.Client(server.grpc) as client:
            client.predict_batch("penguins", [*packed_penguins(210), {}])  # drift needs 200
            with pytest.raises(conceptserve.NotFoundError):
                client.predict("nothing", PENGUIN)

        def scrape():
            page = fetch(server.metrics, "/metrics").body.decode()
            return all(sign in page for sign in _LATE_SAMPLES) and page

        page = eventually(scrape)
    described = {}
    for family in text_string_to_metric_families(page):
        samples = [one for one in family.samples if not one.name.endswith("_created")]
        for sample in samples:
            facts = {"type": family.type, "labels": sorted(sample.labels)}
            facts = described.setdefault(sample.name, facts)
            for label in sorted(sample.labels.keys() & _FIXED_LABELS):
                facts.setdefault(label, {})[sample.labels[label]] = True
            if sample.labels.get("model") == "_unknown":
                facts["counts unknown models"] = True
    return dict(sorted(described.items()))


@each_entry("metrics")
def test_the_metrics_are_kept(name, expected, tmp_path):
    if sys.platform != "linux":
        expected = {k: v for k, v in expected.items() if "_process_" not in k}
    assert_kept(expected, _metrics(name, tmp_path))
