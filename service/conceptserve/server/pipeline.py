"""One model's request path: decode, queue, compute, explain."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from time import monotonic

from conceptserve.bundle.manifest import ACTIVATIONS
from conceptserve.decisions.records import input_sha256
from conceptserve.errors import ConceptServeError, SumMismatchError, UnavailableError
from conceptserve.explain.questions import Question
from conceptserve.inputs.decoding import Decoded
from conceptserve.predictor import Predictor
from conceptserve.runtime.batching import Batcher
from conceptserve.runtime.devices import usable_cores
from conceptserve.runtime.priority import yield_to_the_loop
from conceptserve.server.admission import Admission, Pace
from conceptserve.server.calls import Call
from conceptserve.server.metrics import Metrics, ModelMetrics
from conceptserve.server.recent import RecentActivations
from conceptserve.server.settings import Settings
from conceptserve.v1 import prediction_pb2 as pb

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Order:
    """What a call's inputs share. One Predictor does all of its work, whatever is swapped in."""

    call: Call
    predictor: Predictor
    question: Question


@dataclass(frozen=True, slots=True)
class Answer:
    reply: pb.PredictResponse
    input_sha256: str  # empty unless decisions are logged


Outcome = Answer | Exception


@dataclass(frozen=True, slots=True)
class _Job:
    order: Order
    decoded: Decoded
    input_sha256: str
    waiting_since: float  # moved on by the time spent decoding


class Pipeline:
    """Serves every version of one model, on threads that no other model uses.

    Create it, and call its methods, on the event loop.
    """

    def __init__(self, default: Predictor, settings: Settings, metrics: Metrics) -> None:
        name = default.bundle.name
        self._cores = usable_cores()
        self._hashes = settings.decision_log is not None
        self._metrics = ModelMetrics(metrics, name)
        self._decoders = ThreadPoolExecutor(self._cores, f"decode-{name}", yield_to_the_loop)
        self._long_calls = asyncio.Lock()
        self.batcher = Batcher(self._answer, default.max_batch, f"model-{name}", default.lanes)
        self.admission = Admission(name, settings, self._cores, metrics)
        self.device_lost = False
        self.set_default(default)

    def set_default(self, predictor: Predictor) -> None:
        manifest, batch = predictor.bundle.manifest, predictor.max_batch
        self.batcher.max_batch = batch
        self.admission.window = 2 * max(batch * predictor.lanes, self._cores)
        self.admission.compute = Pace(predictor.seconds_per_input)
        for label in manifest.classes:
            self._metrics.predictions(label)
        names = [concept.name for concept in manifest.concepts]
        recent = RecentActivations(predictor.profile, names) if predictor.profile else None
        self.default, self._watched = predictor, (predictor, recent)

    @property
    def recent(self) -> RecentActivations | None:
        return self._watched[1]

    async def predict(self, order: Order, message: pb.Input) -> Outcome:
        (outcome,) = await self._run(order, [("input", message)])
        return outcome

    async def predict_each(
        self,
        order: Order,
        messages: Sequence[pb.Input],
        receive: Callable[[int, list[Outcome]], None],
    ) -> None:
        """Hands `receive` each run of outcomes with its first index. If it raises, work ends."""
        window = self.admission.window
        # Images decode in parallel, and the model starts on the first that is ready.
        step = order.predictor.max_batch if order.predictor.decoder.rows else 1
        starts = iter(range(0, len(messages), step))

        async def feed() -> None:
            for start in starts:
                run = enumerate(messages[start : start + step], start)
                receive(start, await self._run(order, [(f"inputs[{i}]", m) for i, m in run]))

        async with self._long_calls if len(messages) > window else nullcontext():
            count = -(-min(window, len(messages)) // step)
            feeders = [asyncio.create_task(feed()) for _ in range(count)]
            try:
                await asyncio.gather(*feeders)
            finally:
                for feeder in feeders:
                    feeder.cancel()

    async def close(self) -> None:
        """Call once no requests remain."""
        await self.batcher.close()
        self._decoders.shutdown(wait=False, cancel_futures=True)

    async def _run(self, order: Order, inputs: list[tuple[str, pb.Input]]) -> list[Outcome]:
        now = monotonic()
        # One ordinary row costs less than a hop to a thread.
        if order.predictor.decoder.rows and len(inputs) == 1 and order.call.size < 2**16:
            jobs = self._decode(order, inputs, now)
        else:
            loop = asyncio.get_running_loop()
            jobs = await loop.run_in_executor(self._decoders, self._decode, order, inputs, now)
        futures = self.batcher.submit([job for job in jobs if isinstance(job, _Job)])
        outcomes: list[Outcome] = []
        try:
            waiting = iter(futures)
            for job in jobs:
                try:
                    outcomes.append(await next(waiting) if isinstance(job, _Job) else job)
                except Exception as crash:
                    outcomes.append(crash)
        finally:
            for future in futures:  # if the call was cancelled, so is what remains of it
                future.cancel()
        return outcomes

    def _decode(
        self, order: Order, inputs: list[tuple[str, pb.Input]], arrived: float
    ) -> list[_Job | Exception]:
        jobs: list[_Job | Exception] = []
        began = monotonic()
        for field, message in inputs:
            start = monotonic()
            try:
                decoded = order.predictor.decoder.decode(message, field)
            except ConceptServeError as error:
                jobs.append(type(error)(str(error)))  # without the traceback, which holds the input
                continue
            except Exception as error:  # its text may quote the input, which is never logged
                crash = RuntimeError(f"decoding raised {type(error).__name__}")
                jobs.append(crash.with_traceback(error.__traceback__))
                continue
            digest = input_sha256(message, decoded) if self._hashes else ""
            seconds = monotonic() - start
            self._metrics.decode.observe(seconds)
            jobs.append(_Job(order, decoded, digest, arrived + seconds))
        size = len(inputs) * order.call.size // order.call.inputs
        self.admission.decode.record(monotonic() - began, size)
        return jobs

    def _answer(self, jobs: list[_Job]) -> list[Outcome]:
        """Runs on the batcher's threads."""
        outcomes: dict[int, Outcome] = {}
        by_version: dict[Predictor, list[int]] = {}
        pace = self.admission.compute
        # A job that may finish too late gives way to others. With none waiting, it has its chance.
        each = (
            pace.seconds * len(self.batcher.running_since()) if self.batcher.depth() else pace.best
        )
        done_at = monotonic() + len(jobs) * each
        for index, job in enumerate(jobs):
            if job.order.call.deadline < done_at:
                outcomes[index] = self.admission.refusal("deadline", "the queue moved too slowly")
            else:
                by_version.setdefault(job.order.predictor, []).append(index)
        for predictor, indices in by_version.items():
            for start in range(0, len(indices), predictor.max_batch):
                batch = indices[start : start + predictor.max_batch]
                answers = self._compute(predictor, [jobs[index] for index in batch])
                outcomes.update(zip(batch, answers, strict=True))
        return [outcomes[index] for index in range(len(jobs))]

    def _compute(self, predictor: Predictor, jobs: list[_Job]) -> list[Outcome]:
        metrics, start = self._metrics, monotonic()
        maps = any(job.order.question.maps for job in jobs)
        try:
            outputs = predictor.compute([job.decoded.tensor for job in jobs], maps)
        except Exception:
            if predictor.still_runs():
                raise
            if not self.device_lost:
                log.exception("%s can no longer run", predictor.bundle.name)
            self.device_lost = True
            return [UnavailableError("this server's device has failed") for _ in jobs]
        metrics.compute.observe(monotonic() - start)
        metrics.batch_size.observe(len(jobs))
        watched, recent = self._watched
        if recent and predictor is watched:
            recent.add(outputs[ACTIVATIONS])

        outcomes: list[Outcome] = []
        for row, job in enumerate(jobs):
            metrics.queue.observe(start - job.waiting_since)
            explaining = monotonic()
            try:
                reply = predictor.explain(outputs, row, job.decoded, job.order.question)
            except SumMismatchError as error:
                metrics.sum_failures.inc()
                outcomes.append(error)
            else:
                reply.request_id = job.order.call.id
                metrics.predictions(reply.original.label or reply.label).inc()
                if reply.unfamiliar:
                    metrics.unfamiliar.inc()
                outcomes.append(Answer(reply, job.input_sha256))
            metrics.explain.observe(monotonic() - explaining)
        side_by_side = len(self.batcher.running_since())
        self.admission.compute.record((monotonic() - start) / side_by_side, len(jobs))
        return outcomes
