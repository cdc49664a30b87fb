"""Hand a model's requests to its contexts.

A context that becomes free takes what is waiting and may be merged. Unless a configuration asks for it, nothing waits
for company, so batches form only under load. A run that was measured to be quicker than a switch of threads stays on
the dispatch thread, for as long as it stays quick.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Hashable, Sequence
from time import perf_counter_ns

from trtserve.core.errors import ExecutionError, ServerError
from trtserve.protocol.status import cancellation
from trtserve.runtime.loaded import LoadedContext
from trtserve.server.metrics.statistics import Statistics
from trtserve.server.models.settings import Scheduling
from trtserve.server.scheduling.batch import InferenceRequest, execute
from trtserve.server.scheduling.layer_sampler import LayerSampler
from trtserve.server.scheduling.request_queue import RequestQueue, companions

QUICK_NS = 150_000
_SLOW_FACTOR, _SLOW_RUNS = 10, 3
_MAX_QUICK_KINDS = 1024
_QUICK_MERGE_BYTES = 32 << 10  # Copying more than this into a batch costs more than a quick run saves.
_REST_FACTOR = 10  # A sweep reads the whole queue, so the next waits this many times as long as it took.
_LONGEST_WAIT_NS = 3600 * 10**9  # A lock cannot wait as long as a configuration can say.


class ModelClosedError(Exception):
    """The model was replaced or unloaded after a request had found it. Look it up again."""


class DynamicBatcher:
    def __init__(
        self,
        contexts: Sequence[LoadedContext],
        scheduling: Scheduling,
        statistics: Statistics,
        sampler: LayerSampler,
    ) -> None:
        self._engine, self._max_rows = contexts[0].engine, scheduling.max_rows
        # A processor gains little from a larger batch, so its contexts share what is waiting and finish together.
        asks_for_batches = scheduling.delay_ns or scheduling.preferred_rows
        self._sharers = len(contexts) if self._engine.info.backend == "cpu" and not asks_for_batches else 1
        self._statistics, self._sampler = statistics, sampler
        self.backlog = RequestQueue(scheduling)
        self._lock = threading.Lock()
        self._changed, self._timeouts_changed = threading.Condition(self._lock), threading.Condition(self._lock)
        self._closed, self._may_wait = False, True
        self._next_sweep = 0
        self._quick_ns = 0 if scheduling.delay_ns else QUICK_NS
        self._quick_context: LoadedContext | None = None  # Made when needed: a GPU context costs memory.
        self._quick_rows: dict[Hashable, int] = {}  # By kind of job, the most rows seen to run quickly.
        self._slow_runs = 0
        self._quick_jobs: deque[InferenceRequest] = deque()
        self._threads = [
            threading.Thread(target=self._work, args=(context,), name="trtserve-context", daemon=True)
            for context in contexts
        ]
        policies = scheduling.default_policy, *scheduling.policies.values()
        if any(policy.timeout_ns or policy.request_may_shorten for policy in policies):
            self._threads.append(threading.Thread(target=self._keep_time, name="trtserve-timeouts", daemon=True))
        for thread in self._threads:
            thread.start()

    def submit(self, job: InferenceRequest) -> None:
        """Raise `ModelClosedError`, or see to it that the job is completed."""
        if job.rows > self._quick_rows.get(job.kind, 0) or not job.call.may_run_models:
            job.call.watch()
            self.enqueue(job)
        elif job.size > _QUICK_MERGE_BYTES:
            self._run_here([job])
        else:
            if not self._quick_jobs:
                job.call.defer(self._run_quick_jobs)
            self._quick_jobs.append(job)

    def drain(self) -> None:
        """From now on, no job waits for company."""
        with self._lock:
            self._may_wait = False
            self._changed.notify_all()

    def close(self) -> None:
        """Take no more jobs. Those that wait are still run."""
        with self._lock:
            self._closed, self._may_wait = True, False
            self._changed.notify_all()
            self._timeouts_changed.notify()

    def join(self, deadline: float) -> bool:
        """After `close`: whether every run ended by this `time.monotonic`. One may outlive its cancelled call."""
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def enqueue(self, job: InferenceRequest) -> None:
        """As `submit`, from any thread, for a job whose call is already watched."""
        backlog, ended = self.backlog, []
        with self._lock:
            if self._closed:
                raise ModelClosedError
            if (refusal := backlog.refusal(job)) is not None and job.queued >= self._next_sweep:
                ended, refusal = self._sweep(), backlog.refusal(job)
            if refusal is None:
                if job.timeout_ns and job.queued + job.timeout_ns < backlog.next_timeout:
                    self._timeouts_changed.notify()
                backlog.add(job)
                self._changed.notify()
        _drop(ended)
        if refusal is not None:
            job.done(refusal, 0, 0)

    def _sweep(self) -> list[InferenceRequest]:
        started = perf_counter_ns()
        ended = self.backlog.sweep(started)
        self._next_sweep = started + _REST_FACTOR * (perf_counter_ns() - started)
        return ended

    def _keep_time(self) -> None:
        """So that a request that times out hears of it then, and not when a context is next free."""
        while self._end_overdue_jobs():
            pass

    def _end_overdue_jobs(self) -> bool:
        with self._lock:
            while (left := max(self.backlog.next_timeout, self._next_sweep) - perf_counter_ns()) > 0:
                if self._closed:
                    return False
                self._timeouts_changed.wait(min(left, _LONGEST_WAIT_NS) / 1e9)
            ended = self._sweep()
        _drop(ended)
        return True

    def _work(self, context: LoadedContext) -> None:
        while self._run_next_batch(context):
            pass

    def _run_next_batch(self, context: LoadedContext) -> bool:
        backlog = self.backlog
        with self._lock:
            while True:
                if not backlog.count:
                    if self._closed:
                        return False
                    self._changed.wait()
                    continue
                now = perf_counter_ns()
                if now >= backlog.next_timeout:
                    jobs, ended = [], self._sweep()
                    break
                taken = backlog.take(math.ceil(backlog.count / self._sharers), now, may_wait=self._may_wait)
                if not isinstance(taken, int):
                    jobs, ended = taken, []
                    break
                self._changed.wait(min(taken, _LONGEST_WAIT_NS) / 1e9)
            if backlog.count:  # The others may be asleep, having found the batch not yet worth taking.
                self._changed.notify()
        _drop(ended)
        if wanted := _still_wanted(jobs):
            execute(context, wanted, self._record_run)
        return True

    def _run_quick_jobs(self) -> None:
        waiting = self._quick_jobs
        while waiting:
            jobs = companions(waiting, self._max_rows, len(waiting))[0] if len(waiting) > 1 else [waiting[0]]
            for job in jobs:
                waiting.remove(job)
            if wanted := _still_wanted(jobs):
                self._run_here(wanted)

    def _run_here(self, jobs: list[InferenceRequest]) -> None:
        assert self._quick_context is not None
        execute(self._quick_context, jobs, self._record_run_here)

    def _record_run_here(self, jobs: Sequence[InferenceRequest], rows: int, compute_ns: int) -> None:
        """One long run may be a pause of the whole process. Several in a row mean that the model has become slow."""
        self._statistics.record_run(rows, compute_ns)
        if self._sampler.share:
            self._sampler.offer(jobs, compute_ns)
        self._slow_runs = self._slow_runs + 1 if compute_ns > _SLOW_FACTOR * self._quick_ns else 0
        if self._slow_runs >= _SLOW_RUNS:
            self._slow_runs = 0
            self._quick_rows.clear()

    def _record_run(self, jobs: Sequence[InferenceRequest], rows: int, compute_ns: int) -> None:
        self._statistics.record_run(rows, compute_ns)
        if self._sampler.share:
            self._sampler.offer(jobs, compute_ns)
        kind = jobs[0].kind
        if compute_ns < self._quick_ns and kind is not None and rows > self._quick_rows.get(kind, 0):
            if self._quick_context is None:
                try:
                    self._quick_context = self._engine.create_context()
                except ExecutionError:  # Such as no room for it. The other contexts go on.
                    self._quick_ns = 0
                    return
            if len(self._quick_rows) >= _MAX_QUICK_KINDS:
                self._quick_rows.clear()
            self._quick_rows[kind] = rows


def _still_wanted(jobs: list[InferenceRequest]) -> list[InferenceRequest]:
    wanted = []
    for job in jobs:
        if job.call.cancelled:
            _drop([job])
        else:
            wanted.append(job)
    return wanted


def _drop(jobs: list[InferenceRequest]) -> None:
    for job in jobs:
        if job.call.cancelled:
            error = cancellation()
        else:  # With Triton's status.
            error = ServerError("UNAVAILABLE", "the request's timeout expired while it waited: try again later")
        job.done(error, 0, 0)
