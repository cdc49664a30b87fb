"""The service of the gRPC port, which makes its connections."""

from collections.abc import Mapping

from trtserve.protocol.calls import Route
from trtserve.server.transport.dispatcher import Dispatcher
from trtserve.server.transport.http2.connection import Http2Connection
from trtserve.server.transport.limits import TransportLimits
from trtserve.server.transport.origins import OriginPolicy
from trtserve.server.transport.service import Service


class Http2Service(Service):
    def __init__(
        self, routes: Mapping[str, Route], policy: OriginPolicy, limits: TransportLimits, dispatcher: Dispatcher
    ) -> None:
        super().__init__(policy, limits, dispatcher, decompressors=2)
        self._routes = {path.encode(): route for path, route in routes.items()}
        self._read_buffer = memoryview(bytearray(2 << 20))  # Shared, since each read is consumed before the next.

    def connect(self) -> Http2Connection:
        return Http2Connection(self, self._routes, self._read_buffer)
