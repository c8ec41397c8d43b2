"""One model's request path: split a call into jobs, decode them, batch them, run and explain."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from time import monotonic

from conceptserve.batch_result import BatchResult
from conceptserve.bundle.manifest import ACTIVATIONS
from conceptserve.errors import UnavailableError
from conceptserve.explain.options import CheckedOptions
from conceptserve.inputs.kind import Batch
from conceptserve.predictor import Predictor
from conceptserve.protocol.requests import Request
from conceptserve.runtime.priority import lower_thread_priority
from conceptserve.runtime.sessions import Outputs
from conceptserve.server.execution.admission import Admission
from conceptserve.server.execution.batching import Batcher
from conceptserve.server.execution.latency import LatencyEstimate
from conceptserve.server.settings import Settings
from conceptserve.server.telemetry.calls import Call
from conceptserve.server.telemetry.metrics import Metrics, ModelMetrics
from conceptserve.server.telemetry.recent import RecentActivations
from conceptserve.server.telemetry.stages import StageName
from conceptserve.server.telemetry.utilisation import Utilisation

_LIGHT_BYTES = 2**14
_SMALL_FILE_BYTES = 2**18
# A search takes milliseconds for each input, so a full batch of them would keep other calls
# waiting for seconds, and would look like a stall.
_SEARCH_BATCH = 8

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Job:
    """Some of a call's inputs. One Predictor does all of a call's work, whatever is swapped in."""

    call: Call
    request: Request
    predictor: Predictor
    options: CheckedOptions
    inputs: range  # which of the request's
    queued_at: float = 0  # moved later by the time spent decoding
    batch: Batch | None = None  # once it is decoded


class Executor:
    """Serves every version of one model, on threads that no other model uses.

    Create it, and call its public methods, on the event loop.
    """

    def __init__(self, default: Predictor, settings: Settings, metrics: Metrics) -> None:
        name = default.bundle.name
        self.device_lost = False
        self.admission = Admission(name, settings, metrics)
        self.batcher = Batcher(self._process, f"model-{name}", default.lanes)
        self._cores = settings.cores
        self.utilisation = Utilisation(name, self._cores)
        self._hashes_inputs = settings.decision_log is not None
        self._metrics = ModelMetrics(metrics, name)
        self._decoders = ThreadPoolExecutor(self._cores, f"decode-{name}", lower_thread_priority)
        self._long_calls, self._long_searches = asyncio.Lock(), asyncio.Lock()
        self.set_default(default)

    def set_default(self, predictor: Predictor) -> None:
        self.batcher.set_lanes(predictor.lanes)
        self.admission.window = 2 * max(predictor.max_batch * predictor.lanes, self._cores)
        searches = min(predictor.max_batch, _SEARCH_BATCH)
        self.admission.search_window = 2 * max(searches * predictor.lanes, self._cores)
        self.admission.latency = LatencyEstimate(predictor.seconds_per_input, predictor.max_batch)
        for label in predictor.bundle.manifest.classes:
            self._metrics.predictions(label)
        self.default, self.recent = predictor, RecentActivations(predictor)

    async def run(self, job: Job, receive: Callable[[BatchResult], None]) -> list[BatchResult]:
        """Answers a whole call, in order. `receive` sees each part early, and may raise to stop."""
        count, predictor = len(job.inputs), job.predictor
        limit = predictor.kind.batch_limit(predictor.max_batch, job.call.size // max(count, 1))
        window, turn = self.admission.window, self._long_calls
        if job.options.searches:
            limit = min(limit, _SEARCH_BATCH)
            window, turn = self.admission.search_window, self._long_searches
        if count == 1:
            results = await self._answer(job, limit)
            receive(results[0])
            if job.call.stages:
                _enter([job], "encode")
            return results
        step = limit
        if count and predictor.kind.is_slow_to_decode(job.request.inputs):
            step = 1  # they decode in parallel, and the model starts on the first that is ready
        starts, parts = iter(range(0, count, step)), {}

        async def feed() -> None:
            for start in starts:
                inputs = job.inputs[start : start + step]
                parts[start] = await self._answer(
                    job if count <= step else replace(job, inputs=inputs), limit
                )
                for result in parts[start]:
                    receive(result)

        if count <= step:
            await feed()
        else:
            async with turn if count > window else nullcontext():
                feeders = [asyncio.create_task(feed()) for _ in range(0, min(window, count), step)]
                try:
                    await asyncio.gather(*feeders)
                finally:
                    for feeder in feeders:
                        feeder.cancel()
        if job.call.stages:
            _enter([job], "encode")
        return [result for start in sorted(parts) for result in parts[start]]

    async def close(self) -> None:
        """Call once no requests remain."""
        await self.batcher.close()
        self._decoders.shutdown(wait=False, cancel_futures=True)

    async def _answer(self, job: Job, limit: int) -> list[BatchResult]:
        """After a crash it runs each input alone, so that only the one that caused it fails."""
        result = await self._submit(job, limit)
        if isinstance(result, BatchResult):
            return [result]
        singly = (replace(job, inputs=range(i, i + 1), batch=None) for i in job.inputs)
        again = await asyncio.gather(*(self._submit(one, limit=1) for one in singly))
        return [one if isinstance(one, BatchResult) else _failed(one, 1) for one in again]

    async def _submit(self, job: Job, limit: int) -> BatchResult | Exception:
        """Decodes on a separate thread only if that saves more time than the handover takes."""
        predictor, call, job.queued_at = job.predictor, job.call, monotonic()
        if call.inputs == 1 and call.size < _LIGHT_BYTES and predictor.is_light(job.options):
            if call.stages:
                _enter([job], "queue")
            return await self.batcher.submit_light(job, limit)
        # A decoder's thread gains nothing if the model is idle, or keeps every core busy anyway.
        runs_singly = predictor.device == "cpu" and predictor.max_batch == 1
        is_small = call.inputs == 1 and call.size < _SMALL_FILE_BYTES
        if not (is_small and (runs_singly or self.admission.requests == 1)):
            if call.stages:  # with the wait for a decoder's thread
                _enter([job], "decode")
            try:
                loop = asyncio.get_running_loop()
                batch = await loop.run_in_executor(self._decoders, self._decoded, job)
            except Exception as crash:
                return crash
            if not len(batch.tensor):
                if call.stages:
                    _enter([job], None)
                return BatchResult.of_errors(batch.errors)
        if call.stages:
            _enter([job], "queue")
        return await self.batcher.submit(job, len(job.inputs), limit)

    # The rest runs on the model's threads or, for light jobs, on the event loop.

    def _decoded(self, job: Job) -> Batch:
        if job.batch is None:
            began, call, start = monotonic(), job.call, job.inputs.start
            try:
                inputs = job.request.inputs[start : job.inputs.stop]
                first = start if job.request.is_batch else None
                job.batch = job.predictor.kind.decode(inputs, first, self._hashes_inputs)
            except Exception as error:  # its text may quote the input, which is never logged
                crash = RuntimeError(f"decoding raised {type(error).__name__}")
                raise crash.with_traceback(error.__traceback__) from None
            seconds, count = monotonic() - began, len(job.inputs)
            job.queued_at += seconds
            size = count * call.size // call.inputs
            self._count_decoding(job.predictor, seconds, count, len(job.batch.tensor), size)
        return job.batch

    def _decode_single_inputs(self, predictor: Predictor, jobs: list[Job]) -> None:
        """Many rows take little longer to check than one. It leaves unusual ones to `_decoded`."""
        jobs = [job for job in jobs if job.batch is None and not job.request.is_batch]
        if len(jobs) < 2 or self._hashes_inputs:
            return
        began = monotonic()
        inputs = [job.request.inputs[:1][0] for job in jobs]
        if together := predictor.kind.decode_together(inputs):
            done = together[1].nonzero()[0].tolist()
            for index in done:
                jobs[index].batch = Batch(together[0][index : index + 1])
            if done:
                size = sum([jobs[index].call.size for index in done])
                self._count_decoding(predictor, monotonic() - began, len(done), len(done), size)

    def _count_decoding(
        self, predictor: Predictor, seconds: float, inputs: int, decoded: int, size: int
    ) -> None:
        self.utilisation.add(decoding=seconds, on_gpu=predictor.device != "cpu")
        self._metrics.decode.observe_many(seconds / inputs, decoded)
        self.admission.decoding.record(seconds, inputs, size)

    def _process(self, jobs: list[Job]) -> list[BatchResult]:
        """Refuses the jobs that would finish too late, and runs the rest, a version at a time."""
        latency, (inputs, searches) = self.admission.latency, _amount_of_work(jobs)
        if self.batcher.has_waiting():
            seconds = latency.expected(inputs, searches) * len(self.batcher.running_since())
        else:  # nothing else needs the time, so whatever might finish may try
            seconds = latency.at_least(inputs)
        done_at, results = monotonic() + seconds, {}
        by_version: dict[Predictor, list[Job]] = {}
        for job in jobs:
            if job.call.deadline < done_at:
                refusal = self.admission.refusal("deadline", "the queue moved too slowly")
                results[id(job)] = _failed(refusal, len(job.inputs))
            else:
                by_version.setdefault(job.predictor, []).append(job)
        for predictor, own in by_version.items():
            results.update(zip(map(id, own), self._predict(predictor, own), strict=True))
        return [results[id(job)] for job in jobs]

    def _predict(self, predictor: Predictor, jobs: list[Job]) -> list[BatchResult]:
        if traced := [job for job in jobs if job.call.stages]:
            _enter([job for job in traced if job.batch is None], "decode")
        self._decode_single_inputs(predictor, jobs)
        work = [(self._decoded(job), job.options) for job in jobs]
        began = computed = monotonic()
        rows = 0
        if traced:
            _enter([job for job in traced if not _has_rows(job)], None)
            traced = list(filter(_has_rows, traced))
            _enter(traced, "run", sum([len(batch.tensor) for batch, _ in work]))

        def on_computed(outputs: Outputs) -> None:
            nonlocal computed, rows
            computed, rows = monotonic(), len(outputs[ACTIVATIONS])
            if traced:
                _enter(traced, "explain")
            self.recent.add(predictor, outputs[ACTIVATIONS])

        try:
            results = predictor.predict(work, on_computed)
        except Exception:
            if predictor.still_runs():
                raise
            if not self.device_lost:
                log.exception("%s can no longer run", predictor.bundle.name)
            self.device_lost, message = True, "this server's device has failed"
            return [_failed(UnavailableError(message), len(job.inputs)) for job in jobs]
        if traced:
            _enter(traced, None)
        if rows:
            graph, whole = computed - began, monotonic() - began
            at_once = len(self.batcher.running_since()) or 1
            searches = _amount_of_work(jobs)[1]
            self.admission.latency.record(rows, searches, graph / at_once, whole / at_once)
            self.utilisation.add(computing=graph / at_once, on_gpu=predictor.device != "cpu")
            self._metrics.count_run(results, rows, graph, whole - graph)
            waits = [began - job.queued_at for job in jobs]
            self._metrics.queue.observe_each(waits, [len(result.rows) for result in results])
        return results


def _enter(jobs: list[Job], stage: StageName | None, batch_size: int = 0) -> None:
    """Calls that share a batch all get the batch's times, since each waits for all of it."""
    now = monotonic()
    for job in jobs:
        if stages := job.call.stages:
            stages.enter(job.inputs.start, stage, now, batch_size)


def _has_rows(job: Job) -> bool:
    return job.batch is not None and len(job.batch.tensor) > 0


def _amount_of_work(jobs: list[Job]) -> tuple[int, int]:
    """The number of inputs, and of those among them that need a search."""
    searches = [len(job.inputs) for job in jobs if job.options.searches]
    return sum([len(job.inputs) for job in jobs]), sum(searches)


def _failed(error: Exception, inputs: int) -> BatchResult:
    return BatchResult.of_errors(dict.fromkeys(range(inputs), error))
