"""Counters for ModelStatistics. Only the event loop touches them, so they need no lock."""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from trtserve.protocol.messages import Message, inference


@dataclass(slots=True)
class _Runs:
    count: int = 0
    ns: int = 0


@dataclass(slots=True)
class Statistics:
    successes: int = 0
    success_ns: int = 0
    queue_ns: int = 0
    input_ns: int = 0
    infer_ns: int = 0
    output_ns: int = 0
    failures: int = 0
    failure_ns: int = 0
    last_request: float = 0.0
    runs_by_rows: dict[int, _Runs] = field(default_factory=lambda: defaultdict(_Runs))

    def record_run(self, rows: int, ns: int) -> None:
        runs = self.runs_by_rows[rows]
        runs.count += 1
        runs.ns += ns

    def record_success(self, total_ns: int, queue_ns: int, input_ns: int, infer_ns: int, output_ns: int) -> None:
        self.successes += 1
        self.success_ns += total_ns
        self.queue_ns += queue_ns
        self.input_ns += input_ns
        self.infer_ns += infer_ns
        self.output_ns += output_ns
        self.last_request = time.time()

    def record_failure(self, ns: int) -> None:
        self.failures += 1
        self.failure_ns += ns
        self.last_request = time.time()

    def to_message(self, name: str, version: str) -> Message:
        phases = {
            "success": self.success_ns,
            "queue": self.queue_ns,
            "compute_input": self.input_ns,
            "compute_infer": self.infer_ns,
            "compute_output": self.output_ns,
        }
        durations = {phase: {"count": self.successes, "ns": ns} for phase, ns in phases.items()}
        return inference.ModelStatistics(
            name=name,
            version=version,
            last_inference=int(self.last_request * 1000),
            inference_count=sum(rows * runs.count for rows, runs in self.runs_by_rows.items()),
            execution_count=sum(runs.count for runs in self.runs_by_rows.values()),
            inference_stats=durations | {"fail": {"count": self.failures, "ns": self.failure_ns}},
            batch_stats=[
                {"batch_size": rows, "compute_infer": {"count": runs.count, "ns": runs.ns}}
                for rows, runs in sorted(self.runs_by_rows.items())
            ],
        )
