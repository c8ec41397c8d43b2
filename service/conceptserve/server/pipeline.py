"""One model's request path: decode, queue, compute, explain."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from time import monotonic
from typing import NamedTuple

from conceptserve.bundle.manifest import ACTIVATIONS
from conceptserve.decisions.records import input_sha256
from conceptserve.errors import ConceptServeError, SumMismatchError, UnavailableError
from conceptserve.explain.questions import Question
from conceptserve.explain.replies import Reply
from conceptserve.inputs.decoding import Decoded, Decoder
from conceptserve.predictor import Predictor
from conceptserve.runtime.batching import Batcher
from conceptserve.runtime.priority import yield_to_the_loop
from conceptserve.server.admission import Admission, Pace
from conceptserve.server.calls import Call
from conceptserve.server.metrics import Metrics, ModelMetrics
from conceptserve.server.recent import RecentActivations
from conceptserve.server.settings import Settings
from conceptserve.v1 import prediction_pb2 as pb

log = logging.getLogger(__name__)


class Order(NamedTuple):
    """What a call's inputs share. One Predictor does all of its work, whatever is swapped in."""

    call: Call
    predictor: Predictor
    question: Question


class Answer(NamedTuple):
    reply: pb.PredictResponse
    input_sha256: str  # empty unless decisions are logged


Outcome = Answer | Exception


class _Job(NamedTuple):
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
        self._cores = settings.cores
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
        return (await self._run(order, [message], None))[0]

    async def predict_each(
        self,
        order: Order,
        messages: Sequence[pb.Input],
        receive: Callable[[int, Sequence[Outcome]], None],
    ) -> None:
        """Hands `receive` each run of outcomes with its first index. If it raises, work ends."""
        window = self.admission.window
        # Images decode in parallel, and the model starts on the first that is ready.
        step = order.predictor.max_batch if order.predictor.decoder.rows else 1
        starts = iter(range(0, len(messages), step))

        async def feed() -> None:
            for start in starts:
                receive(start, await self._run(order, messages[start : start + step], start))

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

    async def _run(
        self, order: Order, messages: Sequence[pb.Input], first: int | None
    ) -> Sequence[Outcome]:
        """`first` is where the messages start in a batch call."""
        now = monotonic()
        if _is_light(order, messages):
            jobs = self._decode(order, messages, first, now)
        else:
            jobs = await asyncio.get_running_loop().run_in_executor(
                self._decoders, self._decode, order, messages, first, now
            )
        sound = [job for job in jobs if isinstance(job, _Job)]
        outcomes = await self.batcher.submit(sound) if sound else []
        if len(sound) == len(jobs):
            return outcomes
        answered = iter(outcomes)
        return [next(answered) if isinstance(job, _Job) else job for job in jobs]

    def _decode(
        self, order: Order, messages: Sequence[pb.Input], first: int | None, arrived: float
    ) -> list[_Job | Exception]:
        began, decoder = monotonic(), order.predictor.decoder
        inputs: Sequence[Decoded | Exception] | None
        if first is None:
            inputs = [_decoded(decoder, messages[0], "input")]
        elif not (inputs := decoder.decode_packed(messages)):
            inputs = [_decoded(decoder, m, f"inputs[{i}]") for i, m in enumerate(messages, first)]
        seconds = monotonic() - began
        jobs = [
            _Job(order, one, input_sha256(message, one) if self._hashes else "", arrived + seconds)
            if isinstance(one, Decoded)
            else one
            for message, one in zip(messages, inputs, strict=True)
        ]
        count = sum(isinstance(one, Decoded) for one in inputs)
        self._metrics.decode.observe_many(seconds / len(inputs), count)
        self.admission.decode.record(seconds, len(inputs) * order.call.size // order.call.inputs)
        return jobs

    def _answer(self, jobs: list[_Job]) -> list[Outcome]:
        """Runs on the batcher's threads."""
        outcomes: dict[int, Outcome] = {}
        by_version: defaultdict[Predictor, list[int]] = defaultdict(list)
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
                by_version[job.order.predictor].append(index)
        for predictor, indices in by_version.items():
            for start in range(0, len(indices), predictor.max_batch):
                batch = indices[start : start + predictor.max_batch]
                answers = self._compute(predictor, [jobs[index] for index in batch])
                outcomes.update(zip(batch, answers, strict=True))
        return [outcomes[index] for index in range(len(jobs))]

    def _compute(self, predictor: Predictor, jobs: list[_Job]) -> list[Outcome]:
        metrics, start = self._metrics, monotonic()
        by_question: defaultdict[Question, list[int]] = defaultdict(list)
        for row, job in enumerate(jobs):
            by_question[job.order.question].append(row)
        try:
            outputs = predictor.compute_for([job.decoded for job in jobs], by_question)
        except Exception:
            if predictor.still_runs():
                raise
            if not self.device_lost:
                log.exception("%s can no longer run", predictor.bundle.name)
            self.device_lost = True
            return [UnavailableError("this server's device has failed") for _ in jobs]
        computed = monotonic()
        replies: dict[int, Reply] = {}
        for question, rows in by_question.items():
            own = outputs if len(rows) == len(jobs) else predictor.rows_of(outputs, rows)
            inputs = [jobs[row].decoded for row in rows]
            replies.update(zip(rows, predictor.explain(own, inputs, question), strict=True))
        outcomes = self._counted(jobs, replies)

        watched, recent = self._watched
        if recent and predictor is watched:
            recent.add(outputs[ACTIVATIONS])
        for since, count in Counter(job.waiting_since for job in jobs).items():
            metrics.queue.observe_many(start - since, count)
        metrics.compute.observe(computed - start)
        metrics.batch_size.observe(len(jobs))
        end = monotonic()
        metrics.explain.observe_many((end - computed) / len(jobs), len(jobs))
        self.admission.compute.record((end - start) / len(self.batcher.running_since()), len(jobs))
        return outcomes

    def _counted(self, jobs: list[_Job], replies: dict[int, Reply]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        labels, unfamiliar = [], 0
        for row, (order, _, digest, _) in enumerate(jobs):
            if isinstance(reply := replies[row], SumMismatchError):
                self._metrics.sum_failures.inc()
                outcomes.append(reply)
                continue
            reply.request_id = order.call.id
            labels.append(reply.original.label if reply.HasField("original") else reply.label)
            unfamiliar += reply.unfamiliar
            outcomes.append(Answer(reply, digest))
        for label, count in Counter(labels).items():
            self._metrics.predictions(label).inc(count)
        self._metrics.unfamiliar.inc(unfamiliar)
        return outcomes


def _is_light(order: Order, messages: Sequence[pb.Input]) -> bool:
    """One ordinary row costs less than a hop to a thread."""
    return len(messages) == 1 and order.call.size < 2**16 and bool(order.predictor.decoder.rows)


def _decoded(decoder: Decoder, message: pb.Input, field: str) -> Decoded | Exception:
    try:
        return decoder.decode(message, field)
    except ConceptServeError as error:
        return type(error)(str(error))  # without the traceback, which holds the input
    except Exception as error:  # its text may quote the input, which is never logged
        crash = RuntimeError(f"decoding raised {type(error).__name__}")
        return crash.with_traceback(error.__traceback__)
