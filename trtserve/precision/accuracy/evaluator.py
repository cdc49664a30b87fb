"""Measure the error of precision plans against the source model."""

from collections.abc import Iterator
from dataclasses import replace

from trtserve.core.evidence import Evidence
from trtserve.core.progress import BuildLog
from trtserve.data.dataset import Dataset
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.precision.accuracy.budget import LOWERING_NAMES
from trtserve.precision.accuracy.comparison import Comparison, ReferenceModel
from trtserve.precision.lowering.lower import probe_lowering
from trtserve.precision.plan import INT8, PrecisionPlan

_CACHE_BYTES = 128 << 20


class AccuracyEvaluator:
    def __init__(
        self, source: PreparedGraph, graph: PreparedGraph, data: Dataset, build_log: BuildLog, *, held_out: bool
    ) -> None:
        self._reference = ReferenceModel(source.model, _CACHE_BYTES)
        self._graph, self._data, self._build_log, self._held_out = graph, data, build_log, held_out
        self.is_classifier = False

    def evidence(self, plan: PrecisionPlan, step: str = "Checking") -> Iterator[Evidence]:
        """Measure each lowering lazily. TensorRT's comes first: its symmetric ranges make it likelier to fail."""
        found = None
        for lowering in ("tensorrt", "cpu"):
            if found is None or plan.nodes_in(INT8):  # Without INT8 both lowerings compute the same.
                comparison = self.compare(plan, lowering, self._data, f"{step} {LOWERING_NAMES[lowering]}")
                found = comparison.evidence(lowering, held_out=self._held_out)
                self.is_classifier = comparison.is_classifier
            yield replace(found, lowering=lowering)

    def compare(self, plan: PrecisionPlan, lowering: str, data: Dataset, step: str | None = None) -> Comparison:
        probe = probe_lowering(self._graph, plan, lowering, self._reference.parts)
        comparison, answers = Comparison(self._reference), self._reference.run_all(data)
        for expected in self._build_log.track(step, answers, len(data)) if step else answers:
            comparison.add(expected, probe.run(expected.request))
        return comparison
