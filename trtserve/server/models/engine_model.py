"""One version of a served model: from a checked request to its reply."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from time import perf_counter_ns
from typing import Protocol

import numpy as np

from trtserve.core import dtypes
from trtserve.core.errors import DeviceLostError, ExecutionError, InputError, ServerError
from trtserve.core.input_validation import InputValidator
from trtserve.core.tensors import Array, Arrays
from trtserve.core.timing import Profile, Trace
from trtserve.data.generate import generate_inputs
from trtserve.processing.preprocessors.image import ImagePreprocessor
from trtserve.protocol import details
from trtserve.protocol.calls import Call, Content, Done, Outcome
from trtserve.protocol.messages import Message
from trtserve.protocol.status import FaultLog, cancellation
from trtserve.runtime.loaded import LoadedContext
from trtserve.server.api import decoding
from trtserve.server.api.outputs import Wanted, classified, write_to_places
from trtserve.server.api.replies import ReplyWriter
from trtserve.server.metrics.statistics import BACKEND, CANCELED, OTHER, REJECTED, Report, Samples, Statistics
from trtserve.server.models.preprocess_pool import PreprocessPool
from trtserve.server.models.settings import ModelSettings, reshaped
from trtserve.server.options import ServerOptions
from trtserve.server.scheduling.batch import InferenceRequest, run_empty_batch
from trtserve.server.scheduling.dynamic_batcher import DynamicBatcher
from trtserve.server.scheduling.layer_sampler import LayerSampler
from trtserve.server.shared_memory import Regions

log = logging.getLogger("trtserve")
_MAX_OUTPUT_CHOICES = 64


class Writer(Protocol):
    """For one choice of a model's outputs, in one protocol. Any thread may use it."""

    def write(
        self, outputs: Arrays, request_id: bytes, queue_us: int, compute_us: int, layers: str | None
    ) -> Outcome: ...


@dataclass(frozen=True, slots=True)
class RequestSpec:
    """All of a checked request but its id and its tensors' values."""

    model: "EngineModel"
    outputs: tuple[Wanted, ...]
    writer: Writer
    rows: int
    key: Hashable  # Requests with equal keys, other than None, may be merged.
    kind: Hashable  # Requests of equal kind, other than None, take equal time for equal rows.
    size: int  # Of the inputs, in bytes.
    level: int
    timeout_ns: int
    work: Callable[..., Arrays | Trace] | None  # In place of a plain run. It takes a context and `arrays`.
    is_plain: bool  # The engine takes its inputs as they came, and the reply holds its outputs as they are.
    has_files: bool = False  # Its one input holds JPEG or PNG files, which are still to be decoded.


@dataclass(frozen=True)
class ServerContext:
    """What a server's models have in common."""

    options: ServerOptions
    regions: Regions
    on_device_lost: Callable[[DeviceLostError], None]


class EngineModel:
    def __init__(
        self,
        name: str,
        version: str,
        contexts: Sequence[LoadedContext],
        settings: ModelSettings,
        statistics: Statistics,
        server_context: ServerContext,
    ) -> None:
        self.name, self.version, self.settings, self.statistics = name, version, settings, statistics
        self.info, self.devices = settings.interface.info, settings.devices
        self.engine = contexts[0].engine
        self.load_seconds = 0.0
        self.sampler = LayerSampler(name, self.engine, server_context.options.sample_layers)
        self._server_context = server_context
        self._faults = FaultLog(f"{name!r}: ", {"model": name, "version": version, "reason": BACKEND})
        self._signature = InputValidator(self.info)
        self._engine_signature = InputValidator(replace(self.engine.info, batching=self.info.batching))
        is_configured = settings.config.max_batch_size or settings.config.input  # Otherwise only the graph has a say.
        self._needs_same_batch = bool(is_configured and settings.interface.max_batch and len(self.info.inputs) > 1)
        self._skips_empty_batch = bool(self.devices) and self.engine.info.batching.mergeable
        self._datatypes = {spec.name: dtypes.BY_NAME[spec.dtype].wire for spec in self.info.outputs}
        self._writer = lru_cache(_MAX_OUTPUT_CHOICES)(partial(ReplyWriter, name, version))
        self._scheduler = DynamicBatcher(contexts, settings.scheduling, statistics, self.sampler)
        self._has_one_numeric_input = [spec.dtype != "string" for spec in self.info.inputs] == [True]
        self._darkroom: PreprocessPool | None = None
        if self.engine.info.preprocess is not None:
            preprocessor = ImagePreprocessor(self.engine.info, server_context.options.max_pixels)
            self._darkroom = PreprocessPool(preprocessor, settings.scheduling)

    def drain(self) -> None:
        self._scheduler.drain()

    def close(self) -> None:
        """Take no more requests. The accepted ones are still answered."""
        if self._darkroom is None:
            self._scheduler.close()
        else:
            self._darkroom.close(self._scheduler.close)

    def join(self, deadline: float) -> bool:
        """After `close`: whether every run ended by this `time.monotonic`."""
        is_decoded = self._darkroom is None or self._darkroom.join(deadline)
        return is_decoded & self._scheduler.join(deadline) & self.sampler.close(deadline)

    def report(self) -> Report:
        queues = [each for each in (self._scheduler.backlog, self._darkroom) if each is not None]
        return Report(
            counts=self.statistics.counts(),
            samples=self.sampler.samples,
            waiting=sum(each.count for each in queues),
            waiting_bytes=sum(each.bytes for each in queues),
            load_seconds=self.load_seconds,
            tags=dict(self.settings.config.metric_tags),
        )

    def check(self, request: Message, raws: Sequence[Content]) -> tuple[RequestSpec, dict[str, Array]]:
        """Raise if the request is faulty. `raws` stands for its raw contents."""
        received, interface = perf_counter_ns(), self.settings.interface
        try:
            files = self._files(request.inputs, raws)
            inputs, as_run = files or self._tensors(request.inputs, raws)
            outputs = decoding.requested_outputs(
                request, self._datatypes, interface.reply_order, self._server_context.regions
            )
            traced = decoding.wants_layer_times(request)
            has_policy = self.settings.config.HasField("dynamic_batching")
            level, timeout_ns = (
                self.settings.scheduling.place(*decoding.queue_parameters(request)) if has_policy else (0, 0)
            )
        except Exception as error:
            self.record_failure(error, OTHER, received)
            raise
        key: Hashable = self._engine_signature.merge_key(as_run)
        first = next(iter(inputs.values()), None)
        rows = max(len(first), 1) if first is not None and interface.max_batch else 1
        size = sum(array.nbytes for array in as_run.values())
        kind = key
        if key is None and self.info.steady:
            kind = "whole", *(as_run[name].shape for name in self._signature.dtypes)
        work: Callable[..., Arrays | Trace] | None = None
        if key is None and self._skips_empty_batch and not any(map(len, as_run.values())):
            work, kind = run_empty_batch, None
        elif traced:
            work, key = LoadedContext.trace, None
        if traced or any(each.classes for each in outputs):  # Neither belongs on the dispatch thread.
            kind = None
        is_plain = not any(each.classes or each.place for each in outputs)
        is_plain &= not (interface.input_reshapes or interface.output_reshapes)
        writer = self._writer(tuple((each.name, each.datatype, each.place is None) for each in outputs))
        order = RequestSpec(
            self, outputs, writer, rows, key, kind, size, level, timeout_ns, work, is_plain, bool(files)
        )
        return order, inputs

    def infer(
        self, order: RequestSpec, inputs: Arrays, request_id: bytes, received: int, call: Call, done: Done
    ) -> None:
        """Raise `ModelClosedError`; or else `done` gets the written reply or the error, now or later, on any thread."""
        if order.has_files:
            assert self._darkroom is not None
            ((name, files),) = inputs.items()
            self._darkroom.submit(
                files.tolist(), call, partial(self._developed, order, name, request_id, received, call, done)
            )
            return
        if not order.is_plain:
            inputs = reshaped(inputs, self.settings.interface.input_reshapes)
        self._scheduler.submit(self._job(order, inputs, request_id, received, call, done))

    def profile(self, request: Message, call: Call) -> None:
        if request.inputs and request.shapes:
            raise InputError("give either inputs or shapes, not both")
        given = self._decode(request.inputs, request.raw_input_contents) if request.inputs else None
        limit, reshapes = self._server_context.options.max_request_bytes, self.settings.interface.input_reshapes

        def measure(context: LoadedContext) -> Outcome:
            inputs = given or generate_inputs(self.info, request.shapes or None, limit)
            return details.profile_to_message(context.profile(reshaped(inputs, reshapes), runs=request.runs or None))

        def done(outcome: Outcome, *times: int) -> None:
            call.finish(self._noticed(outcome))

        size, level = sum(array.nbytes for array in (given or {}).values()), self.settings.scheduling.default_level
        self._scheduler.submit(
            InferenceRequest(call, done, {}, work=measure, size=size, level=level, queued=perf_counter_ns())
        )

    def sampled_profile(self, samples: Samples) -> Profile:
        return Profile(
            backend=self.info.backend,
            precision=self.info.precision,
            shapes=samples.shapes,
            runs=samples.count,
            build_ms=self.info.build_ms,
            load_ms=self.engine.load_ms,
            first_run_ms=self.engine.first_run_ms or 0,
            mean_ms=samples.run_ms / max(samples.count, 1),
            layers=samples.mean_layers(),
            sampled=True,
        )

    def record_failure(self, error: Exception, reason: str, received: int) -> None:
        self.statistics.record_failure(reason, perf_counter_ns() - received)
        if log.isEnabledFor(logging.DEBUG):
            fields = {"model": self.name, "version": self.version, "reason": reason}
            log.debug("%r: a request failed: %.2000s", self.name, str(error), extra=fields)

    def _job(
        self, order: RequestSpec, inputs: Arrays, request_id: bytes, received: int, call: Call, done: Done
    ) -> InferenceRequest:
        queued = perf_counter_ns()
        complete = partial(self._complete, order, request_id, received, queued, call, done)
        work = order.work and partial(order.work, arrays=inputs)
        rows, key, kind, size = order.rows, order.key, order.kind, order.size
        return InferenceRequest(
            call, complete, inputs, rows, key, work, kind, size, order.level, order.timeout_ns, queued
        )

    def _developed(
        self,
        order: RequestSpec,
        name: str,
        request_id: bytes,
        received: int,
        call: Call,
        done: Done,
        got: Array | Exception,
    ) -> None:
        if isinstance(got, Exception):
            self._fail(done, got, REJECTED if isinstance(got, ServerError) else OTHER, received)
            return
        job = self._job(order, {name: got}, request_id, received, call, done)
        job.queued = received  # So that a timeout counts the decoding too.
        self._scheduler.enqueue(job)

    def _files(self, tensors: Sequence[Message], raws: Sequence[Content]) -> tuple[dict[str, Array], Arrays] | None:
        """If the request holds images: those, and what stands for the input that they will be."""
        if len(tensors) != 1 or tensors[0].datatype != "BYTES" or not self._has_one_numeric_input:
            return None
        self._signature.check_names([name := tensors[0].name])
        if self._darkroom is None:
            raise InputError(
                f"input {name!r} has datatype 'BYTES', expected {self._signature.dtypes[name].wire}: "
                "only an engine that was built with --preprocess takes JPEG and PNG files"
            )
        preprocessor, limit = self._darkroom.preprocessor, self._server_context.options.max_request_bytes
        max_batch, regions = self.settings.interface.max_batch, self._server_context.regions
        files = np.array(decoding.decode_files(tensors[0], raws, preprocessor, max_batch, limit, regions), object)
        self._engine_signature.check_shape(name, shape := preprocessor.shape(len(files)))
        return {name: files}, {name: np.broadcast_to(np.zeros((), preprocessor.dtype), shape)}

    def _tensors(self, tensors: Sequence[Message], raws: Sequence[Content]) -> tuple[dict[str, Array], Arrays]:
        """As they came, and as the engine takes them."""
        inputs = self._decode(tensors, raws)
        return inputs, reshaped(inputs, self.settings.interface.input_reshapes)

    def _decode(self, tensors: Sequence[Message], raws: Sequence[Content]) -> dict[str, Array]:
        limit, regions = self._server_context.options.max_request_bytes, self._server_context.regions
        inputs = decoding.decode_inputs(tensors, raws, self.settings.interface, self._signature, limit, regions)
        if self._needs_same_batch:
            decoding.check_same_batch(inputs)
        return inputs

    def _complete(
        self,
        order: RequestSpec,
        request_id: bytes,
        received: int,
        queued: int,
        call: Call,
        done: Done,
        value: Arrays | Trace | Exception,
        started: int,
        compute_ns: int,
    ) -> None:
        answered, queue_ns, layers = perf_counter_ns(), started - queued, None
        if isinstance(value, Exception):
            self._fail(
                done, value, OTHER if isinstance(value, InputError) else BACKEND if started else REJECTED, received
            )
            return
        if isinstance(value, Trace):
            # Only the layers count as compute. The profiler's own work counts as waiting.
            layers_ns = round(sum(layer.ms for layer in value.layers) * 1e6)
            queue_ns, compute_ns = queue_ns + compute_ns - layers_ns, layers_ns
            layers = details.layers_to_json(value.layers)
            self.statistics.record_run(order.rows, compute_ns)
            value = value.outputs
        try:
            if not order.is_plain:
                value = self._as_wanted(order, value, call)
            waited_ns = queue_ns + queued - received if order.has_files else queue_ns
            reply = order.writer.write(value, request_id, waited_ns // 1000, -(-compute_ns // 1000), layers)
        except Exception as error:  # Such as no memory for the copy. The context's thread must live on.
            self._fail(done, error, BACKEND if isinstance(error, ExecutionError) else OTHER, received)
            return
        now = perf_counter_ns()
        self.statistics.record_success(now - received, queue_ns, queued - received, compute_ns, now - answered)
        done(reply)

    def _as_wanted(self, order: RequestSpec, outputs: Arrays, call: Call) -> Arrays:
        interface, labels = self.settings.interface, self.settings.labels
        arrays = reshaped(outputs, interface.output_reshapes)
        for each in order.outputs:
            if each.classes:
                is_batch = bool(interface.max_batch) or (interface.implies_batch and arrays[each.name].ndim > 1)
                arrays[each.name] = classified(each, arrays[each.name], labels.get(each.name, ()), is_batch=is_batch)
        if shared := [(each.name, each.place, arrays[each.name]) for each in order.outputs if each.place]:
            if call.cancelled:  # Its client may be using the region for another request by now.
                raise cancellation()
            write_to_places(shared)
        return arrays

    def _fail(self, done: Done, error: Exception, reason: str, received: int) -> None:
        is_cancelled = isinstance(error, ServerError) and error.status == "CANCELLED"
        self.record_failure(error, CANCELED if is_cancelled else reason, received)
        done(self._noticed(error))

    def _noticed(self, outcome: Outcome) -> Outcome:
        if isinstance(outcome, DeviceLostError):
            self._server_context.on_device_lost(outcome)
        elif isinstance(outcome, ExecutionError | MemoryError):
            self._faults.report(outcome)
        return outcome
