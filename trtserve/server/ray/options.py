"""The settings of `serve --ray`. This file imports nothing heavy."""

import re
from dataclasses import dataclass
from typing import Any

from trtserve.core.errors import InputError
from trtserve.core.option_names import option
from trtserve.server.options import ServerOptions

LOCAL = "local"
_MAX_REPLICAS = 10_000
_NOT_ON_RAY = {
    "workers": "--workers: use --replicas",
    "transport": "--transport grpcio: leave it out",
    "devices": "--device: use --gpus-per-replica",
    "watch": "--watch, because every replica serves the same files: start the server again to change them",
    "model_control": "--model-control, because every replica serves the same files: leave it out",
    "shared_memory": "--allow-shared-memory, which reaches only one machine: leave it out",
    "sample_layers": "--sample-layers: ask for layer_times on a request, or use `trtserve profile`",
}


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    address: str
    fewest: int = 1  # Replicas.
    most: int = 1
    gpus_per_replica: float | None = None  # None: 1 if a model needs a GPU, or could use one that the cluster has.
    target_load: float = 4  # The requests in progress on each replica that autoscaling aims for.
    scale_down_after: float = 300  # Seconds.

    def __post_init__(self) -> None:
        if not self.address or "://" in self.address:
            raise InputError(
                f"--ray is {self.address!r}, expected local, auto or the head's HOST:PORT. "
                "Run the server on a node of the cluster: Ray Client cannot carry requests"
            )
        gpus = self.gpus_per_replica or 0
        if not (gpus == 0 or 0.01 <= gpus <= 1 or (gpus <= 1024 and gpus > 1 and gpus % 1 == 0)):
            raise InputError(f"--gpus-per-replica is {gpus:g}, expected 0, a share from 0.01 to 1, or a whole number")
        if not (0 < self.target_load <= 1e6 and 0 <= self.scale_down_after <= 1e9):
            raise InputError("--target-load must be a number over 0, and --scale-down-after 0 or more seconds")


def cluster_options(
    ray: str | None,
    replicas: int | str | None,
    gpus_per_replica: float | None,
    target_load: float | None,
    scale_down_after: float | None,
) -> ClusterOptions | None:
    """Check the Ray keywords of `Server`. Returns None without `ray`."""
    scaling: dict[str, Any] = {"target_load": target_load, "scale_down_after": scale_down_after}
    scaling = {name: value for name, value in scaling.items() if value is not None}
    if ray is None:
        given = {"replicas": replicas, "gpus_per_replica": gpus_per_replica} | scaling
        if unused := [name for name, value in given.items() if value is not None]:
            raise InputError(f"{option(unused[0])} would have no effect without {option('ray')}: add it")
        return None
    fewest, most = _parse_replicas("1" if replicas is None else str(replicas))
    if fewest == most and scaling:
        raise InputError(
            f"{option('target_load')} and {option('scale_down_after')} are for autoscaling: "
            f"give a range, as in {option('replicas', '1..8')}"
        )
    return ClusterOptions(address=ray, fewest=fewest, most=most, gpus_per_replica=gpus_per_replica, **scaling)


def _parse_replicas(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,9})(?:\.\.(\d{1,9}))?\s*", text, re.ASCII)
    if not found or not 1 <= (fewest := int(found[1])) <= (most := int(found[2] or fewest)) <= _MAX_REPLICAS:
        raise InputError(
            f"--replicas is {text!r}, expected a number from 1 to {_MAX_REPLICAS:,}, or a range such as 2..8"
        )
    return fewest, most


def check_serving_options(options: ServerOptions) -> None:
    for name, reason in _NOT_ON_RAY.items():
        if (value := getattr(options, name)) and value != getattr(ServerOptions, name):
            raise InputError(f"--ray cannot go with {reason}")
    if options.start_with == () or not options.strict_readiness:
        raise InputError(
            "on Ray a replica serves every model or none: leave out --start-empty and --no-strict-readiness"
        )
