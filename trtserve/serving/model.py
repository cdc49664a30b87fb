"""One served model: from a request message to a response message."""

import asyncio
from time import perf_counter_ns

from trtserve.core import dtypes
from trtserve.core.errors import InputError
from trtserve.core.timing import Trace
from trtserve.data.generate import generate_inputs
from trtserve.protocol import codec, details
from trtserve.protocol.messages import Message, inference
from trtserve.runtime import Engine
from trtserve.serving.batch import Job, Outcome
from trtserve.serving.decoding import decode_inputs, requested_outputs, wants_layer_times
from trtserve.serving.options import ServingOptions
from trtserve.serving.scheduler import Scheduler
from trtserve.serving.statistics import Statistics

MODEL_VERSION = "1"


class ServedModel:
    def __init__(self, name: str, engine: Engine, options: ServingOptions) -> None:
        self.name = name
        self.info = engine.info
        self.contexts = options.contexts
        self.merges = options.batching and engine.info.batching.mergeable
        self.statistics = Statistics()
        self._signature = engine._signature
        self._max_request_bytes = options.max_request_bytes
        self._output_types = {spec.name: dtypes.BY_NAME[spec.dtype].wire for spec in engine.outputs}
        self._new_future = asyncio.get_running_loop().create_future
        self._scheduler = Scheduler(engine, self.contexts, self.info.max_batch if self.merges else 0, self.statistics)

    @property
    def batching_summary(self) -> str:
        if self.merges:
            return f"requests are merged, up to {self.info.max_batch} rows"
        reason = "the server was started with --no-batching" if self.info.batching.mergeable else None
        return f"requests are not merged: {reason or self.info.batching.reason}"

    def close(self) -> None:
        self._scheduler.close()

    async def infer(self, request: Message) -> Message:
        received = perf_counter_ns()
        try:
            inputs = decode_inputs(request, self._signature, self._max_request_bytes)
            wanted = requested_outputs(request, self._output_types)
            job = Job(self._new_future(), inputs, key=self._signature.merge_key(inputs))
            if job.key is not None:
                job.rows = len(next(iter(inputs.values())))
            if traced := wants_layer_times(request):
                job.key, job.work = None, lambda context: context._trace(inputs)
            queued = perf_counter_ns()
            self._scheduler.submit(job)
            outputs, started, compute_ns = await job.future
        except Exception:
            self.statistics.record_failure(perf_counter_ns() - received)
            raise
        answered = perf_counter_ns()
        response = inference.ModelInferResponse(model_name=self.name, model_version=MODEL_VERSION, id=request.id)
        parameters = response.parameters
        if traced:
            trace: Trace = outputs
            # Only the layers count as compute. The profiler's own work counts as waiting.
            outputs, finished = trace.outputs, started + compute_ns
            compute_ns = round(sum(layer.ms for layer in trace.layers) * 1e6)
            started = finished - compute_ns
            parameters["layer_times"].string_param = details.layers_to_json(trace.layers)
            self.statistics.record_run(job.rows, compute_ns)
        for name in wanted:
            array = outputs[name]
            response.outputs.add(name=name, datatype=self._output_types[name], shape=array.shape)
            response.raw_output_contents.append(codec.to_raw(array))
        parameters["queue_us"].int64_param = (started - queued) // 1000
        parameters["compute_us"].int64_param = -(-compute_ns // 1000)
        done = perf_counter_ns()
        self.statistics.record_success(
            done - received, started - queued, queued - received, compute_ns, done - answered
        )
        return response

    async def profile(self, request: Message) -> Message:
        if request.inputs and request.shapes:
            raise InputError("give either inputs or shapes, not both")
        given = decode_inputs(request, self._signature, self._max_request_bytes) if request.inputs else None
        future: asyncio.Future[Outcome] = self._new_future()
        self._scheduler.submit(
            Job(
                future,
                {},
                work=lambda context: context.profile(
                    given or generate_inputs(self.info, request.shapes or None, self._max_request_bytes),
                    runs=request.runs or None,
                ),
            )
        )
        return details.profile_to_message((await future).value)
