"""Join a Ray cluster, or start one on this machine that only this server can use."""

import logging
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trtserve.core.errors import UnavailableError
from trtserve.server.ray.options import LOCAL

_KNOCK_SECONDS = 10
# Ray would take 30% of the memory. Only files go there, and what does not fit goes to disk.
_OBJECT_STORE_BYTES = 256 << 20


def _import_ray(address: str) -> None:
    """Ray reads some settings as it is imported, and its processes inherit them."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # Or a call after the shutdown would start a cluster of its own.
    if address == LOCAL:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this keeps Ray's own ports on loopback.
        # Whoever can call those ports can run code as this user.
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    try:
        import ray.serve  # noqa: F401
    except ImportError as error:
        raise UnavailableError(f"--ray needs Ray Serve ({error}): install trtserve with its extra, `.[ray]`") from None


def connect(address: str, cpus: int) -> None:
    """`cpus` is for a local cluster."""
    _import_ray(address)
    import ray

    settings = {"job_config": _job_config(), "log_to_driver": False, "logging_level": logging.ERROR}
    try:
        if address != LOCAL:
            _knock(address)
            ray.init(address, **settings)
            return
        with signals_held(), _without_api_server():
            ray.init(LOCAL, num_cpus=cpus, object_store_memory=_OBJECT_STORE_BYTES, include_dashboard=False, **settings)
    except Exception as error:
        reason = " ".join(str(error).split()).rstrip(".")
        if address == LOCAL:
            raise UnavailableError(f"Ray did not start on this machine: {reason}") from None
        raise UnavailableError(
            f"cannot join a Ray cluster at {address} ({reason}). Run `ray start` on this machine, or give --ray local"
        ) from None


@contextmanager
def signals_held() -> Iterator[None]:
    """Ray's native code cannot pass on what a handler raises. A second signal still ends the process at once."""
    received: list[int] = []

    def hold(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, hold) for number in numbers}
    try:
        yield
    finally:
        for number, action in earlier.items():
            signal.signal(number, action)
        if received:
            signal.raise_signal(received[0])


def _job_config() -> Any:
    """Ray puts the working folder first on its workers' path, where an `onnx.py` would be run in place of ONNX."""
    from ray.job_config import JobConfig

    config = JobConfig()
    serialize = config._serialize

    def with_only_our_path() -> Any:
        config._py_driver_sys_path = [folder for folder in config._py_driver_sys_path if folder in sys.path]
        return serialize()

    config._serialize = with_only_our_path
    return config


def _knock(address: str) -> None:
    """Ray would try a wrong address for minutes."""
    host, _, port = address.rpartition(":")
    if host and port.isdigit():
        socket.create_connection((host.strip("[]"), int(port)), _KNOCK_SECONDS).close()


@contextmanager
def _without_api_server() -> Iterator[None]:
    """Even with no dashboard and no usage statistics, it calls the clouds' metadata addresses, and has no switch."""
    from ray._private.node import Node

    original = Node.start_api_server
    Node.start_api_server = lambda *_, **__: None
    try:
        yield
    finally:
        Node.start_api_server = original
