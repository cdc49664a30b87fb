"""What a measured error means: over the budget, large enough to warn of, or ruinous."""

import math
from dataclasses import dataclass, replace

from trtserve.core.errors import InputError
from trtserve.core.evidence import Evidence
from trtserve.precision.errors import Z_95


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


def large_errors(evidence: Evidence, *, is_classifier: bool) -> list[str]:
    # Agreement counts only where even the top of its interval is low, so that a few samples raise no false alarm.
    doubtful = is_classifier and evidence.agreement_interval is not None and evidence.agreement_interval[1] < 0.95
    return Budget(0.1, 0.95 if doubtful else None).breaches(evidence)
