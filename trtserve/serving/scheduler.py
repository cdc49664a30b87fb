"""Hand a model's requests to its contexts.

A context that becomes free takes what is waiting and may be merged. Nothing ever waits for company, so batches form
only under load. Runs that were measured to be quicker than a switch of threads stay on the event loop.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Hashable

from trtserve.runtime import Engine, ExecutionContext
from trtserve.serving.batch import Job, Outcome, Run, execute
from trtserve.serving.statistics import Statistics

QUICK_NS = 150_000
_MAX_QUICK_SHAPES = 1024
_MERGE_LOOKAHEAD = 256  # Bounds the time spent under the lock when a long queue holds many different shapes.


class Scheduler:
    """Call its methods from the event loop."""

    def __init__(self, engine: Engine, contexts: int, max_batch: int, statistics: Statistics) -> None:
        self._loop = asyncio.get_running_loop()
        self._max_batch = max_batch
        self._statistics = statistics
        self._waiting: deque[Job] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._loop_context = engine.create_context()
        # By merge key, the most rows seen to run quickly. A job has a key only if the row analysis passed, which
        # also rules out loops and shapes that depend on the data, so equal shapes take equal time.
        self._quick_rows: dict[Hashable, int] = {}
        self._quick_jobs: deque[Job] = deque()
        for index in range(contexts):
            name = f"context-{index}"
            threading.Thread(target=self._work, args=(engine.create_context(),), name=name, daemon=True).start()

    def submit(self, job: Job) -> None:
        """`job.future` gets the outcome. Cancel it to withdraw the job."""
        if job.rows <= self._quick_rows.get(job.key, 0):
            if not self._quick_jobs:
                # After the requests that this turn of the loop has already read, so that they can join.
                self._loop.call_soon(self._run_quick_jobs)
            self._quick_jobs.append(job)
            return
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _run_quick_jobs(self) -> None:
        while jobs := self._take(self._quick_jobs):
            self._deliver(execute(self._loop_context, jobs))

    def _work(self, context: ExecutionContext) -> None:
        while True:
            with self._changed:
                while not self._closed and not (jobs := self._take(self._waiting)):
                    self._changed.wait()
                if self._closed:
                    return
            runs = execute(context, jobs)
            try:
                self._loop.call_soon_threadsafe(self._deliver, runs)
            except RuntimeError:  # The server stopped without waiting for this run.
                return
            del jobs, runs  # An idle context should not hold a large request.

    def _take(self, queue: deque[Job]) -> list[Job]:
        """The oldest job that is still wanted, with those that can run with it."""
        while queue and queue[0].future.cancelled():
            queue.popleft()
        if not queue:
            return []
        jobs = [queue.popleft()]
        key, room = jobs[0].key, self._max_batch - jobs[0].rows
        passed: list[Job] = []
        while queue and key is not None and room > 0 and len(passed) < _MERGE_LOOKAHEAD:
            job = queue.popleft()
            if job.key != key or job.rows > room:
                passed.append(job)
            elif not job.future.cancelled():
                jobs.append(job)
                room -= job.rows
        queue.extendleft(reversed(passed))
        return jobs

    def _deliver(self, runs: list[Run]) -> None:
        for run in runs:
            if run.error is not None:
                if not run.jobs[0].future.done():
                    run.jobs[0].future.set_exception(run.error)
                continue
            rows = 0
            for job, value in zip(run.jobs, run.values, strict=True):
                rows += job.rows
                if not job.future.done():
                    job.future.set_result(Outcome(value, run.started_ns, run.compute_ns))
            if run.jobs[0].work is None:
                self._statistics.record_run(rows, run.compute_ns)
                self._learn(run.jobs[0].key, rows, run.compute_ns)

    def _learn(self, key: Hashable, rows: int, compute_ns: int) -> None:
        if compute_ns < QUICK_NS and key is not None and rows > self._quick_rows.get(key, 0):
            if len(self._quick_rows) >= _MAX_QUICK_SHAPES:
                self._quick_rows.clear()
            self._quick_rows[key] = rows
