"""The second gRPC front end, and the oracle of the first: one thread on grpcio's completion queue.

grpcio's own two servers sit on this same layer, and spend more time passing each call between threads or tasks than
a small model takes (see docs/reference/performance.md). The layer is not public, so this file is its only user, and
pyproject.toml admits only the grpcio releases that the tests have passed on.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

from trtserve.core.errors import InputError, ServerError, UnavailableError
from trtserve.protocol.auth import check_authorization
from trtserve.protocol.calls import Metadata, Outcome, Route
from trtserve.protocol.messages import Message
from trtserve.protocol.payloads import parse, serialize
from trtserve.protocol.status import CODES, refusal
from trtserve.server.transport.origins import OriginPolicy
from trtserve.server.transport.ports import spelled
from trtserve.server.transport.tls import Tls

log = logging.getLogger("trtserve")

_NO_FLAGS = 0
_OK = grpc.StatusCode.OK.value[0]
_TIMEOUT = cygrpc.CompletionType.queue_timeout
_ACCEPTORS = 32  # Calls that the core can hand over without waiting for this thread.
_EVENTS_BEFORE_DEFERRED = 64
_CANCEL_SECONDS = 1.0
_Work = Callable[[], None]


class GrpcServer:
    def __init__(
        self,
        routes: Mapping[str, Route],
        policy: OriginPolicy,
        host: str,
        port: int,
        max_message_bytes: int,
        tls: Tls | None,
    ) -> None:
        self._routes = {path.encode(): route for path, route in routes.items()}
        self._policy = policy
        self._deferred: deque[_Work] = deque()
        self._stopped = threading.Event()
        self._accepting = threading.Lock()  # Asking for a call after the shutdown has begun is an error.
        self._stopping, self._stop_by = False, 0.0
        self._queue = cygrpc.CompletionQueue()
        options = {
            "grpc.so_reuseport": 0,  # Otherwise two servers share a port in silence.
            "grpc.max_receive_message_length": max_message_bytes,
            "grpc.max_send_message_length": -1,
            "grpc.enable_channelz": 0,
        }
        self._server = cygrpc.Server(tuple(options.items()), False)
        self._server.register_completion_queue(self._queue)
        secured = [] if tls is None else [_credentials(tls)]
        if not self._server.add_http2_port(spelled(host, port).encode(), *secured):
            raise UnavailableError(f"cannot listen on {spelled(host, port)}: choose another --grpc-port")

    def start(self) -> None:
        self._server.start()
        for _ in range(_ACCEPTORS):
            self._server.request_call(self._queue, self._queue, self._on_call)
        threading.Thread(target=self._dispatch, name="trtserve-dispatch", daemon=True).start()

    def ask_to_stop(self, grace_seconds: float) -> None:
        self._stop_by = monotonic() + grace_seconds
        with self._accepting:
            self._stopping = True
            self._server.shutdown(self._queue, lambda event: self._stopped.set())

    def join(self) -> bool:
        if self._stopped.wait(max(0, self._stop_by - monotonic())):
            return True
        self._server.cancel_all_calls()
        self._stopped.wait(_CANCEL_SECONDS)
        return False

    def _dispatch(self) -> None:
        poll, deferred, postponed = self._queue.poll, self._deferred, 0
        while not self._stopped.is_set():
            try:
                if not deferred:
                    event = poll()
                elif postponed == _EVENTS_BEFORE_DEFERRED or (event := poll(0)).completion_type == _TIMEOUT:
                    postponed = 0
                    for _ in range(len(deferred)):
                        deferred.popleft()()
                    continue
                else:
                    postponed += 1
                event.tag(event)
            except Exception:
                log.exception("a call failed unexpectedly")
            event = None  # It holds the call, and the core counts a call as open for as long as anything does.

    def _on_call(self, event: Any) -> None:
        if not event.success:
            return
        route = self._routes.get(event.call_details.method)
        call = _Call(event.call, route, event.invocation_metadata, self._deferred.append)
        if route is None:
            method = event.call_details.method.decode(errors="replace")
            call.finish(ServerError("UNIMPLEMENTED", f"this server has no method {method!r}"))
        elif refused := call.check_access(self._policy, event.call_details.host):
            call.finish(refused)
        elif route.client_streams:
            call.handle(None)
        else:
            call.read(call.handle_request)
        with self._accepting:
            if not self._stopping:
                self._server.request_call(self._queue, self._queue, self._on_call)


def _credentials(tls: Tls) -> Any:
    made = grpc.ssl_server_credentials(
        [(tls.key, tls.certificates)], tls.client_authorities, bool(tls.client_authorities)
    )
    return made._credentials  # type: ignore[attr-defined]


class _Call:
    __slots__ = ("_core", "_metadata", "_route", "_sent_headers", "_watched", "cancelled", "defer", "may_run_models")

    def __init__(self, core: Any, route: Any, metadata: Any, defer: Callable[[_Work], None]) -> None:
        self._core, self._route, self._metadata, self.defer = core, route, metadata, defer
        self.cancelled = self._watched = self._sent_headers = False
        self.may_run_models = True

    def metadata(self) -> Metadata:
        return [(name, value) for name, value in self._metadata]

    def check_access(self, policy: OriginPolicy, host: bytes) -> ServerError | None:
        given = dict(self._metadata)
        try:
            policy.check(host, given["origin"].encode(errors="replace") if "origin" in given else None)
            if self._route.token is not None:
                header = given.get("authorization")
                check_authorization(self._route.token, None if header is None else header.encode(errors="replace"))
        except ServerError as error:
            return error
        return None

    def handle_request(self, request: Outcome | None) -> None:
        if request is None or isinstance(request, Exception):
            self.finish(request or InputError("the call has no request message, expected one"))
        else:
            self.handle(request)

    def handle(self, request: Message | None) -> None:
        try:
            self._route.handler(request, self)
        except Exception as error:
            self.finish(error)

    def watch(self, on_close: _Work | None = None) -> None:
        def closed(event: Any) -> None:
            self.cancelled = event.batch_operations[0].cancelled()
            if on_close is not None:
                on_close()

        if not self._watched:
            self._watched = True
            self._start([cygrpc.ReceiveCloseOnServerOperation(_NO_FLAGS)], closed)

    def read(self, then: Callable[[Outcome | None], None]) -> None:
        self._start([cygrpc.ReceiveMessageOperation(_NO_FLAGS)], lambda event: then(self._parse(event)))

    def write(self, message: Message, then: _Work) -> None:
        content = serialize(message)
        if isinstance(content, Exception):
            self.finish(content)
        else:
            self._start([*self._headers(), cygrpc.SendMessageOperation(content, _NO_FLAGS)], lambda event: then())

    def finish(self, outcome: Outcome | None = None) -> None:
        operations, code, details = self._headers(), _OK, b""
        if outcome is not None and not isinstance(outcome, Exception):
            outcome = serialize(outcome)
        if isinstance(outcome, Exception):
            refused = refusal(outcome)
            code, details = CODES[refused.status], str(refused).encode()
        elif outcome is not None:
            operations.append(cygrpc.SendMessageOperation(outcome, _NO_FLAGS))
        operations.append(cygrpc.SendStatusFromServerOperation(None, code, details, _NO_FLAGS))
        if not self._watched:
            operations.append(cygrpc.ReceiveCloseOnServerOperation(_NO_FLAGS))
        self._start(operations, _ignore)
        self._core = None

    def _headers(self) -> list[Any]:
        if self._sent_headers:
            return []
        self._sent_headers = True
        return [cygrpc.SendInitialMetadataOperation(None, _NO_FLAGS)]

    def _start(self, operations: list[Any], then: Callable[[Any], None]) -> None:
        if (core := self._core) is not None:
            core.start_server_batch(operations, then)

    def _parse(self, event: Any) -> Outcome | None:
        content = event.batch_operations[0].message()
        try:
            return None if content is None else parse(self._route, content)
        except InputError as error:
            return error


def _ignore(event: Any) -> None:
    pass
