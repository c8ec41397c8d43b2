"""Clients for a conceptserve server. Both verify every explanation before returning it."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import cycle
from types import ModuleType
from typing import Any, Self, Unpack

import grpc
from google.protobuf.message import Message

from conceptserve.client.connection import Attempts, CallPolicy, Tls, open_channels
from conceptserve.client.kinds import (
    ModelVersion,
    TextColumns,
    any_depends_on_kind,
    can_be_read_again,
    depends_on_kind,
)
from conceptserve.client.splitting import Part, SplitBatch
from conceptserve.client.streaming import async_stream, stream
from conceptserve.errors import ConceptServeError
from conceptserve.explain.options import Options
from conceptserve.inputs.raw import Input
from conceptserve.protocol.feedback_requests import feedback_request
from conceptserve.protocol.reading import read, read_concept, read_model, read_prediction
from conceptserve.protocol.requests import input_message, option_fields, request_message
from conceptserve.results import (
    Concept,
    FeedbackReceipt,
    ModelInfo,
    Outcome,
    Prediction,
    Predictions,
    Rejection,
)
from conceptserve.v1 import prediction_pb2 as pb
from conceptserve.v1.prediction_pb2_grpc import PredictionServiceStub

DEFAULT_ADDRESS = "127.0.0.1:8001"


class _BaseClient:
    """The constructor that both clients share."""

    _grpc_api: ModuleType  # grpc or grpc.aio

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float | None = 60,
        retries: int = 4,
        token: str | None = None,
        tls: Tls | None = None,
        connections: int = 1,
    ) -> None:
        self._policy = CallPolicy(address, timeout, retries, token)
        self._channels = open_channels(self._grpc_api, address, tls, connections)
        self._stubs = cycle([PredictionServiceStub(channel) for channel in self._channels])
        self._text_columns = TextColumns()


class Client(_BaseClient):
    """A connection to a server, which any number of threads may share.

    `timeout` is each call's deadline in seconds. Within it, a call that finds the server
    unavailable or overloaded is retried up to `retries` times. Failures raise a ConceptServeError.
    A model's name may be NAME@ALIAS. Calls rotate over `connections`, each of which reaches one
    worker or replica.
    """

    _grpc_api = grpc

    def predict(
        self,
        model: str,
        input: Input,
        *,
        version: int = 0,
        request_id: str = "",
        **options: Unpack[Options],
    ) -> Prediction:
        """Classifies and explains an image (a path, bytes, or pixels), a table's row or a text.

        For a text model, a str is the text itself and a Path is a file of UTF-8.
        """
        key, may_differ = (model, version), depends_on_kind(input)
        column = self._text_column(key, request_id) if may_differ else None
        try:
            request = _predict_request(model, version, input, options, column)
            return read_prediction(self._call("Predict", request, request_id))
        except ConceptServeError as error:
            is_in_doubt = may_differ and self._text_columns.doubts(key, error)
            if not is_in_doubt or column == (column := self._text_column(key, request_id)):
                raise
        request = _predict_request(model, version, input, options, column)
        return read_prediction(self._call("Predict", request, request_id))

    def predict_batch(
        self,
        model: str,
        inputs: Iterable[Input],
        *,
        version: int = 0,
        request_id: str = "",
        **options: Unpack[Options],
    ) -> Predictions:
        """Returns a prediction or an error for each input, in order.

        Any number of inputs is allowed. They are sent in several calls, all to the version that
        answered the first.
        """
        key, may_differ = (model, version), any_depends_on_kind(inputs)
        job = partial(SplitBatch, model, version, inputs, options, request_id)
        column = self._text_column(key, request_id) if may_differ else None
        outcomes = self._send_batch(job(column))
        if (
            may_differ
            and self._text_columns.doubts_all(key, outcomes)
            and can_be_read_again(inputs)
            and column != (column := self._text_column(key, request_id))
        ):
            return self._send_batch(job(column))
        return outcomes

    def predict_stream(
        self,
        model: str,
        inputs: Iterable[Input],
        *,
        version: int = 0,
        request_id: str = "",
        **options: Unpack[Options],
    ) -> Iterator[Outcome]:
        """Yields a prediction or an error for each input, in order, as soon as it is ready.

        The inputs may arrive slowly, and need not end, so the stream has no timeout. If the server
        restarts, the unanswered ones are sent again.
        """
        request = model, version, options, request_id, self._text_columns
        look_up = partial(self._text_column, (model, version), request_id)
        return stream(self._stubs, self._policy, inputs, look_up, *request)

    def feedback(
        self,
        model: str,
        request_id: str,
        *,
        index: int | None = None,
        label: str | int | None = None,
        labels: Iterable[str] | None = None,
        value: float | None = None,
    ) -> FeedbackReceipt:
        """Records a prediction's true outcome: its class, its labels or its number.

        `index` is the input's position in what `predict_batch` was given. Sending an outcome again
        changes nothing, and another one replaces it.
        """
        request = feedback_request(model, request_id, index, label, labels, value)
        receipt: FeedbackReceipt = read(self._call("Feedback", request))
        return receipt

    def list_models(self) -> list[ModelInfo]:
        reply = self._call("ListModels", pb.ListModelsRequest())
        return [read_model(model) for model in reply.models]

    def list_rejections(self) -> list[Rejection]:
        """The versions in the server's directory that failed to load."""
        reply = self._call("ListModels", pb.ListModelsRequest())
        return [read(rejection) for rejection in reply.rejections]

    def get_model(self, model: str, *, version: int = 0) -> ModelInfo:
        request = request_message(pb.GetModelRequest, model=model, version=version)
        return read_model(self._call("GetModel", request).model)

    def get_concept(self, model: str, concept_id: int, *, version: int = 0) -> Concept:
        request = request_message(
            pb.GetConceptRequest, model=model, version=version, concept_id=concept_id
        )
        return read_concept(self._call("GetConcept", request))

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _text_column(self, model: ModelVersion, request_id: str) -> str | None:
        if not (known := self._text_columns.recall(model)):
            request = request_message(pb.GetModelRequest, model=model[0], version=model[1])
            known = self._text_columns.learn(model, self._call("GetModel", request, request_id))
        return known[0]

    def _send_batch(self, job: SplitBatch) -> Predictions:
        def send(*parts: Part) -> None:
            for part in parts:
                try:
                    job.succeeded(part, self._call(*job.call(part)))
                except ConceptServeError as error:
                    send(*job.failed(part, error))

        parts, window = job.parts(), len(self._channels) + 1
        for part in parts:
            send(part)
            if job.is_settled:
                break
        sending: deque[Future[None]] = deque()
        with ThreadPoolExecutor(window) as pool:
            for part in parts:
                if len(sending) == window:
                    sending.popleft().result()
                sending.append(pool.submit(send, part))
        for future in sending:
            future.result()
        return job.outcomes()

    def _call(self, name: str, request: Message, request_id: str = "") -> Any:
        attempts = Attempts(self._policy, request, request_id)
        while True:
            method = getattr(next(self._stubs), name)
            try:
                return method(request, timeout=attempts.time_left(), metadata=attempts.metadata)
            except grpc.RpcError as failure:
                pause = attempts.pause_after(failure)
            time.sleep(pause)


class AsyncClient(_BaseClient):
    """`Client` for asyncio. Create it on the event loop that will use it."""

    _grpc_api = grpc.aio

    async def predict(
        self,
        model: str,
        input: Input,
        *,
        version: int = 0,
        request_id: str = "",
        **options: Unpack[Options],
    ) -> Prediction:
        key, may_differ = (model, version), depends_on_kind(input)
        column = await self._text_column(key, request_id) if may_differ else None
        try:
            request = _predict_request(model, version, input, options, column)
            return read_prediction(await self._call("Predict", request, request_id))
        except ConceptServeError as error:
            is_in_doubt = may_differ and self._text_columns.doubts(key, error)
            if not is_in_doubt or column == (column := await self._text_column(key, request_id)):
                raise
        request = _predict_request(model, version, input, options, column)
        return read_prediction(await self._call("Predict", request, request_id))

    async def predict_batch(
        self,
        model: str,
        inputs: Iterable[Input],
        *,
        version: int = 0,
        request_id: str = "",
        **options: Unpack[Options],
    ) -> Predictions:
        key, may_differ = (model, version), any_depends_on_kind(inputs)
        job = partial(SplitBatch, model, version, inputs, options, request_id)
        column = await self._text_column(key, request_id) if may_differ else None
        outcomes = await self._send_batch(job(column))
        if (
            may_differ
            and self._text_columns.doubts_all(key, outcomes)
            and can_be_read_again(inputs)
            and column != (column := await self._text_column(key, request_id))
        ):
            return await self._send_batch(job(column))
        return outcomes

    def predict_stream(
        self,
        model: str,
        inputs: Iterable[Input] | AsyncIterable[Input],
        *,
        version: int = 0,
        request_id: str = "",
        **options: Unpack[Options],
    ) -> AsyncIterator[Outcome]:
        request = model, version, options, request_id, self._text_columns
        look_up = partial(self._text_column, (model, version), request_id)
        return async_stream(self._stubs, self._policy, inputs, look_up, *request)

    async def feedback(
        self,
        model: str,
        request_id: str,
        *,
        index: int | None = None,
        label: str | int | None = None,
        labels: Iterable[str] | None = None,
        value: float | None = None,
    ) -> FeedbackReceipt:
        request = feedback_request(model, request_id, index, label, labels, value)
        receipt: FeedbackReceipt = read(await self._call("Feedback", request))
        return receipt

    async def list_models(self) -> list[ModelInfo]:
        reply = await self._call("ListModels", pb.ListModelsRequest())
        return [read_model(model) for model in reply.models]

    async def list_rejections(self) -> list[Rejection]:
        reply = await self._call("ListModels", pb.ListModelsRequest())
        return [read(rejection) for rejection in reply.rejections]

    async def get_model(self, model: str, *, version: int = 0) -> ModelInfo:
        request = request_message(pb.GetModelRequest, model=model, version=version)
        return read_model((await self._call("GetModel", request)).model)

    async def get_concept(self, model: str, concept_id: int, *, version: int = 0) -> Concept:
        request = request_message(
            pb.GetConceptRequest, model=model, version=version, concept_id=concept_id
        )
        return read_concept(await self._call("GetConcept", request))

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _text_column(self, model: ModelVersion, request_id: str) -> str | None:
        if not (known := self._text_columns.recall(model)):
            request = request_message(pb.GetModelRequest, model=model[0], version=model[1])
            known = self._text_columns.learn(
                model, await self._call("GetModel", request, request_id)
            )
        return known[0]

    async def _send_batch(self, job: SplitBatch) -> Predictions:
        async def send(parts: Iterable[Part]) -> None:
            for part in parts:
                try:
                    reply = await self._call(*job.call(part))
                    job.succeeded(part, reply)
                except ConceptServeError as error:
                    await send(job.failed(part, error))

        parts = job.parts()
        for part in parts:
            await send([part])
            if job.is_settled:
                break
        senders = [asyncio.create_task(send(parts)) for _ in range(len(self._channels) + 1)]
        try:
            await asyncio.gather(*senders)
        finally:
            for sender in senders:
                sender.cancel()
        return job.outcomes()

    async def _call(self, name: str, request: Message, request_id: str = "") -> Any:
        attempts = Attempts(self._policy, request, request_id)
        while True:
            method = getattr(next(self._stubs), name)
            try:
                return await method(
                    request, timeout=attempts.time_left(), metadata=attempts.metadata
                )
            except grpc.RpcError as failure:
                pause = attempts.pause_after(failure)
            await asyncio.sleep(pause)


def _predict_request(
    model: str, version: int, input: Input, options: Options, text_column: str | None
) -> pb.PredictRequest:
    fields = option_fields(options) | {"input": input_message(input, text_column)}
    return request_message(pb.PredictRequest, model=model, version=version, **fields)
