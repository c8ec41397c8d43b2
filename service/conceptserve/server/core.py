"""The five calls, with no transport: messages in, and messages or ConceptServeErrors out."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from time import perf_counter

from conceptserve.descriptions import describe_concept, describe_model, summarise_model
from conceptserve.errors import (
    ConceptServeError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
    listed,
    quoted,
)
from conceptserve.predictor import Predictor
from conceptserve.runtime.devices import usable_cores
from conceptserve.server.metrics import UNKNOWN_MODEL, Metrics
from conceptserve.server.pipeline import Pipeline
from conceptserve.v1 import prediction_pb2 as pb

MAX_BATCH_INPUTS = 4096

log = logging.getLogger(__name__)


class Core:
    """Lives on the event loop. Unready until `serve` gives it models."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._decoders = ThreadPoolExecutor(usable_cores(), "decode")
        self._pipelines: dict[str, Pipeline] = {}

    def serve(self, predictors: Sequence[Predictor]) -> None:
        self._pipelines = {
            predictor.bundle.name: Pipeline(predictor, self._decoders, self._metrics)
            for predictor in predictors
        }

    async def close(self) -> None:
        """Call once no requests remain."""
        for pipeline in self._pipelines.values():
            await pipeline.close()
        self._decoders.shutdown(wait=False, cancel_futures=True)

    async def predict(self, request: pb.PredictRequest) -> pb.PredictResponse:
        with self._counted(request.model):
            pipeline = self._find(request.model, request.version)
            question = pipeline.predictor.explainer.question(request.options)
            return await pipeline.predict(request.input, question, "input")

    async def predict_batch(self, request: pb.PredictBatchRequest) -> pb.PredictBatchResponse:
        with self._counted(request.model):
            pipeline = self._find(request.model, request.version)
            question = pipeline.predictor.explainer.question(request.options)
            if len(request.inputs) > MAX_BATCH_INPUTS:
                raise InvalidInputError(
                    f"inputs: got {len(request.inputs)}; expected at most {MAX_BATCH_INPUTS} "
                    "in one call"
                )
            reply = pb.PredictBatchResponse()
            for outcome in await pipeline.predict_each(request.inputs, question):
                if isinstance(outcome, BaseException):
                    error = public_error(outcome)
                    self._metrics.failed_batch_inputs.labels(request.model, error.code.name).inc()
                    reply.results.add(error=pb.Error(code=error.code.value[0], message=str(error)))
                else:
                    reply.results.add(prediction=outcome)
            return reply

    async def list_models(self, request: pb.ListModelsRequest) -> pb.ListModelsResponse:
        self._require_models()
        predictors = (self._pipelines[name].predictor for name in sorted(self._pipelines))
        return pb.ListModelsResponse(
            models=[summarise_model(p.bundle, p.device) for p in predictors]
        )

    async def get_model(self, request: pb.GetModelRequest) -> pb.GetModelResponse:
        predictor = self._find(request.model, request.version).predictor
        return pb.GetModelResponse(model=describe_model(predictor.bundle, predictor.device))

    async def get_concept(self, request: pb.GetConceptRequest) -> pb.GetConceptResponse:
        bundle = self._find(request.model, request.version).predictor.bundle
        return await asyncio.to_thread(describe_concept, bundle, request.concept_id)

    def _require_models(self) -> None:
        if not self._pipelines:
            raise UnavailableError("the server is still loading its models")

    def _find(self, name: str, version: int) -> Pipeline:
        pipeline = self._pipelines.get(name)
        if pipeline is None:
            self._require_models()
            kind = NotFoundError if name else InvalidInputError
            raise kind(
                f"model: got {quoted(name)}; expected one of {listed(self._pipelines, name)}"
            )
        served = pipeline.predictor.bundle.version
        if version not in (0, served):
            raise NotFoundError(f"version: got {version}; {name!r} is served at version {served}")
        return pipeline

    @contextmanager
    def _counted(self, name: str) -> Iterator[None]:
        model = name if name in self._pipelines else UNKNOWN_MODEL
        code, start = "INTERNAL", perf_counter()
        try:
            yield
            code = "OK"
        except ConceptServeError as error:
            code = error.code.name
            raise
        except asyncio.CancelledError:  # the client left, or its deadline passed
            code = "CANCELLED"
            raise
        finally:
            self._metrics.requests.labels(model, code).inc()
            self._metrics.request_seconds.labels(model).observe(perf_counter() - start)


def public_error(error: BaseException) -> ConceptServeError:
    """What a client may be told. The details of a crash go only to the log."""
    if not isinstance(error, ConceptServeError):
        log.error("a request failed", exc_info=error)
        return ConceptServeError("internal error; the server's log has the cause")
    if error.code == ConceptServeError.code:
        log.error("a request failed: %s", error)
    return error
