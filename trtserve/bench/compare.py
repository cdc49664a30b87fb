"""Measure each subject under each load. Subjects take turns, so that the machine's moods fall on all alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trtserve.bench.recording import Recording, Span
from trtserve.bench.results import Load, Result, summarize
from trtserve.bench.statistics import Ratio, paired_ratio
from trtserve.bench.subjects import Subject
from trtserve.core.progress import Progress


@dataclass(frozen=True)
class Comparison:
    result: Result
    reference: Result  # Of the first subject, under the same load.
    samples_per_second: Ratio
    p50: Ratio


def measure(
    subjects: Sequence[Subject], loads: Sequence[Load], span: Span, rounds: int, progress: Progress
) -> list[list[Result]]:
    """By load, and then by subject. The rounds share the span's time."""
    settings = [[subject.setting(load) for subject in subjects] for load in loads]
    each_round, results = replace(span, seconds=span.seconds / rounds), []
    total, done = len(loads) * rounds * len(subjects), 0
    for load, described in zip(loads, settings, strict=True):
        recordings: dict[Subject, list[Recording]] = {subject: [] for subject in subjects}
        for number in range(rounds):
            for subject in subjects[:: -1 if number % 2 else 1]:
                progress("Measuring", done, total)
                recordings[subject].append(subject.record(load, each_round))
                done += 1
        results.append(list(map(summarize, described, recordings.values())))
    return results


def compare(reference: Result, result: Result) -> Comparison:
    ours, theirs = ([(rate * each.setting.batch, p50) for rate, p50 in each.blocks] for each in (result, reference))
    rates, medians = (paired_ratio([block[i] for block in ours], [block[i] for block in theirs]) for i in (0, 1))
    return Comparison(result, reference, rates, medians)
