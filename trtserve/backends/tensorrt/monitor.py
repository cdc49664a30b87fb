"""Run TensorRT's builder with progress reports and support for Ctrl-C.

Python handles signals only in the main thread, and TensorRT swallows a callback's exception. So the builder runs in its
own thread, while the caller's thread waits.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from typing import Any

from trtserve.backends.tensorrt.log import subclass
from trtserve.backends.tensorrt.release import TensorRtRelease
from trtserve.core.progress import BUILDER_THREAD, BuildLog

_STEP = "Building"
_POLL_SECONDS = 0.1
_CANCEL_SECONDS = 2.0


class BuildMonitor:
    def __init__(self, release: TensorRtRelease, config: Any) -> None:
        self._phases: dict[str, tuple[int, int]] = {}  # Steps done and in total, from the outermost phase inward.
        self._cancelled = False
        self._can_cancel = release.reports_progress

        def phase_start(_: Any, name: str, parent: str | None, steps: int) -> None:
            self._phases[name] = 0, steps

        def step_complete(_: Any, name: str, step: int) -> bool:
            if name in self._phases:
                self._phases[name] = step + 1, self._phases[name][1]
            return not self._cancelled

        def phase_finish(_: Any, name: str) -> None:
            self._phases.pop(name, None)

        if release.reports_progress:
            config.progress_monitor = subclass(
                release.trt.IProgressMonitor,
                phase_start=phase_start,
                step_complete=step_complete,
                phase_finish=phase_finish,
            )

    def run(self, build: Callable[[], Any], context: AbstractContextManager[None], build_log: BuildLog) -> Any:
        """Return the result of `build`. TensorRT 8.6 cannot cancel, so an interrupted build keeps running."""
        outcome: Future[Any] = Future()

        def work() -> None:
            try:
                with context:
                    result = build()
                outcome.set_result(result)
            except BaseException as error:
                outcome.set_exception(error)

        thread, shown = threading.Thread(target=work, name=BUILDER_THREAD), (_STEP, 0, 0)
        build_log.report(*shown)
        try:
            thread.start()
            while not wait([outcome], _POLL_SECONDS).done:
                now = self._state()
                if now[0] != shown[0] and now[1]:
                    build_log.report(now[0], 0, now[2])  # A step always starts at 0.
                build_log.report(*(shown := now))
        except BaseException:
            self._cancelled = True
            if self._can_cancel and thread.is_alive():
                thread.join(_CANCEL_SECONDS)
            raise
        thread.join()
        return outcome.result()

    def _state(self) -> tuple[str, int, int]:
        """Return the progress of the open phase that has the most steps, which best predicts the remaining time."""
        phases = self._phases.copy()
        if not phases:
            return _STEP, 0, 0
        name = max(phases, key=lambda each: phases[each][1])
        return f"{_STEP}: {name}", *phases[name]
