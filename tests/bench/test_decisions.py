"""Comparisons, baselines and the search, on fake engines of known speed."""

import json
from contextlib import nullcontext
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest

from tests.bench.fakes import workload
from trtserve import InputError
from trtserve.bench import tuning
from trtserve.bench.baseline import Baseline
from trtserve.bench.drivers import compare, measure
from trtserve.bench.results import Load, Recording, RoundLength
from trtserve.bench.tuning import Tuner

SPAN = RoundLength(warm_up_seconds=0, seconds=20)


class FakeEngine:
    """`milliseconds(load)` is how long each of its queries takes."""

    info = SimpleNamespace(backend="cpu", batching=SimpleNamespace(mergeable=True))
    inputs = SimpleNamespace(batches=lambda: iter([1, 2, 4, 8, 16, 32]), default_batch=1)

    def __init__(self, milliseconds, **changes):
        self._milliseconds, self._changes = milliseconds, changes

    def workload(self, load):
        return workload(batch=load.batch or 1, concurrency=load.concurrency, **self._changes)

    def record(self, load, span):
        seconds = self._milliseconds(load) / 1000
        starts = np.repeat(np.arange(0, span.seconds, seconds), load.concurrency)
        return Recording(starts=starts, ends=starts + seconds, window=(0, starts[-1] + seconds))


def measured(*engines, rounds=10):
    return measure(engines, [Load(concurrency=1)], SPAN, rounds, lambda *_: None)


def test_interleaving_cancels_a_gradual_slowdown():
    turns = []

    def engine(name, milliseconds):
        return FakeEngine(lambda _: turns.append(name) or milliseconds * 1.05 ** len(turns))

    runs = measured(engine("a", 2), engine("b", 2), engine("c", 3))
    assert "".join(turns).startswith("abccbaabc")
    same, other = compare(runs, 1, 0), compare(runs, 2, 0)
    assert same.p50.value == pytest.approx(1) and not same.p50.is_significant
    assert (other.p50.value, other.samples_per_second.value) == pytest.approx((1.5, 1 / 1.5))
    assert other.p50.is_significant


@pytest.fixture
def baseline(tmp_path):
    report = {"machine": "here", "runs": list(map(asdict, measured(FakeEngine(lambda _: 10))))}
    (tmp_path / "base.json").write_text(json.dumps(report), encoding="utf-16")
    return Baseline(tmp_path / "base.json", 0.1)


@pytest.mark.parametrize(("milliseconds", "regressions"), [(5, 0), (10.9, 0), (11.05, 1), (12, 2)])
def test_a_regression_is_a_change_past_the_tolerance(baseline, milliseconds, regressions):
    check = baseline.check(0, *measured(FakeEngine(lambda _: milliseconds)))
    assert (len(check.regressions), check.p50.value) == (regressions, pytest.approx(milliseconds / 10))


def test_a_change_that_noise_could_explain_is_only_a_warning(baseline):
    times = iter([12] * 8 + [4, 40])
    check = baseline.check(0, *measured(FakeEngine(lambda _: next(times), backend="tensorrt")))
    assert not check.regressions
    assert "may be noise" in check.warnings[0] and "ran on the cpu backend" in check.warnings[-1]


def test_a_baseline_from_another_gpu_gets_a_warning(tmp_path):
    before, after = (measured(FakeEngine(lambda _: 10, gpu=each))[0] for each in ("T4", "L4"))
    (tmp_path / "base.json").write_text(json.dumps({"machine": "here", "runs": [asdict(before)]}))
    assert Baseline(tmp_path / "base.json", 0.1).check(0, after).warnings == ["the baseline ran on T4, not L4"]


def test_a_baseline_of_something_else_is_refused(baseline, tmp_path):
    with pytest.raises(InputError, match="no run of the shapes x:2x4 at concurrency=1"):
        baseline.matching_run(workload(shapes={"x": (2, 4)}))
    for changes, words in (({"is_served": True}, "on a server"), ({"poisson": True}, "poisson=True")):
        with pytest.raises(InputError, match=f"no run of .* {words}"):
            baseline.matching_run(workload(**changes))
    for content in ("", "[]", '{"machine": "a", "runs": [{}]}', "[" * 10_000):
        (tmp_path / "bad.json").write_text(content)
        with pytest.raises(InputError, match="is not a benchmark report"):
            Baseline(tmp_path / "bad.json", 0.1)


def engine_ms(rows, streams):
    """A device that gains from batches, and that runs two at once as quickly as one."""
    return (4 + rows) * max(1, streams / 2)


@pytest.mark.parametrize(
    ("budget", "expected"), [(100, (2, 64, 37)), (15, (2, 16, 13)), (12.5, (2, 8, 9)), (5.5, None)]
)
def test_the_search_finds_the_best_throughput_within_the_budget(monkeypatch, budget, expected):
    def serve(contexts, max_batch):
        def milliseconds(load):
            rows = min(max_batch, -(-load.concurrency // contexts))
            return 1 + engine_ms(rows, contexts) * max(1, load.concurrency / rows / contexts)

        return nullcontext(FakeEngine(milliseconds, is_served=True, engine=f"{contexts} {max_batch}"))

    monkeypatch.setattr(tuning, "usable_cores", lambda: 8)
    tuner = Tuner(budget, RoundLength(warm_up_seconds=0, seconds=1), lambda *_: None)
    choice = tuner.tune_engine(FakeEngine(lambda load: engine_ms(load.batch, load.concurrency)), serve, None, None)
    run = choice and tuner.runs[choice.run]
    assert (choice and (choice.contexts, run.concurrency, round(run.latency_ms.p99))) == expected
    assert len(tuner.runs) < 50


def test_a_model_that_cannot_merge_requests_is_served_the_batch_that_was_found():
    engine, server = (FakeEngine(lambda load: 10 * load.concurrency, is_served=each) for each in (False, True))
    engine.info = SimpleNamespace(backend="cpu", batching=SimpleNamespace(mergeable=False))
    choice = (tuner := Tuner(50, SPAN, lambda *_: None)).tune_engine(engine, lambda *_: nullcontext(server), [8], [1])
    assert (tuner.runs[choice.run].batch, choice.max_batch) == (8, None)


def test_the_last_load_to_be_measured_again_is_the_one_with_the_lowest_latency():
    seen = []

    def milliseconds(load):
        seen.append(streams := load.concurrency)
        return 30 if streams > 1 and seen.count(streams) > 1 else 10 + streams / 2

    choice = (tuner := Tuner(20, SPAN, lambda *_: None)).tune_load(FakeEngine(milliseconds), None, [1, 2, 4, 8, 16])
    assert (tuner.runs[choice.run].concurrency, seen[5:]) == (1, [16, 8, 1])


def test_a_lucky_measurement_does_not_win():
    seen = []

    def milliseconds(load):
        seen.append(load.concurrency)
        return 30 if load.concurrency > 8 or (seen.count(8) > 1 and load.concurrency == 8) else 10

    choice = (tuner := Tuner(20, SPAN, lambda *_: None)).tune_load(FakeEngine(milliseconds), None, None)
    assert (tuner.runs[choice.run].concurrency, seen) == (4, [1, 2, 4, 8, 16, 8, 4])
