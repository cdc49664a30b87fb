"""The `Model` that serves an engine: it preprocesses a request, schedules it, and postprocesses its outputs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter_ns
from typing import Any

import numpy as np

from trtserve.core.errors import ExecutionError, InputError, ServerError
from trtserve.core.info import EngineInfo
from trtserve.core.input_validation import InputValidator
from trtserve.core.tensors import Array, Arrays
from trtserve.core.timing import LayerTime, Profile, Trace, summed
from trtserve.data.generate import generate_inputs
from trtserve.processing.preprocessors.base import Preprocessed
from trtserve.protocol.calls import Caller
from trtserve.runtime.loaded import LoadedContext
from trtserve.runtime.processing_times import timed_postprocess
from trtserve.server.memory_budget import SMALL_BYTES
from trtserve.server.metrics.statistics import BACKEND, OTHER, REJECTED, Report, Samples, Statistics
from trtserve.server.models.base import Responder, ServerContext, Timing
from trtserve.server.models.base_model import BaseModel
from trtserve.server.models.dla_cores import DlaCores
from trtserve.server.models.engine_watch import EngineWatch
from trtserve.server.models.preprocess_pool import PreprocessPool
from trtserve.server.models.signature import ModelSettings, ModelSignature, reshaped
from trtserve.server.scheduling.base import Batch, InferenceRequest, RequestParameters, RequestTraits
from trtserve.server.scheduling.batch import EngineInstance, Layout
from trtserve.server.scheduling.layer_sampler import LayerSampler
from trtserve.server.scheduling.ragged import RaggedLayout
from trtserve.server.scheduling.selection import make_scheduler
from trtserve.server.scheduling.sequence_config import SequenceId


class EngineModel(BaseModel):
    def __init__(
        self,
        name: str,
        version: str,
        contexts: Sequence[LoadedContext],
        signature: ModelSignature,
        settings: ModelSettings,
        statistics: Statistics,
        server: ServerContext,
        layout: Layout | None = None,
        dla_cores: DlaCores | None = None,
    ) -> None:
        super().__init__(name, version, signature, settings, statistics, server)
        engine = self.engine = contexts[0].engine
        self.info = served_info(self.engine.info, signature)
        self.sampler = LayerSampler(name, self.engine, server.options.sample_layers, layout)
        self._layout, has_state = layout, settings.scheduling.sequences is not None
        self._adds_inputs = has_state or isinstance(layout, RaggedLayout)
        self._engine_validator = InputValidator(
            replace(self.engine.info, batching=signature.batching), max_rows=settings.scheduling.max_rows
        )
        self._instances = [EngineInstance(context, layout, has_state=has_state) for context in contexts]
        on_run = partial(_record_run, statistics, self.sampler)  # A method would be a cycle, which delays an unload.
        self._scheduler = make_scheduler(
            self._instances, settings.scheduling, on_run, lambda: EngineInstance(engine.create_context())
        )
        if dla_cores is not None:
            self._scheduler, on_cores = dla_cores.beside(self._scheduler, len(contexts), settings.scheduling, on_run)
            self._instances = self._instances + on_cores
        preprocessor = signature.preprocessor
        self._pool = PreprocessPool(preprocessor, settings.scheduling, server.memory) if preprocessor else None
        self.watch = EngineWatch(name, self._instances, self._scheduler, server)

    def request_traits(self, inputs: Arrays, parameters: RequestParameters) -> RequestTraits:
        signature, first = self.signature, next(iter(inputs.values()), None)
        if signature.preprocessor is not None and first is not None and first.dtype.kind == "O":
            needs_preprocessing, tensors = True, signature.preprocessor.placeholder(len(first))
            for name, tensor in () if self.engine.takes_pixels else tensors.items():
                self._engine_validator.check_shape(name, tensor.shape)
        else:
            needs_preprocessing, tensors = False, reshaped(inputs, signature.input_reshapes)
        merge_key: Hashable
        cost_key: Hashable
        task: Callable[[LoadedContext, Arrays], Any] | None = None
        if self._adds_inputs:  # These never run inline. The sequence batcher makes its own key, once it has the state.
            merge_key = self._layout.merge_key(tensors) if isinstance(self._layout, RaggedLayout) else ()
            cost_key = None
        else:
            merge_key = self._engine_validator.merge_key(tensors)
            if merge_key is not None and needs_preprocessing and self.engine.takes_pixels:
                merge_key = "pixels", merge_key  # They cannot share a batch with tensors.
            cost_key = merge_key
        if merge_key is None and self.info.steady:
            cost_key = "unbatched", *(tensors[spec.name].shape for spec in self.engine.info.inputs)
        is_gpu_batch = self.settings.devices and self.engine.info.batching.mergeable
        if merge_key is None and is_gpu_batch and not any(map(len, tensors.values())):
            task, cost_key = _run_empty_batch, None
        elif parameters.layer_times:
            task, merge_key, cost_key = self._layout.trace if self._layout else LoadedContext.trace, None, None
        postprocess = None
        if self.engine.info.postprocess is not None:  # Its time depends on the values, so it never runs inline.
            postprocess, cost_key = self.engine.output_stage.for_request(parameters.outputs, parameters.custom), None
        priority, timeout_ns = self.settings.scheduling.resolve(parameters.priority, parameters.timeout_us)
        return RequestTraits(
            parameters=parameters,
            rows=max(len(first), 1) if first is not None and signature.max_batch else 1,
            size=sum(tensor.nbytes for tensor in tensors.values()),
            merge_key=merge_key,
            cost_key=cost_key,
            priority=priority,
            timeout_ns=timeout_ns,
            task=task,
            needs_preprocessing=needs_preprocessing,
            postprocess=postprocess,
        )

    def _submit(self, request: InferenceRequest, responder: Responder) -> None:
        if request.traits.needs_preprocessing:
            assert self._pool is not None
            (items,) = request.inputs.values()
            laps: list[LayerTime] | None = [] if self._is_timed(request) else None
            self._pool.submit(items, request.caller, partial(self._on_preprocessed, request, responder, laps), laps)
            return
        if reshapes := self.signature.input_reshapes:
            request.inputs = reshaped(request.inputs, reshapes)
        self._scheduler.submit(request, partial(self._respond, responder, request.arrived))

    def _is_timed(self, request: InferenceRequest) -> bool:
        return request.traits.parameters.layer_times or self.sampler.share > 0

    def _on_preprocessed(
        self,
        request: InferenceRequest,
        responder: Responder,
        laps: list[LayerTime] | None,
        got: Preprocessed | Exception,
    ) -> None:
        if isinstance(got, Exception):
            responder.fail(got, REJECTED if isinstance(got, ServerError) else OTHER)
            return
        if laps:
            request.preprocessing = summed(laps)
        if self.engine.takes_pixels and got.normalize is None:  # An image of 16 bits became a tensor.
            request.traits = replace(request.traits, merge_key=None)
        request.inputs, respond = got, partial(self._respond, responder, perf_counter_ns())
        self._scheduler.submit(request, respond, is_watched=True)

    def _respond(
        self,
        responder: Responder,
        queued: int,
        request: InferenceRequest,
        result: dict[str, Array] | Trace | Exception,
        started: int,
        compute_ns: int,
    ) -> None:
        if isinstance(result, Exception):
            responder.fail(result, OTHER if isinstance(result, InputError) else BACKEND if started else REJECTED)
            return
        timing, postprocess = Timing(queued, started - queued, compute_ns), request.traits.postprocess
        if isinstance(result, Trace):  # Only the layers count as compute time, and the profiler's overhead as queuing.
            layers_ns = round(sum(layer.ms for layer in result.layers) * 1e6)
            rows = [*request.preprocessing, *result.layers]
            timing = Timing(queued, timing.queue_ns + compute_ns - layers_ns, layers_ns, rows)
            self.statistics.record_run(request.traits.rows, layers_ns)
            result = dict(result.outputs)
            postprocess = postprocess and timed_postprocess(self.engine.info, postprocess, rows)
        try:
            outputs = result if postprocess is None else postprocess(result, request.inputs)
            if reshapes := self.signature.output_reshapes:
                outputs = reshaped(outputs, reshapes)
            for array in outputs.values():
                if array.nbytes >= SMALL_BYTES:  # Testing here spares small requests a call.
                    self._server.memory.count_outputs(outputs)
                    break
        except Exception as error:  # The context's thread must survive it.
            self.end_sequence(request.traits.parameters.sequence_id)
            responder.fail(error, BACKEND if isinstance(error, ExecutionError) else OTHER)
            return
        responder.send(outputs, timing)

    def profile(
        self,
        inputs: Arrays | None,
        shapes: str | None,
        runs: int | None,
        caller: Caller,
        on_done: Callable[[Any], None],
    ) -> None:
        """Profile on one of the model's contexts, in turn with its requests. `on_done` gets a Profile or an error."""

        def measure(context: LoadedContext, given: Arrays) -> Profile:
            arrays = inputs or generate_inputs(self.info, shapes, self._server.options.max_request_bytes)
            arrays = {**given, **reshaped(arrays, self.signature.input_reshapes)}  # `given` has any controls and state.
            return context.profile(self._layout.merged([arrays]) if self._layout else arrays, runs=runs)

        def finish(request: InferenceRequest, result: Profile | Exception, started: int, compute_ns: int) -> None:
            if isinstance(result, Exception):
                self.report_fault(result)
            on_done(result)

        size = sum(array.nbytes for array in (inputs or {}).values())
        traits = RequestTraits(size=size, priority=self.settings.scheduling.default_priority, task=measure)
        self._scheduler.submit(InferenceRequest(inputs or {}, traits, caller, perf_counter_ns()), finish)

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
            machine=self.engine.machine,
        )

    def check_ready(self, callback: Callable[[bool], None]) -> None:
        callback(not self.watch.is_stuck)

    def report(self) -> Report:
        return replace(super().report(), samples=self.sampler.samples)

    def sequence_ids(self) -> list[SequenceId]:
        return self._scheduler.sequence_ids()

    def end_sequence_here(self, sequence_id: SequenceId) -> None:
        self._scheduler.end_sequence(sequence_id)

    def _queues(self) -> list[tuple[int, int]]:
        return [each.waiting for each in (self._scheduler, self._pool) if each is not None]

    def drain(self) -> None:
        self._scheduler.drain()

    def close(self) -> None:
        if self._pool is None:
            self._scheduler.close()
        else:
            self._pool.close(self._scheduler.close)

    def abort(self) -> None:
        self._scheduler.abort()
        for instance in self._instances:
            instance.is_aborted = True

    def join(self, deadline: float) -> bool:
        is_preprocessed = self._pool is None or self._pool.join(deadline)
        return is_preprocessed & self._scheduler.join(deadline) & self.sampler.close(deadline)


def served_info(info: EngineInfo, signature: ModelSignature) -> EngineInfo:
    """An engine's description, with its tensors as clients see them."""
    tensors = {name: getattr(signature, name) for name in ("inputs", "outputs", "shape_ranges", "batching")}
    names = {spec.name for spec in signature.inputs}
    for by_input in ("index_limits", "shape_values"):
        tensors[by_input] = {name: value for name, value in getattr(info, by_input).items() if name in names}
    return replace(info, **tensors)


def _record_run(statistics: Statistics, sampler: LayerSampler, batch: Batch, rows: int, compute_ns: int) -> None:
    statistics.record_run(rows, compute_ns)
    if sampler.share:
        sampler.offer(batch, compute_ns)


def _run_empty_batch(context: LoadedContext, arrays: Arrays) -> Any:
    """TensorRT needs at least one row, so run one row of zeros to learn the outputs' other sizes."""
    row = {name: np.zeros((1, *array.shape[1:]), array.dtype) for name, array in arrays.items()}
    return {name: array[:0] for name, array in context.execute(row).items()}
