"""Measure precision plans against the source model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from trtserve.core.evidence import Evidence
from trtserve.core.info import EngineInfo
from trtserve.core.progress import BuildLog
from trtserve.core.schemes import QUANTIZED
from trtserve.data.dataset import Dataset
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.precision.accuracy.box_reader import BoxReader
from trtserve.precision.accuracy.budget import LOWERING_NAMES, error_scale
from trtserve.precision.accuracy.comparison import comparison_for
from trtserve.precision.accuracy.loss import loss_for
from trtserve.precision.accuracy.reference import ReferenceModel
from trtserve.precision.lowering.lower import probe_lowering
from trtserve.precision.plan import PrecisionPlan

_CACHE_BYTES = 128 << 20


@dataclass(frozen=True)
class Measured:
    evidence: Evidence
    loss: float


def lowerings_of(plan: PrecisionPlan) -> tuple[str, ...]:
    """Return the lowerings that compute differently. TensorRT's is first: its symmetric ranges lose more."""
    return ("tensorrt", "cpu") if plan.nodes_in(*QUANTIZED) else ("tensorrt",)


class AccuracyEvaluator:
    """`data` is what a plan's evidence is measured on."""

    def __init__(
        self,
        source: PreparedGraph,
        graph: PreparedGraph,
        data: Dataset,
        reader: BoxReader | None,
        info: EngineInfo,
        build_log: BuildLog,
        *,
        held_out: bool,
    ) -> None:
        self.info, self.reference = info, ReferenceModel(source.model, _CACHE_BYTES)
        self.new_loss = loss_for(reader, info)
        self._graph, self.data, self._reader = graph, data, reader
        self._build_log, self._held_out = build_log, held_out
        self.is_classifier = False

    def measure(self, plan: PrecisionPlan, step: str = "Checking") -> Iterator[Measured]:
        """Measure TensorRT's lowering and then, only if the caller asks for it, the CPU's."""
        for lowering in lowerings_of(plan):
            probe = probe_lowering(self._graph, plan, lowering, self.reference.parts)
            comparison, loss = comparison_for(self.reference, self._reader), self.new_loss(error_scale(plan.schemes))
            answers = self.reference.run_all(self.data)
            for expected in self._build_log.track(f"{step} {LOWERING_NAMES[lowering]}", answers, len(self.data)):
                found = probe.run(expected.request)
                comparison.add(expected, found)
                loss.add(expected, found)
            self.is_classifier = comparison.is_classifier
            measured = Measured(comparison.evidence(lowering, held_out=self._held_out), loss.value)
            yield measured
        if measured.evidence.lowering != "cpu":
            yield replace(measured, evidence=replace(measured.evidence, lowering="cpu"))

    def evidence(self, plan: PrecisionPlan, step: str = "Checking") -> Iterator[Evidence]:
        return (each.evidence for each in self.measure(plan, step))

    def loss(self, plan: PrecisionPlan, lowering: str, data: Dataset, scale: float = 1) -> float:
        probe, loss = probe_lowering(self._graph, plan, lowering, self.reference.parts), self.new_loss(scale)
        for expected in self.reference.run_all(data):
            loss.add(expected, probe.run(expected.request))
        return loss.value
