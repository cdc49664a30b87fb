"""gRPC's standard health service. It is SERVING exactly when the server is ready."""

import threading
from collections.abc import Collection

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from trtserve.core.errors import ServerError
from trtserve.protocol.calls import Call, Route
from trtserve.protocol.messages import Message
from trtserve.server.api.streams import OpenStreams, Stream

HEALTH_SERVICE = "grpc.health.v1.Health"


class Health:
    def __init__(self, services: Collection[str], streams: OpenStreams) -> None:
        self._services = {"", *services}
        self._streams = streams
        self._lock = threading.Lock()
        self._status = HealthCheckResponse.NOT_SERVING
        self._watchers: set[Stream] = set()

    def routes(self) -> dict[str, Route]:
        return {
            f"/{HEALTH_SERVICE}/Check": Route(HealthCheckRequest, self._check),
            f"/{HEALTH_SERVICE}/Watch": Route(HealthCheckRequest, self._watch),
        }

    def publish(self, *, serving: bool) -> None:
        status = HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING
        with self._lock:
            if status != self._status:
                self._status = status
                for watcher in self._watchers.copy():
                    watcher.push(HealthCheckResponse(status=status))

    def _check(self, request: Message, call: Call) -> None:
        if request.service not in self._services:
            raise ServerError("NOT_FOUND", f"there is no service {request.service!r}: leave the name empty")
        call.finish(HealthCheckResponse(status=self._status))

    def _watch(self, request: Message, call: Call) -> None:
        stream = self._streams.open(call, None, self._watchers.discard)
        if request.service not in self._services:
            stream.push(HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN))
            return
        with self._lock:
            self._watchers.add(stream)
            stream.push(HealthCheckResponse(status=self._status))
