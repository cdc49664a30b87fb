"""A float graph with pins and ranges beside it, for a tool that builds with TensorRT's precision flags."""

import re
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from trtserve.core.config import BuilderConfig, uses_dla
from trtserve.core.text import quoted
from trtserve.exporters.old_parsers import spell_out
from trtserve.graph.edit import Editor
from trtserve.graph.operators import WEIGHTED
from trtserve.graph.passes.prepare import PreparedGraph, TypeHints
from trtserve.precision.calibration.cache import write_cache
from trtserve.precision.lowering.lower import lower
from trtserve.precision.plan import FP32, INT8, PrecisionPlan
from trtserve.precision.planner import Planned

MODEL, CACHE = "model.onnx", "calibration.cache"


def weak_graph(planned: Planned, config: BuilderConfig, *, fp16_beside_int8: bool) -> tuple[PreparedGraph, TypeHints]:
    plan, has_int8 = planned.plan, bool(planned.plan.nodes_in(INT8))
    graph = lower(planned.graph, plan, "tensorrt-ranges" if has_int8 or uses_dla(config) else "tensorrt-pins")
    assert graph.hints is not None
    return graph, spell_out(graph, graph.hints if fp16_beside_int8 or not has_int8 else _no_fp16(graph.hints, plan))


def _no_fp16(hints: TypeHints, plan: PrecisionPlan) -> TypeHints:
    """Pins then only keep out of INT8 what a pin or a budget raised. A model with none builds on JetPack 4."""
    return replace(hints, fp16=False, pins={name: kind for name, kind in hints.pins.items() if name in plan.reasons})


def layer_pins(model: ir.Model, hints: TypeHints) -> dict[str, str]:
    """Also renames in `model` what is pinned under a name that a tool would split, or take for a wildcard."""
    editor, pins = Editor(model), {}
    for node in list(model.graph.all_nodes()):
        precision = hints.pins.get(node.name or "")
        # A layer that gives integers refuses a pin. A constant is a layer too, under its initializer's name.
        if precision is not None and node.name in hints.float_results:
            operands = node.inputs if precision == FP32 and node.op_type not in WEIGHTED else ()
            constants = [
                each for each in operands if each and each.const_value and each.const_value.dtype == ir.DataType.FLOAT
            ]
            pinned: list[ir.Node | ir.Value] = [node, *constants]
            for named in pinned:
                if (plain := re.sub(r"[^\w./-]", "_", named.name or "", flags=re.ASCII)) != named.name:
                    named.name = editor.new_name(plain)
                pins[named.name or ""] = precision
    return pins


def write_ranges(folder: Path, hints: TypeHints) -> None:
    write_cache(folder / CACHE, {name: limit / 127 for name, limit in hints.ranges.items()}, "entropy")


def unranged_notes(graph: PreparedGraph, hints: TypeHints) -> list[str]:
    nodes = [origin for name in hints.unranged for origin in graph.stands_for[name]]
    note = f"{quoted(nodes, 5)} will not be INT8: with a cache, a layer needs a range for its result too"
    return [note] if hints.unranged else []
