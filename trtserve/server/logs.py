"""The server's log. Each record is one line, whatever the names in it hold."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone

from trtserve.core.text import printable
from trtserve.server.options import ServerOptions

_FIELDS = ("model", "version", "reason")  # Callers set these through logging's `extra`.


class _Text(logging.Formatter):
    def __init__(self, worker: int | None) -> None:
        origin = "" if worker is None else f"worker {worker}: "
        super().__init__(f"%(asctime)s %(levelname)s {origin}%(message)s", "%Y-%m-%d %H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        line, trace = printable(self._line(record)), self.formatException(record.exc_info) if record.exc_info else ""
        return line + "".join(f"\n    {printable(each)}" for each in trace.split("\n") if each)

    def _line(self, record: logging.LogRecord) -> str:
        record.message, record.asctime = record.getMessage(), self.formatTime(record, self.datefmt)
        return self.formatMessage(record)


class _Json(logging.Formatter):
    def __init__(self, worker: int | None) -> None:
        super().__init__()
        self._origin = {} if worker is None else {"worker": worker}

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "message": record.getMessage(), **self._origin}
        entry |= {name: getattr(record, name) for name in _FIELDS if hasattr(record, name)}
        return json.dumps(entry | ({"traceback": self.formatException(record.exc_info)} if record.exc_info else {}))


@contextmanager
def logging_to_stderr(options: ServerOptions, worker: int | None = None) -> Iterator[None]:
    handler, log = logging.StreamHandler(), logging.getLogger("trtserve")
    handler.setFormatter((_Json if options.log_format == "json" else _Text)(worker))
    log.setLevel(options.log_level.upper())
    warnings.filterwarnings("ignore", module=r"PIL\.")  # Otherwise a client could fill the log with odd EXIF data.
    loggers = log, logging.getLogger("asyncio")
    for each in loggers:
        each.addHandler(handler)
    try:
        yield
    finally:
        for each in loggers:
            each.removeHandler(handler)
