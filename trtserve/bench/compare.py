"""Measure each engine under each load. Rounds are interleaved, so that noise affects all engines equally."""

from collections.abc import Sequence
from dataclasses import replace

from trtserve.bench.drivers import EngineUnderTest
from trtserve.bench.results import BenchmarkRun, EngineComparison, Load, Recording, RoundLength, summarize
from trtserve.bench.statistics import paired_ratio
from trtserve.core.progress import Progress


def measure(
    engines: Sequence[EngineUnderTest], loads: Sequence[Load], span: RoundLength, rounds: int, progress: Progress
) -> list[BenchmarkRun]:
    """Return the runs, ordered by load and then by engine. The span's time is divided among the rounds."""
    workloads = [[engine.workload(load) for engine in engines] for load in loads]  # Reject a bad load before any runs.
    each_round, runs = replace(span, seconds=span.seconds / rounds), list[BenchmarkRun]()
    total, done = len(loads) * rounds * len(engines), 0
    for load, described in zip(loads, workloads, strict=True):
        recordings: dict[EngineUnderTest, list[Recording]] = {engine: [] for engine in engines}
        for number in range(rounds):
            for engine in engines[:: -1 if number % 2 else 1]:
                progress("Measuring", done, total)
                recordings[engine].append(engine.record(load, each_round))
                done += 1
        runs += map(summarize, described, recordings.values())
    return runs


def compare(runs: Sequence[BenchmarkRun], run: int, against: int) -> EngineComparison:
    """Compare two of `runs`, round by round."""
    pair = runs[run], runs[against]
    rates = ([block.queries_per_second * each.batch for block in each.blocks] for each in pair)
    medians = ([block.p50_ms for block in each.blocks] for each in pair)
    return EngineComparison(run, against, paired_ratio(*rates), paired_ratio(*medians))
