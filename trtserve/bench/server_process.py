"""Run a server in a child process, on loopback, for the duration of a benchmark."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from trtserve.core.errors import TrtserveError, UnavailableError
from trtserve.core.subprocesses import Channel, ChildProcess
from trtserve.server.allocator import tune_for_serving
from trtserve.server.server import Server


@contextmanager
def trial_server(models: Sequence[str], **keywords: Any) -> Iterator[str]:
    """Yield the gRPC address of `Server(models, **keywords)`. `models` may also hold flags of `trtserve serve`."""
    with closing(ChildProcess(_serve, _parse_flags(models) | keywords, capture=True)) as child:
        try:
            port = child.receive()
        except EOFError:
            ending = child.describe_exit()
            raise UnavailableError(f"the benchmark's server {ending}: {child.output()[-1000:].strip()}") from None
        yield f"127.0.0.1:{port}"


def _parse_flags(arguments: Sequence[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="+")
    for flag in ("--contexts", "--max-batch", "--threads"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--device", dest="devices", type=int, action="append")
    parser.add_argument("--plugin", dest="plugins", action="append")
    parser.add_argument("--allow-host-code", action="store_true")
    parser.add_argument("--no-cuda-graphs", dest="cuda_graphs", action="store_false")
    return vars(parser.parse_args(arguments))


def _serve(channel: Channel, keywords: dict[str, Any]) -> None:
    try:
        server = Server(**keywords, grpc_port=0)
        server.start()
    except TrtserveError as error:
        sys.exit(str(error))
    tune_for_serving()  # As `trtserve serve` does, whose speed the benchmark predicts.
    channel.send(server.grpc_port)
    channel.receive()  # Serve until the parent kills this process.
