"""The calls, with no transport. They raise ConceptServeErrors."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from conceptserve.batch_result import BatchResult
from conceptserve.decisions.outcomes import Answerer
from conceptserve.decisions.records import decisions
from conceptserve.decisions.writing import DecisionLog
from conceptserve.errors import OverloadedError, UnavailableError
from conceptserve.predictor import Predictor
from conceptserve.protocol.descriptions import describe_concept, describe_model, summarise_model
from conceptserve.protocol.limits import check_batch_size, check_reply_size
from conceptserve.protocol.requests import Request
from conceptserve.server.execution.executor import Job
from conceptserve.server.models.catalog import Catalog
from conceptserve.server.models.feedback import FeedbackDesk
from conceptserve.server.models.shadows import Shadows
from conceptserve.server.models.versions import LoadedVersions
from conceptserve.server.settings import Settings
from conceptserve.server.telemetry.calls import Call, public_error
from conceptserve.server.telemetry.metrics import Metrics
from conceptserve.v1 import prediction_pb2 as pb

# From a call's results, its request id and whether it is a batch, to the body of its reply.
Encoder = Callable[[Sequence[BatchResult], str, bool], bytes]

_SMALL_REPLY_BYTES = 2**14
_BUSY_SECONDS = 0.05  # while live calls wait for longer, nothing is shadowed


class PredictionService:
    """For the event loop."""

    def __init__(
        self, catalog: Catalog, metrics: Metrics, log: DecisionLog | None, settings: Settings
    ) -> None:
        self._catalog, self._metrics, self._log = catalog, metrics, log
        self._shadows, self._feedback = Shadows(metrics), FeedbackDesk(catalog, settings, metrics)
        metrics.registry.register(self._feedback)

    async def close(self) -> None:
        """Call once no requests remain."""
        await asyncio.to_thread(self._shadows.close)
        await asyncio.to_thread(self._feedback.close)

    async def predict(
        self,
        request: Request,
        call: Call,
        encode: Encoder,
        predictor: Predictor | None = None,
        small_bytes: int = _SMALL_REPLY_BYTES,
    ) -> bytes:
        """Answers a call from any transport. `predictor` is the version, if it is settled.

        A reply of under `small_bytes` is encoded on the event loop.
        """
        executor, options = self._catalog.executor(request.model, call), request.options
        call.inputs = count = len(request.inputs)
        check_batch_size(count, request.max_inputs)
        size = 0

        def receive(result: BatchResult) -> None:
            nonlocal size
            self._handle_errors(result, request, call)
            reservation.finish(len(result.outcomes))
            check_reply_size(size := size + result.approximate_bytes())
            if reservation.remaining:  # refuse early, but allow for later answers being shorter
                check_reply_size(size * count / (count - reservation.remaining), margin=1.5)

        def reply() -> bytes:
            assert predictor
            body = encode(results, call.id, request.is_batch)
            if self._log:  # only now, so that a call which fails leaves no record
                answerer, index = Answerer.of(predictor.bundle), self._feedback.index
                for decision in decisions(results, request, call.id, predictor):
                    self._log.add(decision)
                    if index:
                        index.add(decision, answerer)
            return body

        searches = bool(options.get("counterfactual") or options.get("suggestions"))
        with executor.admission.reserve(call, searches) as reservation:
            if predictor is None:
                predictor = await self._catalog.predictor(request.model, request.version, call)
            pair = self._catalog.to_compare(call)
            checked = predictor.options.check(options, request.tensor_bytes > 0)
            job = Job(call, request, predictor, checked, range(count))
            results = await executor.run(job, receive)
            limit = _SMALL_REPLY_BYTES if self._log else small_bytes  # records are slow to make
            is_small = size + request.tensor_bytes < limit
            body = reply() if is_small else await asyncio.to_thread(reply)
        # A correction is written for one version's concepts, so it may not fit the other.
        if pair and not options.get("interventions"):
            if executor.admission.expected_wait() > _BUSY_SECONDS:
                self._shadows.drop(pair, results)
            else:
                self._shadows.offer(pair, request.inputs, results, call.size + size)
        return body

    async def feedback(self, request: pb.FeedbackRequest, call: Call) -> pb.FeedbackResponse:
        return await self._feedback.receive(request, call)

    def window(self, model: str) -> int:
        """How many single inputs at once keep a model busy, without making a long queue."""
        executor = self._catalog.executors.get(self._catalog.plain_name(model))
        return executor.admission.window if executor else 1

    async def list_models(self, request: pb.ListModelsRequest, call: Call) -> pb.ListModelsResponse:
        models = [
            summarise_model(one.default, **_release_fields(one))
            for _, one in sorted(self._catalog.models_once_ready().items())
        ]
        rejections = [pb.Rejection(**vars(one)) for one in self._catalog.rejections]
        return pb.ListModelsResponse(models=models, rejections=rejections)

    async def get_model(self, request: pb.GetModelRequest, call: Call) -> pb.GetModelResponse:
        predictor = await self._catalog.predictor(request.model, request.version, call)
        model = describe_model(
            predictor, **_release_fields(self._catalog.model(request.model, call))
        )
        return pb.GetModelResponse(model=model)

    async def get_concept(self, request: pb.GetConceptRequest, call: Call) -> pb.GetConceptResponse:
        predictor = await self._catalog.predictor(request.model, request.version, call)
        return await asyncio.to_thread(describe_concept, predictor, request.concept_id)

    def _handle_errors(self, result: BatchResult, request: Request, call: Call) -> None:
        """Raises an error that fails the whole call, and makes the others safe to send."""
        if not (errors := result.errors()):
            return
        result.outcomes = outcomes = list(result.outcomes)
        for position, error in errors.items():
            # Overload and a lost device aren't the input's fault, so the call should be repeated.
            if not request.is_batch or isinstance(error, OverloadedError | UnavailableError):
                try:
                    raise error
                finally:  # a cycle through the traceback would keep the input in memory
                    result.outcomes = ()
                    del error, errors, outcomes
            outcomes[position] = public = public_error(error, call)
            self._metrics.failed_batch_inputs.labels(call.model, public.code.name).inc()


def _release_fields(model: LoadedVersions) -> dict[str, Any]:
    return {
        "versions": model.versions,
        "pinned_version": model.pin,
        "aliases": model.aliases,
        "candidate": model.trial and model.trial.model_dump(),
    }
