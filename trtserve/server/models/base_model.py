"""What every kind of `Model` shares: its identity, its statistics, the response cache and the log of its faults."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import perf_counter_ns
from typing import Protocol

from trtserve.core.errors import DeviceLostError, ServerError
from trtserve.protocol.status import FaultLog
from trtserve.server.metrics.statistics import CANCELED, Report, Samples, Statistics
from trtserve.server.models.base import Responder, ServerContext
from trtserve.server.models.signature import ModelSettings, ModelSignature
from trtserve.server.scheduling.base import InferenceRequest

log = logging.getLogger("trtserve")


class Router(Protocol):
    """With several workers, it takes whatever has a sequence id to the worker that holds the sequence."""

    def submit(self, model: "BaseModel", request: InferenceRequest, responder: Responder) -> None: ...

    def end_sequence(self, model: "BaseModel", sequence: int | str) -> None: ...


class BaseModel(ABC):
    router: Router | None = None

    def __init__(
        self,
        name: str,
        version: str,
        signature: ModelSignature,
        settings: ModelSettings,
        statistics: Statistics,
        server: ServerContext,
    ) -> None:
        self.name, self.version, self.signature, self.settings = name, version, signature, settings
        self.statistics, self._server = statistics, server
        self._faults = FaultLog(f"{name!r}: ", {"model": name, "version": version})
        is_cached = settings.config.response_cache.enable and server.response_cache.is_enabled
        self._cache_key = object() if is_cached and not settings.is_decoupled else None  # Unique to this load.

    def submit(self, request: InferenceRequest, responder: Responder) -> None:
        if self.router is not None and request.traits.parameters.sequence_id:
            self.router.submit(self, request, responder)
        elif self._cache_key is None:
            self._submit(request, responder)
        elif on_miss := self._server.response_cache.answer(self._cache_key, self.statistics, request, responder):
            self._submit(request, on_miss)

    def submit_here(self, request: InferenceRequest, responder: Responder) -> None:
        """As `submit`, for a request whose sequence is in this process."""
        self._submit(request, responder)

    def check_ready(self, callback: Callable[[bool], None]) -> None:
        """Call back, now or on another thread, with whether the model can answer requests."""
        callback(True)

    def sequence_ids(self) -> list[int | str]:
        """The ids of the model's open sequences."""
        return []

    def end_sequence(self, sequence_id: int | str) -> None:
        if self.router is None:
            self.end_sequence_here(sequence_id)
        elif sequence_id:
            self.router.end_sequence(self, sequence_id)

    def end_sequence_here(self, sequence_id: int | str) -> None:  # noqa: B027
        """As `end_sequence`, for a sequence that is in this process. Most models have none."""

    @abstractmethod
    def _submit(self, request: InferenceRequest, responder: Responder) -> None:
        """As `Model.submit`, for a request that the response cache did not answer."""

    @abstractmethod
    def _queues(self) -> list[tuple[int, int]]:
        """The number of requests in each of the model's queues, and the bytes of their inputs."""

    def record_failure(self, error: Exception, reason: str, received: int) -> None:
        reason = CANCELED if isinstance(error, ServerError) and error.status == "CANCELLED" else reason
        self.statistics.record_failure(reason, perf_counter_ns() - received)
        if log.isEnabledFor(logging.DEBUG):
            fields = {"model": self.name, "version": self.version, "reason": reason}
            log.debug("%r: a request failed: %.2000s", self.name, str(error), extra=fields)
        self.report_fault(error)

    def report_fault(self, error: Exception) -> None:
        """Log a failure that is the server's fault and not the client's."""
        if isinstance(error, DeviceLostError):
            self._server.on_device_lost(error)
        else:
            self._faults.report(error)

    def report(self) -> Report:
        queues = self._queues()
        return Report(
            counts=self.statistics.counts(),
            samples=Samples(),
            waiting=sum(count for count, _ in queues),
            waiting_bytes=sum(size for _, size in queues),
            load_seconds=self.statistics.load_seconds,
            tags=dict(self.settings.config.metric_tags),
        )
