"""Clients for a conceptserve server. Both verify every explanation before returning it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self, Unpack

import grpc

from conceptserve import wire
from conceptserve.errors import InvalidInputError, error_from_status
from conceptserve.results import Concept, ModelInfo, Prediction
from conceptserve.v1 import prediction_pb2 as pb
from conceptserve.v1.prediction_pb2_grpc import PredictionServiceStub
from conceptserve.wire import Input, Options, Outcome

DEFAULT_ADDRESS = "127.0.0.1:8001"
_CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1)]


class Client:
    """A connection to a server, which any number of threads may share.

    `timeout` is each call's deadline in seconds. Failures raise a ConceptServeError.
    """

    def __init__(self, address: str = DEFAULT_ADDRESS, *, timeout: float | None = 60) -> None:
        self._address, self._timeout = address, timeout
        self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = PredictionServiceStub(self._channel)

    def predict(
        self, model: str, input: Input, *, version: int = 0, **options: Unpack[Options]
    ) -> Prediction:
        """Classifies and explains an image (bytes or a path) or a row (a dict or numbers)."""
        request = _predict_request(model, version, input, options)
        with _typed_errors(self._address):
            return wire.prediction(self._stub.Predict(request, timeout=self._timeout))

    def predict_batch(
        self, model: str, inputs: Iterable[Input], *, version: int = 0, **options: Unpack[Options]
    ) -> list[Outcome]:
        """Returns, for each input in order, its prediction or the error that it alone caused."""
        batch = _Batch(model, version, inputs, options)
        with _typed_errors(self._address):
            return batch.outcomes(self._stub.PredictBatch(batch.request, timeout=self._timeout))

    def list_models(self) -> list[ModelInfo]:
        with _typed_errors(self._address):
            reply = self._stub.ListModels(pb.ListModelsRequest(), timeout=self._timeout)
        return [wire.model_info(model) for model in reply.models]

    def get_model(self, model: str, *, version: int = 0) -> ModelInfo:
        request = pb.GetModelRequest(model=model, version=version)
        with _typed_errors(self._address):
            return wire.model_info(self._stub.GetModel(request, timeout=self._timeout).model)

    def get_concept(self, model: str, concept_id: int, *, version: int = 0) -> Concept:
        request = pb.GetConceptRequest(model=model, version=version, concept_id=concept_id)
        with _typed_errors(self._address):
            return wire.concept(self._stub.GetConcept(request, timeout=self._timeout))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. Create it on the event loop that will use it."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, timeout: float | None = 60) -> None:
        self._address, self._timeout = address, timeout
        self._channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = PredictionServiceStub(self._channel)

    async def predict(
        self, model: str, input: Input, *, version: int = 0, **options: Unpack[Options]
    ) -> Prediction:
        request = _predict_request(model, version, input, options)
        with _typed_errors(self._address):
            return wire.prediction(await self._stub.Predict(request, timeout=self._timeout))

    async def predict_batch(
        self, model: str, inputs: Iterable[Input], *, version: int = 0, **options: Unpack[Options]
    ) -> list[Outcome]:
        batch = _Batch(model, version, inputs, options)
        with _typed_errors(self._address):
            reply = await self._stub.PredictBatch(batch.request, timeout=self._timeout)
        return batch.outcomes(reply)

    async def list_models(self) -> list[ModelInfo]:
        with _typed_errors(self._address):
            reply = await self._stub.ListModels(pb.ListModelsRequest(), timeout=self._timeout)
        return [wire.model_info(model) for model in reply.models]

    async def get_model(self, model: str, *, version: int = 0) -> ModelInfo:
        request = pb.GetModelRequest(model=model, version=version)
        with _typed_errors(self._address):
            reply = await self._stub.GetModel(request, timeout=self._timeout)
        return wire.model_info(reply.model)

    async def get_concept(self, model: str, concept_id: int, *, version: int = 0) -> Concept:
        request = pb.GetConceptRequest(model=model, version=version, concept_id=concept_id)
        with _typed_errors(self._address):
            return wire.concept(await self._stub.GetConcept(request, timeout=self._timeout))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _predict_request(model: str, version: int, input: Input, options: Options) -> pb.PredictRequest:
    return pb.PredictRequest(
        model=model,
        version=version,
        input=wire.input_message(input),
        options=wire.options_message(options),
    )


class _Batch:
    """A batch request. An input that can't even be sent, like a missing file, fails alone."""

    def __init__(self, model: str, version: int, inputs: Iterable[Input], options: Options) -> None:
        self.request = pb.PredictBatchRequest(
            model=model, version=version, options=wire.options_message(options)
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


@contextmanager
def _typed_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        message = error.details() or error.code().name
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            message = f"no server is ready at {address} ({message})"
        raise error_from_status(error.code(), message) from None
