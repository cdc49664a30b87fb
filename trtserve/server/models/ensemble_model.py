"""The `Model` that runs other models as the steps of a pipeline. It has no thread: the steps' threads do its work.

It is bound to the versions that were loaded when it was, so the host makes a new one whenever a step is replaced.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial

from trtserve.core.tensors import Arrays
from trtserve.protocol.status import overflow
from trtserve.server.metrics.statistics import REJECTED, Statistics
from trtserve.server.models.base import Model, Responder, ServerContext
from trtserve.server.models.base_model import BaseModel
from trtserve.server.models.ensemble_graph import Graph, PrunedGraph
from trtserve.server.models.ensemble_order import Mailbox, WaitingLines
from trtserve.server.models.ensemble_request import EnsembleRequest
from trtserve.server.models.model_calls import end_sequence_of
from trtserve.server.models.signature import ModelSettings, ModelSignature
from trtserve.server.python_backend.channel import byte_size
from trtserve.server.scheduling.base import (
    InferenceRequest,
    ModelClosedError,
    RequestParameters,
    RequestTraits,
    server_stopped,
)

_FULL = "the ensemble is busy with {}"
_MAX_PRUNED_GRAPHS = 64


class EnsembleModel(BaseModel):
    def __init__(
        self,
        name: str,
        version: str,
        graph: Graph,
        signature: ModelSignature,
        settings: ModelSettings,
        statistics: Statistics,
        server: ServerContext,
    ) -> None:
        super().__init__(name, version, signature, settings, statistics, server)
        self.models: list[Model] = [step.model for step in graph.steps if step.model is not None]
        self.is_stateful = any(step.is_stateful for step in graph.steps)
        if self.is_stateful:  # A step may set the sequence of a request that came without one.
            self._cache_key = None
        nested = [model for model in self.models if isinstance(model, EnsembleModel)]
        self.depth: int = 1 + max((model.depth for model in nested), default=0)
        self.step_count: int = len(self.models) + sum(model.step_count for model in nested)
        self.max_inflight: int = settings.config.ensemble_scheduling.max_inflight_requests
        self.in_flight = WaitingLines(self.max_inflight) if self.max_inflight else None  # By step.
        self.sequences = WaitingLines(1)  # By sequence id.
        self._pruned = lru_cache(_MAX_PRUNED_GRAPHS)(partial(PrunedGraph, graph))
        self._lock, self._finished = threading.Lock(), threading.Event()
        self._requests: set[EnsembleRequest] = set()
        self._count = self._bytes = 0
        self._is_closed = False
        self._on_finished: list[Callable[[], None]] | None = []  # None once they have been called.

    @property
    def is_busy(self) -> bool:
        return bool(self._requests)

    def check_ready(self, callback: Callable[[bool], None]) -> None:
        """It is ready if every step is."""
        steps, answers = {model for model in self.models if isinstance(model, BaseModel)}, list[bool]()

        def collect(is_ready: bool) -> None:
            with self._lock:
                answers.append(is_ready)
                is_last = len(answers) == len(steps)
            if is_last:
                callback(all(answers))

        for step in steps:
            step.check_ready(collect)

    def sequence_ids(self) -> list[int | str]:
        waiting = [key for key in self.sequences.keys() if isinstance(key, int | str)]  # noqa: SIM118
        in_steps = (each for model in self.models if isinstance(model, BaseModel) for each in model.sequence_ids())
        return list({*waiting, *in_steps})

    def end_sequence_here(self, sequence_id: int | str) -> None:
        if self.is_stateful and sequence_id and not isinstance(self.sequences.last_waiting(sequence_id), _SequenceEnd):
            end = _SequenceEnd(self, sequence_id)
            if self.sequences.enter(sequence_id, end):
                end.on_admitted()

    def request_traits(self, inputs: Arrays, parameters: RequestParameters) -> RequestTraits:
        rows = len(next(iter(inputs.values()))) if inputs and self.signature.max_batch else 1
        return RequestTraits(parameters=parameters, rows=rows, size=byte_size(inputs))

    def _submit(self, request: InferenceRequest, responder: Responder) -> None:
        traits, limits = request.traits, self.settings.scheduling
        graph = self._pruned(frozenset(traits.parameters.outputs or self.signature.output_datatypes))
        started = EnsembleRequest(self, graph, request, responder)
        request.caller.watch()
        with self._lock:
            if self._is_closed:
                raise ModelClosedError
            rejection = overflow(_FULL, self._count, self._bytes, traits.size, limits.max_requests, limits.max_bytes)
            if rejection is None:
                self._count, self._bytes = self._count + 1, self._bytes + traits.size
                self._requests.add(started)
        if rejection is None:
            started.start(request.inputs)
        else:
            self.end_sequence(traits.parameters.sequence_id)
            responder.fail(rejection, REJECTED)

    @contextmanager
    def ending(self, request: EnsembleRequest) -> Iterator[None]:
        """Enclose a request's last reply. Its room is free before that, and `join` returns only after it."""
        with self._lock:
            self._count, self._bytes = self._count - 1, self._bytes - request.traits.size
        try:
            yield
        finally:
            with self._lock:
                self._requests.remove(request)
            if self._is_closed:
                self._check_finished()

    def defer(self, callback: Callable[[], None]) -> bool:
        """Call back once it is closed and has answered its requests. Return False instead if that is so already."""
        with self._lock:
            if self._on_finished is not None:
                self._on_finished.append(callback)
            return self._on_finished is not None

    def _check_finished(self) -> None:
        with self._lock:
            if self._requests or (callbacks := self._on_finished) is None:
                return
            self._on_finished = None
        for callback in callbacks:
            callback()
        self._finished.set()

    def _queues(self) -> list[tuple[int, int]]:
        return []  # Its requests wait in the queues of its steps.

    def drain(self) -> None:
        pass

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._check_finished()

    def abort(self) -> None:
        with self._lock:
            requests = list(self._requests)
        for request in requests:
            request.post(request.stop, server_stopped(), REJECTED)
            request.is_aborted = True

    def join(self, deadline: float) -> bool:
        return self._finished.wait(max(0, deadline - time.monotonic()))


class _SequenceEnd:
    """Takes a refused request's place in its sequence, so that the earlier requests still reach the steps."""

    def __init__(self, model: EnsembleModel, sequence_id: int | str) -> None:
        self._model, self._sequence_id = model, sequence_id

    def on_admitted(self) -> None:
        Mailbox().post(self._end)

    def _end(self) -> None:
        end_sequence_of(self._model.models, self._sequence_id)
        self._model.sequences.leave(self._sequence_id, self)
