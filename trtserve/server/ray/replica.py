"""What runs on a node: a whole serving process, on a port that only the gateway has the token for."""

import json
import logging
import os
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from logging.handlers import BufferingHandler
from typing import Any, cast

from trtserve.core.errors import ModelError, TrtserveError
from trtserve.core.version import VERSION
from trtserve.server.allocator import tune_for_serving
from trtserve.server.control.model_host import ModelHost
from trtserve.server.control.model_manager import ModelManager
from trtserve.server.control.proxy import DirectProxy, Proxy
from trtserve.server.logs import logging_to_stderr
from trtserve.server.metrics.statistics import Reports
from trtserve.server.options import ServerOptions
from trtserve.server.process import ServerProcess
from trtserve.server.ray import http_over_grpc
from trtserve.server.ray.model_transfer import Shipment, unpack
from trtserve.server.ray.scaling import LOAD
from trtserve.server.repository.build_worker import open_build_worker
from trtserve.server.repository.load_spec import LoadSpec
from trtserve.server.repository.version import LogLine
from trtserve.server.transport.ports import GRPC, bind

log = logging.getLogger("trtserve")
LOAD_FAILURE = "trtserve could not load: "  # Ray passes on only a traceback's text, and the gateway looks for this.


@dataclass(frozen=True)
class Census:
    identity: str
    endpoint: tuple[str, int]
    process: int
    remarks: tuple[LogLine, ...]  # Of its start.
    reports: Reports


class Replica:
    """Ray Serve knows `check_health`, `record_autoscaling_stats` and `__del__` by their names."""

    def __init__(
        self,
        version: str,
        shipments: Sequence[Shipment],
        options: ServerOptions,
        get: Callable[[Any], bytes],
        own_address: Callable[[], str],
    ) -> None:
        self._identity, self._context = uuid.uuid4().hex, ExitStack()
        self._context.enter_context(logging_to_stderr(options))
        log.addHandler(kept := BufferingHandler(1 << 20))
        try:
            if version != VERSION:
                raise ModelError(f"it has trtserve {VERSION}, and the server {version}: install the same on every node")
            self._start(shipments, options, get, own_address())
        except TrtserveError as error:
            self._context.close()
            raise RuntimeError(LOAD_FAILURE + json.dumps(f"on {socket.gethostname()}: {error}")) from None
        finally:
            log.removeHandler(kept)
        self._remarks = tuple((record.levelno, record.getMessage()) for record in kept.buffer)
        self._measured = time.monotonic_ns(), 0

    def census(self) -> Census:
        return Census(
            self._identity, self._endpoint, os.getpid(), self._remarks, self.server_process.model_host.report()
        )

    def check_health(self) -> None:
        """After a fatal CUDA error only a new process can use the GPU."""
        if (fault := self.server_process.model_host.registry.device_fault) is not None:
            self.close()  # Ray waits for several failures, and the gateway should not.
            raise RuntimeError(fault)

    def record_autoscaling_stats(self) -> dict[str, float]:
        """By Little's law, the time that requests have spent here over the time that has passed."""
        reports = self.server_process.model_host.report().values()
        (then, before), now = self._measured, time.monotonic_ns()
        self._measured = now, (spent := sum(each.counts.success_ns + each.counts.failure_ns for each in reports))
        return {LOAD: max((spent - before) / max(now - then, 1), sum(each.waiting for each in reports))}

    def close(self) -> None:
        """Answer the accepted requests, and stop."""
        self._context.close()

    __del__ = close

    def _start(
        self, shipments: Sequence[Shipment], options: ServerOptions, get: Callable[[Any], bytes], host: str
    ) -> None:
        sockets = bind(host, 0, GRPC)
        self._endpoint = host, sockets[0].getsockname()[1]
        build_worker = self._context.enter_context(open_build_worker(()))
        no_control = cast(
            Proxy[ModelManager], DirectProxy(None)
        )  # The gateway itself answers every call that would need one.
        self.server_process = server_process = ServerProcess(
            options, no_control, host, {GRPC: sockets}, build_worker, partial(http_over_grpc.routes, options.token)
        )
        server_process.start()
        self._context.callback(server_process.stop, options.exit_timeout)
        for shipment in shipments:
            _load(self.server_process.model_host, unpack(shipment, get))
        self.server_process.model_host.expect((), {})
        self.server_process.model_host.release_memory()
        tune_for_serving()


def _load(model_host: ModelHost, plan: LoadSpec) -> None:
    try:
        remarks = model_host.prepare(plan)
    except TrtserveError as error:
        raise ModelError(f"{plan.name!r} failed to load: {error}") from None
    model_host.commit(plan.name)
    for number, lines in remarks.items():
        for level, line in lines:
            log.log(level, "%s: %s", plan.log_name(number), line)
