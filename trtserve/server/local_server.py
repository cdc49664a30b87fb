"""One run of a server on this machine, from binding its ports to shutdown."""

import logging
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from trtserve.core.errors import DeviceLostError, ModelError
from trtserve.core.option_names import option
from trtserve.core.text import listed
from trtserve.server.allocator import tune_for_serving
from trtserve.server.control.model_manager import SLOW_METHODS, ModelManager
from trtserve.server.control.proxy import DirectProxy, ThreadedProxy
from trtserve.server.control.watcher import Watcher
from trtserve.server.models.registry import ModelRegistry
from trtserve.server.options import ServerOptions
from trtserve.server.process import ServerProcess
from trtserve.server.repository.build_worker import BuildWorker
from trtserve.server.repository.layout import ModelSources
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


class LocalServer:
    """A `ServerInstance` whose models run in this process, or in its workers."""

    def __init__(
        self,
        paths: ModelSources,
        options: ServerOptions,
        addresses: dict[str, Address],
        build_worker: BuildWorker | None = None,
    ) -> None:
        is_private = not addresses or is_loopback(options.host) or bool(options.token or options.tls_client_ca)
        self._options = options = replace(
            options, model_control=is_private if options.model_control is None else options.model_control
        )
        self.manager = ModelManager(paths, options)
        self._proxy = ThreadedProxy(self.manager, SLOW_METHODS)
        self._watcher = Watcher(paths, self.manager) if options.watch else None
        sockets = bind_all(addresses)
        self.addresses = bound_addresses(addresses, sockets)
        self.address, self.cut_off_calls = self.addresses.get(GRPC), False
        try:
            self._processes = self._make_processes(sockets, build_worker)
        except BaseException:
            close_all(sockets)
            raise
        warn_of_exposure(options, addresses)

    @property
    def registry(self) -> ModelRegistry | None:
        """The loaded models, or None if they are in the workers' processes."""
        return self._processes.model_host.registry if isinstance(self._processes, ServerProcess) else None

    def __enter__(self) -> "LocalServer":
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
        """A model that fails to load is logged. It raises only if every model fails."""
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
        serving = "serving" if self.address is None else f"serving gRPC on {self.address}"
        if not (failures and self._options.strict_readiness):
            log.info("ready: %s", serving)
        else:
            relax = option("strict_readiness", False)
            log.warning("%s, but not ready while a model has failed; %s relaxes that", serving, relax)

    def tune_process(self) -> None:
        tune_for_serving() if isinstance(self._processes, ServerProcess) else self._processes.settle()

    def check_live(self) -> None:
        fault = None if self.registry is None else self.registry.device_fault  # The supervisor replaces a worker.
        if fault is not None and self._options.exit_on_gpu_fault:
            raise DeviceLostError(fault)

    def _make_processes(self, sockets: Sockets, build_worker: BuildWorker | None) -> "ServerProcess | Supervisor":
        if self._options.workers == 1:
            return ServerProcess(self._options, self._proxy, self._options.host, sockets, build_worker)
        from trtserve.server.workers.supervisor import Supervisor

        load_tls(self._options)  # A bad file is then reported once, and not by each worker.
        return Supervisor(self._options, self.manager, self._proxy, self._options.host, sockets)


def announce(addresses: dict[str, str], options: ServerOptions) -> None:
    if HTTP in addresses:
        log.info("HTTP is at %s://%s/v2", "https" if options.tls_cert else "http", addresses[HTTP])
    if METRICS in addresses:
        log.info("metrics are at http://%s/metrics", addresses[METRICS])


def warn_of_exposure(options: ServerOptions, addresses: dict[str, Address]) -> None:
    is_authenticated = options.token or options.tls_client_ca
    if addresses.keys() - {METRICS} and not is_loopback(options.host):
        if not is_authenticated:
            powers = ["run the models"] + ["load and unload them"] * bool(options.model_control)
            powers += ["read and write this user's shared memory"] * options.shared_memory
            remedy = f"give {option('token_file')} or {option('tls_client_ca')}, or keep it behind a proxy"
            log.warning("anyone who can reach %s can %s: %s", options.host, " and ".join(powers), remedy)
        elif not options.tls_cert:
            remedy = f"give {option('tls_cert')} and {option('tls_key')}"
            log.warning("the token and the tensors cross the network unencrypted: %s", remedy)
    if METRICS in addresses and not is_loopback(addresses[METRICS].host) and is_authenticated:
        remedy = option("metrics_host", "127.0.0.1")
        log.warning("the metrics, with the names of the models, are open to all: %s hides them", remedy)
