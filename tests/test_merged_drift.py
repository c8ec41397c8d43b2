"""The drift series of several workers."""

from prometheus_client.core import GaugeMetricFamily

from conceptserve.server.workers.reports import merge_metrics


def report(model, direction, **distances):
    labels = ["model", "concept", "direction"]
    family = GaugeMetricFamily("conceptserve_concept_drift", "", labels=labels)
    for concept, distance in distances.items():
        family.add_metric([model, concept, direction], distance)
    return family


def test_each_model_keeps_the_five_concepts_that_moved_most_in_any_worker():
    (merged,) = merge_metrics(
        [
            report("one", "up", a=9, b=7, c=5, d=3, e=1),
            report("one", "down", a=8, f=6, g=4, h=2, e=1),
            report("other", "up", a=0.1),
        ]
    )
    assert {" ".join(one.labels.values()): one.value for one in merged.samples} == {
        "one a up": 9,
        "one b up": 7,
        "one f down": 6,
        "one c up": 5,
        "one g down": 4,
        "other a up": 0.1,
    }
