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
from trtserve.core.option_names import option
from trtserve.server.ray.options import LOCAL

_CONNECT_SECONDS = 10
# Ray would take 30% of the memory. Only files go there, and what does not fit goes to disk.
_OBJECT_STORE_BYTES = 256 << 20


def connect(address: str, cpus: int) -> None:
    """Join the cluster at `address`, or start a local one with `cpus` cores."""
    # Ray reads some settings as it is imported, and its processes inherit them.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # Or a call after the shutdown would start a cluster of its own.
    if address == LOCAL:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this keeps Ray's own ports on loopback.
        # Whoever can call those ports can run code as this user.
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    try:
        import ray.serve
    except ImportError as error:
        remedy = "install trtserve with its extra, `.[ray]`"
        raise UnavailableError(f"{option('ray')} needs Ray Serve ({error}): {remedy}") from None
    settings = {"job_config": _job_config(), "log_to_driver": False, "logging_level": logging.ERROR}
    try:
        if address != LOCAL:
            _check_reachable(address)
            ray.init(address, **settings)
            return
        with deferred_signals(), _without_api_server():
            ray.init(LOCAL, num_cpus=cpus, object_store_memory=_OBJECT_STORE_BYTES, include_dashboard=False, **settings)
    except Exception as error:
        reason = " ".join(str(error).split()).rstrip(".")
        if address == LOCAL:
            raise UnavailableError(f"Ray did not start on this machine: {reason}") from None
        remedy = f"Run `ray start` on this machine, or give {option('ray', LOCAL)}"
        raise UnavailableError(f"cannot join a Ray cluster at {address} ({reason}). {remedy}") from None


@contextmanager
def deferred_signals() -> Iterator[None]:
    """Defer SIGINT and SIGTERM, whose exceptions Ray's native code cannot pass on. A second signal is not deferred."""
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


def _check_reachable(address: str) -> None:
    """Fail quickly on a wrong address, which Ray would retry for minutes."""
    host, _, port = address.rpartition(":")
    if host and port.isdigit():
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()


@contextmanager
def _without_api_server() -> Iterator[None]:
    """Disable Ray's API server, which contacts cloud metadata addresses even with the dashboard and statistics off."""
    from ray._private.node import Node

    original = Node.start_api_server
    Node.start_api_server = lambda *_, **__: None
    try:
        yield
    finally:
        Node.start_api_server = original
