"""Balance requests over the replicas, and retry those of a replica that fails. Only for the event loop's thread.

Requests bypass Ray's handles, which cost this process many times more for each: see docs/reference/performance.md.
"""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from time import monotonic
from typing import Any

from ngh2 import NGH2Error

from trtserve.core.errors import ServerError
from trtserve.protocol.calls import Content
from trtserve.protocol.messages import INFERENCE_SERVICE
from trtserve.protocol.status import cancellation, overflow
from trtserve.server.options import ServerOptions
from trtserve.server.ray.gateway import ReplyCallback
from trtserve.server.transport.dispatcher import Dispatcher
from trtserve.server.transport.http2.client import GrpcClientConnection, NoStatusError, request_headers

log = logging.getLogger("trtserve")
Endpoint = tuple[str, int]
PROBE_SECONDS, SILENT_SECONDS = 2.0, 15.0  # A node that loses its power closes no connection.
WAIT_SECONDS = 30.0  # How long a request waits while no replica is serving.
_REFUSALS_BEFORE_WARNING = 20  # A few are normal, until the loss of a replica is known.
_MAX_ATTEMPTS = 2  # Inference is safe to repeat, but the request itself may be what crashes the replicas.
_FULL = "the replicas already hold {}"
_PROBE = f"/{INFERENCE_SERVICE}/ServerMetadata"  # It needs the token, so only our own replica answers it.


@dataclass(slots=True, eq=False)
class _ForwardedCall:
    path: str
    body: bytes
    done: ReplyCallback | None  # None once it has finished.
    since: float = field(default_factory=monotonic)
    attempts: int = 0
    replica: "_ReplicaConnection | None" = None
    stream: int = 0


class Balancer:
    def __init__(
        self, dispatcher: Dispatcher, secret: str, options: ServerOptions, on_change: Callable[[int], None]
    ) -> None:
        self.dispatcher, self._options, self._on_change = dispatcher, options, on_change
        self.serving: list[_ReplicaConnection] = []
        self.headers = cache(
            lambda path: request_headers("http", "replica", path, [("authorization", f"Bearer {secret}")])
        )
        self.connections: set[_ReplicaConnection] = set()  # Includes those that are starting or draining.
        self._refusals = Counter[Endpoint]()
        self._connecting: dict[Endpoint, asyncio.Task[None]] = {}
        self._waiting: dict[_ForwardedCall, None] = {}
        self._count = self._bytes = 0

    def send(self, path: str, body: bytes, done: ReplyCallback) -> Callable[[], None]:
        """Forward a request, and return a function that cancels it. `done` is called once, perhaps immediately."""
        options, size = self._options, len(body)
        refusal = overflow(_FULL, self._count, self._bytes, size, options.max_queue_requests, options.max_queue_bytes)
        if refusal is not None:
            done(refusal)
            return lambda: None
        self._count, self._bytes = self._count + 1, self._bytes + size
        self._assign(call := _ForwardedCall(path, body, done))
        return lambda: self._cancel(call)

    def maintain(self, endpoints: Collection[Endpoint]) -> None:
        """Connect to new `endpoints`, check the connections, and expire waiting requests. Call it periodically."""
        now, connected = monotonic(), {replica.endpoint for replica in self.connections}
        for endpoint in set(endpoints) - connected - self._connecting.keys():
            self._connecting[endpoint] = self.dispatcher.loop.create_task(self._connect(endpoint))
        for replica in list(self.connections):
            if replica in self.serving or replica.client.calls or replica.endpoint in endpoints:
                replica.maintain(now, self._options.exit_timeout)
            else:
                replica.abort()
        for call in [each for each in self._waiting if now - each.since > WAIT_SECONDS]:
            del self._waiting[call]
            self._finish(call, ServerError("UNAVAILABLE", f"no replica has served for {WAIT_SECONDS:g} s: try again"))

    def add(self, replica: "_ReplicaConnection") -> None:
        del self._refusals[replica.endpoint]
        self.serving.append(replica)
        self._on_change(len(self.serving))
        waiting, self._waiting = self._waiting, {}
        for call in waiting:
            self._assign(call)

    def remove(self, replica: "_ReplicaConnection", *, is_gone: bool) -> None:
        if is_gone:
            self.connections.discard(replica)
        if replica in self.serving:
            self.serving.remove(replica)
            self._on_change(len(self.serving))

    def on_reply(self, call: _ForwardedCall, outcome: Content | ServerError) -> None:
        call.replica = None
        if not isinstance(outcome, NoStatusError):
            self._finish(call, outcome)
        elif call.attempts < _MAX_ATTEMPTS:
            call.since = monotonic()
            self._assign(call)
        else:
            self._finish(call, ServerError("UNAVAILABLE", f"{_MAX_ATTEMPTS} replicas ended with no answer: try again"))

    def _assign(self, call: _ForwardedCall) -> None:
        """Send a call to the less busy of two random replicas, which is nearly as good as the least busy of all."""
        while serving := self.serving:
            first = random.randrange(len(serving))
            replica, other = serving[first], serving[first - 1 - random.randrange(len(serving) - 1 or 1)]
            if (other if len(other.client.calls) < len(replica.client.calls) else replica).start(call):
                call.attempts += 1
                return
        self._waiting[call] = None

    def _cancel(self, call: _ForwardedCall) -> None:
        if call.done is not None:
            if call.replica is not None:
                call.replica.cancel(call)
            self._waiting.pop(call, None)
            self._finish(call, cancellation())

    def _finish(self, call: _ForwardedCall, outcome: Content | ServerError) -> None:
        done, call.done = call.done, None
        if done is not None:
            self._count, self._bytes, call.body = self._count - 1, self._bytes - len(call.body), b""
            done(outcome)

    async def _connect(self, endpoint: Endpoint) -> None:
        try:
            opening = self.dispatcher.loop.create_connection(lambda: _ReplicaConnection(self, endpoint), *endpoint)
            await asyncio.wait_for(opening, SILENT_SECONDS)
        except (OSError, asyncio.TimeoutError) as error:
            before = self._refusals[endpoint]
            self._refusals[endpoint] += 1 if isinstance(error, ConnectionRefusedError) else _REFUSALS_BEFORE_WARNING
            if before < _REFUSALS_BEFORE_WARNING <= self._refusals[endpoint]:
                log.warning("cannot reach the replica at %s, port %d: open the ports between the nodes", *endpoint)
        finally:
            del self._connecting[endpoint]


class _ReplicaConnection(asyncio.Protocol):
    """The HTTP/2 connection to one replica. A stream whose call is None is a health probe."""

    def __init__(self, balancer: Balancer, endpoint: Endpoint) -> None:
        self.endpoint, self.client = endpoint, GrpcClientConnection[_ForwardedCall | None]()
        self._balancer, self._dispatcher = balancer, balancer.dispatcher
        self._transport: Any = None
        self._last_heard, self._is_serving, self._is_draining = monotonic(), False, False
        self._probed_at: float | None = None

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._balancer.connections.add(self)
        self._probe(monotonic())
        self._dispatcher.post(self.flush)

    def data_received(self, data: bytes) -> None:
        dispatcher = self._dispatcher
        was_due, dispatcher.is_scheduled = dispatcher.is_scheduled, True
        self._last_heard, self._probed_at = monotonic(), None
        try:
            self.client.h2.receive_data(data)
            self._collect()
            dispatcher.unflushed[self] = None
        except NGH2Error:
            self.abort()
        finally:
            if not was_due:
                dispatcher.run_pending()

    def connection_lost(self, error: Exception | None) -> None:
        self._balancer.remove(self, is_gone=True)
        calls = list(self.client.calls.values())
        self.client.calls.clear()
        for call, _ in calls:
            if call is not None:
                self._balancer.on_reply(call, NoStatusError("UNAVAILABLE", "the replica has gone"))
        self._dispatcher.post(lambda: None)  # Wake the dispatcher, so that it sends the retries.

    def start(self, call: _ForwardedCall) -> bool:
        try:
            call.stream = self.client.start(call, self._balancer.headers(call.path), call.body)
        except NGH2Error:  # Such as after a billion calls, when the stream ids run out.
            self._drain()
            return False
        call.replica, self._dispatcher.unflushed[self] = self, None
        return True

    def cancel(self, call: _ForwardedCall) -> None:
        with suppress(NGH2Error, KeyError):
            self.client.cancel(call.stream)
        self._dispatcher.post(self.flush)

    def maintain(self, now: float, drain_seconds: float) -> None:
        if self._probed_at is not None and now - self._probed_at > SILENT_SECONDS:
            self.abort()
        elif self._is_draining:
            if not self.client.calls or now - self._last_heard > drain_seconds + SILENT_SECONDS:
                self.abort()
        elif self._probed_at is None and now - self._last_heard > PROBE_SECONDS:
            self._probe(now)

    def flush(self) -> None:
        if not self._transport.is_closing():
            try:
                if data := self.client.h2.data_to_send():
                    self._transport.write(data)
                self._collect()
            except NGH2Error:
                self.abort()

    def abort(self) -> None:
        self._balancer.remove(self, is_gone=True)
        self._transport.abort()

    def _collect(self) -> None:
        outcomes = list(self.client.outcomes())
        if self.client.received_goaway and not self._is_draining:
            self._drain()
        for call, outcome in outcomes:
            if call is not None:
                self._balancer.on_reply(call, outcome)
            elif not (self._is_serving or self._is_draining or isinstance(outcome, ServerError)):
                self._is_serving = True
                self._balancer.add(self)

    def _probe(self, now: float) -> None:
        """Send a health probe. It is a call, since the replica would close a connection that only pings as idle."""
        self._probed_at = now
        with suppress(NGH2Error):
            self.client.start(None, self._balancer.headers(_PROBE), b"")
        self._dispatcher.unflushed[self] = None

    def _drain(self) -> None:
        self._is_draining = True
        self._balancer.remove(self, is_gone=False)
