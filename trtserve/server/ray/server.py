"""A server on Ray from start to stop."""

import logging
import math
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from trtserve.core.errors import InputError, ModelError, UnavailableError
from trtserve.core.machine import usable_cores
from trtserve.enginefile.bare import read_any
from trtserve.enginefile.container import is_engine_file
from trtserve.server.allocator import tune_for_serving
from trtserve.server.api.reflection import with_reflection
from trtserve.server.api.rest.exchange import Router
from trtserve.server.api.rest.routes import Routes
from trtserve.server.api.rest.scrapes import Scrapes
from trtserve.server.control.model_manager import first_models
from trtserve.server.local_server import announce, warn_of_exposure
from trtserve.server.metrics.prometheus import Sample
from trtserve.server.options import ServerOptions
from trtserve.server.ray.balancer import Balancer
from trtserve.server.ray.connection import connect, signals_held
from trtserve.server.ray.gateway import Answered, Gateway
from trtserve.server.ray.model_transfer import pack
from trtserve.server.ray.options import LOCAL, ClusterOptions, check_serving_options
from trtserve.server.repository.layout import ModelSources, find_models
from trtserve.server.repository.load_spec import LoadSpec, make_load_spec
from trtserve.server.transport.front_ends import FrontEnds
from trtserve.server.transport.ports import GRPC, HTTP, METRICS, Address, bind_all, bound_addresses, close_all
from trtserve.server.transport.tls import load_tls

if TYPE_CHECKING:
    from trtserve.server.ray.replica_set import ReplicaSet

log = logging.getLogger("trtserve")
_TEND_SECONDS = 0.4


class ClusterServer:
    """As `Server`: entering it listens, `load` starts the replicas, and leaving it answers what was accepted."""

    def __init__(
        self, paths: ModelSources, options: ServerOptions, addresses: dict[str, Address], cluster: ClusterOptions
    ) -> None:
        check_serving_options(options)
        load_tls(options)  # So that a faulty file is refused before Ray starts.
        names, sources = first_models(paths, options), find_models(paths).sources
        self._plans = {name: make_load_spec(name, sources[name]) for name in names}
        self._options, self._cluster, self.cut_off_calls = options, cluster, False
        self._backends = {name: _backends(plan) for name, plan in self._plans.items()}
        sockets = bind_all(addresses)
        self.addresses = bound_addresses(addresses, sockets)
        try:
            self._replica_set = _open_fleet(self.addresses[GRPC], cluster, options)
            self._gateway = gateway = Gateway(self._plans, self._send, self._replica_set.reports, options.token)
            routes = with_reflection(gateway.routes(), gateway.streams, options.token)
            routers: dict[str, Router] = {
                HTTP: Routes(routes, gateway.infer_over_http),
                METRICS: Scrapes(self._replica_set.reports, self._gauges),
            }
            self._front_ends = FrontEnds(routes, routers, addresses[GRPC].host, sockets, options)
        except BaseException:
            close_all(sockets)
            raise
        self._secret, self._serving, self._stopping = secrets.token_hex(32), 0, threading.Event()
        self._tender = threading.Thread(target=self._keep_tending, name="trtserve-fleet", daemon=True)
        self._balancer = Balancer(self._front_ends.loop.dispatcher, self._secret, options)
        self._balancer.on_change = self._on_change
        warn_of_exposure(options, addresses)

    def __enter__(self) -> "ClusterServer":
        self._front_ends.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._gateway.drain()
        self.cut_off_calls = not self._front_ends.stop(self._options.exit_timeout)
        self._stopping.set()
        if self._tender.is_alive():
            self._tender.join(self._options.exit_timeout)
        self._replica_set.close()

    def load(self) -> None:
        with signals_held():
            self._deploy()
        while not self._serving:
            with signals_held():
                failure = self._tend()
            if failure is not None and not self._replica_set.endpoints:
                raise ModelError(failure)
            time.sleep(_TEND_SECONDS / 4)
        self._tender.start()
        announce(self.addresses, self._options)
        log.info("ready: serving gRPC on %s", self.addresses[GRPC])

    def tune_process(self) -> None:
        tune_for_serving()

    def check_live(self) -> None:
        """Ray replaces a replica that has lost its GPU."""

    def _deploy(self) -> None:
        cluster = self._with_gpus(*self._replica_set.resources())
        for plan in self._plans.values():
            for warning in plan.warnings:
                log.warning("%r: %s", plan.name, warning)
        shipments = [pack(plan, self._replica_set.put) for plan in self._plans.values()]
        count = cluster.fewest if cluster.fewest == cluster.most else f"{cluster.fewest} to {cluster.most}"
        options = _for_replicas(self._options, self._secret, cluster.gpus_per_replica or 0)
        log.info(
            "starting %s replica(s) on Ray, each with %d core(s) and %g GPU(s)",
            count,
            options.threads,
            cluster.gpus_per_replica,
        )
        self._replica_set.deploy(shipments, options, cluster)

    def _send(self, path: str, body: bytes, done: Answered) -> Callable[[], None]:
        return self._balancer.send(path, body, done)

    def _on_change(self, serving: int) -> None:
        if serving < self._serving and not self._gateway.streams.draining:
            log.warning("a replica has gone, and %d serve(s)", serving)
        self._gateway.on_replicas(serving)
        self._serving = serving

    def _tend(self) -> str | None:
        """Find the replicas that the balancer lacks. Return why some cannot start, if so."""
        try:
            running, failure = self._replica_set.status()
            if not running == self._serving == len(self._replica_set.endpoints):
                self._replica_set.reports().result()
        except Exception as error:  # The replicas serve on without their controller, which Ray starts again.
            failure = f"Ray Serve's controller does not answer: {error}"
        self._balancer.dispatcher.post(partial(self._balancer.tend, self._replica_set.endpoints))
        return failure

    def _keep_tending(self) -> None:
        logged = None
        while not self._stopping.wait(_TEND_SECONDS):
            if (failure := self._tend()) not in (None, logged) and not self._stopping.is_set():
                log.error("%s", logged := failure)

    def _with_gpus(self, total: dict[str, float], free: dict[str, float]) -> ClusterOptions:
        cluster, gpus = self._cluster, self._cluster.gpus_per_replica
        needy = [name for name, backends in self._backends.items() if backends - {"cpu", None}]
        if gpus is None:
            could_use = any(None in backends for backends in self._backends.values()) and total.get("GPU")
            gpus = 1 if needy or could_use else 0
        elif needy and not gpus:
            raise InputError(f"{needy[0]!r} is an engine for a GPU: give --gpus-per-replica more than 0")
        for kind, each in (("GPU", gpus), ("CPU", self._options.threads or 1)):
            if (needed := each * cluster.fewest) > free.get(kind, 0):
                lack = f"{cluster.fewest} replica(s) need {needed:g} {kind}(s), and Ray has {free.get(kind, 0):g} free"
                if cluster.address == LOCAL and needed > total.get(kind, 0):
                    raise UnavailableError(f"{lack}: lower --replicas or --gpus-per-replica, or serve a CPU engine")
                log.warning("%s: the others start once the cluster has room", lack)
        return replace(cluster, gpus_per_replica=gpus)

    def _gauges(self) -> Iterator[Sample]:
        yield ("trtserve_replicas", "gauge", "Replicas that serve on Ray"), "", {}, self._serving


def _open_fleet(address: str, cluster: ClusterOptions, options: ServerOptions) -> "ReplicaSet":
    connect(cluster.address, max(usable_cores(), cluster.most * (options.threads or 1)))
    from trtserve.server.ray.replica_set import ReplicaSet

    return ReplicaSet(f"trtserve-{socket.gethostname()}-{address}")


def _backends(plan: LoadSpec) -> set[str | None]:
    """None for an ONNX file, which each node builds for what it has."""
    return {read_any(each.file).info.backend if is_engine_file(each.file) else None for each in plan.versions}


def _for_replicas(options: ServerOptions, secret: str, gpus: float) -> ServerOptions:
    """The clients' token and the keys stay in this process. Ray shows a replica only its own GPUs."""
    return replace(
        options,
        token=secret.encode(),
        tls_cert=None,
        tls_key=None,
        tls_client_ca=None,
        allowed_hosts=("*",),  # The gateway has checked the client's.
        rebuild=True,
        threads=options.threads or 1,
        contexts=options.contexts or 2 * max(1, int(gpus)),
        devices=tuple(range(math.ceil(gpus))),  # So that an ONNX file never falls to the CPU on one node.
    )
