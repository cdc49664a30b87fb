"""Against a fake clock, so that every figure is known exactly."""

import itertools
import re
from dataclasses import astuple

import numpy as np
import pytest

from tests.bench.fakes import Clock, Server, workload
from trtserve import ExecutionError, ServerError
from trtserve.bench import local, remote
from trtserve.bench.local import LocalLoop
from trtserve.bench.remote import RemoteLoop
from trtserve.bench.results import RoundLength, latency_parts
from trtserve.bench.statistics import histogram, paired_ratio, percentile, unpaired_ratio
from trtserve.bench.summary import summarize
from trtserve.core.timing import Phases

approx = pytest.approx


def timed_locally(milliseconds, seconds, warm_up=0.0, phases=None, idle_seconds=0, min_queries=3, **changes):
    clock, times = Clock(), iter(milliseconds)
    span = RoundLength(warm_up_seconds=warm_up, seconds=seconds, min_queries=min_queries)
    loop = LocalLoop([{}], span, idle_seconds=idle_seconds, clock=clock, sleep=clock.sleep)
    return summarize(workload(**changes), [loop.record([lambda _: clock.sleep(next(times) / 1000) or phases])])


def served(seconds, span=10, warm_up=1.0, concurrency=None, rate=None, poisson=False, cpu=0.1, **options):
    clock = Clock()
    server = Server(clock, seconds if callable(seconds) else lambda _: seconds, **options)
    loop = RemoteLoop(server, RoundLength(warm_up_seconds=warm_up, seconds=span), clock, lambda: cpu * clock.now)
    recording = loop.open(rate, poisson=poisson) if rate else loop.closed(concurrency)
    return summarize(workload(concurrency=concurrency, rate=rate, is_served=True), [recording]), server


def test_percentiles_rates_and_the_warm_up():
    shuffled = np.random.default_rng(0).permutation(np.arange(1, 201))
    result = timed_locally([5000, 5000, *shuffled], 20.0999, warm_up=10, batch=8)
    assert astuple(result.latency_ms) == approx((1, 100.5, 100.5, 180, 190, 199, 200))
    assert (result.queries, result.queries_per_second) == (200, approx(200 / 20.1))
    assert result.samples_per_second == approx(8 * 200 / 20.1)
    assert sum(count for *_, count in result.histogram) == 200


@pytest.mark.parametrize(
    ("count", "share", "index"), [(100, 99, 99), (100, 90, 89), (1000, 99, 990), (7, 0, 0), (1, 50, 0)]
)
def test_a_percentile_is_the_element_that_trtexec_picks(count, share, index):
    assert percentile(np.arange(count), share) == index


def test_a_slow_model_still_runs_the_minimum_number_of_queries():
    result = timed_locally(itertools.repeat(2000), 0.5, warm_up=0.2, min_queries=10)
    assert (result.queries, result.queries_per_second) == (10, approx(0.5))
    assert result.warnings == ["p99 is just the slowest query, of only 10: duration=400 would give 200 or so"]


def test_idle_time_lowers_the_rate_and_not_the_latency():
    result = timed_locally(itertools.repeat(2), 10, idle_seconds=0.008)
    assert (result.latency_ms.max, result.queries_per_second) == (approx(2), approx(100, 1e-3))


def test_a_round_is_bounded(monkeypatch):
    monkeypatch.setattr(local, "MAX_QUERIES", 50)
    assert timed_locally(itertools.repeat(1), 1000).queries == 50


def test_a_failure_stops_every_stream():
    def failing(_):
        raise ExecutionError("broken")

    with pytest.raises(ExecutionError, match="broken"):
        LocalLoop([{}], RoundLength(warm_up_seconds=1000, seconds=1000)).record([lambda _: None, failing])


@pytest.mark.parametrize(
    ("milliseconds", "words"),
    [
        (itertools.cycle([1, 9]), None),
        (np.linspace(4, 8, 2000), "the throughput fell by 3.% during the run. Check for other"),
        (np.linspace(8, 4, 2000), "the throughput rose by ..% during the run. Give a longer `warm_up`$"),
        (np.repeat([4, 4, 4, 8, 8, 8, 4, 4, 4, 4, 4], [250] * 3 + [125] * 3 + [250] * 5), "varies by"),
    ],
)
def test_unstable_results_get_a_warning(milliseconds, words):
    warnings = timed_locally(milliseconds, 10).warnings
    assert warnings == [] if words is None else re.search(words, warnings[0])


def test_the_gpu_breakdown_and_a_host_bottleneck():
    result = timed_locally(itertools.repeat(2), 1, phases=Phases(9, 0.25, 0.5, 0.125))
    assert latency_parts(result) == {"h2d": 0.25, "compute": 0.5, "d2h": 0.125}
    assert "the GPU idles for 56%" in result.warnings[0]


@pytest.mark.parametrize("concurrency", [1, 4, 64])
def test_a_closed_loop_obeys_littles_law_even_with_few_queries(concurrency):
    result, _ = served(0.05, span=1, warm_up=4, concurrency=concurrency, network=0.001)
    cycle = max(0.051, 0.05 * concurrency)
    assert (result.queries_per_second, result.latency_ms.p50) == (approx(concurrency / cycle), approx(1000 * cycle))
    assert latency_parts(result) == approx({"network": 1, "compute": 50, "queue": 1000 * cycle - 51})


def test_an_open_loop_sends_on_time_and_counts_the_queue_behind_a_stall():
    """For one second in ten, so a tenth of the requests wait for up to that second."""
    result, server = served(lambda number: 1.0 if number == 500 else 1e-6, rate=100)
    assert np.diff(server.sent) == approx(0.01)
    assert (result.queries, result.queries_per_second) == (approx(1000, abs=1), approx(100, 2e-3))
    assert (result.latency_ms.p50, result.latency_ms.p95, result.latency_ms.max) == approx((0, 500, 1000), abs=11)


def test_a_delayed_request_is_timed_from_its_scheduled_time():
    free, _ = served(lambda number: 1.0 if number == 500 else 1e-6, rate=100)
    held, _ = served(lambda number: 1.0 if number == 500 else 1e-6, rate=100, capacity=1)
    assert astuple(held.latency_ms) == approx(astuple(free.latency_ms), abs=0.01)
    assert latency_parts(held)["late"] == approx(latency_parts(free)["queue"], 0.01)


def test_poisson_arrivals():
    result, server = served(1e-6, span=100, rate=100, poisson=True)
    gaps = np.diff(server.sent)
    assert (gaps.mean(), gaps.std(), result.queries_per_second) == approx((0.01, 0.01, 100), 0.03)
    assert not any("keep up" in each for each in result.warnings)


def test_a_server_that_cannot_keep_up_is_given_up_on():
    result, server = served(0.1, span=10, warm_up=0, rate=100, capacity=500)
    assert result.queries_per_second == approx(10, 0.02)
    assert result.queries + sum(result.failures.values()) == approx(1000, abs=1)
    assert set(result.failures) == {remote.UNSENT, remote.UNANSWERED} and server.sent[-1] - server.sent[0] <= 20.01
    assert any("does not keep up" in each for each in result.warnings)


def test_a_server_that_takes_longer_than_the_warm_up_still_keeps_up():
    result, _ = served(1e-6, span=3, warm_up=0.2, rate=100, network=1.0)
    assert (result.queries_per_second, result.warnings) == (approx(100, 0.01), [])


def test_refusals_are_counted_apart():
    result, _ = served(lambda number: 0.001 if number % 4 else None, warm_up=0, rate=100)
    assert (result.queries, result.failures, result.latency_ms.min) == (
        750,
        {"RESOURCE_EXHAUSTED: full": 250},
        approx(1),
    )
    assert "250 of 1,000 queries failed" in result.warnings[0]
    with pytest.raises(ExecutionError, match=r"answered no query.*full"):
        served(None, concurrency=2, network=0.01)
    with pytest.raises(ServerError, match="no response came"):
        served(1000, concurrency=1)


def test_a_busy_generator_is_named():
    assert served(0.001, concurrency=2, cpu=0.5, reports_times=False)[0].warnings == []
    assert "generator is the bottleneck: it kept its core 90%" in served(0.001, concurrency=2, cpu=0.9)[0].warnings[0]


def test_a_histogram_keeps_outliers_apart():
    *bins, last = histogram(np.array([*np.linspace(1, 2, 999), 1000]))
    assert bins[-1][1] < 2 and (last[1], last[2]) == (1000, 9)
    assert histogram(np.ones(5)) == [(1, 1, 5)]


@pytest.mark.parametrize("is_paired", [True, False])
def test_confidence_intervals_hold_the_truth_95_times_in_100(is_paired):
    rng, hits = np.random.default_rng(0), []
    for _ in range(2000):
        noise = rng.lognormal(0, 0.5 * is_paired, 8)
        ours, theirs = 1.2 * noise * rng.lognormal(0, 0.1, 8), noise * rng.lognormal(0, 0.05, 8)
        value = np.exp(np.log(ours / theirs).mean())
        ratio = paired_ratio(ours, theirs) if is_paired else unpaired_ratio(value, ours, theirs)
        hits.append(ratio.low <= 1.2 <= ratio.high)
    assert 0.935 < np.mean(hits) < 0.97
    assert paired_ratio([2], [1]).low is None


def test_short_poisson_rounds_differ_and_give_the_rate_together():
    def one_round(seed):
        clock = Clock()
        loop = RemoteLoop(Server(clock, lambda _: 1e-6), RoundLength(warm_up_seconds=0.2, seconds=0.3), clock, clock)
        return loop.open(5, poisson=True, seed=seed)

    rounds = list(map(one_round, range(400)))
    assert min(each.kept.sum() for each in rounds) == 1
    assert summarize(workload(rate=5, concurrency=None), rounds).queries_per_second == approx(5, 0.1)
