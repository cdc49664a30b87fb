"""The processes that serve, and the sum of what they have done."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import replace
from typing import Any

from trtserve.server.control.model_host import ModelHost
from trtserve.server.control.proxy import ProcessEndedError, Proxy
from trtserve.server.metrics.statistics import Reports, Samples

ModelHosts = Sequence[Proxy[ModelHost]]
_REPORT_SECONDS = 5


def call_all(hosts: ModelHosts, method: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Side by side. Once all have answered, raise the first failure."""
    futures = [model_host.submit(method, *arguments) for model_host in hosts]
    wait(futures)
    return [future.result() for future in futures]


def broadcast(hosts: ModelHosts, method: Callable[..., Any], *arguments: Any) -> None:
    """As `call_all`, but one that has ended is no failure: its successor is told how things stand."""
    for future in wait([model_host.submit(method, *arguments) for model_host in hosts]).done:
        if not isinstance(future.exception(), ProcessEndedError):
            future.result()


class WorkerGroup:
    """Any thread may use it."""

    def __init__(self) -> None:
        self.hosts: ModelHosts = ()
        self._changed = threading.Condition()
        self._last_reports: dict[Proxy[ModelHost], Reports] = {}
        self._of_the_departed: Reports = {}

    def add(self, model_host: Proxy[ModelHost]) -> None:
        with self._changed:
            self.hosts = *self.hosts, model_host
            self._changed.notify_all()

    def remove(self, model_host: Proxy[ModelHost]) -> None:
        """What it last reported stays in the sums, so that no counter steps back."""
        with self._changed:
            self.hosts = tuple(each for each in self.hosts if each is not model_host)
            kept = departed(self._last_reports.pop(model_host, {}))
            self._of_the_departed = summed([self._of_the_departed, kept])

    def wait_for_one(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.hosts, seconds)

    def forget(self, name: str, but: Sequence[str]) -> None:
        """Drop what is remembered of a model's versions that are no longer served."""
        with self._changed:
            for reports in (self._of_the_departed, *self._last_reports.values()):
                for key in [key for key in reports if key[0] == name and key[1] not in but]:
                    del reports[key]

    def reports(self) -> Reports:
        futures = {model_host: model_host.submit(ModelHost.report) for model_host in self.hosts}
        wait(futures.values(), _REPORT_SECONDS)
        with self._changed:
            for model_host, future in futures.items():
                if model_host in self.hosts and future.done() and future.exception() is None:
                    self._last_reports[model_host] = future.result()
            return summed([*self._last_reports.values(), self._of_the_departed])


def departed(last: Reports) -> Reports:
    """What still counts of a process that has ended."""
    return {key: replace(each, waiting=0, waiting_bytes=0, samples=Samples()) for key, each in last.items()}


def summed(parts: Sequence[Reports]) -> Reports:
    total: Reports = {}
    for part in parts:
        for key, report in part.items():
            total[key] = total[key] + report if key in total else report
    return total
