"""Run several workers, deal the connections out among them in turn, and replace one that ends."""

import logging
import selectors
import socket
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from trtserve.core.errors import TrtserveError, UnavailableError
from trtserve.core.subprocesses import python_command
from trtserve.server.control.model_manager import ModelManager
from trtserve.server.control.proxy import Proxy
from trtserve.server.control.worker_group import broadcast
from trtserve.server.options import ServerOptions
from trtserve.server.transport.loop import BACKLOG
from trtserve.server.transport.ports import Sockets, close_all
from trtserve.server.workers import worker
from trtserve.server.workers.ipc import IpcChannel

log = logging.getLogger("trtserve")
_POLL_SECONDS = 0.05
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 60  # Before the next try, where a worker does not last.
_LASTING_SECONDS = 10
_EXIT_SECONDS = 5  # On top of the time for its requests.


@dataclass(frozen=True, eq=False)
class _Worker:
    process: subprocess.Popen[bytes]
    link: IpcChannel
    doorway: socket.socket


class Supervisor:
    def __init__(
        self, options: ServerOptions, manager: ModelManager, proxy: Proxy[ModelManager], host: str, sockets: Sockets
    ) -> None:
        self._options, self._manager, self._proxy, self._host, self._sockets = options, manager, proxy, host, sockets
        self._workers: dict[int, _Worker] = {}  # By number.
        self._spawning, self._stopping = threading.Lock(), threading.Event()
        self._dealer = threading.Thread(target=self._deal, name="trtserve-accept", daemon=True)

    def start(self) -> None:
        try:
            first = [self._spawn(number) for number in range(1, self._options.workers + 1)]
            for each in first:
                self._manager.admit(each.link)
        except BaseException as error:
            self.stop(0)
            if isinstance(error, TrtserveError | OSError):
                raise UnavailableError(f"a worker did not start ({error}): see above, or give --workers 1") from None
            raise
        self._dealer.start()
        for number, each in enumerate(first, 1):
            threading.Thread(target=self._keep, args=(number, each), name="trtserve-keeper", daemon=True).start()

    def settle(self) -> None:
        broadcast(self._manager.workers.hosts, worker.settle)

    def stop(self, grace_seconds: float) -> bool:
        """Answer the accepted requests. False if some had to be cut off."""
        deadline = time.monotonic() + grace_seconds + _EXIT_SECONDS
        with self._spawning:
            self._stopping.set()
        if self._dealer.is_alive():
            self._dealer.join()
        close_all(self._sockets)
        processes, is_clean = [each.process for each in self._workers.values()], True
        for process in processes:
            process.terminate()
        for process in processes:
            try:
                is_clean &= process.wait(max(0, deadline - time.monotonic())) != worker.CUT_OFF
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
                is_clean = False
        return is_clean

    def _spawn(self, number: int) -> _Worker:
        (link, far_link), (doorway, far_doorway) = socket.socketpair(), socket.socketpair(type=socket.SOCK_SEQPACKET)
        with self._spawning, far_link, far_doorway:
            if self._stopping.is_set():
                link.close()
                doorway.close()
                raise UnavailableError("the server is stopping")
            command, passed = python_command(worker.__name__, "work"), far_doorway.fileno()
            # Apart from the terminal's Ctrl-C, which the supervisor passes on in good order.
            process = subprocess.Popen(command, stdin=far_link.fileno(), pass_fds=[passed], start_new_session=True)
            doorway.setblocking(False)
            made = self._workers[number] = _Worker(process, IpcChannel(link), doorway)
        made.link.introduce(worker.WorkerConfig(number, self._options, self._host, tuple(self._sockets), passed))
        made.link.start(self._proxy)
        return made

    def _keep(self, number: int, current: _Worker) -> None:
        pause, lost_device = 0.0, False
        while True:
            started, status = time.monotonic(), current.process.wait()
            self._manager.workers.remove(current.link)
            current.doorway.close()
            if self._stopping.is_set():
                return
            log.error("worker %d ended with status %d, and is being replaced", number, status)
            lost_device |= status == worker.DEVICE_LOST
            pause = 0 if time.monotonic() - started > _LASTING_SECONDS else pause
            if self._stopping.wait(pause):
                return
            pause = min(max(2 * pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
            try:
                current = self._spawn(number)
                self._manager.admit(current.link, needs_every_model=lost_device)
                lost_device = False
                current.link.submit(worker.settle).result()
                log.info("worker %d serves again", number)
            except (TrtserveError, OSError) as error:
                if not self._stopping.is_set():
                    log.error("a new worker %d cannot serve: %s", number, str(error))
                current.process.kill()

    def _deal(self) -> None:
        """While no worker serves, new connections wait in the backlog."""
        turns = dict.fromkeys(self._sockets, 0)
        with selectors.DefaultSelector() as selector:
            for name, listeners in self._sockets.items():
                for listener in listeners:
                    listener.setblocking(False)
                    listener.listen(BACKLOG)
                    selector.register(listener, selectors.EVENT_READ, (name, listener))
            while not self._stopping.is_set():
                for key, _ in selector.select(_POLL_SECONDS):
                    name, listener = key.data
                    try:
                        accepted = listener.accept()[0]
                    except OSError:  # The client has gone, or there is no descriptor left.
                        time.sleep(_POLL_SECONDS / 10)
                        continue
                    with accepted:
                        turns[name] += 1
                        while not self._hand_over(name, accepted, turns[name]) and not self._stopping.wait(
                            _POLL_SECONDS
                        ):
                            pass

    def _hand_over(self, name: str, accepted: socket.socket, turn: int) -> bool:
        hosts = self._manager.workers.hosts
        serving = [each for each in list(self._workers.values()) if each.link in hosts]
        for step in range(len(serving)):
            with suppress(OSError):  # It has ended, or is far behind.
                socket.send_fds(serving[(turn + step) % len(serving)].doorway, [name.encode()], [accepted.fileno()])
                return True
        return False
