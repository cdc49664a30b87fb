"""A server from start to stop."""

import logging
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trtserve.core.errors import DeviceLostError, InputError, ModelError
from trtserve.core.text import listed
from trtserve.server.allocator import tune_for_serving
from trtserve.server.control.model_manager import SLOW_METHODS, ModelManager
from trtserve.server.control.proxy import DirectProxy, ThreadedProxy
from trtserve.server.control.watcher import Watcher
from trtserve.server.options import TRANSPORTS, ServerOptions
from trtserve.server.process import ServerProcess
from trtserve.server.repository.build_worker import BuildWorker
from trtserve.server.transport.ports import (
    GRPC,
    HTTP,
    METRICS,
    Address,
    Sockets,
    bind_all,
    bound_addresses,
    close_all,
    is_loopback,
)
from trtserve.server.transport.tls import load_tls

if TYPE_CHECKING:
    from trtserve.server.workers.supervisor import Supervisor

log = logging.getLogger("trtserve")
_LAST_LOAD_SECONDS = 0.5


class Server:
    """Entering it listens, so the server is live while `load` works. Leaving it finishes the accepted requests."""

    def __init__(
        self,
        paths: Sequence[Path],
        options: ServerOptions,
        addresses: dict[str, Address],
        build_worker: BuildWorker | None = None,
    ) -> None:
        check_options(options)
        host = addresses[GRPC].host
        is_private = is_loopback(host) or bool(options.token or options.tls_client_ca)
        self._options = options = replace(
            options, model_control=is_private if options.model_control is None else options.model_control
        )
        self.manager = ModelManager(paths, options)
        self._proxy = ThreadedProxy(self.manager, SLOW_METHODS)
        self._watcher = Watcher(paths, self.manager) if options.watch else None
        sockets = bind_all(addresses)
        self.addresses = bound_addresses(addresses, sockets)
        self.address, self.cut_off_calls = self.addresses[GRPC], False
        try:
            self._processes = self._make_processes(host, sockets, build_worker)
        except BaseException:
            close_all(sockets)
            raise
        warn_of_exposure(options, addresses)

    def __enter__(self) -> "Server":
        self._proxy.start()
        if isinstance(self._processes, ServerProcess):
            self.manager.admit(DirectProxy(self._processes.model_host))
        self._processes.start()
        return self

    def __exit__(self, *exception: object) -> None:
        deadline = time.monotonic() + self._options.exit_timeout
        if self._watcher is not None:
            self._watcher.stop()
        self.manager.close(0)
        answered = self._processes.stop(self._options.exit_timeout)
        self.cut_off_calls = not (self.manager.close(max(deadline, time.monotonic() + _LAST_LOAD_SECONDS)) and answered)
        self._proxy.close()

    def load(self) -> None:
        """Raise only if there are models and none can be loaded."""
        self.manager.load_first_models()
        failures = dict(self.manager.failures)
        if failures and not self.manager.plans:
            reasons = list(failures.values())
            raise ModelError(reasons[0] if len(reasons) == 1 else f"no model could be loaded:{listed(reasons)}")
        for name, reason in failures.items():
            log.error("%r failed to load: %s", name, reason, extra={"model": name})
        if self._watcher is not None:
            self._watcher.start()
        announce(self.addresses, self._options)
        if not (failures and self._options.strict_readiness):
            log.info("ready: serving gRPC on %s", self.address)
        else:
            log.warning(
                "serving gRPC on %s, but not ready while a model has failed; --no-strict-readiness relaxes that",
                self.address,
            )

    def settle(self) -> None:
        """After `load`, where the server is all that its processes do."""
        tune_for_serving() if isinstance(self._processes, ServerProcess) else self._processes.settle()

    def check_live(self) -> None:
        """A worker that has lost its GPU is replaced instead."""
        fault = self._processes.model_host.registry.device_fault if isinstance(self._processes, ServerProcess) else None
        if fault is not None and self._options.exit_on_gpu_fault:
            raise DeviceLostError(fault)

    def _make_processes(
        self, host: str, sockets: Sockets, build_worker: BuildWorker | None
    ) -> "ServerProcess | Supervisor":
        if self._options.workers == 1:
            return ServerProcess(self._options, self._proxy, host, sockets, build_worker)
        from trtserve.server.workers.supervisor import Supervisor

        load_tls(self._options)  # So that a faulty file is refused once, and not by each worker.
        return Supervisor(self._options, self.manager, self._proxy, host, sockets)


def check_options(options: ServerOptions) -> None:
    if options.transport not in TRANSPORTS:
        raise InputError(f"there is no transport {options.transport!r}: choose {' or '.join(TRANSPORTS)}")
    if options.workers > 1 and (options.transport == "grpcio" or sys.platform != "linux"):
        raise InputError("--workers needs Linux and the nghttp2 transport: leave it out, and run several servers")


def announce(addresses: dict[str, str], options: ServerOptions) -> None:
    if HTTP in addresses:
        log.info("HTTP is at %s://%s/v2", "https" if options.tls_cert else "http", addresses[HTTP])
    if METRICS in addresses:
        log.info("metrics are at http://%s/metrics", addresses[METRICS])


def warn_of_exposure(options: ServerOptions, addresses: dict[str, Address]) -> None:
    if not is_loopback(host := addresses[GRPC].host):
        if not (options.token or options.tls_client_ca):
            powers = ["run the models"] + ["load and unload them"] * bool(options.model_control)
            powers += ["read and write this user's shared memory"] * options.shared_memory
            log.warning(
                "anyone who can reach %s can %s: give --token-file or --tls-client-ca, or keep it behind a proxy",
                host,
                " and ".join(powers),
            )
        elif not options.tls_cert:
            log.warning("the token and the tensors cross the network as they are: give --tls-cert and --tls-key")
    if METRICS in addresses and not is_loopback(addresses[METRICS].host) and (options.token or options.tls_client_ca):
        log.warning("the metrics, with the names of the models, are open to all: --metrics-host 127.0.0.1 hides them")
