"""Authorising a call and reading its request within the size limits, for every transport."""

from collections.abc import Awaitable, Callable

from conceptserve.errors import LimitError, UnavailableError
from conceptserve.protocol.limits import MB
from conceptserve.server.settings import Settings
from conceptserve.server.telemetry.calls import Call
from conceptserve.server.transports.credentials import Credentials
from conceptserve.server.transports.uploads import MAX_UNREAD, UploadLimiter


class Receiver:
    """Use it only on the event loop."""

    def __init__(self, settings: Settings, credentials: Credentials) -> None:
        self.credentials = credentials
        self.max_bytes = settings.max_request_mb * MB
        self._accepting = True
        # Requests that declare a large size have a separate queue.
        self._uploads = UploadLimiter(slots=8, slot_seconds=0.1, max_slow=64)
        self._large_uploads = UploadLimiter(slots=2, slot_seconds=1, max_slow=16)
        self._starts = UploadLimiter(slots=MAX_UNREAD, slot_seconds=1, max_slow=64)

    def authorise(self, authorization: str) -> None:
        if not self._accepting:
            raise UnavailableError("the server is stopping")
        self.credentials.authorise(authorization)

    async def receive(
        self, call: Call, declared_size: int, read: Callable[[], Awaitable[object]]
    ) -> bytes:
        """`declared_size` is the size that the caller states, or 0."""
        if declared_size > self.max_bytes:
            raise self.too_large(declared_size)
        body = await (self._large_uploads if declared_size > MB else self._uploads).receive(read)
        if not isinstance(body, bytes):  # if it was too large, gRPC has already told the client
            raise LimitError(f"got no request; expected one of at most {self.max_bytes // MB} MiB")
        call.size = len(body)
        return body

    async def receive_start(self, read: Callable[[], Awaitable[object]]) -> None:
        """Runs a `read` that stops after a few kilobytes. It takes no slot, and so never waits."""
        await self._starts.receive(read)

    def too_large(self, size: int) -> LimitError:
        return LimitError(
            f"the request is {size / MB:.1f} MiB, over the limit of {self.max_bytes // MB}; "
            "send fewer or smaller inputs, or raise the server's --max-request-mb"
        )

    def close(self) -> None:
        self._accepting = False
        for limiter in (self._starts, self._uploads, self._large_uploads):
            limiter.close()
