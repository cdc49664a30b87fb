"""Counters for ModelStatistics."""

import threading
import time
from collections import Counter

from trtserve.protocol.messages import Message, inference


class Statistics:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._successes = self._failures = 0
        self._success_ns = self._queue_ns = self._input_ns = self._infer_ns = self._output_ns = self._failure_ns = 0
        self._last_request = 0.0
        self._runs_by_rows: Counter[int] = Counter()
        self._run_ns_by_rows: Counter[int] = Counter()

    def record_run(self, rows: int, ns: int) -> None:
        with self._lock:
            self._runs_by_rows[rows] += 1
            self._run_ns_by_rows[rows] += ns

    def record_success(self, total_ns: int, queue_ns: int, input_ns: int, infer_ns: int, output_ns: int) -> None:
        now = time.time()
        with self._lock:
            self._successes += 1
            self._success_ns += total_ns
            self._queue_ns += queue_ns
            self._input_ns += input_ns
            self._infer_ns += infer_ns
            self._output_ns += output_ns
            self._last_request = now

    def record_failure(self, ns: int) -> None:
        with self._lock:
            self._failures += 1
            self._failure_ns += ns
            self._last_request = time.time()

    def to_message(self, name: str, version: str) -> Message:
        with self._lock:
            phases = {
                "success": self._success_ns,
                "queue": self._queue_ns,
                "compute_input": self._input_ns,
                "compute_infer": self._infer_ns,
                "compute_output": self._output_ns,
            }
            durations = {phase: {"count": self._successes, "ns": ns} for phase, ns in phases.items()}
            return inference.ModelStatistics(
                name=name,
                version=version,
                last_inference=int(self._last_request * 1000),
                inference_count=sum(rows * count for rows, count in self._runs_by_rows.items()),
                execution_count=self._runs_by_rows.total(),
                inference_stats=durations | {"fail": {"count": self._failures, "ns": self._failure_ns}},
                batch_stats=[
                    {"batch_size": rows, "compute_infer": {"count": count, "ns": self._run_ns_by_rows[rows]}}
                    for rows, count in sorted(self._runs_by_rows.items())
                ],
            )
