"""Deal requests out to the replicas, and send again what one leaves unanswered. For the dispatch thread alone.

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
from trtserve.server.ray.gateway import Answered
from trtserve.server.transport.dispatcher import Dispatcher
from trtserve.server.transport.http2.client import GrpcClientConnection, NoStatusError, request_headers

log = logging.getLogger("trtserve")
Endpoint = tuple[str, int]
PROBE_SECONDS, SILENT_SECONDS = 2.0, 15.0  # A node that loses its power closes no connection.
WAIT_SECONDS = 30.0  # For any replica at all.
_REFUSALS_BEFORE_WARNING = 20  # A few are normal, until the loss of a replica is known.
_TRIES = 2  # Inference changes nothing, so it may be repeated. But it may be the request that kills replicas.
_FULL = "the replicas already hold {}"
_PROBE = f"/{INFERENCE_SERVICE}/ServerMetadata"  # It needs the token, so only our own replica answers it.


@dataclass(slots=True, eq=False)
class _Exchange:
    path: str
    body: bytes
    done: Answered | None  # None once it is over.
    since: float = field(default_factory=monotonic)
    tries: int = 0
    link: "_Link | None" = None
    stream: int = 0


class Balancer:
    def __init__(self, dispatcher: Dispatcher, secret: str, options: ServerOptions) -> None:
        self.dispatcher, self._options = dispatcher, options
        self.on_change: Callable[[int], None] = lambda count: None
        self.serving: list[_Link] = []
        self.headers = cache(
            lambda path: request_headers("http", "replica", path, [("authorization", f"Bearer {secret}")])
        )
        self.links: set[_Link] = set()  # Also those that take no calls yet, or no more.
        self._refusals = Counter[Endpoint]()
        self._connecting: dict[Endpoint, asyncio.Task[None]] = {}
        self._waiting: dict[_Exchange, None] = {}
        self._count = self._bytes = 0

    def send(self, path: str, body: bytes, done: Answered) -> Callable[[], None]:
        """`done` is called once, perhaps at once. Return what cancels the request."""
        options, size = self._options, len(body)
        refusal = overflow(_FULL, self._count, self._bytes, size, options.max_queue_requests, options.max_queue_bytes)
        if refusal is not None:
            done(refusal)
            return lambda: None
        self._count, self._bytes = self._count + 1, self._bytes + size
        self._place(exchange := _Exchange(path, body, done))
        return lambda: self._cancel(exchange)

    def tend(self, endpoints: Collection[Endpoint]) -> None:
        """Call it often, with where replicas are believed to be."""
        now, linked = monotonic(), {link.endpoint for link in self.links}
        for endpoint in set(endpoints) - linked - self._connecting.keys():
            self._connecting[endpoint] = self.dispatcher.loop.create_task(self._connect(endpoint))
        for link in list(self.links):
            if link in self.serving or link.caller.calls or link.endpoint in endpoints:
                link.tend(now, self._options.exit_timeout)
            else:
                link.abort()
        for exchange in [each for each in self._waiting if now - each.since > WAIT_SECONDS]:
            del self._waiting[exchange]
            self._end(exchange, ServerError("UNAVAILABLE", f"no replica has served for {WAIT_SECONDS:g} s: try again"))

    def admit(self, link: "_Link") -> None:
        del self._refusals[link.endpoint]
        self.serving.append(link)
        self.on_change(len(self.serving))
        waiting, self._waiting = self._waiting, {}
        for exchange in waiting:
            self._place(exchange)

    def retire(self, link: "_Link", *, is_gone: bool) -> None:
        if is_gone:
            self.links.discard(link)
        if link in self.serving:
            self.serving.remove(link)
            self.on_change(len(self.serving))

    def answer(self, exchange: _Exchange, outcome: Content | ServerError) -> None:
        exchange.link = None
        if not isinstance(outcome, NoStatusError):
            self._end(exchange, outcome)
        elif exchange.tries < _TRIES:
            exchange.since = monotonic()
            self._place(exchange)
        else:
            self._end(
                exchange, ServerError("UNAVAILABLE", f"{_TRIES} replicas in turn ended with no answer: try again")
            )

    def _place(self, exchange: _Exchange) -> None:
        """With the less busy of two, which is nearly as good as the least busy of all."""
        while serving := self.serving:
            first = random.randrange(len(serving))
            link, other = serving[first], serving[first - 1 - random.randrange(len(serving) - 1 or 1)]
            if (other if len(other.caller.calls) < len(link.caller.calls) else link).start(exchange):
                exchange.tries += 1
                return
        self._waiting[exchange] = None

    def _cancel(self, exchange: _Exchange) -> None:
        if exchange.done is not None:
            if exchange.link is not None:
                exchange.link.cancel(exchange)
            self._waiting.pop(exchange, None)
            self._end(exchange, cancellation())

    def _end(self, exchange: _Exchange, outcome: Content | ServerError) -> None:
        done, exchange.done = exchange.done, None
        if done is not None:
            self._count, self._bytes, exchange.body = self._count - 1, self._bytes - len(exchange.body), b""
            done(outcome)

    async def _connect(self, endpoint: Endpoint) -> None:
        try:
            opening = self.dispatcher.loop.create_connection(lambda: _Link(self, endpoint), *endpoint)
            await asyncio.wait_for(opening, SILENT_SECONDS)
        except (OSError, asyncio.TimeoutError) as error:
            before = self._refusals[endpoint]
            self._refusals[endpoint] += 1 if isinstance(error, ConnectionRefusedError) else _REFUSALS_BEFORE_WARNING
            if before < _REFUSALS_BEFORE_WARNING <= self._refusals[endpoint]:
                log.warning(
                    "cannot reach the replica at %s, port %d: let the nodes reach each other's ports", *endpoint
                )
        finally:
            del self._connecting[endpoint]


class _Link(asyncio.Protocol):
    """The connection to one replica. A call without an exchange is a probe."""

    def __init__(self, balancer: Balancer, endpoint: Endpoint) -> None:
        self.endpoint, self.caller = endpoint, GrpcClientConnection[_Exchange | None]()
        self._balancer, self._dispatcher = balancer, balancer.dispatcher
        self._transport: Any = None
        self._last_heard, self._is_admitted, self._is_leaving = monotonic(), False, False
        self._probed_at: float | None = None

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._balancer.links.add(self)
        self._probe(monotonic())
        self._dispatcher.post(self.flush)

    def data_received(self, data: bytes) -> None:
        dispatcher = self._dispatcher
        was_due, dispatcher.is_scheduled = dispatcher.is_scheduled, True
        self._last_heard, self._probed_at = monotonic(), None
        try:
            self.caller.h2.receive_data(data)
            self._collect()
            dispatcher.unflushed[self] = None
        except NGH2Error:
            self.abort()
        finally:
            if not was_due:
                dispatcher.run_pending()

    def connection_lost(self, error: Exception | None) -> None:
        self._balancer.retire(self, is_gone=True)
        calls = list(self.caller.calls.values())
        self.caller.calls.clear()
        for exchange, _ in calls:
            if exchange is not None:
                self._balancer.answer(exchange, NoStatusError("UNAVAILABLE", "the replica has gone"))
        self._dispatcher.post(lambda: None)  # So that what this caused is sent.

    def start(self, exchange: _Exchange) -> bool:
        try:
            exchange.stream = self.caller.start(exchange, self._balancer.headers(exchange.path), exchange.body)
        except NGH2Error:  # Such as after a billion calls, when the numbers of streams run out.
            self._leave()
            return False
        exchange.link, self._dispatcher.unflushed[self] = self, None
        return True

    def cancel(self, exchange: _Exchange) -> None:
        with suppress(NGH2Error, KeyError):
            self.caller.cancel(exchange.stream)
        self._dispatcher.post(self.flush)

    def tend(self, now: float, drain_seconds: float) -> None:
        if self._probed_at is not None and now - self._probed_at > SILENT_SECONDS:
            self.abort()
        elif self._is_leaving:
            if not self.caller.calls or now - self._last_heard > drain_seconds + SILENT_SECONDS:
                self.abort()
        elif self._probed_at is None and now - self._last_heard > PROBE_SECONDS:
            self._probe(now)

    def flush(self) -> None:
        if not self._transport.is_closing():
            try:
                if data := self.caller.h2.data_to_send():
                    self._transport.write(data)
                self._collect()
            except NGH2Error:
                self.abort()

    def abort(self) -> None:
        self._balancer.retire(self, is_gone=True)
        self._transport.abort()

    def _collect(self) -> None:
        outcomes = list(self.caller.outcomes())
        if self.caller.received_goaway and not self._is_leaving:
            self._leave()
        for exchange, outcome in outcomes:
            if exchange is not None:
                self._balancer.answer(exchange, outcome)
            elif not (self._is_admitted or self._is_leaving or isinstance(outcome, ServerError)):
                self._is_admitted = True
                self._balancer.admit(self)

    def _probe(self, now: float) -> None:
        """A call and not a ping, or the replica would close the connection as idle."""
        self._probed_at = now
        with suppress(NGH2Error):
            self.caller.start(None, self._balancer.headers(_PROBE), b"")
        self._dispatcher.unflushed[self] = None

    def _leave(self) -> None:
        self._is_leaving = True
        self._balancer.retire(self, is_gone=False)
