"""All that one `bench` has found."""

from dataclasses import dataclass, field

from trtserve.bench.baseline import Verdict
from trtserve.bench.compare import Comparison
from trtserve.bench.results import Result
from trtserve.bench.tuning import Choice


@dataclass(kw_only=True)
class Outcome:
    results: list[Result]
    machine: str
    data: str | None  # Where the inputs came from, unless they were generated.
    comparisons: list[Comparison] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    budget_ms: float | None = None
    choice: Choice | None = None
    commands: list[str] = field(default_factory=list)  # That serve the choice.
    warnings: list[str] = field(default_factory=list)

    @property
    def headline(self) -> Result:
        return self.results[0] if self.choice is None else self.choice.result

    @property
    def passed(self) -> bool:
        is_within_budget = self.budget_ms is None or self.choice is not None
        return is_within_budget and not any(each.regressions for each in self.verdicts)
