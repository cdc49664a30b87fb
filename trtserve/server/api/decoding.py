"""Read and check the tensors and options of a request."""

from collections.abc import Mapping, Sequence
from typing import Any

from trtserve.core.errors import InputError, ServerError
from trtserve.core.input_validation import InputValidator
from trtserve.core.sizes import format_size
from trtserve.core.tensors import Array
from trtserve.core.text import quoted
from trtserve.processing.preprocessors.image import ImagePreprocessor
from trtserve.protocol import codec
from trtserve.protocol.calls import Content
from trtserve.protocol.messages import Message
from trtserve.server.api.outputs import Wanted
from trtserve.server.models.settings import ModelSignature
from trtserve.server.shared_memory import Place, Regions

_BOOL, _NUMBER, _STRING = ("bool_param",), ("int64_param", "uint64_param"), ("string_param",)
_REGION, _OFFSET, _SIZE = "shared_memory_region", "shared_memory_offset", "shared_memory_byte_size"


def decode_inputs(
    tensors: Sequence[Message],
    raws: Sequence[Content],
    interface: ModelSignature,
    signature: InputValidator,
    max_bytes: int,
    regions: Regions,
) -> dict[str, Array]:
    """`raws` is empty, or has an entry for each input that is not in shared memory."""
    names = [tensor.name for tensor in tensors]
    if len(names) != len(signature.dtypes) or signature.dtypes.keys() != set(names):
        signature.check_names(names)
        repeated = next(name for name in signature.dtypes if names.count(name) > 1)
        raise InputError(f"input {repeated!r} is given more than once, expected once")
    places = [_place("input", tensor, regions) if tensor.parameters else None for tensor in tensors]
    if raws and len(raws) != places.count(None):
        sent = [name for name, place in zip(names, places, strict=True) if place is None]
        raise InputError(f"raw_input_contents has {len(raws)} entries, expected one for each of {quoted(sent)}")
    arrays, size, next_raws = {}, 0, iter(raws)
    for name, tensor, place in zip(names, tensors, places, strict=True):
        dtype = signature.dtypes[name]
        if tensor.datatype != dtype.wire:
            raise InputError(f"input {name!r} has datatype {tensor.datatype!r}, expected {dtype.wire}")
        shape = interface.input_shape(name, tensor.shape) if interface.completed_ranks else tuple(tensor.shape)
        signature.check_shape(name, shape)
        if place is None and not raws:
            _check_size(name, size := size + tensor.contents.ByteSize(), max_bytes)
            arrays[name] = codec.from_typed(name, dtype, shape, tensor.contents)
        elif tensor.HasField("contents") and tensor.contents.ListFields():
            other = "raw_input_contents" if place is None else "shared memory"
            raise InputError(f"input {name!r} has typed contents beside {other}, expected only one of them")
        elif place is None:
            _check_size(name, size := size + len(raw := next(next_raws)), max_bytes)
            arrays[name] = codec.from_raw(name, dtype, shape, raw)
        else:
            _check_size(name, size := size + place.size, max_bytes)
            arrays[name] = codec.from_raw(name, dtype, shape, place.read())
    signature.check_batch(arrays)
    return arrays


def decode_files(
    tensor: Message,
    raws: Sequence[Content],
    preprocessor: ImagePreprocessor,
    max_batch: int,
    max_bytes: int,
    regions: Regions,
) -> list[bytes]:
    """The files of a request's one input, which is BYTES. They count with the size that they will have as a tensor."""
    name, count = preprocessor.name, preprocessor.count(tensor.shape, max_batch)
    place = _place("input", tensor, regions) if tensor.parameters else None
    if len(raws) + (place is not None) + bool(tensor.contents.ListFields()) > 1:
        raise InputError(f"input {name!r} is given more than once, expected raw, typed or shared contents")
    sent = len(raws[0]) if raws else place.size if place else tensor.contents.ByteSize()
    _check_size(name, max(sent, count * preprocessor.bytes_each), max_bytes)
    files = codec.to_files(name, count, raws[0] if raws else place.read() if place else None, tensor.contents)
    preprocessor.check(files)
    return files


def check_same_batch(arrays: Mapping[str, Array]) -> None:
    """Whatever the model calls its first axes: a batch of one would broadcast against a larger one."""
    (first, expected), *others = ((name, len(array)) for name, array in arrays.items())
    for name, rows in others:
        if rows != expected:
            raise InputError(f"input {name!r} has a batch of {rows}, expected {expected} as in input {first!r}")


def requested_outputs(
    request: Message, datatypes: Mapping[str, str], order: Sequence[str], regions: Regions
) -> tuple[Wanted, ...]:
    """In `order`, unless that is empty."""
    found: dict[str, Wanted] = {}
    for tensor in request.outputs:
        name = tensor.name
        if name not in datatypes:
            raise InputError(f"there is no output {name!r}, expected one of {quoted(datatypes)}")
        wanted = (
            _with_parameters(tensor, datatypes[name], regions) if tensor.parameters else Wanted(name, datatypes[name])
        )
        if found.setdefault(name, wanted) != wanted:
            raise InputError(f"output {name!r} is asked for in two ways, expected one")
    found = found or {name: Wanted(name, datatype) for name, datatype in datatypes.items()}
    return tuple([found[name] for name in order if name in found] if order else found.values())


def wants_layer_times(request: Message) -> bool:
    return bool(_parameter(request, "layer_times", _BOOL))


def queue_parameters(request: Message) -> tuple[int, int]:
    """The priority, and the timeout in microseconds. 0 stands for the model's own."""
    return _count(request, "priority") or 0, _count(request, "timeout") or 0


def _with_parameters(tensor: Message, datatype: str, regions: Regions) -> Wanted:
    name, place, classes = tensor.name, _place("output", tensor, regions), _count(tensor, "classification")
    if not classes:
        return Wanted(name, datatype, place=place)
    if place is not None:
        raise InputError(f"output {name!r} asks for classification in shared memory, expected only one of them")
    if datatype in ("BYTES", "BOOL"):
        raise InputError(f"output {name!r} is {datatype}, expected numbers for classification")
    return Wanted(name, "BYTES", classes)


def _place(role: str, tensor: Message, regions: Regions) -> Place | None:
    subject = f"{role} {tensor.name!r}"
    region, offset, size = _parameter(tensor, _REGION, _STRING), _count(tensor, _OFFSET), _count(tensor, _SIZE)
    if (region, offset, size) == (None, None, None):
        return None
    regions.check_allowed(subject)
    if region is None or size is None:
        raise InputError(f"{subject} is in shared memory, expected both {_REGION} and {_SIZE}")
    return regions.place(subject, region, offset or 0, size)


def _parameter(holder: Message, name: str, kinds: tuple[str, ...]) -> Any:
    if name not in holder.parameters:
        return None
    value = holder.parameters[name]
    if (kind := value.WhichOneof("parameter_choice")) not in kinds:
        raise InputError(f"the parameter {name!r} has {kind or 'no value'}, expected {kinds[0]}")
    return getattr(value, kind)


def _count(holder: Message, name: str) -> int | None:
    count: int | None = _parameter(holder, name, _NUMBER)
    if count is not None and count < 0:
        raise InputError(f"the parameter {name!r} is {count}, expected 0 or more")
    return count


def _check_size(name: str, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ServerError(
            "RESOURCE_EXHAUSTED",
            f"with input {name!r} the request holds {size:,} bytes, expected at most {format_size(max_bytes)}: "
            "send less, or start the server with a larger --max-request-size",
        )
