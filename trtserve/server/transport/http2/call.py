"""One call: an HTTP/2 stream, as the handlers see it."""

import asyncio
from concurrent.futures import Future
from functools import partial
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING

from trtserve.core.errors import InputError, ServerError
from trtserve.protocol.calls import Content, Done, Metadata, Outcome, Route
from trtserve.protocol.messages import Message
from trtserve.protocol.payloads import parse, serialize
from trtserve.protocol.status import refusal
from trtserve.server.transport.dispatcher import Work
from trtserve.server.transport.http2 import headers
from trtserve.server.transport.http2.messages import (
    COPIED_BYTES,
    INFLATED_ON_THE_LOOP,
    PREFIX_BYTES,
    Inbox,
    inflate,
    too_large,
)

if TYPE_CHECKING:
    from trtserve.server.transport.http2.connection import Connection

_EXPIRED = "the call's deadline passed"
_UNSENT = "the rest of the request took too long to arrive"
_UNREAD = "the request waited too long for the client to read earlier replies"


class Call:
    """`read`, `write` and `finish` pass to the loop, where everything else happens.

    Most calls are one small message each way, so whatever only the others need starts as a class attribute.
    """

    cancelled = False
    may_run_models = True
    is_over = False  # Its status is queued, or the client has gone.
    input_ended = False
    sent_headers = False
    deadline: float | None = None
    encoding: bytes | None = None
    waiting_since: float | None = None  # For the client: to send a message's next window, or to read earlier replies.
    _inbox: Inbox | None = None
    _reader: Done | None = None
    _on_close: Work | None = None
    _timer: asyncio.TimerHandle | None = None
    _is_paused = _has_reservation = False
    _progress = 0

    def __init__(self, connection: "Connection", stream: int, route: Route, fields: headers.Headers) -> None:
        self._connection, self.stream, self._route, self._fields = connection, stream, route, fields

    def metadata(self) -> Metadata:
        return headers.metadata(self._fields)

    def defer(self, work: Work) -> None:
        self._connection.dispatcher.deferred.append(work)

    def watch(self, on_close: Work | None = None) -> None:
        dispatcher, self._on_close = self._connection.dispatcher, on_close or self._on_close
        if self.is_over:
            self._release()
        elif self.deadline is not None and self._timer is None:
            self._timer = dispatcher.loop.call_later(max(0, self.deadline - monotonic()), dispatcher.post, self._expire)

    def read(self, then: Done) -> None:
        self._connection.dispatcher.post(partial(self._read, then))

    def write(self, message: Message, then: Work) -> None:
        content = serialize(message)
        if isinstance(content, Exception):
            self.finish(content)
        else:
            self._connection.dispatcher.post(partial(self._connection.send_message, self, content, then))

    def finish(self, outcome: Outcome | None = None) -> None:
        if type(outcome) is not bytes and outcome is not None:
            outcome = outcome if isinstance(outcome, Exception) else serialize(outcome)
            outcome = refusal(outcome) if isinstance(outcome, Exception) else outcome
        dispatcher = self._connection.dispatcher
        if get_ident() != dispatcher.thread:
            dispatcher.post(partial(self.finish, outcome))
        elif not self.is_over:
            self.is_over = True
            self._connection.send_end(self, outcome)
            if self._inbox is not None or self._on_close or self._timer or self._has_reservation:
                self._release()

    def abandon(self) -> None:
        """The stream is closed."""
        if not self.is_over:
            self.cancelled = self.is_over = True
            self._release()

    def end_if_stalled(self, now: float) -> None:
        if self.waiting_since is None:
            if not (self.is_over or self.input_ended or self._inbox or self._route.client_streams):
                self.waiting_since = now  # Only its headers have come.
        elif now - self.waiting_since > self._connection.limits.stall_seconds:
            self.cancelled = True
            self.finish(ServerError("DEADLINE_EXCEEDED", _UNREAD if self.input_ended else _UNSENT))

    def start(self, content: Content | None) -> None:
        """Give the handler its request, or None where the client streams."""
        if self.is_over:
            return
        if self.deadline is not None and self.deadline <= monotonic():
            self._expire()
            return
        route = self._route
        try:
            route.handler(None if content is None else parse(route, content), self)
        except Exception as error:
            self.finish(error)

    def receive(self, data: bytes, ends: bool) -> None:
        self.input_ended, connection = ends, self._connection
        if self.is_over:
            return
        size = len(data) - PREFIX_BYTES
        # Read as one number, the prefix equals the size only if its flag is 0.
        is_lone_message = ends and self._inbox is None and int.from_bytes(data[:PREFIX_BYTES], "big") == size
        if is_lone_message and not self._route.client_streams and connection.admits_at_once(size):
            self.waiting_since = None
            self.start(data[PREFIX_BYTES:] if size <= COPIED_BYTES else memoryview(data)[PREFIX_BYTES:])
            return
        if self._inbox is None:
            self._inbox = Inbox()
        self._inbox.add(data)
        self._progress += len(data)
        connection.budget.held += len(data)
        self.advance()

    def _read(self, then: Done) -> None:
        if not self.is_over:
            self._reader = then
            self.advance()

    def advance(self) -> None:
        """Hand over the next message if it is whole and wanted, and let the client send only what is needed."""
        if self.is_over or (inbox := self._inbox) is None:
            return
        try:
            self._advance(inbox)
        except (ServerError, InputError) as error:
            self.cancelled = True
            self.finish(error)

    def _advance(self, inbox: Inbox) -> None:
        connection, streams = self._connection, self._route.client_streams
        limits, budget = connection.limits, connection.budget
        size = inbox.next_size(limits.message_bytes)
        if size is not None and size <= len(inbox):
            waited_since, self.waiting_since = self.waiting_since, None
            if not streams and size < len(inbox):
                raise ServerError("INTERNAL", "the call has more than one request message, expected one")
            if self._reader is not None or (not streams and self.input_ended and connection.admits(self)):
                self._hand_over(inbox, size)
                return
            if streams:
                self._pause(len(inbox) > COPIED_BYTES)
            else:
                self.waiting_since = waited_since or monotonic()
        elif self.input_ended:
            self._end_input(inbox)
            return
        else:
            may_send = True
            if size is not None and size > limits.window_bytes:
                may_send = self._reserve(size)
            self._pause(not may_send)
            if not (may_send and inbox):
                self.waiting_since = None
            elif self.waiting_since is None or self._progress >= limits.window_bytes:
                self.waiting_since, self._progress = monotonic(), 0
        if budget.held > budget.limit and not budget.is_granted(self):
            raise ServerError("RESOURCE_EXHAUSTED", "the server holds too many unfinished requests: try again later")

    def _reserve(self, size: int) -> bool:
        # A stream that is not being read would keep its share for as long as its client leaves the replies unread.
        if self._route.client_streams and self._reader is None:
            return False
        self._has_reservation = True
        return self._connection.budget.reserve(self, size, partial(self._connection.dispatcher.post, self.advance))

    def _end_input(self, inbox: Inbox) -> None:
        if inbox:
            raise ServerError("INTERNAL", "the request ends within a message, expected a whole one")
        if not self._route.client_streams:
            raise InputError("the call has no request message, expected one")
        reader, self._reader = self._reader, None
        if reader is not None:
            reader(None)

    def _hand_over(self, inbox: Inbox, size: int) -> None:
        connection, reader, self._reader = self._connection, self._reader, None
        is_compressed, content = inbox.take(size)
        connection.budget.held -= size
        if not self._route.client_streams:
            self._inbox = None
        limit = connection.limits.message_bytes
        whole = inflate(content, self.encoding, min(limit, INFLATED_ON_THE_LOOP)) if is_compressed else content
        if whole is not None:
            self._deliver(reader, whole)
            return

        def inflated(future: Future[bytes | None]) -> None:
            connection.budget.held -= size
            outcome = future.exception() or future.result() or too_large(None, limit)
            if not isinstance(outcome, bytes):
                self.finish(outcome)
            elif not self.is_over:
                self._deliver(reader, outcome)

        connection.budget.held += size
        future = connection.inflaters.submit(lambda: None if self.is_over else inflate(content, self.encoding, limit))
        future.add_done_callback(lambda done: connection.dispatcher.post(partial(inflated, done)))

    def _deliver(self, reader: Done | None, content: Content) -> None:
        self._give_back_reservation()
        if reader is None:
            self.start(content)
            return
        try:
            request = parse(self._route, content)
        except InputError as error:
            request = error
        reader(request)

    def _pause(self, paused: bool) -> None:
        # Again while it stays paused: the client's late acknowledgement of our settings would open the window.
        if (paused or self._is_paused) and not self.input_ended:
            self._is_paused = paused
            self._connection.set_window(self.stream, is_open=not paused)

    def _give_back_reservation(self) -> None:
        if self._has_reservation:
            self._has_reservation = False
            self._connection.budget.release(self)

    def _expire(self) -> None:
        if not self.is_over:
            self.cancelled = True
            self.finish(ServerError("DEADLINE_EXCEEDED", _EXPIRED))

    def _release(self) -> None:
        if self._inbox is not None:
            self._connection.budget.held -= len(self._inbox)
        self._give_back_reservation()
        if self._timer is not None:
            self._timer.cancel()
        if self._on_close is not None:
            self._connection.dispatcher.post(self._on_close)
        self._inbox = self._reader = self._timer = self._on_close = self.waiting_since = None
