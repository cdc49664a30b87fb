"""A worker's process. It gets its orders and its connections from the supervisor."""

import logging
import os
import signal
import socket
import sys
import threading
from dataclasses import dataclass
from typing import Any

from trtserve.core.errors import TrtserveError
from trtserve.server.allocator import settle_in
from trtserve.server.control import model_host
from trtserve.server.control.proxy import Threaded
from trtserve.server.logs import logging_to_stderr
from trtserve.server.options import ServingOptions
from trtserve.server.process import Station
from trtserve.server.repository.build_worker import open_workshop
from trtserve.server.workers.ipc import Link

log = logging.getLogger("trtserve")
CUT_OFF, DEVICE_LOST = 1, 3  # Exit statuses.
_POLL_SECONDS = 0.1
_LONGEST_NAME = 16


@dataclass(frozen=True)
class Orders:
    number: int
    options: ServingOptions
    host: str
    ports: tuple[str, ...]
    doorway: int  # The descriptor that connections come through.


def settle(_: model_host.Member) -> None:
    settle_in()


def work() -> None:
    """Its standard input is the link."""
    signalled: list[Any] = []
    signal.signal(signal.SIGTERM, lambda *received: signalled.append(received))  # A service manager may send another.
    link = Link(socket.socket(fileno=os.dup(sys.stdin.fileno())))
    orders: Orders = link.greeting()
    os.set_inheritable(orders.doorway, False)
    options = orders.options
    with logging_to_stderr(options, orders.number), open_workshop(()) as workshop:
        try:
            station = Station(options, link, orders.host, {name: [] for name in orders.ports}, workshop)
        except TrtserveError as error:
            log.error("%s", str(error))
            os._exit(2)
        station.start()
        own = Threaded(station.member, model_host.SLOW_METHODS)
        own.start()
        link.start(own)
        doorway = socket.socket(fileno=orders.doorway)
        threading.Thread(target=_adopt, args=(doorway, station), name="trtserve-doorway", daemon=True).start()
        # After a fatal CUDA error only a new process can use the GPU.
        while not (signalled or station.member.shelf.device_fault or link.ended.wait(_POLL_SECONDS)):
            pass
        doorway.shutdown(socket.SHUT_RDWR)  # The supervisor then passes this worker over.
        is_clean = station.stop(0 if link.ended.is_set() else options.exit_timeout)
    status = DEVICE_LOST if station.member.shelf.device_fault and not signalled else 0 if is_clean else CUT_OFF
    os._exit(status)  # A load may still be going on.


def _adopt(doorway: socket.socket, station: Station) -> None:
    while (received := socket.recv_fds(doorway, _LONGEST_NAME, 1))[0]:
        for descriptor in received[1]:
            os.set_inheritable(descriptor, False)
            station.front_ends.loop.adopt(received[0].decode(), socket.socket(fileno=descriptor))
