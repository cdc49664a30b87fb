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
from trtserve.server.allocator import tune_for_serving
from trtserve.server.control import model_host
from trtserve.server.control.proxy import ThreadedProxy
from trtserve.server.logs import logging_to_stderr
from trtserve.server.options import ServerOptions
from trtserve.server.process import ServerProcess
from trtserve.server.repository.build_worker import open_build_worker
from trtserve.server.workers.ipc import IpcChannel

log = logging.getLogger("trtserve")
CUT_OFF, DEVICE_LOST = 1, 3  # Exit statuses.
_POLL_SECONDS = 0.1
_LONGEST_NAME = 16


@dataclass(frozen=True)
class WorkerConfig:
    number: int
    options: ServerOptions
    host: str
    ports: tuple[str, ...]
    doorway: int  # The descriptor that connections come through.


def settle(_: model_host.ModelHost) -> None:
    tune_for_serving()


def work() -> None:
    """Its standard input is the link."""
    signalled: list[Any] = []
    signal.signal(signal.SIGTERM, lambda *received: signalled.append(received))  # A service manager may send another.
    link = IpcChannel(socket.socket(fileno=os.dup(sys.stdin.fileno())))
    orders: WorkerConfig = link.greeting()
    os.set_inheritable(orders.doorway, False)
    options = orders.options
    with logging_to_stderr(options, orders.number), open_build_worker(()) as build_worker:
        try:
            server_process = ServerProcess(
                options, link, orders.host, {name: [] for name in orders.ports}, build_worker
            )
        except TrtserveError as error:
            log.error("%s", str(error))
            os._exit(2)
        server_process.start()
        own = ThreadedProxy(server_process.model_host, model_host.SLOW_METHODS)
        own.start()
        link.start(own)
        doorway = socket.socket(fileno=orders.doorway)
        threading.Thread(target=_adopt, args=(doorway, server_process), name="trtserve-doorway", daemon=True).start()
        # After a fatal CUDA error only a new process can use the GPU.
        while not (signalled or server_process.model_host.registry.device_fault or link.ended.wait(_POLL_SECONDS)):
            pass
        doorway.shutdown(socket.SHUT_RDWR)  # The supervisor then passes this worker over.
        is_clean = server_process.stop(0 if link.ended.is_set() else options.exit_timeout)
    status = (
        DEVICE_LOST if server_process.model_host.registry.device_fault and not signalled else 0 if is_clean else CUT_OFF
    )
    os._exit(status)  # A load may still be going on.


def _adopt(doorway: socket.socket, server_process: ServerProcess) -> None:
    while (received := socket.recv_fds(doorway, _LONGEST_NAME, 1))[0]:
        for descriptor in received[1]:
            os.set_inheritable(descriptor, False)
            server_process.front_ends.loop.adopt(received[0].decode(), socket.socket(fileno=descriptor))
