"""The services' handlers. They take and give messages, so that any front end can carry them."""

from collections.abc import Mapping
from functools import partial
from time import perf_counter_ns

from trtserve.core.errors import ServerError
from trtserve.core.tensors import Array
from trtserve.core.version import VERSION
from trtserve.protocol import details, wire
from trtserve.protocol.calls import Call, Content, Done, Handler, Outcome, Route, at_once
from trtserve.protocol.messages import ENGINE_SERVICE, INFERENCE_SERVICE, POOL, Message, inference, message_types
from trtserve.protocol.status import refusal
from trtserve.server.api import metadata, replies
from trtserve.server.api.administration import Administration
from trtserve.server.api.health import Health
from trtserve.server.api.request_cache import RequestCache
from trtserve.server.api.streams import OpenStreams
from trtserve.server.control.model_host import ModelHost
from trtserve.server.control.model_manager import ModelManager
from trtserve.server.control.proxy import Proxy
from trtserve.server.models.engine_model import RequestSpec
from trtserve.server.options import ServerOptions
from trtserve.server.scheduling.dynamic_batcher import ModelClosedError

EXTENSIONS = (
    "model_configuration",
    "statistics",
    "layer_times",
    "classification",
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "binary_tensor_data",
)
_READ_THEIR_OWN = ("ModelInfer", "ModelStreamInfer")
_NEED_NO_TOKEN = ("ServerLive", "ServerReady")  # Probes seldom can send one. So does the health service.


class DataPlane:
    def __init__(self, model_host: ModelHost, manager: Proxy[ModelManager], options: ServerOptions) -> None:
        self.registry, self.options = model_host.registry, options
        self.streams = OpenStreams()
        self._administration = Administration(model_host, manager, allows_model_control=bool(options.model_control))
        self._health = Health((INFERENCE_SERVICE, ENGINE_SERVICE), self.streams)
        self._templates = RequestCache()
        self.registry.listeners.append(self._on_change)

    @property
    def ready(self) -> bool:
        return self.registry.ready and not self.streams.draining

    def _on_change(self) -> None:
        self._templates = RequestCache()  # Each holds a model that was there to be served when it was learned.
        self._health.publish(serving=self.ready)

    def drain(self) -> None:
        """Be no longer ready, and read no more from streams. What was already accepted is still answered."""
        self._health.publish(serving=False)
        self.streams.drain()

    def routes(self) -> dict[str, Route]:
        """By gRPC path."""
        handlers: dict[str, Handler] = self._administration.handlers() | {
            "ServerLive": at_once(self._server_live),
            "ServerReady": at_once(self._server_ready),
            "ServerMetadata": at_once(self._server_metadata),
            "ModelReady": at_once(self._model_ready),
            "ModelMetadata": at_once(self._model_metadata),
            "ModelConfig": at_once(self._model_config),
            "ModelInfer": self._model_infer,
            "ModelStreamInfer": self._model_stream_infer,
            "GetEngine": at_once(self._get_engine),
            "Profile": self._profile,
        }
        return self._health.routes() | routes_for(handlers, self.options.token)

    def _server_live(self, request: Message) -> Message:
        return inference.ServerLiveResponse(live=self.registry.live)

    def _server_ready(self, request: Message) -> Message:
        return inference.ServerReadyResponse(ready=self.ready)

    def _server_metadata(self, request: Message) -> Message:
        extensions = (*EXTENSIONS, "system_shared_memory") if self.options.shared_memory else EXTENSIONS
        return inference.ServerMetadataResponse(name="trtserve", version=VERSION, extensions=extensions)

    def _model_ready(self, request: Message) -> Message:
        try:
            self.registry.get(request.name, request.version)
        except ServerError:
            return inference.ModelReadyResponse(ready=False)
        return inference.ModelReadyResponse(ready=not self.streams.draining)

    def _model_metadata(self, request: Message) -> Message:
        model = self.registry.get(request.name, request.version)
        versions = () if request.version else self.registry.loaded.get(request.name, ())
        return metadata.model_metadata(model, [*versions] or [model.version])

    def _model_config(self, request: Message) -> Message:
        return inference.ModelConfigResponse(
            config=metadata.model_config(self.registry.get(request.name, request.version))
        )

    def _get_engine(self, request: Message) -> Message:
        return details.info_to_message(self.registry.get(request.name, request.version).info)

    def _profile(self, request: Message, call: Call) -> None:
        try:
            self.registry.get(request.name, request.version).profile(request, call)
        except ModelClosedError:
            self._profile(request, call)

    def _model_infer(self, content: Content, call: Call) -> None:
        received = perf_counter_ns()
        order, inputs, request_id = self._templates.match(content) or self._check(content, _parse(content))
        try:
            order.model.infer(order, inputs, request_id, received, call, call.finish)
        except ModelClosedError:
            self._model_infer(content, call)

    def _model_stream_infer(self, _: None, call: Call) -> None:
        def answer(content: Content, send: Done) -> None:
            received = perf_counter_ns()
            if (known := self._templates.match(content)) is None:
                request = _parse(content)  # Bytes that are no request end the stream. Any other fault is a reply.
                try:
                    known = self._check(content, request)
                except Exception as error:
                    _send_streamed(send, replies.id_field(request.id), error)
                    return
            order, inputs, request_id = known
            try:
                order.model.infer(order, inputs, request_id, received, call, partial(_send_streamed, send, request_id))
            except ModelClosedError:
                answer(content, send)

        self.streams.open(call, answer)

    def _check(self, content: Content, request: Message) -> tuple[RequestSpec, dict[str, Array], bytes]:
        templates = self._templates  # First, so that what is learned of a model is dropped when that is replaced.
        model = self.registry.get(request.model_name, request.model_version)
        order, inputs = model.check(request, request.raw_input_contents)
        templates.learn(content, request, order, inputs)
        return order, inputs, replies.id_field(request.id)


def routes_for(handlers: Mapping[str, Handler], token: bytes | None) -> dict[str, Route]:
    """From a handler for each method of our two services, by its name."""
    return {
        f"/{service}/{method.name}": Route(
            None if method.name in _READ_THEIR_OWN else message_types(service, method.name)[0],
            handlers[method.name],
            method.client_streaming,
            None if method.name in _NEED_NO_TOKEN else token,
        )
        for service in (INFERENCE_SERVICE, ENGINE_SERVICE)
        for method in POOL.FindServiceByName(service).methods
    }


def _parse(content: Content) -> Message:
    return wire.parse(inference.ModelInferRequest, content)


def _send_streamed(send: Done, request_id: bytes, outcome: Outcome) -> None:
    if isinstance(outcome, Exception):
        send(replies.streamed_error(str(refusal(outcome)), request_id))
    else:
        send(replies.streamed(outcome))
