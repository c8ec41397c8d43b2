"""A client's `predict_stream`, which goes on over a new call if one ends early."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from copy import copy
from queue import SimpleQueue
from typing import Any

import grpc

from conceptserve.client.connection import Attempts, CallPolicy
from conceptserve.client.kinds import TextColumns, depends_on_kind
from conceptserve.errors import (
    ConceptServeError,
    InvalidInputError,
    LimitError,
    NotFoundError,
    UnavailableError,
)
from conceptserve.explain.options import Options
from conceptserve.inputs.raw import Input, each_input, is_pandas_data
from conceptserve.protocol.reading import read_outcome
from conceptserve.protocol.requests import input_message, option_fields, request_message
from conceptserve.results import Outcome
from conceptserve.v1 import prediction_pb2 as pb

_READ_AHEAD = 256  # inputs that have been taken, and whose outcomes the caller has not


class _Unanswered:
    """The requests that a new call must send again. Thread-safe."""

    def __init__(
        self,
        policy: CallPolicy,
        model: str,
        version: int,
        options: Options,
        request_id: str,
        text_columns: TextColumns,
    ) -> None:
        self._model, self._text_columns = (model, version), text_columns
        self._shared = {"model": model, "version": version, **option_fields(options)}
        self._empty = request_message(pb.PredictRequest, **self._shared)
        self._policy, self._request_id = copy(policy), request_id
        self._policy.timeout = None
        self.attempts = Attempts(self._policy, self._empty, request_id)
        # Each has the error of an input that couldn't be sent. An empty request holds its place.
        self._requests: deque[tuple[pb.PredictRequest, ConceptServeError | None]] = deque()
        self._answered = self._answered_at_last_failure = 0
        self._queue: Any = SimpleQueue()
        self._is_finished = False
        self._inputs_error: Exception | None = None
        self._lock = threading.Lock()

    def add(self, value: Input, text_column: str | None) -> None:
        try:
            request = pb.PredictRequest(input=input_message(value, text_column), **self._shared)
        except InvalidInputError as unsendable:
            self.add_failure(unsendable)
        else:
            self._add(request, None)

    def add_failure(self, error: ConceptServeError) -> None:
        self._add(self._empty, error)

    def _add(self, request: pb.PredictRequest, error: ConceptServeError | None) -> None:
        with self._lock:
            self._requests.append((request, error))
            self._queue.put_nowait(request)

    def finish(self, error: Exception | None = None) -> None:
        """No more inputs will come. `error` is what their iterator raised."""
        with self._lock:
            self._is_finished, self._inputs_error = True, error
            self._queue.put_nowait(None)

    def send_through(self, queue: Any) -> None:
        """Gives a new call's queue the unanswered requests, and all later ones. None ends it."""
        with self._lock:
            self._queue = queue
            for request, _ in self._requests:
                queue.put_nowait(request)
            if self._is_finished:
                queue.put_nowait(None)

    def outcome(self, result: pb.PredictResult) -> Outcome:
        with self._lock:
            _, error = self._requests.popleft()
        self._answered += 1
        outcome = error or read_outcome(result)
        self._text_columns.doubts(self._model, outcome)
        return outcome

    def end(self) -> None:
        """After a call has ended with no error."""
        if self._inputs_error:
            raise self._inputs_error
        if self._requests or not self._is_finished:
            raise UnavailableError("the stream was closed before every input was answered")

    def largest_without_model(self) -> pb.PredictRequest:
        """A server refuses it for its size or token, as it did the stream, but never runs it."""
        with self._lock:
            requests = [self._empty, *(request for request, _ in self._requests)]
        (largest := copy(max(requests, key=lambda one: one.ByteSize()))).model = ""
        return largest

    def pause_after(self, failure: grpc.RpcError) -> float:
        """Seconds to wait before the next call. Raises the error if there should be none."""
        is_idle = not (self._requests or self._is_finished)
        if self._answered > self._answered_at_last_failure or is_idle:
            # The retries count anew, and the id says where the new call's positions start.
            self._answered_at_last_failure, given = self._answered, self._request_id
            request_id = f"{given[:80]}+{self._answered}" if given and self._answered else given
            self.attempts = Attempts(self._policy, self._empty, request_id)
        if isinstance(error := self.attempts.to_error(failure), LimitError):
            with self._lock:  # gRPC ends the whole call for one request that is too large
                sizes = [0 if e else request.ByteSize() for request, e in self._requests]
                if any(sizes):
                    self._requests[sizes.index(max(sizes))] = self._empty, error
                    return 0
        return self.attempts.pause_after(failure)


def stream(
    stubs: Iterator[Any],
    policy: CallPolicy,
    inputs: Iterable[Input],
    text_column: Callable[[], str | None],
    *request: Any,
) -> Iterator[Outcome]:
    """`stubs` rotates over the connections. Another thread reads the inputs."""
    unanswered, column = _Unanswered(policy, *request), None
    if is_pandas_data(inputs):
        with suppress(NotFoundError):  # which each input is then told
            column = text_column()
    values = each_input(inputs, column)
    room, closed = threading.Semaphore(_READ_AHEAD), threading.Event()

    def feed() -> None:
        try:
            for value in values:
                try:
                    own = text_column() if column is None and depends_on_kind(value) else column
                    unanswered.add(value, own)
                except NotFoundError as error:
                    unanswered.add_failure(error)
                room.acquire()
                if closed.is_set():
                    return
        except Exception as error:
            unanswered.finish(error)
        else:
            unanswered.finish()

    threading.Thread(target=feed, name="predict_stream", daemon=True).start()
    try:
        while True:
            unanswered.send_through(queue := SimpleQueue[pb.PredictRequest | None]())
            call = next(stubs).PredictStream(
                iter(queue.get, None), metadata=unanswered.attempts.metadata
            )
            try:
                for result in call:
                    room.release()
                    yield unanswered.outcome(result)
                break
            except grpc.RpcError as failure:
                pause = unanswered.pause_after(failure)
            finally:
                call.cancel()
                queue.put(None)  # which ends the thread on which gRPC reads it
            time.sleep(pause)
    finally:
        closed.set()
        room.release()
    unanswered.end()


async def async_stream(
    stubs: Iterator[Any],
    policy: CallPolicy,
    inputs: Iterable[Input] | AsyncIterable[Input],
    text_column: Callable[[], Awaitable[str | None]],
    *request: Any,
) -> AsyncIterator[Outcome]:
    unanswered, room = _Unanswered(policy, *request), asyncio.Semaphore(_READ_AHEAD)
    column = None
    if is_pandas_data(inputs):
        with suppress(NotFoundError):
            column = await text_column()
    values = inputs if isinstance(inputs, AsyncIterable) else _as_async(each_input(inputs, column))

    async def feed() -> None:
        try:
            async for value in values:
                try:
                    own = (
                        await text_column() if column is None and depends_on_kind(value) else column
                    )
                    unanswered.add(value, own)
                except NotFoundError as error:
                    unanswered.add_failure(error)
                await room.acquire()
        except Exception as error:
            unanswered.finish(error)
        else:
            unanswered.finish()

    async def requests(queue: asyncio.Queue[Any]) -> AsyncIterator[pb.PredictRequest]:
        while (message := await queue.get()) is not None:
            yield message

    feeder = asyncio.create_task(feed())
    try:
        while True:
            unanswered.send_through(queue := asyncio.Queue[pb.PredictRequest | None]())
            stub = next(stubs)
            call = stub.PredictStream(requests(queue), metadata=unanswered.attempts.metadata)
            try:
                async for result in call:
                    room.release()
                    yield unanswered.outcome(result)
                break
            except grpc.RpcError as failure:
                pause = unanswered.pause_after(await _real_failure(failure, stub, unanswered))
            finally:
                call.cancel()
                queue.put_nowait(None)
            await asyncio.sleep(pause)
    finally:
        feeder.cancel()
    unanswered.end()


async def _real_failure(failure: grpc.RpcError, stub: Any, unanswered: _Unanswered) -> Any:
    """grpc.aio reports INTERNAL in place of the server's status if a write was in progress."""
    if failure.code() != grpc.StatusCode.INTERNAL:
        return failure
    metadata = unanswered.attempts.metadata
    try:
        await stub.Predict(unanswered.largest_without_model(), metadata=metadata, timeout=60)
    except grpc.RpcError as refusal:
        if refusal.code() != grpc.StatusCode.INVALID_ARGUMENT:
            return refusal
    no_metadata = grpc.aio.Metadata()
    return grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, no_metadata, no_metadata, "it ended")


async def _as_async(values: Iterable[Input]) -> AsyncIterator[Input]:
    for value in values:
        yield value
