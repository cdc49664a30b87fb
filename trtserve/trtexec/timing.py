"""Time an engine as trtexec does, and print its performance summary."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from trtserve.bench.drivers import MAX_STREAMS, LocalDriver
from trtserve.bench.local import LocalLoop, Query
from trtserve.bench.results import MAX_QUERIES, Recording, RoundLength
from trtserve.bench.statistics import percentile
from trtserve.core.tensors import Array, Arrays
from trtserve.runtime.loaded import LoadedContext
from trtserve.trtexec.flags import TrtexecFlags
from trtserve.trtexec.log import TrtexecLog

_AVERAGES_AT_EACH_END = 200
_ENQUEUE_SHARE, _STEADY_PERCENT = 0.8, 2.5
_NO_OVERLAP_NOTE = (
    "A stream here finishes a query before it starts the next, where trtexec overlaps the transfers with compute. "
    "Latencies are comparable. trtexec's Throughput may be higher, up to 1 / GPU Compute Time."
)


class QueryTimes:
    """The times of each query after the warm-up, in milliseconds, ordered by start time."""

    def __init__(self, recording: Recording, *, transfers: bool) -> None:
        order = np.flatnonzero(recording.kept)[np.argsort(recording.starts[recording.kept], kind="stable")]
        parts = {name: ms[order] for name, ms in recording.parts_ms.items() if transfers or name not in ("h2d", "d2h")}
        self.starts, self.ends = 1000 * recording.starts[order], 1000 * recording.ends[order]
        self.enqueue, self.h2d, self.d2h = (parts.get(name, np.zeros(len(order))) for name in ("enqueue", "h2d", "d2h"))
        self.compute = parts.get("compute", self.ends - self.starts)
        self.latency = self.h2d + self.compute + self.d2h
        self.warm_ups = recording.dropped + len(recording.starts) - len(order)
        self.is_on_gpu = bool(parts)

    def rows(self) -> Iterator[dict[str, float]]:
        """Yield the entries of --exportTimes. The GPU reports only durations, so each phase starts as the last ends."""
        uploaded, computed = self.starts + self.h2d, self.starts + self.h2d + self.compute
        columns = {
            "startEnqMs": self.starts,
            "endEnqMs": self.starts + self.enqueue,
            "startH2dMs": self.starts,
            "endH2dMs": uploaded,
            "startComputeMs": uploaded,
            "endComputeMs": computed,
            "startD2hMs": computed,
            "endD2hMs": computed + self.d2h,
            "h2dMs": self.h2d,
            "computeMs": self.compute,
            "d2hMs": self.d2h,
            "latencyMs": self.latency,
        }
        for index in range(len(self.starts)):
            yield {name: round(float(values[index]), 6) for name, values in columns.items()}


class TimingMethod:
    """The timing flags. They are parsed before the build, so that an invalid one fails at once."""

    def __init__(self, flags: TrtexecFlags) -> None:
        self._span = RoundLength(
            warm_up_seconds=flags.number("warmUp", 200, 0, 3_600_000) / 1000,
            seconds=flags.number("duration", 3, 0, 86_400),
            min_queries=max(1, round(flags.number("iterations", 10, 0, MAX_QUERIES))),
        )
        self._idle_seconds = flags.number("idleTime", 0, 0, 3_600_000) / 1000
        self.streams = flags.integer("infStreams", 1, MAX_STREAMS) or 1
        self._averaged, self._percentiles = flags.integer("avgRuns", 1, 2**31 - 1) or 10, flags.percentiles()
        self._transfers = "noDataTransfers" not in flags

    def measure(self, driver: LocalDriver, inputs: Arrays) -> QueryTimes:
        queries = [self._query(context, inputs) for context in driver.contexts(self.streams)]
        recording = LocalLoop([inputs], self._span, idle_seconds=self._idle_seconds).record(queries)
        return QueryTimes(recording, transfers=self._transfers)

    def _query(self, context: LoadedContext, inputs: Arrays) -> Query:
        context.run(inputs)
        if (gpu_timer := context.runner.gpu_timer) is None:
            return context.runner.run
        repeat = partial(gpu_timer.timed_repeat, transfers=self._transfers)
        return lambda _: repeat()

    def report(self, times: QueryTimes, log: TrtexecLog) -> None:
        count, wall_seconds = len(times.starts), (times.ends.max() - times.starts.min()) / 1000
        log.info(
            f"Warmup completed {times.warm_ups} queries over {1000 * self._span.warm_up_seconds:g} ms",
            f"Timing trace has {count} queries over {wall_seconds:g} s",
            "",
            "=== Trace details ===",
            f"Trace averages of {self._averaged} runs:",
            *self._averages(times),
            "",
            "=== Performance summary ===",
            f"Throughput: {count / wall_seconds:g} qps",
            f"Latency: {self._summary(times.latency)}",
            f"Enqueue Time: {self._summary(times.enqueue)}",
            f"H2D Latency: {self._summary(times.h2d)}",
            f"GPU Compute Time: {self._summary(times.compute)}",
            f"D2H Latency: {self._summary(times.d2h)}",
            f"Total Host Walltime: {wall_seconds:g} s",
            f"Total GPU Compute Time: {times.compute.sum() / 1000:g} s",
        )
        log.warn(*self._warnings(times))
        log.info(
            _NO_OVERLAP_NOTE if times.is_on_gpu else "On the CPU backend, GPU Compute Time is the time on the CPU."
        )

    def _averages(self, times: QueryTimes) -> Iterator[str]:
        size, count = self._averaged, len(times.starts) // self._averaged
        means = [
            each[: count * size].reshape(count, size).mean(axis=1)
            for each in (times.compute, times.latency, times.enqueue)
        ]
        left_out = range(_AVERAGES_AT_EACH_END, max(count - _AVERAGES_AT_EACH_END, _AVERAGES_AT_EACH_END))
        for index in (*range(min(count, left_out.start)), *range(left_out.stop, count)):
            if left_out and index == left_out.stop:
                yield f"... Omitting {len(left_out)} lines"
            compute, latency, enqueue = (each[index] for each in means)
            host = f"Host latency: {latency:g} ms (enqueue {enqueue:g} ms)"
            yield f"Average on {size} runs - GPU latency: {compute:g} ms - {host}"

    def _summary(self, ms: Array) -> str:
        ascending = np.sort(ms)
        figures = [("min", ascending[0]), ("max", ascending[-1]), ("mean", ms.mean()), ("median", np.median(ms))]
        figures += [(f"percentile({share:g}%)", percentile(ascending, share)) for share in self._percentiles]
        return ", ".join(f"{name} = {value:g} ms" for name, value in figures)

    def _warnings(self, times: QueryTimes) -> Iterator[str]:
        compute = np.median(times.compute)
        if np.median(times.enqueue) > _ENQUEUE_SHARE * compute:
            yield "* Throughput may be bound by Enqueue Time, and not by the GPU. --useCudaGraph may raise it."
        for words, ms in (("host-to-device", times.h2d), ("device-to-host", times.d2h)):
            if ms.any() and np.median(ms) >= compute:
                yield f"* Throughput may be bound by {words} transfers. --noDataTransfers leaves them out."
        if (percent := 100 * times.compute.std() / (times.compute.mean() or 1)) > _STEADY_PERCENT:
            yield f"* GPU compute time is unstable, with coefficient of variance = {percent:g}%."
        if self.streams > 1:
            yield "* The streams' queries overlap, which lengthens each. Compare Throughput, not Latency."
