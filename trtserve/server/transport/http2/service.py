"""gRPC's connections, and how long each may wait."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from trtserve.protocol.calls import Route
from trtserve.server.transport.dispatcher import Dispatcher
from trtserve.server.transport.http2.budget import Budget
from trtserve.server.transport.http2.connection import Connection, Shared
from trtserve.server.transport.limits import Limits
from trtserve.server.transport.origins import OriginPolicy

_READ_BYTES = 2 << 20
_INFLATERS = 2
_GOODBYE_SECONDS = 0.5  # For a client to answer the first GOAWAY, and again to close its side.


class Http2Service:
    def __init__(
        self, routes: Mapping[str, Route], policy: OriginPolicy, limits: Limits, dispatcher: Dispatcher
    ) -> None:
        self._shared = Shared(
            {path.encode(): route for path, route in routes.items()},
            policy,
            limits,
            dispatcher,
            Budget(limits.buffered_bytes),
            ThreadPoolExecutor(_INFLATERS, "trtserve-inflate"),
            memoryview(bytearray(_READ_BYTES)),
        )
        self.connections = self._shared.connections

    def connect(self) -> Connection:
        return Connection(self._shared)

    def sweep(self, now: float) -> None:
        for connection in list(self.connections):
            self._check(connection, now)

    def drain(self) -> None:
        self._shared.stopping = True

    def close(self) -> None:
        self._shared.inflaters.shutdown(wait=False, cancel_futures=True)

    def _check(self, connection: Connection, now: float) -> None:
        limits, silence = self._shared.limits, now - connection.last_heard
        if connection.closing_since is not None:
            if now - connection.closing_since > (limits.stall_seconds if connection.has_unsent else _GOODBYE_SECONDS):
                connection.abort()
        elif not connection.is_greeted:
            if self._shared.stopping or now - connection.opened > limits.handshake_seconds:
                connection.abort()
        elif connection.pinged_since and min(silence, now - connection.pinged_since) > limits.keepalive_seconds:
            connection.abort()
        else:
            if connection.leaving_since is not None and now - connection.leaving_since > _GOODBYE_SECONDS:
                connection.name_last_stream()
            if self._shared.stopping or (not connection.calls and now - connection.last_call > limits.idle_seconds):
                connection.ask_to_leave()
            if connection.calls and silence > limits.keepalive_seconds and not connection.pinged_since:
                connection.ping()
            for call in list(connection.calls.values()):
                call.end_if_stalled(now)
