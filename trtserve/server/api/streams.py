"""Calls that stay open."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from trtserve.core.errors import ServerError
from trtserve.protocol.calls import Call, Done, Outcome
from trtserve.protocol.messages import Message

_WINDOW = 64  # Replies that may be pending; the next request is not read until one is sent.
_WINDOW_BYTES = 64 << 20  # Likewise for their size, where a request counts until its reply is known.


class Stream:
    """Replies go out in the order of their requests, which may be worked on side by side. Any thread may call it."""

    def __init__(self, call: Call, answer: Callable[[Message, Done], None] | None) -> None:
        """`answer` gives each request one reply, or raises to end the stream. Without it, replies come from `push`."""
        self._call, self._answer = call, answer
        self._lock = threading.Lock()
        self._replies: deque[list[Message]] = deque()  # Each list is empty until its reply is known.
        self._pending_bytes = 0
        self._reading = self._writing = self._ended = False
        self._reason: Exception | None = None

    def _on_request(self, request: Outcome | None) -> None:
        if request is None or isinstance(request, Exception) or self._answer is None:
            self.end(request)
            return
        reply: list[Message] = []
        size = _size(request)
        with self._lock:
            if self._ended:
                return
            self._replies.append(reply)
            self._pending_bytes += size
            self._reading = False
        try:
            self._answer(request, partial(self._on_reply, reply, size))
        except Exception as error:
            with self._lock:
                self._replies.pop()
            self.end(error)
        self.advance()

    def push(self, message: Message) -> None:
        with self._lock:
            if not self._ended:
                self._replies.append([message])
                self._pending_bytes += _size(message)
        self.advance()

    def end(self, reason: Exception | None = None) -> None:
        """Accept no more requests, and finish once the accepted ones are answered."""
        with self._lock:
            if not self._ended:
                self._ended, self._reason = True, reason
        self.advance()

    def _on_reply(self, reply: list[Message], request_size: int, message: Message) -> None:
        with self._lock:
            reply.append(message)
            self._pending_bytes += _size(message) - request_size
        self.advance()

    def _on_written(self) -> None:
        self._writing = False
        self.advance()

    def advance(self) -> None:
        """Start whichever of writing, reading and finishing is due."""
        with self._lock:
            if not self._writing and self._replies and self._replies[0]:
                self._writing, (message,) = True, self._replies.popleft()
                self._pending_bytes -= _size(message)
                self._call.write(message, self._on_written)
            has_room = len(self._replies) < _WINDOW and self._pending_bytes < _WINDOW_BYTES
            if self._answer and not self._ended and not self._reading and has_room:
                self._reading = True
                self._call.read(self._on_request)
            if self._ended and not self._writing and not self._replies:
                self._call.finish(self._reason)


class OpenStreams:
    """The streams in progress. An idle one would hold up a shutdown, so they are ended then."""

    def __init__(self) -> None:
        self.draining = False
        self._streams: set[Stream] = set()

    def open(
        self,
        call: Call,
        answer: Callable[[Message, Done], None] | None,
        on_close: Callable[[Stream], None] | None = None,
    ) -> Stream:
        stream = Stream(call, answer)

        def closed() -> None:
            self._streams.discard(stream)
            stream.end()
            if on_close is not None:
                on_close(stream)

        self._streams.add(stream)
        call.watch(closed)
        if self.draining:
            stream.end(_shutting_down())
        stream.advance()
        return stream

    def drain(self) -> None:
        self.draining = True
        for stream in self._streams.copy():
            stream.end(_shutting_down())


def _size(message: Message) -> int:
    """Only tensors are large, and they pass as bytes."""
    return len(message) if isinstance(message, (bytes, memoryview)) else 0


def _shutting_down() -> ServerError:
    return ServerError("UNAVAILABLE", "the server is shutting down: send the unanswered requests again")
