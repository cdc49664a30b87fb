"""The public `Server`. It imports nothing heavy, so that a build worker can start before the server's own imports."""

import atexit
import logging
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtserve.backends.cpu.library import start_trial
from trtserve.core.errors import InputError, ServerError
from trtserve.core.files import StrPath
from trtserve.core.gpu_options import parse_devices, plugin_paths
from trtserve.core.option_names import option
from trtserve.core.text import quoted
from trtserve.protocol.auth import CONTROL_TOKEN_VARIABLE, TOKEN_VARIABLE
from trtserve.server.credentials.tokens import checked_tokens, read_tokens
from trtserve.server.inference_methods import InferenceMethods
from trtserve.server.options import LARGEST_REQUEST_BYTES, ServerOptions, checked_size
from trtserve.server.ray.options import cluster_options
from trtserve.server.repository.build_worker import BuildWorker, open_build_worker
from trtserve.server.repository.layout import InMemoryEngine, Source, named_source
from trtserve.server.signals import Hangups, ServerInstance, serve_until_signal
from trtserve.server.transport.origins import checked_host, checked_origin
from trtserve.server.transport.ports import GRPC, HTTP, METRICS, Address

if TYPE_CHECKING:
    from trtserve.runtime.engine import Engine
    from trtserve.server.local_server import LocalServer

log = logging.getLogger("trtserve")


class Server(InferenceMethods):
    """The server of `trtserve serve`, inside your own program. It is thread-safe.

    `infer` and `infer_async` batch requests from any number of threads and tasks. The server listens only on the
    ports that are given, installs no signal handler, and logs to the logger "trtserve". A stopped server can be
    started again.

    Example:
        with trtserve.Server(["model.engine"]) as server:
            outputs = server.infer("model", {"input": x})

        with trtserve.Server({"classifier": trtserve.Engine.load("model.engine")}, grpc_port=0) as server:
            print(server.grpc_port)

    Args:
        models: Engines, engine files, model files, folders of them and Triton model repositories. Each model is served
            under its file's stem or its folder's name. Pass a dict to choose the names.
        grpc_port, http_port, metrics_port: The ports to listen on. 0 picks a free port.
        token: The bearer token that clients must send, or several, one on each line. The default comes from
            `token_file` or TRTSERVE_TOKEN. Token files and certificates are read again when they change.
        control_token: Likewise, the token that may also load and unload models and change the server's settings.
            The default comes from `control_token_file` or TRTSERVE_CONTROL_TOKEN.

    The other keywords are the options of `trtserve serve`, with underscores. Sizes are bytes, or text such as "1GiB".
    """

    def __init__(
        self,
        models: "StrPath | Engine | Iterable[StrPath | Engine] | Mapping[str, StrPath | Engine]",
        *,
        host: str = "127.0.0.1",
        grpc_port: int | None = None,
        http_port: int | None = None,
        metrics_port: int | None = None,
        metrics_host: str | None = None,
        transport: str = ServerOptions.transport,
        workers: int = 1,
        ray: str | None = None,
        replicas: int | str | None = None,
        gpus_per_replica: float | None = None,
        target_load: float | None = None,
        scale_down_after: float | None = None,
        tls_cert: StrPath | None = None,
        tls_key: StrPath | None = None,
        tls_client_ca: StrPath | None = None,
        token: str | None = None,
        token_file: StrPath | None = None,
        control_token: str | None = None,
        control_token_file: StrPath | None = None,
        model_control: bool | None = None,
        allow_host: str | Iterable[str] | None = None,
        allow_origin: str | Iterable[str] | None = None,
        allow_shared_memory: bool = False,
        watch: bool = False,
        load_model: str | Iterable[str] | None = None,
        start_empty: bool = False,
        strict_readiness: bool = True,
        cache: bool = True,
        rebuild: bool = False,
        contexts: int | None = None,
        threads: int | None = None,
        devices: int | str | Iterable[int] | None = None,
        plugins: StrPath | Iterable[StrPath] | None = None,
        allow_host_code: bool = False,
        cuda_graphs: bool = True,
        batching: bool | str = True,
        max_batch: int | None = None,
        max_request_size: int | str = ServerOptions.max_request_bytes,
        max_pixels: int = ServerOptions.max_pixels,
        max_queue: int = ServerOptions.max_queue_requests,
        max_queue_size: int | str = ServerOptions.max_queue_bytes,
        response_cache_size: int | str = ServerOptions.response_cache_bytes,
        memory_budget: int | str | None = None,
        stuck_timeout: float = ServerOptions.stuck_timeout,
        access_log: bool = False,
        trace_endpoint: str | None = None,
        trace_rate: int = ServerOptions.trace_rate,
        sample_layers: float = 0,
        log_format: str = ServerOptions.log_format,
        log_level: str = ServerOptions.log_level,
        exit_timeout: float = ServerOptions.exit_timeout,
        exit_on_gpu_fault: bool = False,
        exit_when_not_live: bool = False,
    ) -> None:
        if start_empty and load_model:
            raise InputError(
                f"{option('start_empty', True)} and {option('load_model')} contradict each other: give one"
            )
        if batching not in (True, False, "auto", "on", "off"):
            raise InputError(f"{option('batching')} is {batching!r}, expected True, False, 'auto', 'on' or 'off'")
        self._options = ServerOptions(
            host=host,
            metrics_host=metrics_host,
            transport=transport,
            workers=workers,
            tls_cert=_path(tls_cert),
            tls_key=_path(tls_key),
            tls_client_ca=_path(tls_client_ca),
            token=_fixed_tokens("token", token, token_file, TOKEN_VARIABLE),
            token_file=_path(token_file),
            control_token=_fixed_tokens("control_token", control_token, control_token_file, CONTROL_TOKEN_VARIABLE),
            control_token_file=_path(control_token_file),
            model_control=model_control,
            allowed_hosts=tuple(map(checked_host, _strings(allow_host))),
            allowed_origins=tuple(map(checked_origin, _strings(allow_origin))),
            shared_memory=allow_shared_memory,
            watch=watch,
            start_with=() if start_empty else _strings(load_model) or None,
            strict_readiness=strict_readiness,
            cache=cache,
            rebuild=rebuild,
            contexts=contexts,
            threads=threads,
            devices=parse_devices(devices),
            plugins=plugin_paths(plugins),
            allow_host_code=allow_host_code,
            cuda_graphs=cuda_graphs,
            batching=batching not in (False, "off"),
            rows_are_independent=batching == "on",
            max_batch=max_batch,
            max_request_bytes=checked_size("max_request_size", max_request_size, 1, LARGEST_REQUEST_BYTES),
            max_pixels=max_pixels,
            max_queue_requests=max_queue,
            max_queue_bytes=checked_size("max_queue_size", max_queue_size),
            response_cache_bytes=checked_size("response_cache_size", response_cache_size),
            memory_budget_bytes=None if memory_budget is None else checked_size("memory_budget", memory_budget, 1),
            stuck_timeout=stuck_timeout,
            access_log=access_log,
            trace_endpoint=trace_endpoint,
            trace_rate=trace_rate,
            sample_layers=sample_layers,
            log_format=log_format,
            log_level=log_level,
            exit_timeout=exit_timeout,
            exit_on_gpu_fault=exit_on_gpu_fault,
            exit_when_not_live=exit_when_not_live,
        )
        self._cluster = cluster_options(ray, replicas, gpus_per_replica, target_load, scale_down_after)
        ports = {GRPC: (host, grpc_port), HTTP: (host, http_port), METRICS: (metrics_host or host, metrics_port)}
        self._addresses = {
            name: Address.checked(name, at, port) for name, (at, port) in ports.items() if port is not None
        }
        self._sources = _sources(models)
        if not self._sources:
            raise InputError("there is nothing to serve: pass at least one engine, file or folder")
        if ray is not None or workers > 1:
            self._check_for_other_processes(option("workers") if ray is None else option("ray"))
        self._running: ServerInstance | None = None
        self._cleanup, self._pid = ExitStack(), os.getpid()
        self._lifecycle, self._stop_requested = threading.Lock(), threading.Event()

    def start(self) -> None:
        """Open the ports and load the models. It returns when they are ready, and raises if none can be loaded."""
        with self._starting(), ExitStack() as cleanup:
            instance = self._new_instance(cleanup.enter_context(self._build_worker()))
            cleanup.enter_context(instance)
            instance.load()
            atexit.register(self._stop_at_exit)
            self._running, self._cleanup = instance, cleanup.pop_all()

    def stop(self) -> None:
        """Shut down gracefully: answer the accepted requests, and free the models.

        Requests that have no answer after `exit_timeout` seconds fail. A server is also stopped when Python exits.
        """
        self._stop_requested.set()
        if self._pid != os.getpid():  # A forked child has none of the server's threads.
            return
        with self._lifecycle:
            running, self._running = self._running, None
            self._cleanup.close()
            atexit.unregister(self._stop_at_exit)
        if running is not None and running.cut_off_calls:
            log.warning("the server stopped with requests that outlasted %s", option("exit_timeout"))
            atexit.register(running.wait_for_runs)

    def serve_forever(self) -> None:
        """Run as `trtserve serve` does, until SIGINT, SIGTERM or `stop`. Call it instead of `start`.

        It is for the main thread of a process that does nothing else: it handles those signals and SIGHUP, logs to
        standard error, tunes the garbage collector, and ends the process if requests outlast `exit_timeout`.
        """

        def on_ready(instance: ServerInstance) -> None:
            self._running = instance

        if threading.current_thread() is not threading.main_thread():
            raise InputError("serve_forever handles signals, so it needs the main thread: on this one, call start()")
        with self._starting(), Hangups() as hangups, self._build_worker() as build_worker:
            try:
                serve_until_signal(
                    lambda: self._new_instance(build_worker), self._options, on_ready, self._stop_requested, hangups
                )
            finally:
                self._running = None

    def __enter__(self) -> "Server":
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def grpc_port(self) -> int | None:
        """The port that gRPC is served on, or None if there is none or the server is not running."""
        return self._port(GRPC)

    @property
    def http_port(self) -> int | None:
        """The port that HTTP is served on, or None."""
        return self._port(HTTP)

    @property
    def metrics_port(self) -> int | None:
        """The port that Prometheus metrics are served on, or None."""
        return self._port(METRICS)

    def load_model(self, name: str) -> None:
        """Load one of the server's models, or reload it if its files have changed. No request is lost meanwhile."""
        self._local_server("load_model").manager.load(name)

    def unload_model(self, name: str, *, unload_dependents: bool = False) -> None:
        """Unload a model, once its accepted requests are answered.

        With `unload_dependents`, also unload the steps that were loaded only for this ensemble.
        """
        manager = self._local_server("unload_model").manager
        if name not in (known := {entry.name for entry in manager.index()}):
            raise ServerError("NOT_FOUND", f"there is no model {name!r}: this server has {quoted(sorted(known))}")
        manager.unload(name, unload_dependents)

    @contextmanager
    def _starting(self) -> Iterator[None]:
        """Hold the lifecycle lock, unless the server is in use."""
        if self._running is not None or not self._lifecycle.acquire(blocking=False):
            raise InputError("the server is already running: stop it before you start it again")
        self._pid = os.getpid()
        self._stop_requested.clear()
        try:
            yield
        finally:
            self._lifecycle.release()

    def _stop_at_exit(self) -> None:
        """Python aborts if it exits during an inference, and does not run an exit hook that another one registers."""
        running = self._running
        self.stop()
        if running is not None:
            running.wait_for_runs()

    def _local_server(self, method: str) -> "LocalServer":
        from trtserve.server.local_server import LocalServer

        if (running := self._running) is None:
            raise ServerError("UNAVAILABLE", "the server is not running: use it after start(), or in a `with` block")
        if self._pid != os.getpid():
            raise ServerError("UNAVAILABLE", "a server does not survive a fork: create and start it in this process")
        if not isinstance(running, LocalServer):
            raise InputError(f"Server.{method} does not work on Ray, where the models run in other processes")
        return running

    def _port(self, name: str) -> int | None:
        address = None if (running := self._running) is None else running.addresses.get(name)
        return None if address is None else int(address.rpartition(":")[2])

    def _check_for_other_processes(self, cause: str) -> None:
        if GRPC not in self._addresses:
            raise InputError(
                f"{cause} runs the models in other processes, which need a port: give {option('grpc_port')}"
            )
        if any(isinstance(source, Source) and source.engine for source in self._sources):
            raise InputError(f"{cause} runs the models in other processes: save each Engine, and pass its path")

    def _build_worker(self) -> AbstractContextManager[BuildWorker | None]:
        """Start the child processes that prepare for loading, while this one imports the server."""
        if self._cluster is None:
            start_trial()
        builds_here = self._cluster is None and self._options.workers == 1 and self._options.start_with != ()
        return open_build_worker([each for each in self._sources if isinstance(each, Path)] if builds_here else ())

    def _new_instance(self, build_worker: BuildWorker | None) -> ServerInstance:
        if self._cluster is not None:
            from trtserve.server.ray.server import ClusterServer

            return ClusterServer(self._sources, self._options, self._addresses, self._cluster)
        from trtserve.server.local_server import LocalServer

        return LocalServer(self._sources, self._options, self._addresses, build_worker)


def _sources(models: Any) -> list[Path | Source]:
    if isinstance(models, Mapping):
        return [_source(model, name) for name, model in models.items()]
    is_one = isinstance(models, str | bytes | os.PathLike) or not isinstance(models, Iterable)
    return [_source(model, None) for model in ([models] if is_one else models)]


def _source(model: Any, name: str | None) -> Path | Source:
    if isinstance(model, str | os.PathLike):
        path = Path(model).absolute()  # The program may change its working directory while the server runs.
        return path if name is None else named_source(name, path)
    from trtserve.runtime.engine import Engine, loaded_engine

    if not isinstance(model, Engine):
        raise InputError(f"a model to serve is a path or an Engine, not {type(model).__name__}")
    loaded = loaded_engine(model)
    path = Path(loaded.origin)
    return named_source(path.stem if name is None else name, path, InMemoryEngine(loaded.file, loaded.options))


def _fixed_tokens(name: str, given: str | None, file: StrPath | None, variable: str) -> bytes | None:
    """Return the tokens of a keyword, or else of the environment. A file is only checked: it is read at each start."""
    if given is not None and file is not None:
        raise InputError(f"give either {option(name)} or {option(f'{name}_file')}, not both")
    if file is not None:
        read_tokens(Path(file))
        return None
    if given is not None:
        return checked_tokens(given, option(name))
    return checked_tokens(os.environ[variable], variable) if variable in os.environ else None


def _path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path).absolute()


def _strings(given: str | Iterable[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())
