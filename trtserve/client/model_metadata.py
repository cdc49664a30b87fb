"""Read a model's signature and statistics from any KServe v2 server."""

from trtserve.client.client import Client, call_method
from trtserve.core import dtypes
from trtserve.core.errors import InputError, ServerError
from trtserve.core.info import Batching, EngineInfo
from trtserve.core.shapes import DYNAMIC, ShapeRange
from trtserve.core.tensors import TensorSpec
from trtserve.protocol.messages import Message, inference

_TIMEOUT_SECONDS = 20


def describe(client: Client, model: str) -> EngineInfo:
    """Return a served model's `EngineInfo`. From other servers than trtserve, only the signature is filled in."""
    try:
        return client.engine_info(model, timeout=_TIMEOUT_SECONDS)
    except ServerError as error:
        if error.status != "UNIMPLEMENTED":
            raise
    metadata = call_method(client, "ModelMetadata", inference.ModelMetadataRequest(name=model), _TIMEOUT_SECONDS)
    if not metadata.inputs:
        raise InputError(f"the server's metadata lists no inputs for {model!r}: declare them in the model's config")
    config = _call_or_none(client, "ModelConfig", inference.ModelConfigRequest(name=model))
    max_batch, inputs = config.config.max_batch_size if config else 0, tuple(map(_spec, metadata.inputs))
    ranges = {spec.name: _range(spec.shape or (), max_batch) for spec in inputs}
    return EngineInfo(
        backend=metadata.platform or "unknown",
        built_for={},
        trtserve_version="",
        source_name=model,
        source_sha256="",
        weight_bytes=0,
        build_ms=0,
        inputs=inputs,
        outputs=tuple(map(_spec, metadata.outputs)),
        shape_ranges=ranges,
        batching=Batching(max_batch > 0, "set by the model's max_batch_size"),
        precisions={},
        preprocess=None,
        notes=(),
        bare_plan=True,
    )


def request_totals(client: Client, model: str) -> tuple[int, int, int] | None:
    """Return the count of successful requests and their queue and compute nanoseconds, or None without statistics."""
    reply = _call_or_none(client, "ModelStatistics", inference.ModelStatisticsRequest(name=model))
    if reply is None:
        return None
    versions = [each.inference_stats for each in reply.model_stats]
    compute = sum(each.compute_input.ns + each.compute_infer.ns + each.compute_output.ns for each in versions)
    return sum(each.success.count for each in versions), sum(each.queue.ns for each in versions), compute


def _call_or_none(client: Client, method: str, request: Message) -> Message | None:
    try:
        return call_method(client, method, request, _TIMEOUT_SECONDS)
    except ServerError:
        return None


def _spec(tensor: Message) -> TensorSpec:
    if tensor.datatype not in dtypes.BY_WIRE:
        raise InputError(f"the server gives {tensor.name!r} the datatype {tensor.datatype!r}, expected one of KServe's")
    return TensorSpec(tensor.name, dtypes.BY_WIRE[tensor.datatype].name, tuple(tensor.shape), ("",) * len(tensor.shape))


def _range(shape: tuple[int, ...], max_batch: int) -> ShapeRange:
    """Return the range of a shape. A dynamic first dimension is taken to be the batch, with an optimal size of 1."""
    axes = [(0, DYNAMIC, DYNAMIC) if size == DYNAMIC else (size,) * 3 for size in shape]
    if shape[:1] == (DYNAMIC,):
        axes[0] = 1, 1, max_batch or DYNAMIC
    return ShapeRange(*(tuple(axis[bound] for axis in axes) for bound in range(3)))
