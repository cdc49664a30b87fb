"""Split a concatenated output into its parts, so that large boxes do not hide the error of small scores."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import onnx_ir as ir

from trtserve.core.tensors import Array, Arrays
from trtserve.graph.edit import constant_of
from trtserve.graph.passes.fold_constants import evaluate_node
from trtserve.graph.shape_inference.facts import operator_of

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_ELEMENTWISE = ("Cast", "Clip", "DequantizeLinear", "Identity", "QuantizeLinear", "Relu", "Sigmoid", "Tanh")
_SELECTIONS = ("Expand", "Gather", "GatherElements", "GatherND", "Slice", "Split", "Tile")
_ARITHMETIC = ("Add", "Div", "Mul", "Sub")
_MAX_DEPTH = 24


class OutputParts:
    """The tensors that were concatenated into an output. `names` has one entry if there was no concatenation."""

    def __init__(self, output: ir.Value, depth: int = _MAX_DEPTH) -> None:
        self._value, self._node = output, output.producer()
        sources = [OutputParts(value, depth - 1) for value in self._moved()] if depth else []
        is_split = len(sources) > 1 or any(len(source.names) > 1 for source in sources)
        self._sources = sources if is_split else []

    def _moved(self) -> list[ir.Value]:
        """Return the inputs whose elements the producer only rearranges or maps one by one."""
        if self._node is None:
            return []
        operator, inputs = operator_of(self._node), [value for value in self._node.inputs if value is not None]
        variables = [value for value in inputs if constant_of(value) is None]
        if operator == "Concat":
            return inputs if len(set(inputs)) > 1 else []
        if operator in _ARITHMETIC:
            return variables if len(variables) == 1 else []
        return inputs[:1] if operator in (*_RESHAPES, *_ELEMENTWISE, *_SELECTIONS, "Transpose") else []

    @cached_property
    def names(self) -> list[str]:
        return [name for source in self._sources for name in source.names] or [self._value.name or ""]

    def tensors(self) -> Iterator[str]:
        """Yield the names of the tensors that `numbers` needs."""
        yield self._value.name or ""
        if self._sources and self._node is not None and self._node.op_type in _SELECTIONS:
            yield from (value.name or "" for value in self._node.inputs if value is not None)
        for source in self._sources:
            yield from source.tensors()

    def numbers(self, arrays: Arrays, first: int = 0) -> Array:
        """Return, for each element of the output, the index in `names` of the part that it came from."""
        shape = arrays[self._value.name or ""].shape
        if not self._sources or self._node is None:
            return np.broadcast_to(np.int32(first), shape)
        pieces = []
        for source in self._sources:
            pieces.append(source.numbers(arrays, first))
            first += len(source.names)
        if self._node.op_type == "Concat":
            return np.concatenate(pieces, self._node.attributes.get_int("axis", 1))
        if self._node.op_type in _SELECTIONS:
            operands = {value.name or "": arrays[value.name or ""] for value in self._node.inputs if value is not None}
            results = evaluate_node(self._node, operands | {next(iter(operands)): pieces[0]})
            return results[self._value.index() or 0]
        if self._node.op_type == "Transpose":
            return pieces[0].transpose(self._node.attributes.get_ints("perm"))
        return pieces[0].reshape(shape) if self._node.op_type in _RESHAPES else np.broadcast_to(pieces[0], shape)
