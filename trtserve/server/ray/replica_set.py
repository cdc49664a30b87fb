"""The replicas, as an application of Ray Serve, which places, checks, replaces and scales them."""

import json
import logging
import re
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from trtserve.core.version import VERSION
from trtserve.server.control.worker_group import departed, summed
from trtserve.server.metrics.statistics import Reports
from trtserve.server.options import ServerOptions
from trtserve.server.ray.model_transfer import Shipment
from trtserve.server.ray.options import ClusterOptions
from trtserve.server.ray.replica import LOAD_FAILURE, Census, Replica
from trtserve.server.ray.scaling import wanted_replicas

log = logging.getLogger("trtserve")
_DEPLOYMENT = "replica"
_HEALTH_SECONDS, _CENSUS_SECONDS, _SCALE_UP_SECONDS = 1, 5, 5


class ReplicaSet:
    """Any thread may use it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.endpoints: tuple[tuple[str, int], ...] = ()  # Of those that answered the last census.
        self._handle: Any = None
        self._counter, self._lock = ThreadPoolExecutor(1, "trtserve-census"), threading.Lock()
        self._next_census: Future[Reports] | None = None
        self._last_reports: dict[str, Reports] = {}  # By replica, gone or not.
        self._remarks_seen: set[tuple[int, str]] = set()

    def resources(self) -> tuple[dict[str, float], dict[str, float]]:
        """The cluster's, and those that are free."""
        return ray.cluster_resources(), ray.available_resources()

    def put(self, content: bytes) -> Any:
        return ray.put(content)

    def deploy(self, shipments: Sequence[Shipment], options: ServerOptions, cluster: ClusterOptions) -> None:
        """It takes the place of any application of its name, which a killed server may have left."""
        logging.getLogger("ray.serve").disabled = True  # It writes to standard error, in a format of its own.
        serve.start(proxy_location="Disabled")  # Ray's own would listen on every address, with no TLS and no token.
        serve.delete(self.name)
        deployment = serve.deployment(
            Replica,
            name=_DEPLOYMENT,
            ray_actor_options={"num_cpus": options.threads, "num_gpus": cluster.gpus_per_replica},
            health_check_period_s=_HEALTH_SECONDS,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=options.exit_timeout + 1,
            max_constructor_retry_count=2,
            logging_config={"log_level": "WARNING", "enable_access_log": False},
            **_scaling(cluster),
        )
        application = deployment.bind(VERSION, shipments, options, ray.get, ray.util.get_node_ip_address)
        target = serve.RunTarget(application, self.name, route_prefix=None)
        (self._handle,) = serve.run_many([target], wait_for_applications_running=False)

    def status(self) -> tuple[int, str | None]:
        """How many replicas Ray believes to run, and why others cannot start, if so."""
        if (application := serve.status().applications.get(self.name)) is None:
            return 0, f"the application {self.name!r} was deleted from Ray Serve: start the server again"
        status = application.deployments.get(_DEPLOYMENT)
        running = sum(count for state, count in status.replica_states.items() if state == "RUNNING") if status else 0
        message = (status and status.message) or application.message
        has_failed = application.status == "DEPLOY_FAILED" or LOAD_FAILURE in message
        return running, _explained(message) if has_failed else None

    def reports(self) -> Future[Reports]:
        """From a census that starts after this call. Callers that wait together share one."""
        with self._lock:
            if (future := self._next_census) is None or future.running() or future.done():
                future = self._next_census = self._counter.submit(self._take_census)
            return future

    def close(self) -> None:
        self._counter.shutdown(cancel_futures=True)
        try:
            if self._handle is not None:
                serve.delete(self.name)
        finally:
            ray.shutdown()

    def _take_census(self) -> Reports:
        """What a replica last reported stays in the sums, so that no counter steps back."""
        answers: list[Any] = []
        if self._handle is not None:
            with suppress(RayError, RayServeException, TimeoutError):
                answers = self._handle.broadcast("census").results(timeout_s=_CENSUS_SECONDS, return_exceptions=True)
        present = {each.identity: each for each in answers if isinstance(each, Census)}
        for identity, census in present.items():
            if identity not in self._last_reports:
                self._introduce(census)
            self._last_reports[identity] = census.reports
        self.endpoints = tuple(each.endpoint for each in present.values())
        return summed([each if key in present else departed(each) for key, each in self._last_reports.items()])

    def _introduce(self, census: Census) -> None:
        log.info("a replica has started, as process %d on %s", census.process, census.endpoint[0])
        for remark in census.remarks:
            if remark not in self._remarks_seen:
                self._remarks_seen.add(remark)
                log.log(remark[0], "%s", remark[1])


def _scaling(cluster: ClusterOptions) -> dict[str, Any]:
    if cluster.fewest == cluster.most:
        return {"num_replicas": cluster.fewest}
    config = {
        "min_replicas": cluster.fewest,
        "max_replicas": cluster.most,
        "target_ongoing_requests": cluster.target_load,
        "policy": {"policy_function": wanted_replicas},
        "metrics_interval_s": _HEALTH_SECONDS,
        "look_back_period_s": _SCALE_UP_SECONDS,
        "upscale_delay_s": _SCALE_UP_SECONDS,
        "downscale_delay_s": cluster.scale_down_after,
    }
    return {"autoscaling_config": config}


def _explained(message: str) -> str:
    if found := re.search(f'{LOAD_FAILURE}(".*")', message):
        return f"a replica cannot start {json.loads(found[1])}"
    last_line = message.strip().rpartition("\n")[2]
    remedy = "install the same trtserve on every node" if "ModuleNotFoundError" in message else "see Ray's logs"
    return f"a replica cannot start ({last_line}): {remedy}"
