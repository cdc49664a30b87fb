from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from trtserve.cli.options import AllowHostCode, CudaGraphs, Plugins, option
from trtserve.core.errors import InputError
from trtserve.core.sizes import format_size, parse_size
from trtserve.server.options import LARGEST_REQUEST_BYTES, LOG_FORMATS, LOG_LEVELS, ServerOptions
from trtserve.server.ray.options import ClusterOptions, parse_replicas

if TYPE_CHECKING:
    from trtserve.server.transport.ports import Address

_DEFAULT_PORTS = {"http": 8000, "metrics": 8002}
_BATCHING = {"auto": ["--batching"], "on": ["--batching", "--independent-rows"], "off": ["--no-batching"]}


class ServeCommand(TyperCommand):
    """`--batching` is a flag, and may also take a word. The parser has no such kind of option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            if words[-1:] == ["--batching"] and word in _BATCHING:
                words[-1:] = _BATCHING[word]
            else:
                words += _BATCHING.get(word.removeprefix("--batching="), [word]) if "=" in word else [word]
        return super().parse_args(ctx, words)


def _port(text: str) -> Any:
    return option("PORT", text, min=0, max=65535)


def _size(count: int) -> str:
    return format_size(count).replace(" ", "")


def serve(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...", help="Engine files, ONNX files, folders of them, or Triton model repositories."
        ),
    ],
    host: Annotated[str, option("ADDRESS", "The address to listen on.")] = "127.0.0.1",
    grpc_port: Annotated[int, _port("0 takes a free port, and makes that the default of the other two.")] = 8001,
    http_port: Annotated[int | None, _port("By default, 8000.")] = None,
    metrics_port: Annotated[int | None, _port("By default, 8002.")] = None,
    metrics_host: Annotated[str | None, option("ADDRESS", "Another address for the metrics.")] = None,
    http: Annotated[bool, typer.Option(help="Serve KServe v2 over HTTP too.")] = True,
    metrics: Annotated[bool, typer.Option(help="Serve Prometheus metrics.")] = True,
    transport: Annotated[
        str, option("NAME", "The gRPC front end: nghttp2, or the slower grpcio.")
    ] = ServerOptions.transport,
    workers: Annotated[
        int, option("N", "Processes that serve, each with its own copy of the models.", min=1, max=256)
    ] = 1,
    ray: Annotated[
        str | None, option("local|ADDRESS", "Run the models on Ray Serve: a new local cluster, or one to join.")
    ] = None,
    replicas: Annotated[
        str | None, option("N[..N]", "On Ray: how many, or the range to scale in. By default, 1.")
    ] = None,
    gpus_per_replica: Annotated[
        float | None, option("N", "On Ray: such as 0.5 or 2. By default 1, if the models can use a GPU.")
    ] = None,
    target_load: Annotated[
        float | None, option("N", "On Ray: scale to so many open requests on each replica. By default, 4.")
    ] = None,
    scale_down_after: Annotated[
        float | None, option("SECONDS", "On Ray: how long the load must stay low. By default, 300.")
    ] = None,
    tls_cert: Annotated[Path | None, option("FILE", "Serve TLS with this PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, option("FILE", "The certificate's PEM key.")] = None,
    tls_client_ca: Annotated[
        Path | None, option("FILE", "Accept only clients that this authority has signed for.")
    ] = None,
    token_file: Annotated[
        Path | None, option("FILE", "Ask clients for this bearer token. Or set TRTSERVE_TOKEN.")
    ] = None,
    model_control: Annotated[
        bool | None, typer.Option(help="Let clients load and unload. By default, on loopback or with authentication.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, option("NAME", "Answer requests for this host name too, or * for any. It may be repeated.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, option("URL", "Answer web pages of this origin too, or * for any. It may be repeated.")
    ] = None,
    shared_memory: Annotated[
        bool, typer.Option("--allow-shared-memory", help="Let clients pass tensors in system shared memory.")
    ] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Load, reload and unload as the files change.")] = False,
    load_model: Annotated[list[str] | None, option("NAME", "Start with only this model. It may be repeated.")] = None,
    start_empty: Annotated[bool, typer.Option("--start-empty", help="Load nothing until a client asks.")] = False,
    strict_readiness: Annotated[bool, typer.Option(help="Be ready only once every model has loaded.")] = True,
    cache: Annotated[bool, typer.Option(help="Keep the engines that are built from ONNX files.")] = True,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Rebuild an engine that is for another TensorRT or another GPU.")
    ] = False,
    contexts: Annotated[
        int | None, option("N", "Runs of one model that may overlap. By default, 2 to 8.", min=1, max=256)
    ] = None,
    threads: Annotated[
        int | None, option("N", "CPU threads for one run. By default, one per core.", min=1, max=1024)
    ] = None,
    device: Annotated[list[str] | None, option("N[,N]", "The GPUs to spread each model's contexts over.")] = None,
    plugins: Plugins = None,
    allow_host_code: AllowHostCode = False,
    cuda_graphs: CudaGraphs = True,
    batching: Annotated[
        bool,
        typer.Option(
            help="Merge waiting requests, where rows are independent. `--batching on` says that a bare plan's are."
        ),
    ] = True,
    max_batch: Annotated[
        int | None, option("N", "Merge into at most so many rows, and build ONNX files to take them.", min=1)
    ] = None,
    rows_are_independent: Annotated[bool, typer.Option("--independent-rows", hidden=True)] = False,
    max_request_size: Annotated[str, option("SIZE", "The most tensor data in one request.")] = _size(
        ServerOptions.max_request_bytes
    ),
    max_pixels: Annotated[
        int, option("N", "The most pixels in one JPEG or PNG file.", min=1, max=ServerOptions.max_pixels)
    ] = ServerOptions.max_pixels,
    max_queue: Annotated[
        int, option("N", "The most requests that wait for one model.", min=1)
    ] = ServerOptions.max_queue_requests,
    max_queue_size: Annotated[str, option("SIZE", "The most tensor data in them.")] = _size(
        ServerOptions.max_queue_bytes
    ),
    sample_layers: Annotated[float, option("SHARE", "Time the layers of this share of runs, such as 0.01.")] = 0,
    log_format: Annotated[str, option("NAME", "text or json.")] = ServerOptions.log_format,
    log_level: Annotated[str, option("NAME", "debug, info, warning or error.")] = ServerOptions.log_level,
    exit_timeout: Annotated[
        float, option("SECONDS", "How long a shutdown or an unload waits for accepted requests.", min=0, max=86400)
    ] = ServerOptions.exit_timeout,
    exit_on_gpu_fault: Annotated[
        bool, typer.Option("--exit-on-gpu-fault", help="Exit 1 after a fatal CUDA error, in order to be restarted.")
    ] = False,
) -> None:
    """Serve models over gRPC and HTTP (KServe v2), each under its file's stem or its folder's name."""
    arguments = dict(locals())
    options = _options(arguments)

    if (cluster := _cluster(arguments)) is not None:
        from trtserve.server.ray.server import ClusterServer
        from trtserve.server.signals import serve_until_signal

        serve_until_signal(partial(ClusterServer, paths, options, _addresses(arguments), cluster), options)
        return

    from trtserve.server.repository.build_worker import open_build_worker

    with open_build_worker(paths if workers == 1 and not start_empty else ()) as build_worker:
        from trtserve.server.server import Server
        from trtserve.server.signals import serve_until_signal

        serve_until_signal(partial(Server, paths, options, _addresses(arguments), build_worker), options)


def _cluster(given: Mapping[str, Any]) -> ClusterOptions | None:
    names = ("replicas", "gpus_per_replica", "target_load", "scale_down_after")
    chosen = {name: given[name] for name in names if given[name] is not None}
    if given["ray"] is None:
        if chosen:
            raise InputError(f"--{next(iter(chosen)).replace('_', '-')} would have no effect without --ray: add it")
        return None
    fewest, most = parse_replicas(chosen.pop("replicas", "1"))
    if fewest == most and chosen.keys() - {"gpus_per_replica"}:
        raise InputError(
            "--target-load and --scale-down-after are for autoscaling: give a range, as in --replicas 1..8"
        )
    return ClusterOptions(address=given["ray"], fewest=fewest, most=most, **chosen)


def _options(given: Mapping[str, Any]) -> ServerOptions:
    from trtserve.core.gpu_options import parse_devices, plugin_paths
    from trtserve.protocol.auth import read_token
    from trtserve.server.transport.origins import checked_host, checked_origin

    if not 0 < (limit := parse_size(given["max_request_size"])) <= LARGEST_REQUEST_BYTES:
        raise InputError(
            f"--max-request-size must be from 1 byte to {LARGEST_REQUEST_BYTES >> 20}MiB, which is gRPC's limit"
        )
    if not 0 <= given["sample_layers"] <= 1:
        raise InputError(f"--sample-layers is a share from 0 to 1, not {given['sample_layers']}: 1% is 0.01")
    for name, known in (("log_format", LOG_FORMATS), ("log_level", LOG_LEVELS)):
        if given[name] not in known:
            raise InputError(f"--{name.replace('_', '-')} is {given[name]!r}, expected one of {', '.join(known)}")
    if given["start_empty"] and given["load_model"]:
        raise InputError("--start-empty and --load-model contradict each other: give one")
    same = {field.name: given[field.name] for field in fields(ServerOptions) if field.name in given}
    others = {
        "token": read_token(given["token_file"]),
        "allowed_hosts": tuple(map(checked_host, given["allow_host"] or ())),
        "allowed_origins": tuple(map(checked_origin, given["allow_origin"] or ())),
        "start_with": () if given["start_empty"] else tuple(given["load_model"] or ()) or None,
        "devices": parse_devices(",".join(given["device"]) if given["device"] else None),
        "plugins": plugin_paths(given["plugins"]),
        "max_request_bytes": limit,
        "max_queue_requests": given["max_queue"],
        "max_queue_bytes": parse_size(given["max_queue_size"]),
    }
    return ServerOptions(**same | others)


def _addresses(given: Mapping[str, Any]) -> "dict[str, Address]":
    from trtserve.server.transport.ports import GRPC, Address

    addresses = {GRPC: Address(given["host"], given["grpc_port"])}
    for name, usual in _DEFAULT_PORTS.items():
        port, host = given[f"{name}_port"], given.get(f"{name}_host")
        if not given[name]:
            if port is not None or host is not None:
                raise InputError(f"--no-{name} leaves no use for its port or its host: give one or the other")
        elif port is None:
            addresses[name] = Address(host or given["host"], usual if given["grpc_port"] else 0)
        else:
            addresses[name] = Address(host or given["host"], port)
    return addresses
