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
from trtserve.server.allocator import settle_in
from trtserve.server.control.model_manager import SLOW_METHODS, Control
from trtserve.server.control.proxy import Direct, Threaded
from trtserve.server.control.watcher import Watcher
from trtserve.server.options import TRANSPORTS, ServingOptions
from trtserve.server.process import Station
from trtserve.server.repository.build_worker import Workshop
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
        options: ServingOptions,
        addresses: dict[str, Address],
        workshop: Workshop | None = None,
    ) -> None:
        check_options(options)
        host = addresses[GRPC].host
        is_private = is_loopback(host) or bool(options.token or options.tls_client_ca)
        self._options = options = replace(
            options, model_control=is_private if options.model_control is None else options.model_control
        )
        self.control = Control(paths, options)
        self._agent = Threaded(self.control, SLOW_METHODS)
        self._watcher = Watcher(paths, self.control) if options.watch else None
        sockets = bind_all(addresses)
        self.addresses = bound_addresses(addresses, sockets)
        self.address, self.cut_off_calls = self.addresses[GRPC], False
        try:
            self._processes = self._make_processes(host, sockets, workshop)
        except BaseException:
            close_all(sockets)
            raise
        warn_of_exposure(options, addresses)

    def __enter__(self) -> "Server":
        self._agent.start()
        if isinstance(self._processes, Station):
            self.control.admit(Direct(self._processes.member))
        self._processes.start()
        return self

    def __exit__(self, *exception: object) -> None:
        deadline = time.monotonic() + self._options.exit_timeout
        if self._watcher is not None:
            self._watcher.stop()
        self.control.close(0)
        answered = self._processes.stop(self._options.exit_timeout)
        self.cut_off_calls = not (self.control.close(max(deadline, time.monotonic() + _LAST_LOAD_SECONDS)) and answered)
        self._agent.close()

    def load(self) -> None:
        """Raise only if there are models and none can be loaded."""
        self.control.load_first_models()
        failures = dict(self.control.failures)
        if failures and not self.control.plans:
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
        settle_in() if isinstance(self._processes, Station) else self._processes.settle()

    def check_live(self) -> None:
        """A worker that has lost its GPU is replaced instead."""
        fault = self._processes.member.shelf.device_fault if isinstance(self._processes, Station) else None
        if fault is not None and self._options.exit_on_gpu_fault:
            raise DeviceLostError(fault)

    def _make_processes(self, host: str, sockets: Sockets, workshop: Workshop | None) -> "Station | Supervisor":
        if self._options.workers == 1:
            return Station(self._options, self._agent, host, sockets, workshop)
        from trtserve.server.workers.supervisor import Supervisor

        load_tls(self._options)  # So that a faulty file is refused once, and not by each worker.
        return Supervisor(self._options, self.control, self._agent, host, sockets)


def check_options(options: ServingOptions) -> None:
    if options.transport not in TRANSPORTS:
        raise InputError(f"there is no transport {options.transport!r}: choose {' or '.join(TRANSPORTS)}")
    if options.workers > 1 and (options.transport == "grpcio" or sys.platform != "linux"):
        raise InputError("--workers needs Linux and the nghttp2 transport: leave it out, and run several servers")


def announce(addresses: dict[str, str], options: ServingOptions) -> None:
    if HTTP in addresses:
        log.info("HTTP is at %s://%s/v2", "https" if options.tls_cert else "http", addresses[HTTP])
    if METRICS in addresses:
        log.info("metrics are at http://%s/metrics", addresses[METRICS])


def warn_of_exposure(options: ServingOptions, addresses: dict[str, Address]) -> None:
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
