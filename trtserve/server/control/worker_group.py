"""The processes that serve, and the sum of what they have done."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import replace
from typing import Any

from trtserve.server.control.model_host import Member
from trtserve.server.control.proxy import Agent, Gone
from trtserve.server.metrics.statistics import Reports, Samples

Members = Sequence[Agent[Member]]
_REPORT_SECONDS = 5


def ask_all(members: Members, method: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Side by side. Once all have answered, raise the first failure."""
    futures = [member.ask(method, *arguments) for member in members]
    wait(futures)
    return [future.result() for future in futures]


def tell_all(members: Members, method: Callable[..., Any], *arguments: Any) -> None:
    """As `ask_all`, but one that has ended is no failure: its successor is told how things stand."""
    for future in wait([member.ask(method, *arguments) for member in members]).done:
        if not isinstance(future.exception(), Gone):
            future.result()


class Crew:
    """Any thread may use it."""

    def __init__(self) -> None:
        self.members: Members = ()
        self._changed = threading.Condition()
        self._last_reports: dict[Agent[Member], Reports] = {}
        self._of_the_departed: Reports = {}

    def add(self, member: Agent[Member]) -> None:
        with self._changed:
            self.members = *self.members, member
            self._changed.notify_all()

    def remove(self, member: Agent[Member]) -> None:
        """What it last reported stays in the sums, so that no counter steps back."""
        with self._changed:
            self.members = tuple(each for each in self.members if each is not member)
            kept = departed(self._last_reports.pop(member, {}))
            self._of_the_departed = summed([self._of_the_departed, kept])

    def wait_for_one(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.members, seconds)

    def forget(self, name: str, but: Sequence[str]) -> None:
        """Drop what is remembered of a model's versions that are no longer served."""
        with self._changed:
            for reports in (self._of_the_departed, *self._last_reports.values()):
                for key in [key for key in reports if key[0] == name and key[1] not in but]:
                    del reports[key]

    def reports(self) -> Reports:
        futures = {member: member.ask(Member.report) for member in self.members}
        wait(futures.values(), _REPORT_SECONDS)
        with self._changed:
            for member, future in futures.items():
                if member in self.members and future.done() and future.exception() is None:
                    self._last_reports[member] = future.result()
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
