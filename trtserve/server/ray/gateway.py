"""The handlers behind a cluster's front ends. What concerns one model goes to a replica, as the bytes that came."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import asdict
from functools import partial

from trtserve.core.errors import InputError, ServerError
from trtserve.core.version import VERSION
from trtserve.protocol import wire
from trtserve.protocol.calls import Call, Content, Handler, Outcome, Route, at_once
from trtserve.protocol.messages import ENGINE_SERVICE, INFERENCE_SERVICE, Message, inference, message_types
from trtserve.server.api import replies
from trtserve.server.api.administration import finish_with, statistics_reply
from trtserve.server.api.data_plane import EXTENSIONS, routes_for
from trtserve.server.api.health import Health
from trtserve.server.api.rest.exchange import Headers
from trtserve.server.api.streams import OpenStreams, ReplySlot
from trtserve.server.control.model_manager import IndexEntry
from trtserve.server.metrics.statistics import Reports
from trtserve.server.ray import http_over_grpc
from trtserve.server.repository.load_spec import LoadSpec

_INFER = f"/{INFERENCE_SERVICE}/ModelInfer"
_FORWARDED = {
    **dict.fromkeys(("ModelMetadata", "ModelConfig", "CudaSharedMemoryStatus"), INFERENCE_SERVICE),
    **dict.fromkeys(("SystemSharedMemoryStatus", "CudaSharedMemoryUnregister"), INFERENCE_SERVICE),
    **dict.fromkeys(("GetEngine", "Profile"), ENGINE_SERVICE),
}
_LACKING = {
    **dict.fromkeys(("RepositoryModelLoad", "RepositoryModelUnload"), "start the server again to change its models"),
    "SystemSharedMemoryRegister": "send the tensors in the request",
    "SampleLayers": "ask for layer_times on a request",
}


Answered = Callable[[Content | ServerError], None]
Send = Callable[[str, bytes, Answered], Callable[[], None]]  # From a path and a message to what cancels the call.


class Gateway:
    """For the dispatch thread, but for `drain`."""

    def __init__(
        self, plans: Mapping[str, LoadSpec], send: Send, reports: Callable[[], Future[Reports]], token: bytes | None
    ) -> None:
        self.streams = OpenStreams()
        self._plans, self._send, self._reports, self._token = plans, send, reports, token
        self._health = Health((INFERENCE_SERVICE, ENGINE_SERVICE), self.streams)
        self._has_replicas = self._has_started = False

    @property
    def ready(self) -> bool:
        return self._has_replicas and not self.streams.draining

    def on_replicas(self, running: int) -> None:
        self._has_replicas = running > 0
        self._has_started |= self._has_replicas
        self._health.publish(serving=self.ready)

    def drain(self) -> None:
        self._health.publish(serving=False)
        self.streams.drain()

    def routes(self) -> dict[str, Route]:
        extensions = [each for each in EXTENSIONS if not each.startswith("model_repository")]
        about = inference.ServerMetadataResponse(name="trtserve", version=VERSION, extensions=extensions)
        handlers: dict[str, Handler] = {
            **{name: partial(self._forward_message, service, name) for name, service in _FORWARDED.items()},
            **{name: partial(_lacking, name, remedy) for name, remedy in _LACKING.items()},
            "ServerLive": at_once(lambda _: inference.ServerLiveResponse(live=True)),
            "ServerReady": at_once(lambda _: inference.ServerReadyResponse(ready=self.ready)),
            "ServerMetadata": at_once(lambda _: about),
            "ModelReady": at_once(self._model_ready),
            "ModelStatistics": self._statistics,
            "RepositoryIndex": at_once(self._index),
            "SystemSharedMemoryUnregister": at_once(lambda _: inference.SystemSharedMemoryUnregisterResponse()),
            "ModelInfer": self._infer,
            "ModelStreamInfer": self._stream_infer,
        }
        return self._health.routes() | routes_for(handlers, self._token)

    def infer_over_http(self, name: str, version: str, headers: Headers, body: bytes, call: Call) -> None:
        self._forward(
            http_over_grpc.PATH,
            http_over_grpc.request_body(name, version, headers, body),
            call,
            http_over_grpc.reply_from,
        )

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
        """Empty for any, and None if there is no such model or version."""
        numbers = [each.number for each in self._plans[name].versions] if name in self._plans else []
        if not numbers or not version:
            return "" if numbers else None
        number = numbers[-1] if version == "-1" else version.lstrip("0") or "0"
        return number if number in numbers else None

    def _model_ready(self, request: Message) -> Message:
        return inference.ModelReadyResponse(
            ready=self.ready and self._version(request.name, request.version) is not None
        )

    def _statistics(self, request: Message, call: Call) -> None:
        if (version := self._version(request.name, request.version) if request.name else "") is None:
            which = f" of version {request.version}" if request.version else ""
            raise InputError(f"there is no model {request.name!r}{which}")
        finish_with(call, self._reports(), partial(statistics_reply, request.name, version))

    def _index(self, request: Message) -> Message:
        state = "READY" if self.ready else "UNAVAILABLE" if self._has_started else "LOADING"
        entries = [IndexEntry(name, each.number, state) for name, plan in self._plans.items() for each in plan.versions]
        return inference.RepositoryIndexResponse(models=map(asdict, entries) if self.ready or not request.ready else ())


def _lacking(name: str, remedy: str, request: Message, call: Call) -> None:
    raise ServerError("UNIMPLEMENTED", f"a server on Ray has no {name}: {remedy}")


def _streamed(request: Content, outcome: Content | ServerError) -> bytes:
    if not isinstance(outcome, Exception):
        return replies.streamed(bytes(outcome))
    try:
        request_id = wire.parse(inference.ModelInferRequest, request).id
    except (InputError, ServerError):
        request_id = ""
    return replies.streamed_error(str(outcome), replies.id_field(request_id))
