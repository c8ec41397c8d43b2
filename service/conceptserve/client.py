"""Clients for a conceptserve server. Both verify every explanation before returning it."""

import asyncio
import time
from collections.abc import Iterable
from typing import Any, Self, Unpack

import grpc
from google.protobuf.message import Message

from conceptserve import wire
from conceptserve.connection import CHANNEL_OPTIONS, Attempts, Policy, Tls, channel_credentials
from conceptserve.errors import InvalidInputError
from conceptserve.results import Concept, ModelInfo, Prediction, Rejection
from conceptserve.v1 import prediction_pb2 as pb
from conceptserve.v1.prediction_pb2_grpc import PredictionServiceStub
from conceptserve.wire import Input, Options, Outcome

DEFAULT_ADDRESS = "127.0.0.1:8001"


class Client:
    """A connection to a server, which any number of threads may share.

    `timeout` is each call's deadline in seconds. Within it, a call that finds the server
    unavailable or overloaded is repeated up to `retries` times. Failures raise a ConceptServeError.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float | None = 60,
        retries: int = 4,
        token: str | None = None,
        tls: Tls | None = None,
    ) -> None:
        self._policy = Policy(address, timeout, retries, token)
        if tls:
            self._channel = grpc.secure_channel(address, channel_credentials(tls), CHANNEL_OPTIONS)
        else:
            self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = PredictionServiceStub(self._channel)

    def predict(
        self,
        model: str,
        input: Input,
        *,
        version: int = 0,
        request_id: str = "",
        **options: Unpack[Options],
    ) -> Prediction:
        """Classifies and explains an image (bytes or a path) or a row (a dict or numbers)."""
        request = _predict_request(model, version, input, options)
        return wire.prediction(self._call(self._stub.Predict, request, request_id))

    def predict_batch(
        self,
        model: str,
        inputs: Iterable[Input],
        *,
        version: int = 0,
        request_id: str = "",
        **options: Unpack[Options],
    ) -> list[Outcome]:
        """Returns, for each input in order, its prediction or the error that it alone caused."""
        batch = _Batch(model, version, inputs, options)
        return batch.outcomes(self._call(self._stub.PredictBatch, batch.request, request_id))

    def list_models(self) -> list[ModelInfo]:
        reply = self._call(self._stub.ListModels, pb.ListModelsRequest())
        return [wire.model_info(model) for model in reply.models]

    def list_rejections(self) -> list[Rejection]:
        """The versions in the server's directory that failed to load."""
        reply = self._call(self._stub.ListModels, pb.ListModelsRequest())
        return [wire.rejection(rejection) for rejection in reply.rejections]

    def get_model(self, model: str, *, version: int = 0) -> ModelInfo:
        request = pb.GetModelRequest(model=model, version=version)
        return wire.model_info((self._call(self._stub.GetModel, request)).model)

    def get_concept(self, model: str, concept_id: int, *, version: int = 0) -> Concept:
        request = pb.GetConceptRequest(model=model, version=version, concept_id=concept_id)
        return wire.concept(self._call(self._stub.GetConcept, request))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: Any, request: Message, request_id: str = "") -> Any:
        attempts = Attempts(self._policy, request, request_id)
        while True:
            try:
                return method(request, timeout=attempts.time_left(), metadata=attempts.metadata)
            except grpc.RpcError as failure:
                pause = attempts.pause_after(failure)
            time.sleep(pause)


class AsyncClient:
    """`Client` for asyncio. Create it on the event loop that will use it."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float | None = 60,
        retries: int = 4,
        token: str | None = None,
        tls: Tls | None = None,
    ) -> None:
        self._policy = Policy(address, timeout, retries, token)
        if tls:
            self._channel = grpc.aio.secure_channel(
                address, channel_credentials(tls), CHANNEL_OPTIONS
            )
        else:
            self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = PredictionServiceStub(self._channel)

    async def predict(
        self,
        model: str,
        input: Input,
        *,
        version: int = 0,
        request_id: str = "",
        **options: Unpack[Options],
    ) -> Prediction:
        request = _predict_request(model, version, input, options)
        return wire.prediction(await self._call(self._stub.Predict, request, request_id))

    async def predict_batch(
        self,
        model: str,
        inputs: Iterable[Input],
        *,
        version: int = 0,
        request_id: str = "",
        **options: Unpack[Options],
    ) -> list[Outcome]:
        batch = _Batch(model, version, inputs, options)
        return batch.outcomes(await self._call(self._stub.PredictBatch, batch.request, request_id))

    async def list_models(self) -> list[ModelInfo]:
        reply = await self._call(self._stub.ListModels, pb.ListModelsRequest())
        return [wire.model_info(model) for model in reply.models]

    async def list_rejections(self) -> list[Rejection]:
        reply = await self._call(self._stub.ListModels, pb.ListModelsRequest())
        return [wire.rejection(rejection) for rejection in reply.rejections]

    async def get_model(self, model: str, *, version: int = 0) -> ModelInfo:
        request = pb.GetModelRequest(model=model, version=version)
        return wire.model_info((await self._call(self._stub.GetModel, request)).model)

    async def get_concept(self, model: str, concept_id: int, *, version: int = 0) -> Concept:
        request = pb.GetConceptRequest(model=model, version=version, concept_id=concept_id)
        return wire.concept(await self._call(self._stub.GetConcept, request))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, method: Any, request: Message, request_id: str = "") -> Any:
        attempts = Attempts(self._policy, request, request_id)
        while True:
            try:
                return await method(
                    request, timeout=attempts.time_left(), metadata=attempts.metadata
                )
            except grpc.RpcError as failure:
                pause = attempts.pause_after(failure)
            await asyncio.sleep(pause)


def _predict_request(model: str, version: int, input: Input, options: Options) -> pb.PredictRequest:
    asked, interventions = wire.options_messages(options)
    return pb.PredictRequest(
        model=model,
        version=version,
        input=wire.input_message(input),
        options=asked,
        interventions=interventions,
    )


class _Batch:
    """A batch request. An input that can't even be sent, like a missing file, fails alone."""

    def __init__(self, model: str, version: int, inputs: Iterable[Input], options: Options) -> None:
        asked, interventions = wire.options_messages(options)
        self.request = pb.PredictBatchRequest(
            model=model, version=version, options=asked, interventions=interventions
        )
        self._unsent: dict[int, InvalidInputError] = {}
        for index, value in enumerate(wire.each_input(inputs)):
            try:
                self.request.inputs.append(wire.input_message(value))
            except InvalidInputError as error:
                self._unsent[index] = error
                self.request.inputs.add()  # keeps the server's numbering the same as the caller's

    def outcomes(self, reply: pb.PredictBatchResponse) -> list[Outcome]:
        return [
            self._unsent.get(index) or wire.outcome(result)
            for index, result in enumerate(reply.results)
        ]
