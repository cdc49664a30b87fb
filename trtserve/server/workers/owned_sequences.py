"""Run a sequence's requests in the worker that owns it."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from trtserve.core.errors import ServerError
from trtserve.core.tensors import Arrays
from trtserve.server.metrics.statistics import OTHER
from trtserve.server.models.base import Model, Responder, ServerContext, Timing
from trtserve.server.models.base_model import BaseModel
from trtserve.server.scheduling.base import InferenceRequest, ModelClosedError, RequestParameters

_REMEMBERED_STARTS = 4096


@dataclass(frozen=True, slots=True)
class PortableRequest:
    """A request without its model, which another process or a later load can run."""

    name: str
    version: str
    inputs: Arrays | None  # None for a notice that one of the sequence's requests was refused, which ends it.
    parameters: RequestParameters
    arrived: int  # On Linux, all processes share the clock of `perf_counter_ns`.

    @classmethod
    def of(cls, model: BaseModel, request: InferenceRequest) -> "PortableRequest":
        return cls(model.name, model.version, request.inputs, request.traits.parameters, request.arrived)

    @property
    def key(self) -> int:
        """It identifies the model's sequence within one process, without keeping an id that may be long."""
        return hash((self.name, self.version, repr(self.parameters.sequence_id)))


class OwnedSequences:
    """It is thread-safe."""

    def __init__(self, server: ServerContext) -> None:
        self._server, self._lock = server, threading.Lock()
        self._starts: OrderedDict[int, int] = OrderedDict()  # When each began, so that a late notice cannot end it.

    def note(self, request: PortableRequest) -> None:
        if request.parameters.sequence_start:
            with self._lock:
                self._starts[key := request.key] = request.arrived
                self._starts.move_to_end(key)
                if len(self._starts) > _REMEMBERED_STARTS:
                    self._starts.popitem(last=False)

    def run(self, request: PortableRequest, responder: Responder) -> BaseModel | None:
        """Submit a request, and return its model. The responder in the request's first worker does the counting."""
        self.note(request)
        while True:
            try:
                model = self._server.get_model(request.name, request.version)
            except ServerError as error:  # The model has been unloaded.
                responder.fail(ServerError("UNAVAILABLE", f"{error}. Start the sequence again"), OTHER)
                return None
            assert isinstance(model, BaseModel)
            try:
                self._submit(model, request, responder)
            except ModelClosedError:
                continue
            except Exception as error:
                model.end_sequence_here(request.parameters.sequence_id)
                responder.fail(error, OTHER)
            return model

    def _submit(self, model: BaseModel, request: PortableRequest, responder: Responder) -> None:
        if request.inputs is None:
            if request.arrived > self._starts.get(request.key, 0):
                model.end_sequence_here(request.parameters.sequence_id)
            responder.send(None, Timing(request.arrived, 0, 0))
            return
        inputs = model.signature.checked(request.inputs)
        traits = cast(Model, model).request_traits(inputs, request.parameters)
        model.submit_here(InferenceRequest(inputs, traits, _Caller(responder), request.arrived), responder)


class _Caller:
    may_run_models = False

    def __init__(self, responder: Responder) -> None:
        self._responder = responder

    @property
    def cancelled(self) -> bool:
        return not self._responder.is_open

    def watch(self, on_close: Callable[[], None] | None = None) -> None:
        pass

    def defer(self, work: Callable[[], None]) -> None:
        work()
