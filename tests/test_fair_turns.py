"""One caller's unusual work neither gets other calls refused nor keeps them waiting."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from conceptserve import Client
from conceptserve.explain.explainer import Explainer
from conceptserve.server.execution.latency import DecodingEstimate, LatencyEstimate
from servers import eventually, held, metric, queued_jobs, serving

PHOTO_BYTES = 4_000_000


@pytest.mark.parametrize(
    "history",
    [
        pytest.param([(0.0003, 1, 80)] * 40, id="tiny files"),
        pytest.param([(0.0003, 1, 80)] * 40 + [(3, 1, 70_000)], id="tiny files, then a slow one"),
        pytest.param([(3, 1, 70_000)], id="only a slow one"),
    ],
)
def test_unusual_files_dont_inflate_the_time_to_decode_photos(history):
    estimate = DecodingEstimate()
    for sample in history:
        estimate.record(*sample)
    assert estimate.expected(20, 20 * PHOTO_BYTES) < 5


def test_photos_dont_inflate_the_time_to_decode_tiny_files():
    estimate = DecodingEstimate()
    estimate.record(0.1, 1, PHOTO_BYTES)
    assert estimate.expected(4096, 4096 * 80) < 1


def test_a_steady_flow_of_slow_files_is_believed():
    estimate = DecodingEstimate()
    for sample in [(0.0003, 1, 80)] * 40 + [(3, 1, 70_000)] * 30:
        estimate.record(*sample)
    assert estimate.expected(10, 700_000) == pytest.approx(30, rel=0.25)


@pytest.mark.parametrize("search", [{"counterfactual": True}, {"suggestions": 1}])
def test_other_calls_run_between_the_short_steps_of_a_search(
    directory, penguin_rows, monkeypatch, search
):
    steps, explain, jobs = [], Explainer.explain, queued_jobs(monkeypatch)

    def noted(self, outputs, batch, options, rerun):
        steps.append((options.searches, len(batch.tensor)))
        return explain(self, outputs, batch, options, rerun)

    # At a second for each search, the whole batch is far over the limit on the wait.
    monkeypatch.setattr(LatencyEstimate, "expected", lambda self, inputs, searches: searches)
    with (
        serving(directory, threads=1, max_batch=64, max_queue_seconds=99) as server,
        Client(server.grpc, retries=0) as client,
        ThreadPoolExecutor(3) as pool,
    ):
        monkeypatch.setattr(Explainer, "explain", noted)
        with held(monkeypatch, "penguins") as batches:
            calls = [pool.submit(client.predict_batch, "penguins", penguin_rows[:256], **search)]
            eventually(lambda: batches)
            short_and_long = penguin_rows[:2], penguin_rows[:200]
            calls += [pool.submit(client.predict_batch, "penguins", one) for one in short_and_long]
            eventually(lambda: metric(server, "queue_depth", model="penguins") > 128)
            eventually(lambda: any(job.call.inputs == 2 for job in jobs))
        assert [len(call.result()) for call in calls] == [256, 2, 200]
    assert max(size for searches, size in steps if searches) == 8
    assert steps[-1][0]  # the others finished first
