"""What the two clients share: building requests, reading responses, and explaining failures."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import grpc
import numpy as np

from trtserve.core import dtypes
from trtserve.core.errors import InputError, ServerError
from trtserve.core.input_validation import as_array, as_text
from trtserve.core.shapes import ShapesLike, format_shape, parse_shapes
from trtserve.core.tensors import Array
from trtserve.core.timing import LayerTime, Profile
from trtserve.processing.preprocessors.image_files import as_files
from trtserve.protocol import codec, details
from trtserve.protocol.messages import Message, inference, v1


class InferResult(dict[str, Array]):
    """Arrays by output name, and what the server measured. The times are None from a server that is not trtserve."""

    queue_us: int | None = None
    compute_us: int | None = None
    layer_times: tuple[LayerTime, ...] | None = None


def infer_request(model: str, inputs: Mapping[str, Any], outputs: Sequence[str] | None, layer_times: bool) -> Message:
    names = [outputs] if isinstance(outputs, str) else outputs or ()
    request = inference.ModelInferRequest(model_name=model, outputs=[{"name": name} for name in names])
    if layer_times:
        request.parameters["layer_times"].bool_param = True
    _add_inputs(request, inputs)
    return request


def profile_request(
    model: str, inputs: Mapping[str, Any] | None, shapes: ShapesLike | None, runs: int | None
) -> Message:
    if runs is not None and not 0 < runs < 2**32:
        raise InputError(f"runs must be 1 or more, not {runs}")
    parsed = {} if shapes is None else parse_shapes(shapes)
    spelled = ",".join(f"'{name}':{format_shape(shape)}" for name, shape in parsed.items())
    request = v1.ProfileRequest(name=model, shapes=spelled, runs=runs)
    _add_inputs(request, inputs or {})
    return request


def _add_inputs(request: Message, inputs: Mapping[str, Any]) -> None:
    if not isinstance(inputs, Mapping):
        raise InputError("inputs must be a dict of arrays, keyed by input name")
    for name, value in inputs.items():
        if (files := as_files(value)) is not None:
            array, dtype = files, dtypes.STRING
        else:
            array = as_array(name, value)
            dtype = dtypes.dtype_of(array.dtype)
            array = as_text(name, value) if dtype is dtypes.STRING else array.astype(dtype.numpy, copy=False)
        request.inputs.add(name=name, datatype=dtype.wire, shape=array.shape)
        request.raw_input_contents.append(codec.to_raw(array))


def infer_result(response: Message) -> InferResult:
    result, raws = InferResult(), response.raw_output_contents
    for index, tensor in enumerate(response.outputs):
        try:
            described = tensor.name, dtypes.BY_WIRE[tensor.datatype], tuple(tensor.shape)
            array = codec.from_raw(*described, raws[index]) if raws else codec.from_typed(*described, tensor.contents)
        except (KeyError, IndexError, InputError):
            raise ServerError(
                "INTERNAL", f"the server's output {tensor.name!r} does not match its type and shape"
            ) from None
        result[tensor.name] = np.require(array, requirements="W")
    parameters = response.parameters
    if "compute_us" in parameters:
        result.queue_us, result.compute_us = parameters["queue_us"].int64_param, parameters["compute_us"].int64_param
    if "layer_times" in parameters:
        result.layer_times = details.layers_from_json(parameters["layer_times"].string_param)
    return result


def sampled_between(before: Profile, after: Profile) -> Profile:
    """The means over the samples that only `after` has. If the model was reloaded meanwhile, that is all of them."""
    runs = after.runs - before.runs
    if runs < 0 or not before.runs:
        return after

    def mean(earlier: float, later: float) -> float:
        return max(0, later * after.runs - earlier * before.runs) / max(runs, 1)

    known = {(layer.name, layer.nodes): layer.ms for layer in before.layers}
    layers = [replace(each, ms=mean(known.get((each.name, each.nodes), 0), each.ms)) for each in after.layers]
    return replace(after, runs=runs, mean_ms=mean(before.mean_ms, after.mean_ms), layers=tuple(layers if runs else ()))


def server_error(error: grpc.RpcError, address: str) -> ServerError:
    status, message = error.code().name, error.details() or error.code().name
    if status == "UNAVAILABLE" and ("connect" in message or "resolv" in message):
        message = (
            f"cannot reach a server at {address}: check the address, and that `trtserve serve` runs there, "
            f"with TLS just if this client uses it ({message})"
        )
    elif status == "RESOURCE_EXHAUSTED" and "larger than max" in message:
        message = f"{message}: send less, or start the server with a larger --max-request-size"
    return ServerError(status, message)
