"""The `Model` that serves a model.py, written for Triton's Python backend. Each instance is a process."""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import replace
from functools import partial
from typing import Any

from trtserve.core.errors import InputError
from trtserve.core.tensors import Arrays
from trtserve.server.metrics.custom import COUNTER, GAUGE, HISTOGRAM
from trtserve.server.metrics.statistics import REJECTED, Report, Statistics
from trtserve.server.models.base import Responder, ServerContext
from trtserve.server.models.base_model import BaseModel
from trtserve.server.models.python_calls import deadlock, origin_of
from trtserve.server.models.python_instances import EXIT_SECONDS, InstanceGroup
from trtserve.server.models.python_process import ABORTED, parameters_as_json, start_thread
from trtserve.server.models.python_replies import Replies
from trtserve.server.models.signature import ModelSettings, ModelSignature, reshaped
from trtserve.server.python_backend.channel import byte_size
from trtserve.server.scheduling.base import InferenceRequest, RequestParameters, RequestTraits, Scheduler
from trtserve.server.scheduling.selection import make_scheduler

READINESS_SECONDS = 5
_POLL_SECONDS = 0.02


class PythonModel(BaseModel):
    def __init__(
        self,
        name: str,
        version: str,
        group: InstanceGroup,
        signature: ModelSignature,
        settings: ModelSettings,
        statistics: Statistics,
        server: ServerContext,
    ) -> None:
        super().__init__(name, version, signature, settings, statistics, server)
        self._group, self._ragged = group, {each.name for each in settings.config.input if each.allow_ragged_batch}
        self._takes_bytes = any(spec.dtype == "string" for spec in signature.inputs)
        scheduling = replace(settings.scheduling, rotates=True)
        self._scheduler = make_scheduler(
            group.instances, scheduling, lambda _, rows, ns: statistics.record_run(rows, ns)
        )
        self._lock, self._is_closed, self._stopped = threading.Lock(), False, threading.Event()
        self._readiness_callbacks: list[Callable[[bool], None]] = []
        self._accepted: set[InferenceRequest] = set()

    @property
    def is_busy(self) -> bool:
        """A shutdown keeps the other models open meanwhile, since this one may call them."""
        return not all(request.caller.cancelled for request in list(self._accepted))

    def request_traits(self, inputs: Arrays, parameters: RequestParameters) -> RequestTraits:
        try:
            parameters_as_json(parameters)
        except (TypeError, ValueError) as error:
            raise InputError(f"a Python model's parameters must be booleans, numbers or text: {error}") from None
        has_batch, first = bool(self.signature.max_batch), next(iter(inputs.values()), None)
        shapes = frozenset((name, None if name in self._ragged else each.shape[1:]) for name, each in inputs.items())
        priority, timeout_ns = self.settings.scheduling.resolve(parameters.priority, parameters.timeout_us)
        return RequestTraits(
            parameters=parameters,
            rows=len(first) if has_batch and first is not None else 1,
            size=sum(array.nbytes for array in inputs.values()),
            merge_key=shapes if has_batch else None,
            priority=priority,
            timeout_ns=timeout_ns,
        )

    def _submit(self, request: InferenceRequest, responder: Responder) -> None:
        group, origin = self._group, origin_of(request)
        if origin is not None and not origin.enter_queue(request, group.calls):
            responder.fail(deadlock(), REJECTED)
            return
        if self._takes_bytes:  # Their length depends on the values.
            request.traits = replace(request.traits, size=byte_size(request.inputs))
        if reshapes := self.signature.input_reshapes:
            request.inputs = reshaped(request.inputs, reshapes)
        replies = group.queued[request] = Replies(request, responder, group.setup.rules)
        self._accepted.add(request)
        try:
            self._scheduler.submit(request, partial(_on_done, group, replies, self._accepted))
        except BaseException:
            self._accepted.discard(request)
            group.dequeue(request)
            raise

    def check_ready(self, callback: Callable[[bool], None]) -> None:
        """Call back, now or on another thread, with whether an instance runs and the model's `is_ready` agrees."""
        if not self._group.has_is_ready:
            return callback(bool(self._group.running()))
        with self._lock:
            self._readiness_callbacks.append(callback)
            if len(self._readiness_callbacks) == 1:
                start_thread(self._ask_is_ready)
        return None

    def _ask_is_ready(self) -> None:
        done, late = futures.wait([each.check_readiness() for each in self._group.running()], READINESS_SECONDS)
        is_ready = bool(done) and not late and all(each.result() for each in done)
        with self._lock:
            callbacks, self._readiness_callbacks = self._readiness_callbacks, []
        for callback in callbacks:
            callback(is_ready)

    def sequence_ids(self) -> list[int | str]:
        return self._scheduler.sequence_ids()

    def end_sequence_here(self, sequence_id: int | str) -> None:
        self._scheduler.end_sequence(sequence_id)

    def report(self) -> Report:
        readings = self.statistics.custom.readings
        return replace(super().report(), custom=readings(COUNTER, HISTOGRAM), custom_gauges=readings(GAUGE))

    def _queues(self) -> list[tuple[int, int]]:
        return [self._scheduler.waiting]

    def drain(self) -> None:
        self._scheduler.drain()

    def close(self) -> None:
        self._scheduler.close()
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
        if not was_closed:
            start_thread(_stop_when_idle, self._scheduler, self._group, self._stopped)

    def abort(self) -> None:
        """Kill the processes. An idle one still gets a moment for `finalize`."""
        self._scheduler.abort()
        if any(process.has_clients for process in self._group.running()) or not self._stopped.wait(EXIT_SECONDS):
            self._group.kill(ABORTED)

    def join(self, deadline: float) -> bool:
        return self._stopped.wait(max(0, deadline - time.monotonic()))


def _on_done(
    group: InstanceGroup, replies: Replies, accepted: set[InferenceRequest], request: InferenceRequest, *outcome: Any
) -> None:
    accepted.discard(request)
    group.dequeue(request)
    replies.on_done(request, *outcome)


def _stop_when_idle(scheduler: Scheduler, group: InstanceGroup, stopped: threading.Event) -> None:
    while not scheduler.join(time.monotonic() + 3600):
        pass
    while any(process.has_clients for process in group.running()):  # A decoupled model answers after `execute`.
        time.sleep(_POLL_SECONDS)
    group.finalize()
    stopped.set()
