"""Find the settings that give the most throughput within a latency budget.

Runs of the engine alone select a few batch sizes and context counts. Those are then measured on a real server, where
batches do not always fill and requests also queue.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

from trtserve.bench.drivers import EngineUnderTest
from trtserve.bench.results import BenchmarkRun, Load, RoundLength, TuningChoice, meets_budget
from trtserve.bench.summary import summarize
from trtserve.core.machine import usable_cores
from trtserve.core.progress import Progress

_GAIN = 1.03  # A smaller gain in throughput is not worth more latency or memory.
_TRIALS, _MAX_GPU_CONTEXTS, _MAX_CPU_CONTEXTS, _MAX_IN_FLIGHT = 3, 4, 32, 1024
_FINAL_FACTOR = 3
Serve = Callable[[int, int | None], AbstractContextManager[EngineUnderTest]]  # Takes `contexts` and `max_batch`.


@dataclass
class Tuner:
    budget_ms: float
    span: RoundLength
    progress: Progress
    runs: list[BenchmarkRun] = field(default_factory=list)

    def tune_engine(
        self, engine: EngineUnderTest, serve: Serve, batches: Sequence[int] | None, contexts: Sequence[int] | None
    ) -> TuningChoice | None:
        """Search for the best server options for a local engine."""
        limit = min(max(usable_cores(), 2), _MAX_CPU_CONTEXTS) if engine.info.backend == "cpu" else _MAX_GPU_CONTEXTS
        passing: list[BenchmarkRun] = []
        for streams in contexts or _doubling(limit):
            loads = [Load(batch=batch, concurrency=streams) for batch in batches or engine.inputs.batches()]
            found = self._raise_load(engine, loads)
            is_gain = found and (not passing or _rate(_best(found)) > _GAIN * _rate(_best(passing)))
            passing += found
            if not is_gain and not contexts:
                break
        choices = {}
        for candidate in _candidates(passing):
            streams, rows = candidate.concurrency or 1, candidate.batch
            max_batch = rows if engine.info.batching.mergeable else None
            with serve(streams, max_batch) as served:
                # Without dynamic batching, the clients must send whole batches.
                smallest = next(served.inputs.batches()) if max_batch else rows
                loads = [Load(batch=smallest, concurrency=each) for each in _doubling(2 * streams * rows // smallest)]
                if (index := self._confirm(served, self._raise_load(served, loads, flat_steps=3))) is not None:
                    choices[index] = TuningChoice(index, streams, max_batch)
        return choices[self.runs.index(_best([self.runs[index] for index in choices]))] if choices else None

    def tune_load(
        self, engine: EngineUnderTest, batches: Sequence[int] | None, concurrencies: Sequence[int] | None
    ) -> TuningChoice | None:
        """Search for the best load on a running server, whose options are fixed."""
        passing: list[BenchmarkRun] = []
        for batch in batches or [engine.inputs.default_batch]:
            loads = [Load(batch=batch, concurrency=each) for each in concurrencies or _doubling(_MAX_IN_FLIGHT)]
            passing += self._raise_load(engine, loads)
        index = self._confirm(engine, passing)
        return None if index is None else TuningChoice(index)

    def _raise_load(self, engine: EngineUnderTest, loads: Iterable[Load], flat_steps: int = 2) -> list[BenchmarkRun]:
        """Return the runs that meet the budget. Stop when the median exceeds it, or after `flat_steps` with no gain."""
        passing, highest, steps = [], 0.0, 0
        for load in loads:
            self.runs.append(run := self._measure(engine, load, self.span))
            passing += [run] if meets_budget(run, self.budget_ms) else []
            steps = 0 if _rate(run) > _GAIN * highest else steps + 1
            highest = max(highest, _rate(run))
            if run.latency_ms.p50 > self.budget_ms or run.failures or steps >= flat_steps:
                break
        return passing

    def _confirm(self, engine: EngineUnderTest, passing: list[BenchmarkRun]) -> int | None:
        """Repeat the best runs for longer, since a short one may be lucky. Return the index of the first to pass."""
        span = replace(self.span, seconds=_FINAL_FACTOR * self.span.seconds)
        for best in _candidates(passing):
            index = self.runs.index(best)
            self.runs[index] = self._measure(engine, Load(batch=best.batch, concurrency=best.concurrency), span)
            if meets_budget(self.runs[index], self.budget_ms):
                return index
        return None

    def _measure(self, engine: EngineUnderTest, load: Load, span: RoundLength) -> BenchmarkRun:
        self.progress("Searching", len(self.runs), 0)
        return summarize(engine.workload(load), [engine.record(load, span)])


def _rate(run: BenchmarkRun) -> float:
    return run.samples_per_second


def _best(runs: Sequence[BenchmarkRun]) -> BenchmarkRun:
    """Return the run with the lowest median latency among those close to the highest throughput."""
    highest = max(map(_rate, runs))
    return min((each for each in runs if _GAIN * _rate(each) >= highest), key=lambda each: each.latency_ms.p50)


def _candidates(passing: list[BenchmarkRun]) -> list[BenchmarkRun]:
    """Return the best few runs. The last has the lowest latency, in case the others miss the budget when retried."""
    chosen: list[BenchmarkRun] = []
    while len(chosen) < min(_TRIALS, len(passing)):
        rest = [each for each in passing if not any(each is other for other in chosen)]
        is_last = len(chosen) == _TRIALS - 1
        chosen.append(min(rest, key=lambda each: each.latency_ms.p50) if is_last else _best(rest))
    return chosen


def _doubling(limit: int) -> list[int]:
    return [*(2**power for power in range((limit - 1).bit_length())), limit]
