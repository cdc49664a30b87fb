"""One client's connection: from bytes to requests, which are answered one at a time and in order."""

import asyncio
from collections import deque
from http import HTTPStatus
from time import monotonic
from typing import TYPE_CHECKING, Any

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser

from trtserve.core.errors import ServerError
from trtserve.core.sizes import format_size
from trtserve.server.api.rest.exchange import HttpError, Reply
from trtserve.server.transport.http1.request import Request
from trtserve.server.transport.http2.messages import COPIED_BYTES, too_large

if TYPE_CHECKING:
    from trtserve.server.transport.http1.service import Http1Service

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_SMALL_BYTES = 64 << 10  # Such a body is taken however much the server holds, and read to its end if it is refused.
_HEADER_OVERHEAD = 32  # Counted for each header, as in HTTP/2.
_MAX_AHEAD = 16  # Requests read before their turn.
_FED_BYTES = 16 << 10  # Between bodies, so that a burst of small requests is not all parsed at once.
_LINGER_SECONDS = 2  # Closing a socket that has unread bytes resets it, and the client could lose its last reply.


class Connection(asyncio.Protocol):
    def __init__(self, service: "Http1Service") -> None:
        self.service, self._limits = service, service.limits
        self.last_active = monotonic()  # When it opened, had a reply, or made progress with a request or a reply.
        self._parser: Any = HttpRequestParser(self)
        self._transport: Any = None
        self._arriving: Request | None = None
        self._waiting: deque[Request] = deque()
        self._running: Request | None = None
        self._unparsed = memoryview(b"")
        self._head_bytes = self._unended_bytes = self._body_left = self._progress = self._unsent = 0
        self._has_head = self._wants_upgrade = self._has_asked = False
        self._is_deaf = self._is_reading_paused = self._is_writing_paused = False
        self._is_closing = False

    def connection_made(self, transport: Any) -> None:
        self._transport, others = transport, self.service.connections
        if len(others) >= self._limits.connections and (idle := [each for each in others if not each.is_busy]):
            min(idle, key=lambda each: each.last_active).abort()
        if len(others) >= self._limits.connections or self.service.stopping:
            self.abort()
        else:
            others[self] = None

    def data_received(self, data: bytes) -> None:
        dispatcher = self.service.dispatcher
        was_due, dispatcher.is_due = dispatcher.is_due, True
        self._unparsed = memoryview(bytes(self._unparsed) + data if self._unparsed else data)
        dispatcher.ready.append(self._advance)
        if len(self.service.connections) == 1 and not was_due:
            dispatcher.pump()
        elif not was_due:  # After the other connections' reads, so that their requests can be merged.
            dispatcher.loop.call_soon(dispatcher.pump)

    def _advance(self) -> None:
        """Parse what has come, and start the next request if it is its turn."""
        while self._unparsed and not self._is_deaf and len(self._waiting) < _MAX_AHEAD:
            size = max(self._body_left, _FED_BYTES)
            piece, self._unparsed = self._unparsed[:size], self._unparsed[size:]
            self._parse(piece)
        if self._is_deaf or not self._unparsed:
            self._unparsed = memoryview(b"")
        if not self._is_closing and bool(self._unparsed) != self._is_reading_paused:
            self._is_reading_paused = not self._is_reading_paused
            self._transport.pause_reading() if self._is_reading_paused else self._transport.resume_reading()
        if self._waiting and self._running is None and not self._is_writing_paused:
            self._running = self._waiting.popleft()
            self._running.start()

    def _parse(self, piece: bytes | memoryview) -> None:
        self._unended_bytes += len(piece)
        try:
            self._parser.feed_data(piece)
        except HttpParserUpgrade as upgrade:
            self._decline_upgrade(bytes(piece[upgrade.args[0] :]))
        except HttpParserError as error:
            self._give_up(HttpError(400, f"the request is not HTTP/1.1 ({error}): is this the right port?"))
        if self._unended_bytes > self._limits.header_bytes + 2 * _FED_BYTES:  # The parser holds a header until it ends.
            self._give_up(self._too_many_headers())

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java offers HTTP/2 with each first request. The parser then skips the body, so it gets the request anew."""
        request, self._arriving = self._arriving, None
        if request is None or request.headers.pop(b"upgrade", None) is None or request.method == b"CONNECT":
            self._give_up(HttpError(405, "this server is no proxy"))
            return
        lines = (b"%b: %b\r\n" % header for header in request.headers.items())
        self._parser = HttpRequestParser(self)
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (request.method, request.target, b"".join(lines))
        self._unparsed = memoryview(head + rest + self._unparsed)

    def on_message_begin(self) -> None:
        self._arriving, self._has_head, self._head_bytes, self._progress = Request(self), False, 0, 0
        self.last_active, self._has_asked = monotonic(), True

    def on_url(self, part: bytes) -> None:
        if (request := self._arriving) is not None:
            request.target += part
            self._head_bytes += len(part)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + _HEADER_OVERHEAD
        if (request := self._arriving) is not None and not self._has_head:  # A trailer has passed no check.
            request.headers[name.lower()] = value.rstrip()

    def on_headers_complete(self) -> None:
        request, parser = self._arriving, self._parser
        if request is None or self._is_deaf:
            return
        self._has_head, self._unended_bytes, self._wants_upgrade = True, 0, parser.should_upgrade()
        request.method, request.is_last = parser.get_method(), not parser.should_keep_alive()
        if self._head_bytes > self._limits.header_bytes:
            self._give_up(self._too_many_headers())
        if self._wants_upgrade or self._is_deaf:
            return
        headers, limit = request.headers, self._limits.message_bytes
        self._body_left = int(headers.get(b"content-length", b"").lstrip(b"0") or 0)
        try:
            self.service.policy.check(headers.get(b"host"), headers.get(b"origin"))
            method = b"GET" if request.method == b"HEAD" else request.method
            request.endpoint = self.service.router(method, request.target, headers)
            if self._body_left > limit:
                raise HttpError(413, str(too_large(self._body_left, limit)))
        except Exception as error:
            request.refusal = error
            if self._body_left > _SMALL_BYTES or b"expect" in headers or b"transfer-encoding" in headers:
                self._give_up(error)
            return
        if b"expect" in headers and self._running is None and not self._waiting:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, chunk: bytes) -> None:
        self._body_left, self._unended_bytes = max(0, self._body_left - len(chunk)), 0
        if (request := self._arriving) is None or request.refusal is not None:
            return
        request.chunks.append(chunk)
        self.hold(request, len(chunk))
        if request.refusal is not None:
            self._give_up(request.refusal)
        if len(request.chunks) > _FED_BYTES and request.size < _HEADER_OVERHEAD * len(request.chunks):
            self._give_up(HttpError(400, "the request comes in too many small pieces: send larger ones"))
        self._progress += len(chunk)
        if self._progress >= self._limits.window_bytes:
            self.last_active, self._progress = monotonic(), 0

    def on_message_complete(self) -> None:
        if self._arriving is not None and not self._wants_upgrade and not self._is_deaf:
            self._waiting.append(self._arriving)
            self._is_deaf, self._arriving = self._arriving.is_last, None

    def hold(self, request: Request, size: int) -> None:
        """Count more of a body against the limits, until its request is answered."""
        request.size += size
        self.service.held += size
        if request.size > self._limits.message_bytes:
            request.refusal = HttpError(413, str(too_large(request.size, self._limits.message_bytes)))
        elif self.service.held > self._limits.buffered_bytes and request.size > _SMALL_BYTES:
            request.refusal = ServerError("RESOURCE_EXHAUSTED", "the server holds too many requests: try again later")

    def _release(self, request: Request) -> None:
        self.service.held -= request.size
        request.size, request.chunks = 0, []

    def _too_many_headers(self) -> HttpError:
        return HttpError(431, f"the headers are over {format_size(self._limits.header_bytes)}: send fewer")

    def _give_up(self, error: Exception) -> None:
        """Read no more. The earlier requests are answered, and then this one with its error."""
        if not self._is_deaf:
            request = self._arriving or Request(self)
            self._release(request)
            request.refusal, request.is_last = error, True
            self._waiting.append(request)
            self._is_deaf, self._arriving = True, None

    def answer(self, request: Request, reply: Reply) -> None:
        self._release(request)
        self._running, self.last_active = None, monotonic()
        if self._is_closing or self._transport.is_closing():
            return
        is_last = request.is_last or (self.service.stopping and not self._waiting and self._arriving is None)
        size, parts = sum(map(len, reply.parts)), () if request.method == b"HEAD" else reply.parts
        ending = b"connection: close\r\n\r\n" if is_last else b"connection: keep-alive\r\n\r\n"
        head = b"%b%bcontent-length: %d\r\n%b" % (_STATUS_LINES[reply.code], reply.headers, size, ending)
        self._transport.writelines([head, *parts]) if size > COPIED_BYTES else self._transport.write(
            b"".join((head, *parts))
        )
        if is_last:
            self._close()
        elif self._waiting or self._unparsed:
            self.service.dispatcher.post(self._advance)

    def pause_writing(self) -> None:
        self._is_writing_paused = True

    def resume_writing(self) -> None:
        self._is_writing_paused = False
        self.service.dispatcher.post(self._advance)

    @property
    def is_busy(self) -> bool:
        return bool(self._running or self._waiting or self._transport.get_write_buffer_size())

    def check(self, now: float) -> None:
        """End it if its client has kept it waiting for too long."""
        limits, unsent = self._limits, self._transport.get_write_buffer_size()
        if not 0 <= self._unsent - unsent < min(limits.window_bytes, self._unsent or 1):
            self.last_active, self._unsent = now, unsent
        waited = now - self.last_active
        if unsent:
            if waited > limits.stall_seconds:
                self.abort()
        elif self._is_closing:
            if waited > (0 if self.service.stopping else _LINGER_SECONDS):
                self.abort()
        elif self._running or self._waiting:
            return
        elif self._arriving is not None:
            if waited > (limits.stall_seconds if self._has_head else limits.handshake_seconds):
                self._give_up(ServerError("DEADLINE_EXCEEDED", "the rest of the request took too long to arrive"))
                self._advance()
        elif self.service.stopping or waited > (limits.idle_seconds if self._has_asked else limits.handshake_seconds):
            self._close()

    def _close(self) -> None:
        if self._is_reading_paused:
            self._transport.resume_reading()
        self._abandon()
        self.last_active = monotonic()
        if self._transport.can_write_eof():
            self._transport.write_eof()

    def abort(self) -> None:
        self.connection_lost(None)
        self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self.service.connections.pop(self, None)
        self._abandon()
        self._parser = None  # It refers back to this connection.

    def _abandon(self) -> None:
        self._is_deaf = self._is_closing = True
        for request in filter(None, (self._running, *self._waiting, self._arriving)):
            request.cancelled = True
            if request.on_close is not None:
                request.on_close()
            self._release(request)
        self._waiting.clear()
        self._running = self._arriving = None
