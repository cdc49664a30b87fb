"""One worker process. It serves the connections that the supervisor hands to it."""

import logging
import os
import signal
import socket
import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from trtserve.core.errors import ServerError, TrtserveError
from trtserve.core.exiting import exit_now
from trtserve.core.subprocesses import Channel
from trtserve.server.allocator import use_one_heap
from trtserve.server.control.model_host import SLOW_METHODS, ModelHost
from trtserve.server.control.proxy import RemoteProxy, ThreadedProxy
from trtserve.server.credentials.access import Credentials, Secrets
from trtserve.server.logs import logging_to_stderr
from trtserve.server.metrics.statistics import Statistics
from trtserve.server.models.base import Model
from trtserve.server.models.base_model import BaseModel
from trtserve.server.models.engine_model import EngineModel
from trtserve.server.options import ServerOptions
from trtserve.server.process import ServerProcess, open_sequences
from trtserve.server.repository.build_worker import BuildWorker, open_build_worker
from trtserve.server.repository.version import LogLine, Version
from trtserve.server.transport.loop import EventLoopThread
from trtserve.server.workers.handoff import queued_connections
from trtserve.server.workers.heartbeat import Heartbeat
from trtserve.server.workers.sequence_router import Owners, SequenceRouter

log = logging.getLogger("trtserve")
CUT_OFF, DEVICE_LOST, STUCK = 1, 3, 4  # A worker's exit statuses.
_POLL_SECONDS = 0.1
_LAST_REPLY_SECONDS = 1
_SWITCH_SECONDS = 0.5  # How long a replaced version still takes requests from workers that have yet to switch.


class WorkerHost(ModelHost):
    """A model host that shares its sequences with those of the other workers."""

    def __init__(
        self,
        options: ServerOptions,
        build_worker: BuildWorker | None,
        serial: int,
        links: socket.socket,
        secrets: Secrets | None = None,
    ) -> None:
        """The supervisor sends the links to other workers over the Unix socket `links`."""
        super().__init__(options, build_worker)
        self._serial, self._links, self.credentials = serial, links, Credentials(options, secrets)
        self._versions: dict[tuple[str, str], Model] = {}  # The routed ones, also just before and after their service.
        self.router = SequenceRouter(serial, replace(self.server_context, get_model=self._find_version))

    def connect(self, serial: int) -> None:
        """Take the link to another worker, which the supervisor has just sent."""
        (descriptor,) = socket.recv_fds(self._links, 1, 1)[1]
        os.set_inheritable(descriptor, False)
        self.router.connect(serial, socket.socket(fileno=descriptor))

    def use_secrets(self, secrets: Secrets) -> None:
        self.credentials.use(secrets)

    def pause_sequences(self) -> Owners:
        return self.router.pause()

    def open_sequences(self) -> Owners:
        return dict.fromkeys(open_sequences(self), self._serial)

    def resume_sequences(self, members: list[int], owners: Owners) -> None:
        self.router.resume(members, owners)

    def _load(self, version: Version, statistics: Statistics) -> tuple[Model, list[LogLine]]:
        model, lines = super()._load(version, statistics)
        is_plain = isinstance(model, EngineModel) and not model.settings.config.HasField("sequence_batching")
        if isinstance(model, BaseModel) and not is_plain:
            model.router = self.router
            self._versions[version.name, version.number] = model
        return model, lines

    def _find_version(self, name: str, version: str) -> Model:
        """The workers switch versions a moment apart, so a forwarded request may name the next one or the last."""
        try:
            return self.server_context.get_model(name, version)
        except ServerError as error:
            model = self._versions.get((name, version))
            if model is None or error.status != "NOT_FOUND" or name not in self.registry.loaded:
                raise
            return model

    def _retire(self, replaced: Iterable[dict[str, tuple[Version, Model]]]) -> None:
        served = {(model.name, model.version): model for model in self.registry.models()}
        if any(name in self.registry.loaded for name, _ in self._versions.keys() - served.keys()):
            time.sleep(_SWITCH_SECONDS)
        self._versions = {key: model for key, model in served.items() if key in self._versions}
        super()._retire(replaced)


def run_worker(
    channel: Channel,
    number: int,
    serial: int,
    options: ServerOptions,
    secrets: Secrets | None,
    ports: list[str],
    descriptors: list[int],
) -> None:
    """Serve until SIGTERM, or until it is not live. Connections and links arrive on the Unix sockets `descriptors`."""
    handoff, links = (socket.socket(fileno=each) for each in descriptors)
    for each in descriptors:
        os.set_inheritable(each, False)
    use_one_heap()
    with logging_to_stderr(options, number), open_build_worker(()) as build_worker:
        host = WorkerHost(options, build_worker, serial, links, secrets)
        router, heartbeat = host.router, Heartbeat(handoff, host.router.awaited_workers)
        signal.signal(signal.SIGTERM, lambda *_: setattr(router, "is_stopping", True))  # A second may follow.
        manager = RemoteProxy(channel, local := ThreadedProxy(host, SLOW_METHODS, heartbeat.set_loading))
        try:
            server = ServerProcess(host, manager, {name: [] for name in ports}, credentials=host.credentials)
        except TrtserveError as error:
            log.error("%s", str(error))
            exit_now(2)
        server.start()
        heartbeat.set_loading(False)
        loop = server.front_ends.loop.dispatcher.loop
        loop.call_soon_threadsafe(heartbeat.beat_on, loop)
        loop.call_soon_threadsafe(loop.add_reader, handoff, _adopt, handoff, server.front_ends.loop)
        local.start()
        manager.start()
        while host.registry.live and not router.is_stopping:
            time.sleep(_POLL_SECONDS)
        fault = STUCK if host.registry.device_fault is None else DEVICE_LOST
        handoff.shutdown(socket.SHUT_RDWR)  # The supervisor then skips this worker.
        status = 0 if server.stop(options.exit_timeout, router.wait_for_peers) else CUT_OFF
        router.close(time.monotonic() + _LAST_REPLY_SECONDS)
    exit_now(status if router.is_stopping else fault)  # A normal exit could crash under a load that still runs.


def _adopt(handoff: socket.socket, loop: EventLoopThread) -> None:
    """It runs on the dispatch thread, so that the supervisor can take back the connections if that thread hangs.

    It takes one in each turn of the loop, since a connection counts toward the limit only a turn later.
    """
    try:
        for port, accepted in islice(queued_connections(handoff), 1):
            loop.adopt(port, accepted)
    except EOFError:
        loop.dispatcher.loop.remove_reader(handoff)
