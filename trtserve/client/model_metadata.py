"""What any KServe v2 server tells of a model."""

from trtserve.client.client import Client
from trtserve.core import dtypes
from trtserve.core.errors import InputError, ServerError
from trtserve.core.info import Batching, EngineInfo
from trtserve.core.shapes import OPEN, ShapeRange
from trtserve.core.tensors import TensorSpec
from trtserve.protocol.messages import Message, inference

_SECONDS = 20


def describe(client: Client, model: str) -> EngineInfo:
    """A trtserve server tells all. For another, what its metadata leaves out stays empty."""
    try:
        return client.engine_info(model, timeout=_SECONDS)
    except ServerError as error:
        if error.status != "UNIMPLEMENTED":
            raise
    metadata = client._call("ModelMetadata", inference.ModelMetadataRequest(name=model), _SECONDS)
    if not metadata.inputs:
        raise InputError(f"the server's metadata names no input of {model!r}: declare them in the model's settings")
    config = _optional(client, "ModelConfig", inference.ModelConfigRequest(name=model))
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
        batching=Batching(max_batch > 0, "as its max_batch_size says"),
        precisions={},
        preprocess=None,
        notes=(),
        bare_plan=True,
    )


def totals(client: Client, model: str) -> tuple[int, int, int] | None:
    """The requests that succeeded, and their queue and compute nanoseconds, from Triton's statistics."""
    reply = _optional(client, "ModelStatistics", inference.ModelStatisticsRequest(name=model))
    if reply is None:
        return None
    versions = [each.inference_stats for each in reply.model_stats]
    compute = sum(each.compute_input.ns + each.compute_infer.ns + each.compute_output.ns for each in versions)
    return sum(each.success.count for each in versions), sum(each.queue.ns for each in versions), compute


def _optional(client: Client, method: str, request: Message) -> Message | None:
    try:
        return client._call(method, request, _SECONDS)
    except ServerError:
        return None


def _spec(tensor: Message) -> TensorSpec:
    if tensor.datatype not in dtypes.BY_WIRE:
        raise InputError(f"the server gives {tensor.name!r} the datatype {tensor.datatype!r}, expected one of KServe's")
    return TensorSpec(tensor.name, dtypes.BY_WIRE[tensor.datatype].name, tuple(tensor.shape), ("",) * len(tensor.shape))


def _range(shape: tuple[int, ...], max_batch: int) -> ShapeRange:
    """A first dimension that varies is taken for the batch, and is usually 1."""
    axes = [(0, OPEN, OPEN) if size == OPEN else (size,) * 3 for size in shape]
    if shape[:1] == (OPEN,):
        axes[0] = 1, 1, max_batch or OPEN
    return ShapeRange(*(tuple(axis[bound] for axis in axes) for bound in range(3)))
