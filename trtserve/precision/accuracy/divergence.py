"""Measure the error of every tensor in a lowered graph, and find the node at which it first jumps."""

from collections.abc import Iterable

import numpy as np

from trtserve.core.evidence import ErrorJump
from trtserve.core.schemes import FP32, INT8
from trtserve.data.dataset import Request
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.walk import every_tensor, subgraphs_of, values_read_by
from trtserve.precision.accuracy.error_sums import ErrorSums
from trtserve.precision.calibration.equalization import equalized
from trtserve.precision.lowering.lower import probe_lowering
from trtserve.precision.plan import PrecisionPlan
from trtserve.precision.probe import TensorProbe

_JUMP_FACTOR = 2.0
_MIN_JUMP_ERROR = 1e-3  # A few roundings to FP16.


def tensor_errors(
    graph: PreparedGraph, plan: PrecisionPlan, lowering: str, requests: Iterable[Request]
) -> tuple[PreparedGraph, dict[str, float], set[str]]:
    """Return the equalized float graph, each tensor's relative error, and the tensors that the lowering fuses away."""
    exact = equalized(graph, plan.factors, set(plan.nodes_in(INT8)))
    lowered = probe_lowering(graph, plan, lowering, every_tensor(exact.model.graph))
    reference = TensorProbe(exact.model, lowered.names, exact=True)
    sums: dict[str, ErrorSums] = {}
    for request in requests:
        found = lowered.run(request)
        for name, wanted in reference.run(request).items():
            if isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f":
                sums.setdefault(name, ErrorSums([name])).add(wanted, found[name])
    errors = {name: each.results()[0][0].relative_error for name, each in sums.items()}
    return exact, errors, set(every_tensor(exact.model.graph)).difference(lowered.names)


def first_jump(
    graph: PreparedGraph, plan: PrecisionPlan, lowering: str, requests: Iterable[Request], final: float
) -> ErrorJump | None:
    """Return the first node that doubles the error and takes it past half of `final`, or None if it grows gradually."""
    exact, errors, fused = tensor_errors(graph, plan, lowering, requests)
    causes: dict[str | None, str] = {}  # By tensor: the nearest FP16 or INT8 node upstream.
    for node in exact.model.graph:
        worst = max(
            (value.name or "" for value in values_read_by(node)), key=lambda name: errors.get(name, 0), default=""
        )
        before = errors.get(worst, 0.0)
        after = max((errors.get(value.name or "", before) for value in node.outputs), default=before)
        own = exact.stands_for.get(node.name or "", ("",))[0]
        is_lowered = plan.types.get(node.name or "", FP32) != FP32 or bool(subgraphs_of(node))
        cause = own if is_lowered and worst not in fused else causes.get(worst, own)
        if after > max(_JUMP_FACTOR * before, min(final, 1) / 2, _MIN_JUMP_ERROR) and own:
            return ErrorJump(node=cause if worst in fused else own, cause=cause, error_before=before, error_after=after)
        for value in node.outputs:
            causes[value.name] = cause
            errors.setdefault(value.name or "", before)
    return None
