"""What a measured error means: over the budget, large enough to warn of, or ruinous."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from trtserve.core.errors import BudgetError, InputError
from trtserve.core.evidence import ON_DEVICE, Evidence
from trtserve.enginefile.container import EngineFile
from trtserve.precision.accuracy.error_sums import Z_95
from trtserve.precision.store import read_plan


@dataclass(frozen=True)
class Budget:
    """A new NaN or infinity breaches any budget."""

    max_error: float | None = None
    min_agreement: float | None = None

    def __bool__(self) -> bool:
        return (self.max_error, self.min_agreement) != (None, None)

    def breaches(self, evidence: Evidence) -> list[str]:
        found = []
        if evidence.non_finite:
            found.append(f"{evidence.non_finite:,} output value(s) are NaN or infinite")
        if self.max_error is not None and evidence.relative_error > self.max_error:
            error = f"{evidence.relative_error:.3g}"
            found.append(f"the relative error of {evidence.worst_output!r} is {error}, over {self.max_error:g}")
        if self.min_agreement is not None:
            if evidence.agreement is None:
                raise InputError(
                    "--min-agreement needs an output with classes, and this model has none: use --max-error"
                )
            if evidence.agreement < self.min_agreement:
                found.append(
                    f"the top-1 agreement of {evidence.agreement_output!r} is {evidence.agreement:.2%}, "
                    f"under {self.min_agreement:.2%}"
                )
        return found

    def holds_with_margin(self, evidence: Evidence) -> bool:
        """By one standard error. A search that stopped at the first pass would stop on a lucky one."""
        error, agreement = evidence.relative_error, evidence.agreement
        if evidence.error_interval is not None:
            error += (evidence.error_interval[1] - error) / Z_95
        if agreement is not None:
            agreement -= math.sqrt(agreement * (1 - agreement) / evidence.samples)
        return not self.breaches(replace(evidence, relative_error=error, agreement=agreement))


RUINOUS = Budget(max_error=0.5)
LOWERING_NAMES = {
    "cpu": "the CPU lowering",
    "tensorrt": "the TensorRT lowering",
    ON_DEVICE: "the engine itself",
}


def refuse_ruinous(evidence: Iterable[Evidence], *lowerings: str) -> None:
    """Nothing is written that `validate` would fail."""
    for each in evidence:
        if each.lowering in lowerings and (breaches := RUINOUS.breaches(each)):
            raise BudgetError(
                f"on {each.samples} sample(s), {LOWERING_NAMES[each.lowering]} gives wrong answers, so nothing was "
                f"written: {', and '.join(breaches)}. Build with data and a budget, such as --max-error 0.1, which "
                "keeps the nodes at fault in higher precision"
            )


def accepts_error(stored: EngineFile) -> bool:
    """Whether the engine's own options asked for whatever error it has.

    The first release did not record that. Its pins are known to be the cause only where nothing else lowered a node.
    """
    options = stored.options
    only_pins = not (options.get("fp16") or options.get("int8"))
    return only_pins or options.get("max_error") is not None or read_plan(stored.plan).error_accepted


def check_stored(stored: EngineFile) -> None:
    """For an export of an engine as it is. An older release wrote engines whatever it had measured."""
    info = stored.info
    if stored.plan and not accepts_error(stored):
        measured = info.evidence if info.device_evidence is None else [info.device_evidence]
        refuse_ruinous(measured, ON_DEVICE, "cpu" if info.backend == "cpu" else "tensorrt")


def large_errors(evidence: Evidence, *, is_classifier: bool) -> list[str]:
    # Agreement counts only where even the top of its interval is low, so that a few samples raise no false alarm.
    doubtful = is_classifier and evidence.agreement_interval is not None and evidence.agreement_interval[1] < 0.95
    return Budget(0.1, 0.95 if doubtful else None).breaches(evidence)
