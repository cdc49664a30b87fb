"""A server's settings. This file imports nothing heavy, so that `--help` can show the defaults."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from trtserve.core.sizes import MAX_PIXELS

DEFAULT_MAX_REQUEST_BYTES = 256 << 20
LARGEST_REQUEST_BYTES = 2047 << 20  # gRPC and protobuf both stop just under 2 GiB.
TRANSPORTS = ("nghttp2", "grpcio")
LOG_FORMATS, LOG_LEVELS = ("text", "json"), ("debug", "info", "warning", "error")


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    transport: str = "grpcio" if sys.platform == "win32" else "nghttp2"  # uvloop does not run on Windows.
    workers: int = 1
    exit_timeout: float = 30
    exit_on_gpu_fault: bool = False
    log_format: str = "text"
    log_level: str = "info"

    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    token: bytes | None = field(default=None, repr=False)
    model_control: bool | None = None  # None: on loopback, or where clients must prove who they are.
    shared_memory: bool = False
    allowed_hosts: tuple[str, ...] = ()  # In a Host header, beside loopback's names. "*" for any.
    allowed_origins: tuple[str, ...] = ()
    metrics_host: str | None = None  # None where it is that of the other ports.

    start_with: tuple[str, ...] | None = None  # The models to load at the start. None for all.
    strict_readiness: bool = True
    watch: bool = False
    cache: bool = True
    rebuild: bool = False

    contexts: int | None = None
    threads: int | None = None
    devices: tuple[int, ...] = ()
    plugins: tuple[Path, ...] = ()
    allow_host_code: bool = False
    cuda_graphs: bool = True
    sample_layers: float = 0

    batching: bool = True
    max_batch: int | None = None  # The most rows that requests are merged into.
    rows_are_independent: bool = False  # The user's word, for bare plans.
    max_request_bytes: int = DEFAULT_MAX_REQUEST_BYTES
    max_pixels: int = MAX_PIXELS
    max_queue_requests: int = 4096
    max_queue_bytes: int = 1 << 30
