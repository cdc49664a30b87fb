"""The child process of `isolation`: it runs steps and sends each result to the parent."""

import faulthandler
import json
import logging
import os
import pkgutil
import sys
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trtserve.core.errors import TrtserveError
from trtserve.core.option_names import as_flag, set_spelling
from trtserve.doctor.steps import LOG_LINES, CheckError, NotApplicableError, StepResult, StepSuite

MARK = "trtserve-worker "  # Prefixes each message, since startup hooks may also print to standard output.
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


def main() -> None:
    """Read the request from standard input. Send all other output to standard error, where it explains a crash."""
    request = json.load(sys.stdin)
    set_spelling(as_flag)  # The messages go into the report of a command.
    with os.fdopen(os.dup(1), "w") as channel:
        os.dup2(2, 1)
        faulthandler.enable(all_threads=False)
        logging.getLogger("trtserve").addHandler(logging.StreamHandler())

        def send(message: Any) -> None:
            print(f"\n{MARK}{json.dumps(message)}", file=channel, flush=True)

        suite = create_suite(request["factory"], request["arguments"])
        send(list(suite.steps))
        for name, step in list(suite.steps.items())[request["first"] :]:
            result = run_step(name, step)
            restart = result.error is not None and suite.needs_restart()
            send({"result": asdict(result), "restart": restart})
            if restart:
                os._exit(1)
