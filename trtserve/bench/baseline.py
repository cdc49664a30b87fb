"""Check benchmark runs for regressions against an earlier benchmark."""

import json
from operator import attrgetter
from pathlib import Path
from typing import Annotated

from pydantic import AliasPath, BaseModel, Field, ValidationError

from trtserve.bench.results import BaselineCheck, Benchmark, BenchmarkRun, Workload
from trtserve.bench.statistics import unpaired_ratio
from trtserve.core.errors import InputError
from trtserve.core.files import read_limited
from trtserve.core.option_names import option
from trtserve.core.shapes import format_shapes
from trtserve.core.text import decoded, dotted

MAX_BYTES = 16 << 20
_load = attrgetter("shapes", "concurrency", "rate", "poisson", "is_served")
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Block(BaseModel):
    queries_per_second: _Positive
    p50_ms: _Positive


class _EarlierRun(BaseModel):
    engine: str
    backend: str
    shapes: dict[str, tuple[int, ...]]
    concurrency: int | None
    rate: float | None
    poisson: bool = False
    is_served: bool
    gpu: str | None = None
    queries_per_second: _Positive
    p50_ms: _Positive = Field(validation_alias=AliasPath("latency_ms", "p50"))
    failures: dict[str, int]
    blocks: list[_Block]


class _Document(BaseModel):
    machine: str
    date: str | None = None
    runs: list[_EarlierRun]


class Baseline:
    """An earlier result, or its JSON report."""

    def __init__(self, source: Path | Benchmark, tolerance: float) -> None:
        if isinstance(source, Benchmark):
            self._name, content = "the baseline", json.dumps(source.to_dict())
        else:
            self._name, content = str(source), decoded(read_limited(source, MAX_BYTES, InputError))
        try:
            document = _Document.model_validate_json(content)
        except ValidationError as error:
            first = error.errors()[0]
            place = f"{dotted(first['loc'])}: " if first["loc"] else ""
            raise InputError(
                f"{self._name} is not a benchmark report ({place}{first['msg']}): "
                "make one with `trtserve bench ... --json > FILE`"
            ) from None
        self.machine, self._runs, self._tolerance = document.machine, document.runs, tolerance
        self._date = document.date

    def describe(self) -> str:
        measured = f", measured at {self._date}" if self._date else ""
        return f"the results are checked against {self._name}{measured}, with a tolerance of {100 * self._tolerance:g}%"

    def matching_run(self, workload: Workload) -> _EarlierRun:
        """Return the run with the same shapes and load. If there are several, the engine's name must match too."""
        alike = [each for each in self._runs if _load(each) == _load(workload)]
        named = [each for each in alike if each.engine == workload.engine]
        if not named and len(alike) != 1:
            load = option("rate", workload.rate) if workload.rate else option("concurrency", workload.concurrency)
            load += f" and {option('poisson', True)}" * workload.poisson
            load += " on a server" if workload.is_served else " without a server"
            engine = f"{workload.engine} with " if alike else ""
            raise InputError(
                f"{self._name} has no run of {engine}the shapes {format_shapes(workload.shapes)} at {load}: "
                "use the same options as the baseline, or record a new one"
            )
        return (named or alike)[0]

    def check(self, index: int, run: BenchmarkRun) -> BaselineCheck:
        """A regression is a change that exceeds the tolerance and that noise cannot explain."""
        earlier = self.matching_run(run)
        rate = unpaired_ratio(
            max(run.queries_per_second, 1e-9) / earlier.queries_per_second,
            [each.queries_per_second for each in run.blocks],
            [each.queries_per_second for each in earlier.blocks],
        )
        medians = [each.p50_ms for each in run.blocks], [each.p50_ms for each in earlier.blocks]
        p50 = unpaired_ratio(run.latency_ms.p50 / earlier.p50_ms, *medians)
        check = BaselineCheck(index, rate, p50, [], [])
        for what, ratio, change in (
            ("throughput fell", rate, 1 - rate.value),
            ("median latency rose", p50, p50.value - 1),
        ):
            if change > self._tolerance and (ratio.is_significant or ratio.low is None):
                check.regressions.append(f"the {what} by {change:.0%}")
            elif change > self._tolerance:
                check.warnings.append(f"the {what} by {change:.0%}, which may be noise: measure for longer")
        if run.failures and not earlier.failures:
            check.regressions.append("queries failed, and none did before")
        if earlier.backend != run.backend:
            check.warnings.append(f"the baseline ran on the {earlier.backend} backend, not {run.backend}")
        elif earlier.gpu and run.gpu and earlier.gpu != run.gpu:
            check.warnings.append(f"the baseline ran on {earlier.gpu}, not {run.gpu}")
        return check
