"""A server as a whole process: its log and its signals."""

import asyncio
import logging
import signal
from collections.abc import Sequence
from pathlib import Path

from trtserve.core.text import printable
from trtserve.serving.options import ServingOptions
from trtserve.transport.lifecycle import run_loop, serving

log = logging.getLogger("trtserve")
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def serve_until_signal(
    paths: Sequence[Path], options: ServingOptions, *, host: str, port: int, grace_seconds: float
) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False

    async def serve_forever() -> None:
        async with serving(paths, options, host=host, port=port, grace_seconds=grace_seconds):
            await asyncio.Event().wait()

    async def main() -> None:
        loop, server = asyncio.get_running_loop(), asyncio.create_task(serve_forever())

        def stop() -> None:
            log.info("stopping: finishing the accepted requests; a second signal ends the process at once")
            for number in _STOP_SIGNALS:
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_DFL)
            server.cancel()

        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, stop)
        await asyncio.wait([server])
        if not server.cancelled():
            server.result()
        log.info("stopped")

    run_loop(main())
