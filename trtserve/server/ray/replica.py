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
from trtserve.server.allocator import settle_in
from trtserve.server.control.model_host import Member
from trtserve.server.control.model_manager import Control
from trtserve.server.control.proxy import Agent, Direct
from trtserve.server.logs import logging_to_stderr
from trtserve.server.metrics.statistics import Reports
from trtserve.server.options import ServingOptions
from trtserve.server.process import Station
from trtserve.server.ray import http_over_grpc
from trtserve.server.ray.model_transfer import Shipment, unpack
from trtserve.server.ray.scaling import LOAD
from trtserve.server.repository.build_worker import open_workshop
from trtserve.server.repository.load_spec import Plan
from trtserve.server.repository.loader import Remark, subject_of
from trtserve.server.transport.ports import GRPC, bind

log = logging.getLogger("trtserve")
LOAD_FAILURE = "trtserve could not load: "  # Ray passes on only a traceback's text, and the gateway looks for this.


@dataclass(frozen=True)
class Census:
    identity: str
    endpoint: tuple[str, int]
    process: int
    remarks: tuple[Remark, ...]  # Of its start.
    reports: Reports


class Replica:
    """Ray Serve knows `check_health`, `record_autoscaling_stats` and `__del__` by their names."""

    def __init__(
        self,
        version: str,
        shipments: Sequence[Shipment],
        options: ServingOptions,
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
        return Census(self._identity, self._endpoint, os.getpid(), self._remarks, self.station.member.report())

    def check_health(self) -> None:
        """After a fatal CUDA error only a new process can use the GPU."""
        if (fault := self.station.member.shelf.device_fault) is not None:
            self.close()  # Ray waits for several failures, and the gateway should not.
            raise RuntimeError(fault)

    def record_autoscaling_stats(self) -> dict[str, float]:
        """By Little's law, the time that requests have spent here over the time that has passed."""
        reports = self.station.member.report().values()
        (then, before), now = self._measured, time.monotonic_ns()
        self._measured = now, (spent := sum(each.counts.success_ns + each.counts.failure_ns for each in reports))
        return {LOAD: max((spent - before) / max(now - then, 1), sum(each.waiting for each in reports))}

    def close(self) -> None:
        """Answer the accepted requests, and stop."""
        self._context.close()

    __del__ = close

    def _start(
        self, shipments: Sequence[Shipment], options: ServingOptions, get: Callable[[Any], bytes], host: str
    ) -> None:
        sockets = bind(host, 0, GRPC)
        self._endpoint = host, sockets[0].getsockname()[1]
        workshop = self._context.enter_context(open_workshop(()))
        no_control = cast(Agent[Control], Direct(None))  # The gateway itself answers every call that would need one.
        self.station = station = Station(
            options, no_control, host, {GRPC: sockets}, workshop, partial(http_over_grpc.routes, options.token)
        )
        station.start()
        self._context.callback(station.stop, options.exit_timeout)
        for shipment in shipments:
            _load(self.station.member, unpack(shipment, get))
        self.station.member.expect((), {})
        self.station.member.rest()
        settle_in()


def _load(member: Member, plan: Plan) -> None:
    try:
        remarks = member.prepare(plan)
    except TrtserveError as error:
        raise ModelError(f"{plan.name!r} failed to load: {error}") from None
    member.commit(plan.name)
    for number, lines in remarks.items():
        for level, line in lines:
            log.log(level, "%s: %s", subject_of(plan, number), line)
