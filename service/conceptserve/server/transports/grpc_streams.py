"""PredictStream: many requests on one call, answered in order. For the event loop."""

import asyncio
from collections import deque
from collections.abc import Mapping
from itertools import count
from time import monotonic
from typing import Any, cast

from conceptserve.errors import (
    ConceptServeError,
    DeadlineExceededError,
    OverloadedError,
    UnavailableError,
)
from conceptserve.protocol import protobuf_form
from conceptserve.protocol.headers import AUTHORIZATION
from conceptserve.protocol.limits import MB
from conceptserve.protocol.protobuf_requests import parse
from conceptserve.protocol.requests import Request, read_request
from conceptserve.server.service import PredictionService
from conceptserve.server.telemetry.calls import Call, CallTracker, public_error
from conceptserve.server.transports.receiver import Receiver
from conceptserve.v1 import prediction_pb2 as pb

MAX_STREAMS = 256
# A stream reads no further while it holds this much whose results it has not written.
_MOST_REQUESTS, _MOST_BYTES = 256, 16 * MB
_ADMISSION_SECONDS = 60  # after this long, a request that a busy model keeps refusing fails
_WRITE_SECONDS = 120
_GATHER_SECONDS = 0.05
_ID_CHARACTERS = 108  # of the stream's id, which leaves room for a position


class Streams:
    """A server's open streams."""

    def __init__(self, service: PredictionService, receiver: Receiver, calls: CallTracker) -> None:
        self._shared = service, receiver, calls
        self._receiver = receiver
        self._open: set[_Stream] = set()

    async def serve(self, context: Any, stream_id: str, headers: Mapping[str, str]) -> None:
        """Returns when the client has finished and has every result. Raises to end it early."""
        self._receiver.authorise(headers.get(AUTHORIZATION, ""))
        if len(self._open) >= MAX_STREAMS:
            raise OverloadedError(f"the server has its limit of {MAX_STREAMS} open streams")
        self._open.add(stream := _Stream(*self._shared, context, stream_id, headers))
        try:
            await stream.write_results()
        finally:
            self._open.remove(stream)
            stream.cancel()

    def close(self) -> None:
        """Ends each stream once it has answered what it has read."""
        for stream in self._open:
            stream.reader.cancel()


class _Stream:
    """One task reads requests, one answers each, and the call's own task writes the results.

    gRPC hands over one message at a time. Requests that arrive while results are being written
    therefore wait until the writing pauses, and then start together, so that they share a batch.
    """

    def __init__(
        self,
        service: PredictionService,
        receiver: Receiver,
        calls: CallTracker,
        context: Any,
        stream_id: str,
        headers: Mapping[str, str],
    ) -> None:
        self._service, self._receiver, self._calls = service, receiver, calls
        self._context = context
        self._unstarted: list[tuple[Call, Request | Exception]] = []
        self._answers: deque[tuple[Call, asyncio.Task[bytes]]] = deque()
        self._unended: set[Call] = set()
        self._requests = self._bytes = 0  # read, and not yet written
        self._is_gathering = False
        self._changed, self._written = asyncio.Event(), asyncio.Event()
        self.reader = asyncio.create_task(self._read(stream_id[:_ID_CHARACTERS], headers))
        self.reader.add_done_callback(lambda _: self._changed.set())

    async def write_results(self) -> None:
        while self._requests or not self.reader.done():
            self._start()
            if self._answers:
                await self._answers[0][1]
                await self._write_finished()
            else:
                self._changed.clear()
                await self._changed.wait()
        if self.reader.cancelled():
            raise UnavailableError("the server is stopping")
        if error := self.reader.result():
            raise error

    def cancel(self) -> None:
        self.reader.cancel()
        for _, answer in self._answers:
            if not (answer.cancel() or answer.cancelled()):
                answer.exception()  # or asyncio would log it
        while self._unended:
            self._calls.end(self._unended.pop(), asyncio.CancelledError())

    async def _read(self, stream_id: str, headers: Mapping[str, str]) -> ConceptServeError | None:
        """Returns the reason why it stopped before the client had finished, if it did."""
        for position in count():
            if not isinstance(body := await self._context.read(), bytes):
                break
            try:  # for each request, since the token may be withdrawn, or the server may stop
                self._receiver.authorise(headers.get(AUTHORIZATION, ""))
            except ConceptServeError as error:
                return error
            call = self._calls.begin("grpc", "PredictStream", "", None, headers)
            call.id, call.size, window = f"{stream_id}+{position}", len(body), _MOST_REQUESTS
            self._unended.add(call)
            try:
                request = read_request(cast(pb.PredictRequest, parse(pb.PredictRequest, body)))
                window = min(window, self._service.window(request.model))
                self._unstarted.append((call, request))
            except Exception as error:
                self._unstarted.append((call, error))
            self._requests += 1
            self._bytes += call.size
            if not self._is_gathering:
                self._start()
                self._changed.set()
            while self._requests >= window or self._bytes >= _MOST_BYTES:
                self._written.clear()
                await self._written.wait()
        return None

    def _start(self) -> None:
        for call, request in self._unstarted:
            self._answers.append((call, asyncio.create_task(self._answer(call, request))))
        self._unstarted.clear()

    async def _write_finished(self) -> None:
        self._is_gathering = True
        # If the client is slow to read, the waiting requests must not wait for it: shutdown
        # waits for them.
        timer = asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._stop_gathering)
        try:
            async with asyncio.timeout(_WRITE_SECONDS):
                while self._answers and self._answers[0][1].done():
                    call, answer = self._answers.popleft()
                    await self._context.write(answer.result())
                    self._requests -= 1
                    self._bytes -= call.size
                    self._written.set()
        except TimeoutError:
            raise DeadlineExceededError(
                f"the client left its results unread for {_WRITE_SECONDS} s"
            ) from None
        finally:
            timer.cancel()
        self._is_gathering = False

    def _stop_gathering(self) -> None:
        self._is_gathering = False
        self._start()

    async def _answer(self, call: Call, request: Request | Exception) -> bytes:
        """A PredictResult. Raises only if another server should take over the stream."""
        try:
            if isinstance(request, Exception):
                raise request
            body = await self._predict(call, request)
        except Exception as error:
            self._end(call, error)
            if isinstance(error, UnavailableError):
                raise
            return protobuf_form.failed(public_error(error, call))
        self._end(call, None)
        return body

    async def _predict(self, call: Call, request: Request) -> bytes:
        """It waits for a busy model. The stream then fills and stops reading, as it should."""
        while True:
            try:
                return await self._service.predict(request, call, protobuf_form.streamed)
            except OverloadedError as refusal:
                if monotonic() - call.start > _ADMISSION_SECONDS:
                    raise
                pause = refusal.retry_after
            await asyncio.sleep(pause)

    def _end(self, call: Call, error: Exception | None) -> None:
        if call in self._unended:
            self._unended.remove(call)
            self._calls.end(call, error)
