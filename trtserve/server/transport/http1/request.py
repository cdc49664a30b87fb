"""One request, as the handlers see it."""

from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, cast

from trtserve.core.errors import InputError, ServerError
from trtserve.protocol.calls import Call, Outcome
from trtserve.server.api.rest.exchange import Endpoint, HttpError, error_reply
from trtserve.server.transport.dispatcher import Work
from trtserve.server.transport.http2.messages import INFLATED_ON_THE_LOOP, WINDOW_BITS, inflate, too_large

if TYPE_CHECKING:
    from trtserve.server.transport.http1.connection import Connection


class Request:
    """As much of a `Call` as HTTP's handlers use. Any thread may finish it."""

    cancelled = is_over = is_last = False
    method = target = b""
    size = 0  # Of the body so far.
    refusal: Exception | None = None  # Then the rest of it is dropped as it comes.
    on_close: Work | None = None
    endpoint: Endpoint

    def __init__(self, connection: "Connection") -> None:
        self._connection, self.may_run_models = connection, connection.service.may_run_models
        self.headers: dict[bytes, bytes] = {}
        self.chunks: list[bytes] = []

    def watch(self, on_close: Work | None = None) -> None:
        """Its connection always does, and calls `on_close` if the client goes first."""
        self.on_close = on_close or self.on_close

    def defer(self, work: Work) -> None:
        self._connection.service.dispatcher.deferred.append(work)

    def finish(self, outcome: Outcome) -> None:
        reply = error_reply(outcome) if isinstance(outcome, Exception) else outcome
        dispatcher = self._connection.service.dispatcher
        if get_ident() != dispatcher.thread:
            dispatcher.post(partial(self.finish, reply))
        elif not self.is_over:
            self.is_over = True
            self._connection.answer(self, reply)

    def start(self) -> None:
        if self.refusal is not None:
            self.finish(self.refusal)
            return
        body, self.chunks = b"".join(self.chunks), []
        encoding = self.headers.get(b"content-encoding", b"identity").lower()
        if encoding == b"identity":
            self._handle(body)
        elif encoding not in WINDOW_BITS:
            self.finish(HttpError(415, f"this server lacks the encoding {encoding[:40]!r}: use gzip or deflate"))
        else:
            self._inflate(body, encoding, INFLATED_ON_THE_LOOP)

    def _inflate(self, body: bytes, encoding: bytes, limit: int) -> None:
        service = self._connection.service
        largest = service.limits.message_bytes
        try:
            whole = None if self.cancelled else inflate(body, encoding, min(limit, largest))
        except ServerError as error:
            self.finish(InputError(str(error)))
            return
        if whole is not None:
            service.dispatcher.post(partial(self._handle_inflated, whole))
        elif limit < largest:
            service.inflater.submit(self._inflate, body, encoding, largest)
        else:
            self.finish(HttpError(413, str(too_large(None, largest))))

    def _handle_inflated(self, body: bytes) -> None:
        if not self.cancelled:
            self._connection.hold(self, max(0, len(body) - self.size))
            self._handle(body) if self.refusal is None else self.finish(self.refusal)

    def _handle(self, body: bytes) -> None:
        try:
            self.endpoint(self.headers, body, cast(Call, self))
        except Exception as error:
            self.finish(error)
