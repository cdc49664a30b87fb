"""The child process of `isolation`: it runs steps and sends each result to the parent."""

import faulthandler
import json
import logging
import os
import pkgutil
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtserve.core.errors import TrtserveError
from trtserve.core.option_names import as_flag, set_spelling
from trtserve.core.subprocesses import Channel
from trtserve.doctor.steps import LOG_LINES, CheckError, NotApplicableError, StepResult, StepSuite

_FRAMES = 4


class _RecentLogLines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[str] = deque(maxlen=LOG_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


def create_suite(factory: str, arguments: dict[str, Any]) -> StepSuite:
    """Create the `StepSuite` that `factory` names as "module:class"."""
    made: StepSuite = pkgutil.resolve_name(factory)(**arguments)
    return made


def run_step(name: str, step: Callable[[], Any]) -> StepResult:
    logger, tail = logging.getLogger("trtserve.tensorrt"), _RecentLogLines()
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(tail)
    try:
        return StepResult(name, step())
    except NotApplicableError as reason:
        return StepResult(name, skipped=str(reason))
    except Exception as error:
        is_expected = isinstance(error, CheckError | TrtserveError)
        message = str(error) if is_expected else f"{type(error).__name__}: {error}"
        frames = [] if is_expected else traceback.extract_tb(error.__traceback__)
        places = [f"at {Path(each.filename).name}:{each.lineno} in {each.name}" for each in frames[-_FRAMES:]]
        return StepResult(name, error=message, log=(*tail.lines, *getattr(error, "printed", ()), *places))
    finally:
        logger.removeHandler(tail)
        logger.setLevel(level)


def run_suite(channel: Channel, factory: str, arguments: dict[str, Any], first: int) -> None:
    """Send the names of all steps, and then the result of each step from number `first` on."""
    set_spelling(as_flag)  # The messages go into the report of a command.
    faulthandler.enable(all_threads=False)
    logging.getLogger("trtserve").addHandler(logging.StreamHandler())
    suite = create_suite(factory, arguments)
    channel.send(list(suite.steps))
    for name, step in list(suite.steps.items())[first:]:
        result = run_step(name, step)
        needs_restart = result.error is not None and suite.needs_restart()
        plain_value = json.loads(json.dumps(result.value))  # Unpickling a NumPy scalar would load NumPy in the parent.
        channel.send((replace(result, value=plain_value), needs_restart))
        if needs_restart:
            os._exit(1)
