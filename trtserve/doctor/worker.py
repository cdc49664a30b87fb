"""Run steps in this process, and tell the parent how each ends."""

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
from trtserve.doctor.steps import LOG_LINES, TENSORRT_LOG, CheckError, Ending, NotApplicableError, Steps, describe

MARK = "trtserve-worker "  # Whatever starts with Python may have printed before us.
_FRAMES = 4


class _Tail(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[str] = deque(maxlen=LOG_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


def open_steps(maker: str, arguments: dict[str, Any]) -> Steps:
    """`maker` is "module:class"."""
    made: Steps = pkgutil.resolve_name(maker)(**arguments)
    return made


def attempt(name: str, step: Callable[[], Any]) -> Ending:
    logger, tail = logging.getLogger(TENSORRT_LOG), _Tail()
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(tail)
    try:
        return Ending(name, step())
    except NotApplicableError as reason:
        return Ending(name, skipped=str(reason))
    except Exception as error:
        frames = [] if isinstance(error, CheckError | TrtserveError) else traceback.extract_tb(error.__traceback__)
        places = [f"at {Path(each.filename).name}:{each.lineno} in {each.name}" for each in frames[-_FRAMES:]]
        return Ending(name, error=describe(error), log=(*tail.lines, *getattr(error, "printed", ()), *places))
    finally:
        logger.removeHandler(tail)
        logger.setLevel(level)


def main() -> None:
    """Standard input holds the order. Standard error takes all that is logged or printed, to explain a crash."""
    order = json.load(sys.stdin)
    with os.fdopen(os.dup(1), "w") as channel:
        os.dup2(2, 1)
        faulthandler.enable(all_threads=False)
        logging.getLogger("trtserve").addHandler(logging.StreamHandler())

        def send(message: Any) -> None:
            print(f"\n{MARK}{json.dumps(message)}", file=channel, flush=True)

        work = open_steps(order["maker"], order["arguments"])
        send(list(work.steps))
        for name, step in list(work.steps.items())[order["first"] :]:
            ending = attempt(name, step)
            spoilt = ending.error is not None and work.is_spoilt()
            send({"ending": asdict(ending), "spoilt": spoilt})
            if spoilt:
                os._exit(1)
