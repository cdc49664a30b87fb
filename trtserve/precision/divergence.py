"""Find the first node at which a lowering parts from the float graph."""

from collections.abc import Iterable

import numpy as np

from trtserve.core.evidence import Jump
from trtserve.data.dataset import Request
from trtserve.graph.prepare import Prepared
from trtserve.graph.walk import values_read_by
from trtserve.precision.equalise import equalised
from trtserve.precision.errors import ErrorSums
from trtserve.precision.int8 import every_tensor
from trtserve.precision.lowering import probe_lowering
from trtserve.precision.plan import INT8, Plan
from trtserve.precision.probe import Probe

_STEEP = 2.0
_NOTICEABLE = 1e-3  # A few roundings to FP16.


def first_jump(graph: Prepared, plan: Plan, lowering: str, requests: Iterable[Request], final: float) -> Jump | None:
    """The first node that doubles the error and takes it past half of `final`. None if it only builds up."""
    exact = equalised(graph, plan.factors, set(plan.nodes_in(INT8)))
    lowered = probe_lowering(graph, plan, lowering, every_tensor(exact.model.graph))
    reference = Probe(exact.model, lowered.names, exact=True)
    sums: dict[str, ErrorSums] = {}
    for request in requests:
        found = lowered.run(request)
        for name, wanted in reference.run(request).items():
            if isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f":
                sums.setdefault(name, ErrorSums([name])).add(wanted, found[name])
    errors = {name: each.results()[0][0].relative_error for name, each in sums.items()}
    blamed: dict[str | None, str] = {}  # For a tensor that was fused away, the node that the kernel began with.
    for node in exact.model.graph:
        read = values_read_by(node)
        before = max((errors.get(value.name or "", 0.0) for value in read), default=0.0)
        after = max((errors.get(value.name or "", before) for value in node.outputs), default=before)
        own = exact.stands_for.get(node.name or "", ("",))[0]
        culprit = next((blamed[value.name] for value in read if value.name in blamed), own)
        if after > max(_STEEP * before, min(final, 1) / 2, _NOTICEABLE) and culprit:
            return Jump(node=culprit, error_before=before, error_after=after)
        for value in node.outputs:
            if value.name not in errors:
                errors[value.name or ""] = before
                if plan.types.get(node.name or "") == INT8:
                    blamed[value.name] = culprit
    return None
