"""Check that a plan keeps its accuracy when TensorRT gets dynamic ranges in place of Q/DQ, as for a DLA."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from trtserve.core.errors import BudgetError
from trtserve.core.info import EngineInfo
from trtserve.core.option_names import option
from trtserve.core.progress import BuildLog
from trtserve.core.schemes import FP16, FP32, INT8
from trtserve.graph.operators import WEIGHTED
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.precision.accuracy.budget import ErrorBudget, large_errors
from trtserve.precision.accuracy.comparison import comparison_for
from trtserve.precision.accuracy.reference import ReferenceModel
from trtserve.precision.lowering.dynamic_ranges import KEEPS_RANGE
from trtserve.precision.lowering.lower import probe_lowering
from trtserve.precision.planner import PlannedGraph

# A result that goes only to these is rounded on its way to the next layer in either form.
_PASS_VALUES_ON = (*KEEPS_RANGE, "Add", "Clip", "Concat", "GlobalAveragePool", "ReduceMean", "Relu")
_ALLOWED_GROWTH = 1.5  # Of the error. Less than this is within the noise of a few samples.


def ranges_differ(planned: PlannedGraph) -> bool:
    """Whether ranges round values that Q/DQ leaves exact: the input of a SiLU, say, or of a float layer."""
    plan, graph = planned.plan, planned.graph.model.graph
    if plan.prequantized or not plan.nodes_in(INT8):
        return False
    exact, before_layer = set[ir.Node](), set[ir.Node]()
    for node in reversed(graph):
        readers = node.successors()
        if node.op_type in WEIGHTED or not before_layer.isdisjoint(readers):
            is_needed = not exact.isdisjoint(readers) and not before_layer.isdisjoint(readers)
            before_layer.add(node)
            if node.op_type in WEIGHTED and plan.types.get(node.name or "") == INT8:
                if is_needed and "Conv" in node.op_type:  # The result of a matrix product has no range.
                    return True
            elif is_needed or node.op_type not in _PASS_VALUES_ON:
                exact.add(node)
    return False


def with_ranges_measured(
    info: EngineInfo, source: PreparedGraph, planned: PlannedGraph, build_log: BuildLog
) -> EngineInfo:
    """Measure a new plan now, since a later rebuild or export for a DLA has no data."""
    data = planned.evaluation
    if data is None or not ranges_differ(planned) or not {*planned.plan.types.values()} <= {FP32, FP16, INT8}:
        return info
    if planned.plan.for_dla:  # Its own evidence was measured in this way.
        measured = next(each for each in planned.evidence if each.lowering == "tensorrt")
        return replace(info, ranges_evidence=replace(measured, lowering="ranges"))
    reference = ReferenceModel(source.model)
    probe = probe_lowering(planned.graph, planned.plan, "ranges", reference.parts)
    comparison = comparison_for(reference, planned.box_reader)
    for expected in build_log.track("Checking the ranges for a DLA", reference.run_all(data), len(data)):
        comparison.add(expected, probe.run(expected.request))
    return replace(info, ranges_evidence=comparison.evidence("ranges", held_out=planned.evidence[0].held_out))


def accuracy_lost_to_ranges(info: EngineInfo, options: Mapping[str, Any]) -> str | None:
    """Say how ranges miss the budget in the plan's `options` or, with none, how they are much worse than Q/DQ."""
    found = info.ranges_evidence
    with_pairs = next((each for each in info.evidence if each.lowering == "tensorrt"), None)
    if found is None or with_pairs is None:
        return None
    problems = []
    if budget := ErrorBudget(options.get("max_error"), options.get("min_agreement")):
        problems = budget.violations(found)
    elif found.relative_error > _ALLOWED_GROWTH * with_pairs.relative_error:
        problems = large_errors(found, is_classifier=False)
    return f"on {found.samples} sample(s), {', and '.join(problems)}" if problems else None


def check_for_dla(info: EngineInfo, options: Mapping[str, Any]) -> None:
    if problem := accuracy_lost_to_ranges(info, options):
        raise BudgetError(
            f"a DLA also rounds the result of each INT8 layer, and this precision plan then loses its accuracy: "
            f"{problem}. Nothing was written: {how_to_plan_for_dla()}"
        )


def how_to_plan_for_dla() -> str:
    options = f"{option('int8', True)}, {option('calib', 'DATA')} and {option('dla_core')}"
    return f"give {options} together, which makes a plan for the DLA itself"
