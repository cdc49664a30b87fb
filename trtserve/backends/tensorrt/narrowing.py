"""Find the nodes that TensorRT would compute in a narrower type than the model or the precision plan asks for."""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from trtserve.backends.base import CompileJob
from trtserve.backends.tensorrt.blockers import Blocker
from trtserve.backends.tensorrt.release import TensorRtRelease
from trtserve.core.info import EngineInfo
from trtserve.core.option_names import option
from trtserve.core.text import quoted
from trtserve.graph.operators import READS_ONLY_SIZES
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.shape_inference.inference import infer_with_subgraphs
from trtserve.graph.walk import values_read_by

_UNRANGED = "with ranges in place of Q/DQ, a layer whose result stays in floating point cannot be INT8"
_MAY_OVERFLOW = ("Add", "CumSum", "MatMul", "Mul", "Pow", "ReduceProd", "ReduceSum", "Sub", "Sum")
_GIVE_INDICES = ("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero")
_SELECTIONS = ("Expand", "Reshape", "Slice", "Tile")  # Their other inputs only select elements.
_NARROWINGS: dict[int, str] = {
    ir.DataType.DOUBLE: "it has no FP64, and FP32 holds only 7 digits",
    ir.DataType.INT64: "it has no int64, and a result past 2^31 would be wrong with no error",
}


def narrowing_blockers(release: TensorRtRelease, graph: PreparedGraph) -> Iterator[Blocker]:
    for node, dtype in _narrowed_nodes(release, graph).items():
        remedy = f"use {option('backend', 'cpu')}, or build the engine with {option('allow_narrowing', True)}"
        yield Blocker(node, _NARROWINGS[dtype], f"{remedy} if that is enough for your values")


def with_actual_precisions(release: TensorRtRelease, job: CompileJob) -> EngineInfo:
    """Return `job.info` with the precisions that TensorRT really uses, and warn about narrowed nodes."""
    info, graph, build_log = job.info, job.graph, job.build_log
    narrower = {"fp64": "fp32", "int64": release.stored_type("int64") or ""}
    changed = {node: narrower[precision] for node, precision in info.precisions.items() if precision in narrower}
    if narrower["int64"] != "int64" and (inputs := [spec.name for spec in info.inputs if spec.dtype == "int64"]):
        build_log.note(f"{release} has no int64, so each run converts {quoted(inputs)} to int32, with a range check")
    risky = _narrowed_nodes(release, graph)
    for dtype, narrowing in _NARROWINGS.items():
        names = (node.name or "" for node, found in risky.items() if found == dtype)
        if origins := [origin for name in names for origin in graph.stands_for[name] if origin]:
            build_log.warn(f"{release} narrows {quoted(origins, 5)}: {narrowing}. {option('backend', 'cpu')} does not")
    unranged = [origin for name in (graph.hints.unranged if graph.hints else ()) for origin in graph.stands_for[name]]
    return replace(
        info,
        precisions=info.precisions | changed | dict.fromkeys(unranged, "fp16"),
        precision_reasons=info.precision_reasons | dict.fromkeys(unranged, _UNRANGED),
    )


def _narrowed_nodes(release: TensorRtRelease, graph: PreparedGraph) -> dict[ir.Node, int]:
    """Map the nodes that narrowing could make wrong to their original type. Sizes, indices and flags are safe."""
    has_int64, nodes = release.stored_type("int64") == "int64", graph.model.graph
    types = {value.dtype for value in nodes.inputs} | {node.attributes.get_int("to") for node in nodes.all_nodes()}
    if has_int64 and ir.DataType.DOUBLE not in types:
        return {}
    facts, unbounded = infer_with_subgraphs(graph.model), set[ir.Value](nodes.inputs)
    unbounded.update(value for body in nodes.subgraphs() for value in body.inputs[2:])
    found: dict[ir.Node, int] = {}
    for node in nodes.all_nodes():
        read = values_read_by(node)[: 1 if node.op_type in _SELECTIONS else None]
        if node.op_type in READS_ONLY_SIZES or unbounded.isdisjoint(read):
            continue
        results = node.outputs[: 0 if node.op_type in _GIVE_INDICES else 1 if node.op_type == "TopK" else None]
        unbounded.update(value for value in results if facts[value].dtype != ir.DataType.BOOL)
        used = {facts[value].dtype for value in (*read, *node.outputs)}
        if ir.DataType.DOUBLE in used and node.op_type != "Cast":
            found[node] = ir.DataType.DOUBLE
        elif not has_int64 and ir.DataType.INT64 in used and node.op_type in _MAY_OVERFLOW:
            found[node] = ir.DataType.INT64
    return found
