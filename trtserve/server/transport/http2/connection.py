"""One client's connection: from bytes to calls, and back."""

import asyncio
import logging
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import ngh2
from ngh2 import DataReceived, ErrorCode, NGH2Error, RequestReceived, Setting, StreamClosed

from trtserve.core.errors import ServerError
from trtserve.protocol.auth import check_authorization
from trtserve.protocol.calls import Route
from trtserve.server.transport.dispatcher import Dispatcher, Work
from trtserve.server.transport.http2 import headers
from trtserve.server.transport.http2.budget import Budget
from trtserve.server.transport.http2.call import Call
from trtserve.server.transport.http2.messages import PREFIX_BYTES, WINDOW_BITS
from trtserve.server.transport.limits import Limits
from trtserve.server.transport.origins import OriginPolicy

log = logging.getLogger("trtserve")
_LARGEST_WINDOW = 2**31 - 1  # For the connection, so that a paused stream holds up no other.
_STREAM_UNSENT_BYTES = 256 << 10  # A stream's write is done once no more than this is waiting for the client.
_SOCKET_UNSENT_BYTES = 1 << 20
_CANCELLATIONS = (
    20_000,
    2_000,
)  # At once, and then each second. The library's default fails a client whose calls expire.
_GOODBYE = b"goodbye."
_NO_ROUTE = Route(None, lambda request, call: None)


@dataclass
class Shared:
    """What a server's connections have in common."""

    routes: Mapping[bytes, Route]
    policy: OriginPolicy
    limits: Limits
    dispatcher: Dispatcher
    budget: Budget
    inflaters: Executor
    scratch: memoryview  # Every read lands here, and is consumed before the next.
    connections: dict["Connection", None] = field(default_factory=dict)
    stopping: bool = False


class Connection(asyncio.BufferedProtocol):
    def __init__(self, shared: Shared) -> None:
        self._shared, self._routes, self.dispatcher = shared, shared.routes, shared.dispatcher
        self.limits, self.budget, self.inflaters = shared.limits, shared.budget, shared.inflaters
        self.calls: dict[int, Call] = {}
        self.opened = self.last_heard = self.last_call = monotonic()
        self.is_greeted = False
        self.pinged_since: float | None = None  # While a ping is unanswered.
        self.leaving_since: float | None = None  # When it was told to open no more calls.
        self.closing_since: float | None = None
        self._transport: Any = None
        self._is_paused = self._said_last_stream = False
        self._held: dict[Call, None] = {}  # Whole requests that wait for the client to read earlier replies.
        self._writers: dict[int, Work] = {}
        self._unwanted: dict[int, bool] = {}  # Answered streams that may still send; True where the answer has a body.
        settings = ngh2.Configuration(
            max_inbound_header_list_size=self.limits.header_bytes, stream_reset_rate_limit=_CANCELLATIONS
        )
        self._h2 = ngh2.Connection(ngh2.Role.SERVER, settings)

    def connection_made(self, transport: Any) -> None:
        self._transport, limits, others = transport, self.limits, self._shared.connections
        if len(others) >= limits.connections and (idle := [each for each in others if not each.calls]):
            min(idle, key=lambda each: each.last_call).abort()
        if len(others) >= limits.connections or self._shared.stopping:
            self.abort()
            return
        others[self] = None
        transport.set_write_buffer_limits(_SOCKET_UNSENT_BYTES)
        self._h2.initiate_connection(
            {
                Setting.MAX_CONCURRENT_STREAMS: limits.streams,
                Setting.INITIAL_WINDOW_SIZE: limits.window_bytes,
                Setting.MAX_FRAME_SIZE: limits.frame_bytes,
                Setting.MAX_HEADER_LIST_SIZE: limits.header_bytes,
            }
        )
        self._h2.set_local_window_size(_LARGEST_WINDOW)
        self.dispatcher.post(self.flush)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._shared.scratch

    def buffer_updated(self, nbytes: int) -> None:
        if self.closing_since is not None:
            return
        dispatcher, h2 = self.dispatcher, self._h2
        was_due, dispatcher.is_due = dispatcher.is_due, True
        self.last_heard = monotonic()
        try:
            h2.receive_data(self._shared.scratch[:nbytes])
            self._handle(h2.events())
            dispatcher.unflushed[self] = None
        except Exception as error:
            if not isinstance(error, NGH2Error | ValueError):
                log.exception("a connection failed unexpectedly")
            self.abort()
        if len(self._shared.connections) == 1 and not was_due:
            dispatcher.pump()
        elif not was_due:  # After the other connections' reads, so that their requests can be merged.
            dispatcher.loop.call_soon(dispatcher.pump)

    def _handle(self, events: list[Any]) -> None:
        calls = self.calls
        for event in events:
            kind = type(event)
            if kind is DataReceived:
                if (call := calls.get(event.stream_id)) is not None:
                    call.receive(event.data, event.end_stream)
            elif kind is RequestReceived:
                self._open(event)
            elif kind is StreamClosed:
                if (call := calls.pop(event.stream_id, None)) is not None and not call.is_over:
                    call.abandon()
                    self._held.pop(call, None)
                self.last_call = self.last_heard
            elif kind is ngh2.TrailersReceived and event.stream_id in calls:
                calls[event.stream_id].receive(b"", True)
            elif kind is ngh2.SettingsReceived:
                self.is_greeted = True
            elif kind is ngh2.PingAcknowledged:
                self.pinged_since = None
                if event.opaque_data == _GOODBYE and self.leaving_since is not None:
                    self.name_last_stream()
            elif kind is ngh2.ConnectionClosed:
                self._close()

    def _open(self, event: RequestReceived) -> None:
        stream, fields = event.stream_id, dict(event.headers)
        route = self._routes.get(fields.get(b":path", b""), _NO_ROUTE)
        call = self.calls[stream] = Call(self, stream, route, event.headers)
        if fields.get(b":method") != b"POST" or not fields.get(b"content-type", b"").startswith(b"application/grpc"):
            self._refuse_plain_http(call, b"415" if fields.get(b":method") == b"POST" else b"405", event.end_stream)
            return
        try:
            self._shared.policy.check(fields.get(b":authority") or fields.get(b"host"), fields.get(b"origin"))
            if route is _NO_ROUTE:
                method = fields.get(b":path", b"").decode(errors="replace")
                raise ServerError("UNIMPLEMENTED", f"this server has no method {method!r}")
            if route.token is not None:
                check_authorization(route.token, fields.get(b"authorization"))
            if b"grpc-timeout" in fields:
                call.deadline = self.last_heard + headers.timeout_seconds(fields[b"grpc-timeout"])
            if b"grpc-encoding" in fields:
                call.encoding = encoding = fields[b"grpc-encoding"]
                if encoding != b"identity" and encoding not in WINDOW_BITS:
                    raise ServerError(
                        "UNIMPLEMENTED", f"this server lacks the encoding {encoding!r}: use gzip or deflate"
                    )
        except ServerError as error:
            call.input_ended = event.end_stream
            call.finish(error)
            return
        if route.client_streams:
            call.start(None)
        if event.end_stream:
            call.receive(b"", True)

    def _refuse_plain_http(self, call: Call, status: bytes, input_ended: bool) -> None:
        call.is_over = True
        with suppress(NGH2Error):
            self._h2.send_response(call.stream, ((b":status", status),), end_stream=True)
        if not input_ended:
            self._unwanted[call.stream] = False

    def admits_at_once(self, size: int) -> bool:
        limits = self.limits
        return size <= limits.message_bytes and not self._held and self._h2.queued_body_size() <= limits.unsent_bytes

    def admits(self, call: Call) -> bool:
        """Whether a whole request may start. If not, it is advanced again when its turn comes."""
        if self._h2.queued_body_size() <= self.limits.unsent_bytes and next(iter(self._held), call) is call:
            self._held.pop(call, None)
            self.dispatcher.unflushed[self] = None
            return True
        self._held[call] = None
        return False

    def send_message(self, call: Call, content: bytes, then: Work) -> None:
        if not call.is_over:
            with suppress(NGH2Error):  # The stream was reset, and that event is still to be handled.
                self._send(call, content)
                self._writers[call.stream] = then
            if self._is_written(call.stream):  # At once, so that many small replies share one write.
                self._writers.pop(call.stream, None)
                then()
            self.dispatcher.unflushed[self] = None

    def send_end(self, call: Call, outcome: bytes | ServerError | None) -> None:
        try:
            if isinstance(outcome, bytes):
                self._send(call, outcome)
            status = headers.status(outcome) if isinstance(outcome, ServerError) else headers.OK
            if call.sent_headers:
                self._h2.send_trailers(call.stream, status)
            else:
                self._h2.send_response(call.stream, headers.RESPONSE + status, end_stream=True)
        except NGH2Error:
            pass
        if not call.input_ended:
            self._unwanted[call.stream] = call.sent_headers
        if self._held:
            self._held.pop(call, None)
        self.dispatcher.unflushed[self] = None

    def _send(self, call: Call, content: bytes) -> None:
        h2, stream = self._h2, call.stream
        if not call.sent_headers:
            call.sent_headers = True
            h2.send_response(stream, headers.RESPONSE)
        h2.send_data(stream, len(content).to_bytes(PREFIX_BYTES, "big"))
        h2.send_data(stream, content)

    def set_window(self, stream: int, *, is_open: bool) -> None:
        """A window of 0 takes back nothing that was granted, and grants no more."""
        with suppress(NGH2Error):
            self._h2.set_local_window_size(self.limits.window_bytes if is_open else 0, stream_id=stream)
        self.dispatcher.unflushed[self] = None

    def flush(self) -> None:
        if self._is_paused or self.closing_since is not None:
            return
        try:
            if data := self._h2.data_to_send():
                self._transport.write(data)
            self._handle(self._h2.events())
            if self._writers or self._held or self._unwanted:
                self._after_sending()
        except (NGH2Error, RuntimeError):  # The latter from a socket that has just closed.
            self.abort()

    def _is_written(self, stream: int) -> bool:
        return self._h2.queued_body_size(stream) <= _STREAM_UNSENT_BYTES

    def _after_sending(self) -> None:
        h2, post = self._h2, self.dispatcher.post
        for stream in [stream for stream in self._writers if self._is_written(stream)]:
            post(self._writers.pop(stream))
        if self._held and h2.queued_body_size() <= self.limits.unsent_bytes:
            post(next(iter(self._held)).advance)
        # A reset stops the client from sending, but would also drop whatever of the answer has not left yet.
        for stream, has_body in list(self._unwanted.items()):
            if stream not in self.calls:
                del self._unwanted[stream]
            elif not has_body or (
                not h2.queued_body_size(stream) and min(h2.remote_window_size, h2.stream_remote_window_size(stream)) > 0
            ):
                del self._unwanted[stream]
                h2.reset_stream(stream, ErrorCode.NO_ERROR)
                self.dispatcher.unflushed[self] = None

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self.dispatcher.post(self.flush)

    def ping(self, content: bytes = bytes(8)) -> None:
        self.pinged_since = self.pinged_since or monotonic()
        self._manager(lambda: self._h2.ping(content))

    def ask_to_leave(self) -> None:
        """The first of two GOAWAYs. Once the ping is answered, no call is still on its way here."""
        if self.leaving_since is None:
            self.leaving_since = monotonic()
            self._manager(self._h2.send_shutdown_notice)
            self.flush()  # Or the library would send the ping first.
            self.ping(_GOODBYE)

    def name_last_stream(self) -> None:
        if not self._said_last_stream:
            self._said_last_stream = True
            self._manager(self._h2.send_goaway)

    def _manager(self, send: Work) -> None:
        with suppress(NGH2Error):
            send()
        self.dispatcher.unflushed[self] = None

    @property
    def has_unsent(self) -> bool:
        return bool(self._transport.get_write_buffer_size())

    @property
    def is_busy(self) -> bool:
        return bool(self.calls) or self.has_unsent

    def _close(self) -> None:
        """Only our side. Closing a socket that has unread bytes resets it, and the client could lose its last reply."""
        self._abandon_calls()
        self._transport.write_eof() if self._transport.can_write_eof() else self._transport.close()

    def abort(self) -> None:
        self.connection_lost(None)
        self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._shared.connections.pop(self, None)
        self._abandon_calls()

    def _abandon_calls(self) -> None:
        self.closing_since = self.closing_since or monotonic()
        for call in self.calls.values():
            call.abandon()
        for held in (self.calls, self._held, self._writers, self._unwanted):
            held.clear()
