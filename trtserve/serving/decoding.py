"""Read and check the tensors and options of a request."""

from trtserve.core.errors import InputError, ServerError
from trtserve.core.signature import Signature
from trtserve.core.sizes import format_size
from trtserve.core.tensors import Array
from trtserve.core.text import quoted
from trtserve.protocol import codec
from trtserve.protocol.messages import Message

# Each of these changes what the answer means, so ignoring one would be a silent wrong answer.
_UNSUPPORTED = {"shared_memory_region": "shared memory", "classification": "the classification extension"}


def decode_inputs(request: Message, signature: Signature, max_bytes: int) -> dict[str, Array]:
    tensors, raws = request.inputs, request.raw_input_contents
    names = [tensor.name for tensor in tensors]
    if len(names) != len(signature.dtypes) or signature.dtypes.keys() != set(names):
        signature.check_names(names)
        repeated = next(name for name in signature.dtypes if names.count(name) > 1)
        raise InputError(f"input {repeated!r} is given more than once, expected once")
    for tensor in tensors:
        if tensor.parameters:
            _refuse_unsupported("input", tensor)
    if raws and len(raws) != len(names):
        raise InputError(f"raw_input_contents has {len(raws)} entries, expected one for each of {quoted(names)}")
    arrays, size = {}, 0
    for index, name in enumerate(names):
        tensor, dtype = tensors[index], signature.dtypes[name]
        if tensor.datatype != dtype.wire:
            raise InputError(f"input {name!r} has datatype {tensor.datatype!r}, expected {dtype.wire}")
        shape = tuple(tensor.shape)
        signature.check_shape(name, shape)
        if not raws:
            array = codec.from_typed(name, dtype, shape, tensor.contents)
            size += tensor.contents.ByteSize()
        elif tensor.HasField("contents") and tensor.contents.ListFields():
            raise InputError(f"input {name!r} has typed contents beside raw_input_contents, expected only one of them")
        else:
            raw = raws[index]
            array = codec.from_raw(name, dtype, shape, raw)
            size += len(raw)
        if size > max_bytes:
            raise ServerError(
                "RESOURCE_EXHAUSTED",
                f"with input {name!r} the request holds {size:,} bytes, expected at most {format_size(max_bytes)}: "
                "send less, or start the server with a larger --max-request-size",
            )
        arrays[name] = array
    signature.check_batch(arrays)
    return arrays


def requested_outputs(request: Message, known: dict[str, str]) -> list[str]:
    names = []
    for tensor in request.outputs:
        name = tensor.name
        if name not in known:
            raise InputError(f"there is no output {name!r}, expected one of {quoted(known)}")
        if tensor.parameters:
            _refuse_unsupported("output", tensor)
        if name not in names:
            names.append(name)
    return names or list(known)


def wants_layer_times(request: Message) -> bool:
    parameters = request.parameters
    if "layer_times" not in parameters:
        return False
    if not parameters["layer_times"].HasField("bool_param"):
        raise InputError("the parameter 'layer_times' is not a bool, expected bool_param")
    return bool(parameters["layer_times"].bool_param)


def _refuse_unsupported(role: str, tensor: Message) -> None:
    for parameter, feature in _UNSUPPORTED.items():
        if parameter in tensor.parameters:
            raise ServerError("UNIMPLEMENTED", f"{role} {tensor.name!r} asks for {feature}, which this server lacks")
