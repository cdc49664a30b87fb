"""Run several worker processes, distribute connections to them round-robin, and replace any that exits."""

import logging
import os
import selectors
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trtserve.core.errors import TrtserveError, UnavailableError
from trtserve.core.option_names import option
from trtserve.core.subprocesses import Channel, ChildProcess
from trtserve.server.control.model_host import SLOW_METHODS, ModelHost
from trtserve.server.control.model_manager import ModelManager
from trtserve.server.control.proxy import Proxy, RemoteProxy, ThreadedProxy
from trtserve.server.logs import logging_to_stderr
from trtserve.server.options import ServerOptions
from trtserve.server.process import ServerProcess
from trtserve.server.repository.build_worker import open_build_worker
from trtserve.server.transport.loop import BACKLOG
from trtserve.server.transport.ports import Sockets, close_all

log = logging.getLogger("trtserve")
_CUT_OFF, _DEVICE_LOST = 1, 3  # A worker's exit statuses.
_POLL_SECONDS = 0.05
_MAX_PORT_NAME_BYTES = 16
_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.5, 60  # The delay before restarting a worker that keeps failing.
_STABLE_SECONDS = 10  # A worker that has run this long resets the backoff.
_EXIT_SECONDS = 5  # A worker's time to exit, on top of the time for its requests.


@dataclass(frozen=True, eq=False)
class _Worker:
    child: ChildProcess
    model_host: RemoteProxy
    handoff: socket.socket  # Passes accepted connections to the worker.


class Supervisor:
    def __init__(
        self, options: ServerOptions, manager: ModelManager, proxy: Proxy[ModelManager], sockets: Sockets
    ) -> None:
        self._options, self._manager, self._proxy, self._sockets = options, manager, proxy, sockets
        self._workers: dict[int, _Worker] = {}  # By number.
        self._spawning, self._stopping = threading.Lock(), threading.Event()
        self._acceptor = threading.Thread(target=self._accept, name="trtserve-accept", daemon=True)

    def start(self) -> None:
        try:
            for worker in [self._spawn(number) for number in range(1, self._options.workers + 1)]:
                self._manager.add_host(worker.model_host)
        except BaseException as error:
            self.stop(0)
            if isinstance(error, TrtserveError | OSError):
                remedy = f"see above, or give {option('workers', 1)}"
                raise UnavailableError(f"a worker did not start ({error}): {remedy}") from None
            raise
        self._acceptor.start()
        for number in self._workers:
            threading.Thread(target=self._supervise, args=(number,), name="trtserve-supervise", daemon=True).start()

    def stop(self, grace_seconds: float) -> bool:
        """Shut down gracefully. Return False if some requests had to be cut off."""
        deadline = time.monotonic() + grace_seconds + _EXIT_SECONDS
        with self._spawning:
            self._stopping.set()
        if self._acceptor.is_alive():
            self._acceptor.join()
        close_all(self._sockets)
        workers, is_clean = list(self._workers.values()), True
        for worker in workers:
            worker.child.process.terminate()
        for worker in workers:
            try:
                is_clean &= worker.child.process.wait(max(0, deadline - time.monotonic())) != _CUT_OFF
            except subprocess.TimeoutExpired:
                is_clean = False
            self._release(worker)
        return is_clean

    def _spawn(self, number: int) -> _Worker:
        with self._spawning:
            if self._stopping.is_set():
                raise UnavailableError("the server is stopping")
            handoff, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
            handoff.setblocking(False)
            with far_end:  # In its own session a worker misses Ctrl-C, so the supervisor can stop it in order.
                arguments = number, self._options, list(self._sockets), far_end.fileno()
                child = ChildProcess(_run_worker, *arguments, pass_fds=[far_end.fileno()], start_new_session=True)
            worker = self._workers[number] = _Worker(child, RemoteProxy(child, self._proxy), handoff)
        worker.model_host.start()
        return worker

    def _release(self, worker: _Worker) -> None:
        self._manager.workers.remove(worker.model_host)
        worker.handoff.close()
        worker.child.close()

    def _supervise(self, number: int) -> None:
        """Replace the worker whenever it exits, with exponential backoff."""
        worker, backoff, lost_device = self._workers[number], 0.0, False
        while True:
            started, status = time.monotonic(), worker.child.process.wait()
            self._release(worker)
            if self._stopping.is_set():
                return
            log.error("worker %d ended with status %d, and is being replaced", number, status)
            lost_device |= status == _DEVICE_LOST
            backoff = 0 if time.monotonic() - started > _STABLE_SECONDS else backoff
            if self._stopping.wait(backoff):
                return
            backoff = min(max(2 * backoff, _FIRST_BACKOFF_SECONDS), _MAX_BACKOFF_SECONDS)
            try:
                worker = self._spawn(number)
                self._manager.add_host(worker.model_host, needs_every_model=lost_device)
                lost_device = False
                worker.model_host.submit(ModelHost.tune_process).result()
                log.info("worker %d serves again", number)
            except (TrtserveError, OSError) as error:
                if not self._stopping.is_set():
                    log.error("a new worker %d cannot serve: %s", number, str(error))
                worker.child.process.kill()

    def _accept(self) -> None:
        """Hand each connection to the next worker. While none is serving, new connections wait in the backlog."""
        turns = dict.fromkeys(self._sockets, 0)
        with selectors.DefaultSelector() as selector:
            for port, listeners in self._sockets.items():
                for listener in listeners:
                    listener.setblocking(False)
                    listener.listen(BACKLOG)
                    selector.register(listener, selectors.EVENT_READ, (port, listener))
            while not self._stopping.is_set():
                for key, _ in selector.select(_POLL_SECONDS):
                    port, listener = key.data
                    try:
                        accepted = listener.accept()[0]
                    except OSError:  # The client has disconnected, or no file descriptor is left.
                        time.sleep(_POLL_SECONDS / 10)
                        continue
                    with accepted:
                        turns[port] += 1
                        while not (self._hand_off(port, accepted, turns[port]) or self._stopping.wait(_POLL_SECONDS)):
                            pass

    def _hand_off(self, port: str, accepted: socket.socket, turn: int) -> bool:
        hosts = self._manager.workers.hosts
        serving = [worker for worker in list(self._workers.values()) if worker.model_host in hosts]
        for step in range(len(serving)):
            with suppress(OSError):  # The worker has exited, or its socket is full.
                socket.send_fds(serving[(turn + step) % len(serving)].handoff, [port.encode()], [accepted.fileno()])
                return True
        return False


def _run_worker(channel: Channel, number: int, options: ServerOptions, ports: list[str], handoff_fd: int) -> None:
    """Serve until SIGTERM or a fatal CUDA error. Accepted connections arrive on the Unix socket `handoff_fd`."""
    signals: list[Any] = []
    signal.signal(signal.SIGTERM, lambda *received: signals.append(received))  # A service manager may send a second.
    os.set_inheritable(handoff_fd, False)
    with logging_to_stderr(options, number), open_build_worker(()) as build_worker:
        host = ModelHost(options, build_worker)
        manager = RemoteProxy(channel, local := ThreadedProxy(host, SLOW_METHODS))
        try:
            server = ServerProcess(host, manager, {name: [] for name in ports})
        except TrtserveError as error:
            log.error("%s", str(error))
            os._exit(2)
        server.start()
        local.start()
        manager.start()
        handoff = socket.socket(fileno=handoff_fd)
        threading.Thread(target=_adopt, args=(handoff, server), name="trtserve-handoff", daemon=True).start()
        while host.registry.live and not signals:  # After a fatal CUDA error, only a new process can use the GPU.
            time.sleep(2 * _POLL_SECONDS)
        handoff.shutdown(socket.SHUT_RDWR)  # The supervisor then skips this worker.
        status = 0 if server.stop(options.exit_timeout) else _CUT_OFF
    os._exit(status if signals else _DEVICE_LOST)  # A normal exit could crash under a load that is still running.


def _adopt(handoff: socket.socket, server: ServerProcess) -> None:
    while (received := socket.recv_fds(handoff, _MAX_PORT_NAME_BYTES, 1))[0]:
        for descriptor in received[1]:
            os.set_inheritable(descriptor, False)
            server.front_ends.loop.adopt(received[0].decode(), socket.socket(fileno=descriptor))
