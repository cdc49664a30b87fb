"""The gateway's request handlers. They forward each call about a model to a replica, without parsing tensors."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import asdict
from functools import partial

from trtserve.core.errors import InputError, ServerError
from trtserve.protocol import wire
from trtserve.protocol.calls import Call, Content, Handler, Outcome, Route, at_once
from trtserve.protocol.messages import ENGINE_SERVICE, INFERENCE_SERVICE, Message, inference, message_types
from trtserve.server.api import replies
from trtserve.server.api.administration import finish_with, statistics_reply
from trtserve.server.api.data_plane import EXTENSIONS, BaseHandlers
from trtserve.server.api.rest.exchange import Headers
from trtserve.server.api.streams import ReplySlot
from trtserve.server.control.model_manager import IndexEntry
from trtserve.server.metrics.statistics import Reports
from trtserve.server.models.registry import resolve_version
from trtserve.server.ray import http_over_grpc
from trtserve.server.repository.load_spec import LoadSpec

log = logging.getLogger("trtserve")
_INFER = f"/{INFERENCE_SERVICE}/ModelInfer"
_FORWARDED = {
    **dict.fromkeys(("ModelMetadata", "ModelConfig", "CudaSharedMemoryStatus"), INFERENCE_SERVICE),
    **dict.fromkeys(("SystemSharedMemoryStatus", "CudaSharedMemoryUnregister"), INFERENCE_SERVICE),
    **dict.fromkeys(("GetEngine", "Profile"), ENGINE_SERVICE),
}
_UNSUPPORTED = {
    **dict.fromkeys(("RepositoryModelLoad", "RepositoryModelUnload"), "start the server again to change its models"),
    "SystemSharedMemoryRegister": "send the tensors in the request",
    "SampleLayers": "ask for layer_times on a request",
}
ReplyCallback = Callable[[Content | ServerError], None]
Send = Callable[[str, bytes, ReplyCallback], Callable[[], None]]  # The type of `Balancer.send`.


class Gateway(BaseHandlers):
    """Except for `drain`, use it only on the event loop's thread."""

    def __init__(
        self, specs: Mapping[str, LoadSpec], send: Send, reports: Callable[[], Future[Reports]], token: bytes | None
    ) -> None:
        extensions = [each for each in EXTENSIONS if not each.startswith("model_repository")]
        super().__init__(extensions, token, lambda: self.replicas > 0)
        self._specs, self._send, self._reports = specs, send, reports
        self.replicas, self._has_started = 0, False

    def on_replicas(self, serving: int) -> None:
        if serving < self.replicas and not self.streams.draining:
            log.warning("a replica has gone, and %d serve(s)", serving)
        self._has_started |= serving > 0
        self.replicas = serving
        self._health.publish(serving=self.ready)

    def routes(self) -> dict[str, Route]:
        handlers: dict[str, Handler] = {
            **{name: partial(self._forward_message, service, name) for name, service in _FORWARDED.items()},
            **{name: partial(_unsupported, name, remedy) for name, remedy in _UNSUPPORTED.items()},
            "ServerLive": at_once(lambda _: inference.ServerLiveResponse(live=True)),
            "ModelReady": at_once(self._model_ready),
            "ModelStatistics": self._statistics,
            "RepositoryIndex": at_once(self._index),
            "SystemSharedMemoryUnregister": at_once(lambda _: inference.SystemSharedMemoryUnregisterResponse()),
            "ModelInfer": self._infer,
            "ModelStreamInfer": self._stream_infer,
        }
        return self._make_routes(handlers)

    def infer_over_http(self, name: str, version: str, headers: Headers, body: bytes, call: Call) -> None:
        request = http_over_grpc.request_body(name, version, headers, body)
        self._forward(http_over_grpc.PATH, request, call, http_over_grpc.reply_from)

    def _infer(self, content: Content, call: Call) -> None:
        self._forward(_INFER, bytes(content), call, bytes)

    def _forward_message(self, service: str, name: str, request: Message, call: Call) -> None:
        reply_type = message_types(service, name)[1]
        self._forward(f"/{service}/{name}", request.SerializeToString(), call, reply_type.FromString)

    def _forward(self, path: str, body: bytes, call: Call, read: Callable[[Content], Outcome]) -> None:
        self._check_started()
        call.watch(self._send(path, body, lambda got: call.finish(got if isinstance(got, Exception) else read(got))))

    def _stream_infer(self, _: None, call: Call) -> None:
        self._check_started()
        cancellers: dict[object, Callable[[], None]] = {}

        def answer(content: Content, send: ReplySlot) -> None:
            def done(outcome: Content | ServerError) -> None:
                del cancellers[key]
                send(_streamed(content, outcome))

            cancellers[key := object()] = lambda: None
            cancel = self._send(_INFER, bytes(content), done)
            if key in cancellers:
                cancellers[key] = cancel

        def closed(_: object) -> None:
            for cancel in list(cancellers.values()):
                cancel()

        self.streams.open(call, answer, closed)

    def _check_started(self) -> None:
        if not self._has_started:
            raise ServerError("UNAVAILABLE", "the first replica is still starting: try again")

    def _version(self, name: str, version: str) -> str | None:
        """Return the version number, "" if the request names none, or None if there is no such model or version."""
        if name not in self._specs:
            return None
        numbers = [each.number for each in self._specs[name].versions]
        number = version and resolve_version(numbers, version)
        return number if number in ("", *numbers) else None

    def _model_ready(self, request: Message) -> Message:
        is_known = self._version(request.name, request.version) is not None
        return inference.ModelReadyResponse(ready=self.ready and is_known)

    def _statistics(self, request: Message, call: Call) -> None:
        if (version := self._version(request.name, request.version) if request.name else "") is None:
            which = f" of version {request.version}" if request.version else ""
            raise InputError(f"there is no model {request.name!r}{which}")
        finish_with(call, self._reports(), partial(statistics_reply, request.name, version))

    def _index(self, request: Message) -> Message:
        state = "READY" if self.ready else "UNAVAILABLE" if self._has_started else "LOADING"
        entries = [IndexEntry(name, each.number, state) for name, spec in self._specs.items() for each in spec.versions]
        return inference.RepositoryIndexResponse(models=map(asdict, entries) if self.ready or not request.ready else ())


def _unsupported(name: str, remedy: str, request: Message, call: Call) -> None:
    raise ServerError("UNIMPLEMENTED", f"a server on Ray has no {name}: {remedy}")


def _streamed(request: Content, outcome: Content | ServerError) -> bytes:
    if not isinstance(outcome, Exception):
        return replies.streamed(bytes(outcome))
    try:
        request_id = wire.parse(inference.ModelInferRequest, request).id
    except (InputError, ServerError):
        request_id = ""
    return replies.streamed_error(str(outcome), replies.id_field(request_id))
