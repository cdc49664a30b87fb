"""Find every problem that blocks a TensorRT build, before the slow part. TensorRT often reports only the first."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from trtserve.backends.tensorrt.parsing import ParsedNetwork
from trtserve.backends.tensorrt.release import TensorRtRelease
from trtserve.core.errors import InputError, UnsupportedModelError
from trtserve.core.gpu_options import parse_shape_values
from trtserve.core.info import EngineInfo
from trtserve.core.option_names import option
from trtserve.core.shapes import DYNAMIC
from trtserve.core.text import listed, quoted
from trtserve.graph.dynamic_shapes.bounds import how_to_bound, unbounded_inputs
from trtserve.graph.edit import constant_of
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.graph.shape_inference.inference import infer_with_subgraphs
from trtserve.graph.walk import subgraphs_of

_MAX_LISTED = 40
_ARITHMETIC = ("Add", "Div", "MatMul", "Mod", "Mul", "Pow", "Sub")
_NEED_EXACT_INTEGERS = (*_ARITHMETIC, "Cast", "Equal", "Gather", "Identity", "Where")
_HARMLESS_WHEN_IGNORED = ("num_outputs", "noop_with_empty_axes", "saturate", "fmod")


@dataclass(frozen=True)
class Blocker:
    node: ir.Node | None
    reason: str
    remedy: str


def refuse(blockers: list[Blocker], graph: PreparedGraph, who: object) -> None:
    """Raise one error that lists all the blockers, if there are any. `who` is the TensorRT release or the DLA."""
    if not blockers:
        return
    groups: dict[tuple[str, str, str], dict[str, None]] = defaultdict(dict)
    for each in blockers:
        held = groups[each.node.op_type if each.node else "", each.reason, each.remedy]
        if each.node is not None:
            held[graph.stands_for.get(each.node.name or "", ("",))[0] or each.node.name or ""] = None
    lines = [
        f"{f'node {quoted(nodes, 5)} ({operator}): ' if nodes else ''}{reason}. {remedy[0].upper()}{remedy[1:]}"
        for (operator, reason, remedy), nodes in groups.items()
    ]
    more = [f"and {len(lines) - _MAX_LISTED} more"] if len(lines) > _MAX_LISTED else []
    raise UnsupportedModelError(f"{who} cannot build this model:{listed(lines[:_MAX_LISTED] + more)}")


def find_blockers(parsed: ParsedNetwork, info: EngineInfo, shape_values: str | None) -> list[Blocker]:
    """Parse the graph, and return the blockers that our own checks and the parser find."""
    release = parsed.library.release
    wrong_types, blockers = list(_type_blockers(info, release)), [*_shape_blockers(info), *_node_blockers(parsed)]
    if wrong_types or any(spec.shape is None for spec in info.inputs):  # The parser would stop there.
        return wrong_types + blockers
    errors = parsed.parse()
    known = {each.node for each in blockers} | {
        node for each in blockers for node in _enclosing_nodes(each.node, parsed.graph)
    }
    remedy = "export the model with another operator or opset there, or use a newer TensorRT"
    blockers += [Blocker(node, reason, remedy) for node, reason in errors if not blockers or node not in known]
    return blockers if errors else [*blockers, *_shape_tensor_blockers(parsed, info, shape_values)]


def _enclosing_nodes(node: ir.Node | None, graph: PreparedGraph) -> list[ir.Node]:
    """Return the top-level If or Loop that contains a node, which the parser also reports as failed."""
    if node is None or node.graph is graph.model.graph:
        return []
    return [top for top in graph.model.graph if any(node in body.all_nodes() for body in subgraphs_of(top))]


def _type_blockers(info: EngineInfo, release: TensorRtRelease) -> Iterator[Blocker]:
    for role, specs in (("input", info.inputs), ("output", info.outputs)):
        for spec in specs:
            if release.stored_type(spec.dtype) is None:
                remedy = f"export the model with int32 or float32 there, or use {option('backend', 'cpu')}"
                yield Blocker(None, f"{role} {spec.name!r} is {spec.dtype}, a type that it lacks", remedy)


def _shape_blockers(info: EngineInfo) -> Iterator[Blocker]:
    if names := [spec.name for spec in unbounded_inputs(info)]:
        yield Blocker(None, f"it needs an upper bound on every size of input {quoted(names)}", how_to_bound(info))


def _shape_tensor_blockers(parsed: ParsedNetwork, info: EngineInfo, shape_values: str | None) -> Iterator[Blocker]:
    given = parse_shape_values(shape_values)
    shape_tensors = [spec for spec, tensor in zip(info.inputs, parsed.inputs(), strict=True) if tensor.is_shape_tensor]
    for spec in shape_tensors:
        count = spec.shape[0] if spec.shape else 1
        if spec.shape and (len(spec.shape) > 1 or count == DYNAMIC):
            reason = f"input {spec.name!r} decides a shape, so it must be a scalar or a list of fixed length"
            yield Blocker(None, reason, f"fix its length with {option('shapes')}")
        elif spec.name not in given or len(given[spec.name].min) != count:
            example = f"{spec.name}:{'x'.join(['1'] * count)}..{'x'.join(['64'] * count)}"
            reason = f"input {spec.name!r} decides a shape, so it needs bounds on its {count} value(s)"
            yield Blocker(None, reason, f"give them as in {option('shape_values', example)}")
    if unknown := [name for name in given if name not in {spec.name for spec in shape_tensors}]:
        raise InputError(f"{option('shape_values')} names {quoted(unknown)}, which is not a shape tensor: leave it out")


def _node_blockers(parsed: ParsedNetwork) -> Iterator[Blocker]:
    release, model = parsed.library.release, parsed.graph.model
    plugins, facts = release.plugin_names(), None
    requantize = f"start from the FP32 model, with {option('int8', True)} and {option('calib', 'DATA')}"
    for node in model.graph.all_nodes():
        is_built_in = parsed.parser.supports_operator(node.op_type)
        if node.op_type in release.unbuildable_operators:
            remedy = f"do that step outside the model, or use {option('backend', 'tensorrt')}"
            yield Blocker(node, "it lacks this operator", remedy)
        elif not is_built_in and node.op_type not in plugins:
            is_integer = "QLinear" in node.op_type or "Integer" in node.op_type or "Quantize" in node.op_type
            remedy = f"export the model without it, or load a plugin for it with {option('plugins', 'FILE')}"
            yield Blocker(node, "it lacks this operator", requantize if is_integer else remedy)
        elif is_built_in and node.domain and onnx.defs.has(node.op_type):
            reason = f"it ignores domains, and would take {operator_of(node)} for ONNX's own {node.op_type}"
            yield Blocker(node, reason, "export the model with standard operators")
        elif node.op_type == "If":
            facts = facts or infer_with_subgraphs(model)
            shapes = [[facts[value].shape for value in branch.outputs] for branch in subgraphs_of(node)]
            if any(
                None not in pair and len({len(each or ()) for each in pair}) > 1 for pair in zip(*shapes, strict=False)
            ):
                remedy = f"fix the size that decides it with {option('shapes')}, or export the model without the If"
                yield Blocker(
                    node, "its branches give results of different rank", f"{remedy}, often added by a squeeze"
                )
        elif ignored := _added_after(node, model.opset_imports.get("", 0), release.ignores_attributes_after):
            remedy = f"export the model at opset {release.ignores_attributes_after}, or use TensorRT 10"
            yield Blocker(node, f"it would ignore {quoted(ignored)}, and give wrong answers", remedy)
    if release.stored_type("int64") != "int64":
        yield from _wide_constant_blockers(model.graph)
    named = {node.name: node for node in model.graph.all_nodes()}
    yield from (Blocker(named[name], fault, requantize) for name, fault in parsed.graph.faults)


def _wide_constant_blockers(graph: ir.Graph) -> Iterator[Blocker]:
    """Find int64 constants beyond int32, which the parser clamps. That is harmless only as a limit, as in a Slice."""
    limits, remedy = np.iinfo(np.int32), f"use TensorRT 10, or {option('backend', 'cpu')}"
    for node in graph.all_nodes():
        constants = map(constant_of, node.inputs if node.op_type in _NEED_EXACT_INTEGERS else ())
        integers = (each for each in constants if each is not None and each.dtype == np.int64)
        if any(((each < limits.min) | (each > limits.max)).any() for each in integers):
            yield Blocker(node, "it has no int64, and a constant here is past int32", remedy)


def _added_after(node: ir.Node, opset: int, newest: int | None) -> list[str]:
    """Return the node's attributes and inputs that were added to ONNX after opset `newest`."""
    if newest is None or opset <= newest or node.domain or not onnx.defs.has(node.op_type, newest):
        return []
    old, new = onnx.defs.get_schema(node.op_type, newest), onnx.defs.get_schema(node.op_type, opset)
    unknown = [
        name
        for name, attribute in node.attributes.items()
        if name in new.attributes and name not in old.attributes and name not in _HARMLESS_WHEN_IGNORED
        if not _is_default(attribute, new.attributes[name].default_value)
    ]
    given = zip(new.inputs[len(old.inputs) :], node.inputs[len(old.inputs) :], strict=False)
    return unknown + [each.name for each, value in given if value is not None and not node.op_type.startswith("Reduce")]


def _is_default(attribute: ir.Attr, default: onnx.AttributeProto) -> bool:
    if attribute.name == "dilations":
        return set(attribute.as_ints()) <= {1}
    return bool(default.name) and attribute.value == ir.serde.deserialize_attribute(default).value
