"""Write an inference's reply. Fields may follow each other in any order, so it is put together from ready parts."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from trtserve.core.errors import ServerError
from trtserve.core.shapes import Shape
from trtserve.core.tensors import Arrays
from trtserve.protocol import wire
from trtserve.protocol.messages import inference
from trtserve.server.api.outputs import COPIED_BYTES, raw_view

_ID, _RAW_CONTENTS, _STREAMED_REPLY = 3, 6, 2
_MAX_SHAPES, _MAX_TIMES = 256, 2048


def parameter(name: str, **value: object) -> bytes:
    return bytes(inference.ModelInferResponse(parameters={name: inference.InferParameter(**value)}).SerializeToString())


def _timer(name: str) -> Callable[[int], bytes]:
    """From microseconds to a whole parameter. All that comes before the number depends only on its length."""
    starts = {size: parameter(name, int64_param=1 << 7 * (size - 1))[:-size] for size in range(1, 10)}

    @lru_cache(_MAX_TIMES)
    def written(microseconds: int) -> bytes:
        digits = wire.varint(max(microseconds, 0))
        return starts[len(digits)] + digits

    return written


_queue_us, _compute_us = _timer("queue_us"), _timer("compute_us")
_FINAL = parameter("triton_final_response", bool_param=True)


def id_field(request_id: str) -> bytes:
    """It has the same number in the request and in the reply."""
    encoded = request_id.encode()
    return wire.field_start(_ID, len(encoded)) + encoded if encoded else b""


def streamed(reply: bytes) -> bytes:
    return b"".join((wire.field_start(_STREAMED_REPLY, len(reply) + len(_FINAL)), reply, _FINAL))


def streamed_error(message: str, request_id: bytes) -> bytes:
    failure = inference.ModelStreamInferResponse(error_message=message).SerializeToString()
    return b"".join((failure, wire.field_start(_STREAMED_REPLY, len(request_id)), request_id))


class ReplyWriter:
    def __init__(self, model: str, version: str, outputs: Sequence[tuple[str, str, bool]]) -> None:
        """`outputs` holds each one's name, its type on the wire, and whether the reply holds its values."""
        self._start = inference.ModelInferResponse(model_name=model, model_version=version).SerializeToString()
        self._outputs = outputs
        self._leads: dict[tuple[str, Shape, int], bytes] = {}

    def write(self, outputs: Arrays, request_id: bytes, queue_us: int, compute_us: int, layers: str | None) -> bytes:
        more = b"" if layers is None else parameter("layer_times", string_param=layers)
        parts: list[bytes | memoryview] = [self._start, request_id, _queue_us(queue_us), _compute_us(compute_us), more]
        total = 0
        for name, datatype, is_held in self._outputs:
            array = outputs[name]
            raw = raw_view(array) if is_held else b""
            key = name, array.shape, len(raw)
            total += len(raw)
            parts += self._leads.get(key) or self._lead(key, datatype), raw
        if total > wire.LARGEST_MESSAGE - COPIED_BYTES and sum(map(len, parts)) > wire.LARGEST_MESSAGE:
            raise ServerError("RESOURCE_EXHAUSTED", wire.TOO_LARGE)
        return b"".join(parts)

    def _lead(self, key: tuple[str, Shape, int], datatype: str) -> bytes:
        """An output's description, and the start of its bytes."""
        name, shape, size = key
        described = inference.ModelInferResponse(outputs=[{"name": name, "datatype": datatype, "shape": shape}])
        if len(self._leads) >= _MAX_SHAPES:
            self._leads = {}
        lead = self._leads[key] = described.SerializeToString() + wire.field_start(_RAW_CONTENTS, size)
        return bytes(lead)
