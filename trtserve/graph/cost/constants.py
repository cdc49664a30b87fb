"""Compute the values of small constant tensors on demand, such as a scale that is derived from an input's size."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from trtserve.graph.dla.layer import FoldingInference
from trtserve.graph.shape_inference.facts import MAX_TRACKED_ELEMENTS


class ConstantValues:
    """The value of each small tensor that depends only on constants and shapes, or None for any other."""

    def __init__(self, facts: FoldingInference, opsets: Mapping[str, int]) -> None:
        self._facts, self._opsets = facts, dict(opsets)
        self._computed: dict[ir.Value, NDArray[Any] | None] = {}

    def __getitem__(self, value: ir.Value) -> NDArray[Any] | None:
        fact, node = self._facts[value], value.producer()
        if fact.constant is not None:
            return fact.constant.numpy()
        sizes = [size if isinstance(size, int) else math.inf for size in fact.shape or ()]
        if node not in self._facts.folded or fact.shape is None or not math.prod(sizes) <= MAX_TRACKED_ELEMENTS:
            return None
        if value not in self._computed:
            try:
                self._computed[value] = self._compute(node, value)
            except Exception:  # ONNX's evaluator raises whatever NumPy does. The value then stays unknown.
                self._computed[value] = None
        return self._computed[value]

    def forget(self, node: ir.Node) -> None:
        """Drop a node's results, because a loop's body is inferred again with other shapes."""
        for value in node.outputs:
            self._computed.pop(value, None)

    def _compute(self, node: ir.Node, value: ir.Value) -> NDArray[Any] | None:
        fact = self._facts[value]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(fact.dtype)
        if fact.elements is not None and all(isinstance(item, int) for item in fact.elements.flat):
            return fact.elements.astype(dtype)
        inputs = {each.name or "": self[each] for each in node.inputs if each is not None}
        if any(each is None for each in inputs.values()):
            return None
        from onnx.reference import ReferenceEvaluator  # Few models need it, and it is slow to import.

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            (result,) = ReferenceEvaluator(ir.serde.serialize_node(node), opsets=self._opsets).run([value.name], inputs)
        return np.asarray(result, dtype)
