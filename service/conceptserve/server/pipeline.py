"""One model's request path: decode, queue, compute, explain."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from time import perf_counter

from conceptserve.errors import InvalidInputError, SumMismatchError
from conceptserve.explain.replies import Question
from conceptserve.inputs.decoding import Decoded
from conceptserve.predictor import Predictor
from conceptserve.runtime.batching import Batcher
from conceptserve.server.metrics import Metrics, ModelMetrics
from conceptserve.v1 import prediction_pb2 as pb

Outcome = pb.PredictResponse | BaseException


@dataclass(frozen=True, slots=True)
class _Job:
    decoded: Decoded
    question: Question
    queued_at: float


class Pipeline:
    """Decodes on a shared pool, then computes and explains on the model's own thread.

    Create it, and call its coroutines, on the event loop.
    """

    def __init__(self, predictor: Predictor, decoders: Executor, metrics: Metrics) -> None:
        self.predictor = predictor
        self._decoders = decoders
        self._loop = asyncio.get_running_loop()
        self._batcher = Batcher(self._answer, predictor.max_batch, f"model-{predictor.bundle.name}")
        self._metrics = ModelMetrics(metrics, predictor, self._batcher.depth)

    async def predict(
        self, message: pb.Input, question: Question, field: str
    ) -> pb.PredictResponse:
        if self.predictor.decoder.rows:
            decoded = self._decode(message, field)  # one row costs less than a hop to a thread
        else:
            decoded = await self._loop.run_in_executor(self._decoders, self._decode, message, field)
        (future,) = self._batcher.submit([_Job(decoded, question, perf_counter())])
        outcome = await future
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    async def predict_each(self, messages: Sequence[pb.Input], question: Question) -> list[Outcome]:
        if not self.predictor.decoder.rows:
            # Images decode in parallel, and the model starts on the first that is ready.
            calls = (self.predict(m, question, f"inputs[{i}]") for i, m in enumerate(messages))
            return await asyncio.gather(*calls, return_exceptions=True)
        rows = await self._loop.run_in_executor(self._decoders, self._decode_rows, messages)
        now = perf_counter()
        futures = self._batcher.submit(
            [_Job(row, question, now) for row in rows if isinstance(row, Decoded)]
        )
        answers = iter(await asyncio.gather(*futures, return_exceptions=True))
        return [next(answers) if isinstance(row, Decoded) else row for row in rows]

    async def close(self) -> None:
        await self._batcher.close()

    def _decode(self, message: pb.Input, field: str) -> Decoded:
        start = perf_counter()
        decoded = self.predictor.decoder.decode(message, field)
        self._metrics.decode.observe(perf_counter() - start)
        return decoded

    def _decode_rows(self, messages: Sequence[pb.Input]) -> list[Decoded | InvalidInputError]:
        rows: list[Decoded | InvalidInputError] = []
        for index, message in enumerate(messages):
            try:
                rows.append(self._decode(message, f"inputs[{index}]"))
            except InvalidInputError as error:
                rows.append(error)
        return rows

    def _answer(self, jobs: list[_Job]) -> list[pb.PredictResponse | SumMismatchError]:
        """Runs on the batcher's thread."""
        metrics, start = self._metrics, perf_counter()
        maps = any(job.question.maps for job in jobs)
        outputs = self.predictor.compute([job.decoded.tensor for job in jobs], maps)
        metrics.compute.observe(perf_counter() - start)
        metrics.batch_size.observe(len(jobs))

        outcomes: list[pb.PredictResponse | SumMismatchError] = []
        for row, job in enumerate(jobs):
            metrics.queue.observe(start - job.queued_at)
            explaining = perf_counter()
            try:
                reply = self.predictor.explainer.reply(outputs, row, job.decoded, job.question)
            except SumMismatchError as error:
                metrics.sum_failures.inc()
                outcomes.append(error)
            else:
                metrics.predictions[reply.label].inc()
                outcomes.append(reply)
            metrics.explain.observe(perf_counter() - explaining)
        return outcomes
