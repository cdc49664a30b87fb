"""Check a kind of request once.

A client's requests usually differ only in their id and their tensors' bytes. Once protobuf has parsed one and it has
passed every check, all its other bytes are a template. A request with just those bytes needs neither again, and its
tensors are used where they lie.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from trtserve.core.shapes import Shape
from trtserve.core.tensors import Array, Arrays
from trtserve.protocol import wire
from trtserve.protocol.calls import Content
from trtserve.protocol.messages import Message, inference
from trtserve.server.models.engine_model import RequestSpec

_NAME, _VERSION, _ID = b"\x0a\x12\x1a"  # The tags of the first three fields.
_RAW_CONTENTS = 7
_SHORT = 0x80  # A length under this takes one byte.
_MAX_HEAD_BYTES = 8192
_MAX_KEYS, _MAX_VARIANTS = 1024, 16
_MARKED_ID = b"\x1a\x01?"


@dataclass(frozen=True, slots=True)
class _Template:
    """Places count from the end of the id."""

    order: RequestSpec
    head: bytes  # Up to the first tensor's bytes.
    marks: tuple[tuple[int, int, bytes], ...]  # What stands before each later tensor, and where.
    tensors: tuple[tuple[str, Shape, np.dtype[Any], int], ...]


class RequestCache:
    """For the dispatch thread alone."""

    def __init__(self) -> None:
        self._known: dict[tuple[bytes, int], list[_Template]] = {}

    def match(self, content: Content) -> tuple[RequestSpec, dict[str, Array], bytes] | None:
        """The order, the inputs and the id's field, if the request fits a template."""
        head = content if isinstance(content, bytes) else content[:_MAX_HEAD_BYTES].tobytes()
        start, end = _id_field(head)
        for template in self._known.get((head[:start], len(content) - end), ()):
            if not head.startswith(template.head, end):
                continue
            if template.marks and any(content[end + a : end + b] != mark for a, b, mark in template.marks):
                continue
            if not head[start + 2 : end].isascii():  # Protobuf is the judge of UTF-8.
                return None
            inputs = {}
            for name, shape, dtype, place in template.tensors:
                array = np.ndarray(shape, dtype, content, end + place)
                # A CPU kernel may count on alignment. For a GPU the array is copied anyway.
                inputs[name] = array if array.flags.aligned or template.order.model.devices else array.copy()
            return template.order, inputs, head[start:end]
        return None

    def learn(self, content: Content, request: Message, order: RequestSpec, inputs: Arrays) -> None:
        """`request` is `content` as parsed, and gave `order` and `inputs`."""
        # Strings and bools are converted, and must be checked each time.
        if len(request.raw_input_contents) != len(inputs) or any(each.dtype.kind in "Ob" for each in inputs.values()):
            return
        starts = [wire.field_start(_RAW_CONTENTS, array.nbytes) for array in inputs.values()]
        place = first = len(content) - sum(map(len, starts)) - sum(array.nbytes for array in inputs.values())
        head = bytes(content[:_MAX_HEAD_BYTES])
        start, end = _id_field(head)
        if (
            not starts
            or not end <= first < _MAX_HEAD_BYTES // 2
            or not _holds_all_but_tensors(head[:first], start, end)
        ):
            return
        marks, tensors = [], []
        for mark, (name, array) in zip(starts, inputs.items(), strict=True):
            if content[place : place + len(mark)] != mark:
                return
            marks.append((place - end, place - end + len(mark), mark))
            tensors.append((name, array.shape, array.dtype, place - end + len(mark)))
            place += len(mark) + array.nbytes
        if len(self._known) >= _MAX_KEYS:
            self._known.clear()
        variants = self._known.setdefault((head[:start], len(content) - end), [])
        variants.insert(0, _Template(order, head[end : first + len(starts[0])], tuple(marks[1:]), tuple(tensors)))
        del variants[_MAX_VARIANTS:]


def _id_field(head: bytes) -> tuple[int, int]:
    """Where the id's field starts and ends, behind the model's name and version. It is empty if absent."""
    try:
        start = 2 + head[1] if head[0] == _NAME and head[1] < _SHORT else 0
        if head[start] == _VERSION and head[start + 1] < _SHORT:
            start += 2 + head[start + 1]
        return start, (start + 2 + head[start + 1] if head[start] == _ID and head[start + 1] < _SHORT else start)
    except IndexError:
        return 0, 0


def _holds_all_but_tensors(head: bytes, start: int, end: int) -> bool:
    """If it parses alone, what follows starts a new field. It must also have no tensor, and no id further on."""
    try:
        parsed = inference.ModelInferRequest.FromString(head[:start] + _MARKED_ID + head[end:])
    except DecodeError:
        return False
    other = inference.ModelInferRequest.FromString(head[:start] + head[end:])
    return (parsed.id, other.id) == ("?", "") and not parsed.raw_input_contents
