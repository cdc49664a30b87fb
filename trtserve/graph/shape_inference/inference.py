"""Symbolic shape inference, one node at a time.

ONNX's per-node rules do most of the work. Its whole-graph pass loses the batch symbol at the first computed Reshape,
and both dynamic batching and the check of a shape range need to follow that symbol.
"""

import itertools
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from trtserve.graph.shape_inference import dims
from trtserve.graph.shape_inference.dims import Dim, Dims
from trtserve.graph.shape_inference.efficient_nms import is_efficient_nms, nms_outputs
from trtserve.graph.shape_inference.element_rules import ELEMENT_RULES, TRACKED_TYPES
from trtserve.graph.shape_inference.facts import (
    MAX_TRACKED_ELEMENTS,
    Conflict,
    NodeContext,
    TensorInfo,
    UnknownValue,
    elements_of,
    operator_of,
)
from trtserve.graph.shape_inference.quantized_operators import FLOAT_EQUIVALENTS, float_site, quantized_output
from trtserve.graph.shape_inference.shape_rules import INFERRED_FROM_OPSET, LIKE_FIRST_INPUT, SHAPE_RULES
from trtserve.graph.walk import values_read_by

# What a rule raises on a malformed node. The backend reports such a node better than a rule could.
RULE_FAILURES = (UnknownValue, ValueError, IndexError, TypeError, ArithmeticError)
_ONNX_FAILURES = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)
_NOTHING_KNOWN = TensorInfo()


class ShapeInference:
    """The inferred type and shape of every top-level tensor, for the declared input shapes or for `input_shapes`.

    Attributes:
        conflicts: Why a node cannot run on these shapes, by node.
    """

    def __init__(self, model: ir.Model, input_shapes: Mapping[str, Dims] | None = None) -> None:
        self.conflicts: dict[ir.Node, str] = {}
        self._opsets = model.opset_imports
        self._input_shapes = input_shapes or {}
        self._facts: dict[ir.Value, TensorInfo] = {}
        self._terms: dict[str, Dim] = {}
        self._counter = itertools.count()
        for node in model.graph:
            self.visit(node)

    def __getitem__(self, value: ir.Value) -> TensorInfo:
        if value not in self._facts:
            self._facts[value] = self._declared(value)
        return self._facts[value]

    def new_symbol(self) -> Dim:
        return dims.symbol(f"u{next(self._counter)}")

    def site(self, node: ir.Node) -> NodeContext:
        inputs = [None if value is None else self[value] for value in node.inputs]
        return NodeContext(node, self._opsets.get(node.domain, 1), inputs, self.new_symbol)

    def visit(self, node: ir.Node) -> None:
        site, operator = self.site(node), operator_of(node)
        if operator == "Constant" and (tensor := _constant_of(node)) is not None:
            self._facts[node.outputs[0]] = constant_fact(tensor)
            return
        results = self._infer_quantized(site) if operator in FLOAT_EQUIVALENTS else self._infer(site)
        for value, fact in zip(node.outputs, results, strict=True):
            if any(isinstance(size, int) and size < 0 for size in fact.shape or ()):
                self.conflicts.setdefault(node, "its input is too small for it")
                fact = TensorInfo(fact.dtype)
            if not fact.dtype and isinstance(value.type, ir.TensorType):
                fact = replace(fact, dtype=int(value.type.dtype))
            self._facts[value] = fact

    def _declared(self, value: ir.Value) -> TensorInfo:
        if value.const_value is not None:
            return constant_fact(value.const_value)
        if not isinstance(value.type, ir.TensorType):
            return _NOTHING_KNOWN
        shape = self._input_shapes.get(value.name or "")
        if shape is None and value.shape is not None:
            shape = tuple(size if isinstance(size, int) else self.new_symbol() for size in value.shape)
        return TensorInfo(int(value.type.dtype), shape)

    def _infer(self, site: NodeContext) -> list[TensorInfo]:
        node, operator = site.node, operator_of(site.node)
        if is_efficient_nms(node) and len(node.outputs) == 4 and site.has(0) and site.has(1):
            return nms_outputs(site)
        results = self._infer_with_onnx(site)
        if results and operator in LIKE_FIRST_INPUT and site.has(0):
            results[0] = TensorInfo(site.fact(0).dtype, site.fact(0).shape)
        if results and operator in SHAPE_RULES:
            try:
                results[0] = replace(results[0], shape=SHAPE_RULES[operator](site))
            except Conflict as conflict:
                self.conflicts[node] = str(conflict)
            except RULE_FAILURES:
                pass
        if results and operator in ELEMENT_RULES and _may_track_elements(site, results[0]):
            with suppress(*RULE_FAILURES):
                elements = ELEMENT_RULES[operator](site, results[0])
                results[0] = replace(results[0], shape=elements.shape, elements=elements)
        return results

    def _infer_quantized(self, site: NodeContext) -> list[TensorInfo]:
        results = [_NOTHING_KNOWN] * len(site.node.outputs)
        with suppress(*RULE_FAILURES):
            equivalent = float_site(site)
            self._facts.update(
                {value: equivalent.fact(index) for index, value in enumerate(equivalent.node.inputs) if value}
            )
            (result,) = self._infer(equivalent)
            if reason := self.conflicts.pop(equivalent.node, None):
                self.conflicts[site.node] = reason
            results[0] = quantized_output(site, result)
        return results

    def _infer_with_onnx(self, site: NodeContext) -> list[TensorInfo]:
        node = site.node
        unknown = [_NOTHING_KNOWN] * len(node.outputs)
        read = {value.name or "": self[value] for value in values_read_by(node)}
        if not onnx.defs.has(node.op_type, site.opset, node.domain):
            return unknown
        if not all(fact.dtype or fact.other_type is not None for fact in read.values()):
            return unknown
        opset = max(site.opset, INFERRED_FROM_OPSET.get(operator_of(node), 1))
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, opset, node.domain),
                ir.serde.serialize_node(node),
                {name: self._to_type(fact) for name, fact in read.items()},
                {name: data for name, fact in read.items() if (data := _to_data(fact)) is not None},
                opset_imports=[helper.make_opsetid(*opset) for opset in self._opsets.items()],
            )
        except _ONNX_FAILURES as error:
            shapes = ", ".join("?" if fact.shape is None else dims.show(fact.shape) for fact in site.inputs if fact)
            reason = re.sub(r"\[\w+Error\] ", "", str(error)).strip()
            self.conflicts[node] = f"its inputs would be {shapes} ({reason})"
            return unknown
        return [self._from_type(inferred.get(value.name or "")) for value in node.outputs]

    def _to_type(self, fact: TensorInfo) -> onnx.TypeProto:
        if fact.other_type is not None:
            return fact.other_type
        if fact.shape is None:
            return helper.make_tensor_type_proto(fact.dtype, None)
        self._terms.update({str(size): size for size in fact.shape if not isinstance(size, int)})
        sizes = [size if isinstance(size, int) and size < 2**63 else str(size) for size in fact.shape]
        return helper.make_tensor_type_proto(fact.dtype, sizes)

    def _from_type(self, proto: onnx.TypeProto | None) -> TensorInfo:
        if proto is None or proto.WhichOneof("value") is None:
            return _NOTHING_KNOWN
        if not proto.HasField("tensor_type"):
            return TensorInfo(other_type=proto)
        tensor = proto.tensor_type
        if not tensor.HasField("shape"):
            return TensorInfo(tensor.elem_type)
        shape = tuple(
            dim.dim_value if dim.HasField("dim_value") else self._terms.get(dim.dim_param) or self.new_symbol()
            for dim in tensor.shape.dim
        )
        return TensorInfo(tensor.elem_type, shape)


def infer_with_subgraphs(model: ir.Model) -> ShapeInference:
    """Run shape inference on the bodies of If and Loop as well."""
    facts = ShapeInference(model)
    for node in model.graph.all_nodes():
        if node.graph is not model.graph:
            facts.visit(node)
    return facts


def _constant_of(node: ir.Node) -> ir.TensorProtocol | None:
    with suppress(ValueError, IndexError):
        return ir.convenience.get_const_tensor(node.outputs[0])
    return None


def constant_fact(tensor: ir.TensorProtocol) -> TensorInfo:
    fact = TensorInfo(int(tensor.dtype), tuple(tensor.shape.numpy()))
    if tensor.size > MAX_TRACKED_ELEMENTS or tensor.dtype == ir.DataType.STRING:
        return fact
    if fact.dtype not in TRACKED_TYPES:
        return replace(fact, constant=tensor)
    elements = elements_of(tensor.numpy().astype(np.int64).tolist()).reshape(tensor.shape.numpy())
    return replace(fact, constant=tensor, elements=elements)


def _may_track_elements(site: NodeContext, result: TensorInfo) -> bool:
    if site.node.op_type in ("Shape", "Size"):
        return True
    if result.shape is None or not all(isinstance(size, int) for size in result.shape):
        return False
    if math.prod(result.shape) > MAX_TRACKED_ELEMENTS:  # type: ignore[arg-type]
        return False
    known = [fact is not None and fact.elements is not None for fact in site.inputs]
    return any(known) if result.dtype in TRACKED_TYPES else bool(known) and known[0]


def _to_data(fact: TensorInfo) -> onnx.TensorProto | None:
    if fact.constant is not None:
        return ir.serde.serialize_tensor(fact.constant)
    if fact.elements is None or not all(isinstance(item, int) for item in fact.elements.flat):
        return None
    try:
        return numpy_helper.from_array(fact.elements.astype(helper.tensor_dtype_to_np_dtype(fact.dtype)))
    except OverflowError:
        return None
