"""Find the settings that give the most throughput within a latency budget.

The engine alone shows which batches and how many contexts are worth a try. A server's batches do not always fill, and
its requests also wait, so the best few are then tried on a real one.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from trtserve.bench.recording import Span
from trtserve.bench.results import Load, Result, summarize
from trtserve.bench.subjects import Subject
from trtserve.core.machine import usable_cores
from trtserve.core.progress import Progress

_GAIN = 1.03  # Less than this is not worth more latency or memory.
_TRIALS, _MOST_GPU_CONTEXTS, _MOST_CPU_CONTEXTS, _MOST_IN_FLIGHT = 3, 4, 32, 1024
_FINAL_FACTOR, _FINAL_TRIES = 3, 3
Serve = Callable[[int, int | None], AbstractContextManager[Subject]]  # From contexts, and the rows to merge.


@dataclass(frozen=True)
class Choice:
    result: Result  # On a server. Its concurrency is the load that it was found to bear.
    contexts: int | None = None  # None for a server that is not ours to set.
    max_batch: int | None = None


@dataclass
class Tuner:
    budget_ms: float
    span: Span
    progress: Progress
    results: list[Result] = field(default_factory=list)

    def tune_engine(
        self, subject: Subject, serve: Serve, batches: Sequence[int] | None, contexts: Sequence[int] | None
    ) -> Choice | None:
        most = min(max(usable_cores(), 2), _MOST_CPU_CONTEXTS) if subject.info.backend == "cpu" else _MOST_GPU_CONTEXTS
        fitting: list[Result] = []
        for streams in contexts or _doubling(most):
            loads = [Load(batch=batch, concurrency=streams) for batch in batches or subject.inputs.batches()]
            found = self._climb(subject, loads)
            is_gain = found and (not fitting or _rate(_best(found)) > _GAIN * _rate(_best(fitting)))
            fitting += found
            if not is_gain and not contexts:
                break
        choices = []
        for candidate in _promising(fitting):
            streams, rows = candidate.setting.concurrency or 1, candidate.setting.batch
            merged = rows if subject.info.batching.mergeable else None
            with serve(streams, merged) as served:
                smallest = next(served.inputs.batches()) if merged else rows  # Unmerged, the clients send the batch.
                loads = [Load(batch=smallest, concurrency=each) for each in _doubling(2 * streams * rows // smallest)]
                if best := self._confirmed(served, self._climb(served, loads, is_patient=True)):
                    choices.append(Choice(best, streams, merged))
        best = _best([each.result for each in choices]) if choices else None
        return next((each for each in choices if each.result is best), None)

    def tune_load(
        self, subject: Subject, batches: Sequence[int] | None, concurrencies: Sequence[int] | None
    ) -> Choice | None:
        """For a server as it is."""
        fitting: list[Result] = []
        for batch in batches or [subject.inputs.usual_batch]:
            loads = [Load(batch=batch, concurrency=each) for each in concurrencies or _doubling(_MOST_IN_FLIGHT)]
            fitting += self._climb(subject, loads)
        best = self._confirmed(subject, fitting)
        return None if best is None else Choice(best)

    def fits(self, result: Result) -> bool:
        return result.latency_ms.p99 <= self.budget_ms and not result.failures

    def _climb(self, subject: Subject, loads: Iterable[Load], *, is_patient: bool = False) -> list[Result]:
        """Those that fit, up to where even the median does not, or two steps in a row have gained nothing."""
        fitting, highest, idle_steps = [], 0.0, 0
        for load in loads:
            result = self._measure(subject, load, self.span)
            fitting += [result] if self.fits(result) else []
            idle_steps = 0 if _rate(result) > _GAIN * highest else idle_steps + 1
            highest = max(highest, _rate(result))
            if result.latency_ms.p50 > self.budget_ms or result.failures or idle_steps > 1 + is_patient:
                break
        return fitting

    def _confirmed(self, subject: Subject, fitting: list[Result]) -> Result | None:
        """The best of many short measurements is flattered by luck, so it must hold in a longer one."""
        span = Span(warm_up_seconds=self.span.warm_up_seconds, seconds=_FINAL_FACTOR * self.span.seconds)
        for _ in range(min(_FINAL_TRIES, len(fitting))):
            best = _best(fitting).setting
            result = self._measure(subject, Load(batch=best.batch, concurrency=best.concurrency), span)
            self.results = [result if each.setting == best else each for each in self.results[:-1]]
            if self.fits(result):
                return result
            fitting = [each for each in fitting if each.setting != best]
        return None

    def _measure(self, subject: Subject, load: Load, span: Span) -> Result:
        self.progress("Searching", len(self.results), 0)
        self.results.append(summarize(subject.setting(load), [subject.record(load, span)]))
        return self.results[-1]


def _rate(result: Result) -> float:
    return result.samples_per_second


def _best(results: Sequence[Result]) -> Result:
    """Of those that are about as fast as the fastest, the quickest to answer."""
    highest = max(map(_rate, results))
    return min((each for each in results if _GAIN * _rate(each) >= highest), key=lambda each: each.latency_ms.p50)


def _promising(fitting: list[Result]) -> list[Result]:
    """The best few, and always the quickest to answer, in case the server's own time spoils all of those."""
    chosen: list[Result] = []
    while len(chosen) < min(_TRIALS, len(fitting)):
        rest = [each for each in fitting if not any(each is other for other in chosen)]
        is_last = len(chosen) == _TRIALS - 1
        chosen.append(min(rest, key=lambda each: each.latency_ms.p50) if is_last else _best(rest))
    return chosen


def _doubling(most: int) -> list[int]:
    return [*(2**power for power in range((most - 1).bit_length())), most]
