"""Run a server in a child process, on loopback, for the duration of a benchmark."""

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
    """Yield the gRPC address of `Server(models, **keywords)`."""
    with closing(ChildProcess(_serve, {"models": models} | keywords, capture=True)) as child:
        try:
            port = child.receive()
        except EOFError:
            ending = child.describe_exit()
            raise UnavailableError(f"the benchmark's server {ending}: {child.output()[-1000:].strip()}") from None
        yield f"127.0.0.1:{port}"


def _serve(channel: Channel, keywords: dict[str, Any]) -> None:
    try:
        server = Server(**keywords, grpc_port=0)
        server.start()
    except TrtserveError as error:
        sys.exit(str(error))
    tune_for_serving()  # As `trtserve serve` does, whose speed the benchmark predicts.
    channel.send(server.grpc_port)
    channel.receive()  # Serve until the parent kills this process.
