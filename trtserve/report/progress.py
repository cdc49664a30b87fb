"""Show progress on standard error: as a bar in a terminal, and otherwise as a line every few seconds."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from trtserve.core.progress import Progress

_SECONDS_BETWEEN_LINES = 5.0


@contextmanager
def showing_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield _Lines()
        return
    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.MofNCompleteColumn()
    with bars.Progress(*columns, bars.TimeRemainingColumn(), console=Console(stderr=True), transient=True) as bar:

        def report(step: str, done: int, total: int) -> None:
            if not done:
                for task in bar.task_ids:
                    bar.remove_task(task)
                bar.add_task(step, total=total or None)
            bar.update(bar.task_ids[0], completed=done)

        yield report


class _Lines:
    def __init__(self) -> None:
        self._last = time.monotonic()

    def __call__(self, step: str, done: int, total: int) -> None:
        if time.monotonic() - self._last >= _SECONDS_BETWEEN_LINES:
            self._last = time.monotonic()
            count = f": {done} of {total}" if total else f": {done}" if done else " ..."
            print(step + count, file=sys.stderr, flush=True)
