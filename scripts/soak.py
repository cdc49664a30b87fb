"""Send one server a million requests on loopback, among faulty clients and reloads, and check every answer.

    python scripts/soak.py

Meanwhile the clients of `soak_pipelines.py` call the other kinds of model, and those of `awkward_clients.py` take
turns. It exits 1 on a wrong or lost answer, if the memory passes the server's budget or does not go back between the
phases, or if memory, processes, threads or descriptors keep growing.
"""

import argparse
import http.client
import itertools
import json
import os
import random
import re
import shlex
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import numpy as np
import onnx
import psutil
from awkward_clients import CLIENTS, AwkwardClients, add_awkward_models
from soak_pipelines import Pipelines, add_models
from soak_text import add_text_model

import trtserve
from trtserve.protocol.messages import INFERENCE_SERVICE, inference

PHASES, WINDOW, PATIENCE = 20, 32, 60
MAX_GROWTH_MB = 100  # For each worker. The allocator keeps tens of megabytes that large tensors have used.
BUDGET_MB = 1000
SHARED = "/memfd:", "/dev/shm/"
# How far the last phases may exceed the first half, for each worker. Pools of buffers grow to the highest load so far.
ALLOWANCES = {"megabytes": 15, "shared_megabytes": 10, "shared_descriptors": 64}
SETTLING_SECONDS = 2  # For the last connections to close, and the last crashed process to be replaced.
TABLE_ROWS = 250_000  # 4 MB of weights, so that a leak of engines shows.
MODELS = {"quick": (1, 2), "delayed": (3, 4), "passing": (5, 6)}  # What each adds, in its two forms.
AMOUNTS = MODELS | {"cached": (7, 8)}
CONFIGS = {
    "delayed": "max_batch_size: 32 dynamic_batching { max_queue_delay_microseconds: 200 }",
    "cached": "response_cache { enable: true }",
}
LENGTH = "Inference-Header-Content-Length"
GRAPH = """<ir_version: 8, opset_import: ["": 17]> graph (int64[N] ids) => (float[N,4] y) { y = Gather(table, ids) }"""


@dataclass(frozen=True)
class Request:
    number: int
    model: str
    ids: np.ndarray[Any, Any]
    is_faulty: bool  # It makes the model fail.

    @classmethod
    def make(cls, number: int) -> "Request":
        ids, is_faulty = np.arange(3 * number, 3 * number + 1 + number % 3) % TABLE_ROWS, number % 101 == 0
        model = "passing" if number % 17 == 0 else "delayed" if number % 5 == 0 else "quick"
        return cls(number, model, ids + TABLE_ROWS * is_faulty, is_faulty)

    def message(self) -> bytes:
        tensor = {"name": "ids", "datatype": "INT64", "shape": self.ids.shape}
        fields = {"model_name": self.model, "id": str(self.number), "raw_input_contents": [self.ids.tobytes()]}
        return bytes(inference.ModelInferRequest(inputs=[tensor], **fields).SerializeToString())

    def document(self) -> bytes:
        tensor = {"name": "ids", "datatype": "INT64", "shape": self.ids.shape}
        inputs = [tensor | {"parameters": {"binary_data_size": self.ids.nbytes}}]
        whole = {"id": str(self.number), "inputs": inputs, "parameters": {"binary_data_output": True}}
        return json.dumps(whole, separators=(",", ":")).encode()

    def verdict(self, reply_id: str, raw: bytes) -> str:
        right = (np.repeat(self.ids + amount, 4).astype(np.float32).tobytes() for amount in MODELS[self.model])
        return "right" if reply_id == str(self.number) and raw in right and not self.is_faulty else "WRONG"

    def verdict_on_error(self, words: str) -> str:
        if self.is_faulty and "out of data bounds" in words:
            return "refused, as it made the model fail"
        if self.model == "passing" and re.search("Request for unknown model|still loading", words):
            return "refused, as its model was unloaded"
        return f"LOST ({words[:80]})"


class Soak:
    def __init__(self, folder: Path, grpc_address: str, http_address: str) -> None:
        self.folder, self.addresses = folder, (grpc_address, http_address)
        self.tally: Counter[str] = Counter()
        self._lock, self._rng = threading.Lock(), random.Random(0)
        self._pipelines = Pipelines(folder, self.addresses, AMOUNTS, self._count)
        self._awkward_clients = itertools.cycle(CLIENTS)

    def phase(self, numbers: range) -> None:
        requests, stop = map(Request.make, numbers), threading.Event()

        def take() -> list[Request]:
            with self._lock:
                return list(itertools.islice(requests, WINDOW))

        others = self._reload, self._misbehave, self._be_awkward, *self._pipelines.clients()
        with ThreadPoolExecutor(len(others) + 3) as pool:
            disturbers = [pool.submit(each, stop) for each in others]
            try:
                for sender in [pool.submit(each, iter(take, [])) for each in (self._unary, self._stream, self._http)]:
                    sender.result()
            finally:
                stop.set()
            for each in disturbers:
                each.result()

    def _count(self, what: str) -> None:
        with self._lock:
            self.tally[what] += 1

    def _channel(self) -> grpc.Channel:
        own = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        return grpc.insecure_channel(self.addresses[0], own)

    def _connection(self) -> closing[http.client.HTTPConnection]:
        return closing(http.client.HTTPConnection(self.addresses[1], timeout=PATIENCE))

    def _unary(self, windows: Iterator[list[Request]]) -> None:
        with self._channel() as channel:
            infer = channel.unary_unary(f"/{INFERENCE_SERVICE}/ModelInfer")
            for window in windows:
                for request, call in [(each, infer.future(each.message(), PATIENCE)) for each in window]:
                    if call.exception() is not None:
                        self._count(request.verdict_on_error(call.details()))
                    else:
                        reply = inference.ModelInferResponse.FromString(call.result())
                        self._count(request.verdict(reply.id, reply.raw_output_contents[0]))

    def _stream(self, windows: Iterator[list[Request]]) -> None:
        with self._channel() as channel:
            infer = channel.stream_stream(f"/{INFERENCE_SERVICE}/ModelStreamInfer")
            for window in windows:
                for request, content in zip(window, infer(map(Request.message, window), PATIENCE), strict=True):
                    outcome = inference.ModelStreamInferResponse.FromString(content)
                    if outcome.error_message:
                        self._count(request.verdict_on_error(outcome.error_message))
                    else:
                        reply = outcome.infer_response
                        self._count(request.verdict(reply.id, reply.raw_output_contents[0]))

    def _http(self, windows: Iterator[list[Request]]) -> None:
        with self._connection() as connection:
            for request in itertools.chain.from_iterable(windows):
                head, path = request.document(), f"/v2/models/{request.model}/infer"
                connection.request("POST", path, head + request.ids.tobytes(), {LENGTH: str(len(head))})
                reply = connection.getresponse()
                content, size = reply.read(), int(reply.getheader(LENGTH, 0))
                if reply.status == http.HTTPStatus.OK:
                    self._count(request.verdict(json.loads(content[:size])["id"], content[size:]))
                else:
                    self._count(request.verdict_on_error(json.loads(content)["error"]))

    def _reload(self, stop: threading.Event) -> None:
        def post(name: str, action: str, expected: int, what: str) -> None:
            connection.request("POST", f"/v2/repository/models/{name}/{action}")
            reply = connection.getresponse()
            reply.read()
            self._count(what if reply.status == expected else f"WRONG status for one of the {what}")

        with self._connection() as connection:
            while not stop.wait(0.3):
                name = self._rng.choice(list(MODELS))
                file = self.folder / f"models/{name}/1/model.engine"
                if name == "passing":
                    post(name, "unload", 200, "unloads")
                elif self._rng.random() < 0.3:
                    file.write_bytes(b"junk")
                    post(name, "load", 400, "reloads of a broken file")
                file.write_bytes((self.folder / f"{self._rng.choice(MODELS[name])}.engine").read_bytes())
                post(name, "load", 200, "reloads")

    def _be_awkward(self, stop: threading.Event) -> None:
        while not stop.wait(1):
            self._count(AwkwardClients(*self.addresses).attempt(next(self._awkward_clients)))

    def _misbehave(self, stop: threading.Event) -> None:
        rng, request = self._rng, Request.make(5)
        body = request.document()
        posted = b"POST /v2/models/delayed/infer HTTP/1.1\r\nHost: localhost\r\n%b: %d\r\n" % (
            LENGTH.encode(),
            len(body),
        )
        posted += b"Content-Length: %d\r\n\r\n%b%b" % (len(body) + request.ids.nbytes, body, request.ids.tobytes())

        def spoilt(content: bytes) -> bytes:
            place = rng.randrange(len(content))
            return rng.choice([content, content[:place], content[:place] + rng.randbytes(1) + content[place + 1 :]])

        with ExitStack() as stalling:
            while not stop.wait(0.03):
                host, _, port = rng.choice(self.addresses).rpartition(":")
                connection = stalling.enter_context(socket.create_connection((host, int(port))))
                connection.sendall(posted * rng.randrange(3) + spoilt(posted))
                if rng.random() < 0.8:
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", rng.randrange(2), 0))
                    connection.close()
                with self._channel() as channel:  # It closes with calls open.
                    infer = channel.unary_unary(f"/{INFERENCE_SERVICE}/ModelInfer")
                    with suppress(grpc.RpcError):
                        infer(spoilt(request.message()), PATIENCE)
                    calls = [infer.future(request.message(), rng.choice([0.0003, PATIENCE])) for _ in range(4)]
                del calls
                self._count("pairs of clients that sent junk, stalled or vanished")


def make_repository(folder: Path) -> None:
    for name, amounts in AMOUNTS.items():
        (folder / f"models/{name}/1").mkdir(parents=True)
        (folder / f"models/{name}/config.pbtxt").write_text(CONFIGS.get(name, ""))
        for amount in amounts:
            model, table = onnx.parser.parse_model(GRAPH), np.repeat(np.arange(TABLE_ROWS) + amount, 4).reshape(-1, 4)
            model.graph.initializer.append(onnx.numpy_helper.from_array(table.astype(np.float32), "table"))
            engine = trtserve.Builder().build(trtserve.Network.from_onnx(model))
            engine.save(folder / f"{amount}.engine")
        engine.save(folder / f"models/{name}/1/model.engine")
    add_models(folder / "models")
    add_text_model(folder)
    add_awkward_models(folder / "models")


class Usage(NamedTuple):
    megabytes: float  # Resident.
    shared_megabytes: float
    processes: int
    threads: int
    descriptors: int
    shared_descriptors: int

    @classmethod
    def of(cls, server: psutil.Process) -> "Usage":
        time.sleep(SETTLING_SECONDS)
        family = [server, *server.children(recursive=True)]
        maps = [each for process in family for each in process.memory_maps()]
        files = [os.path.realpath(each) for process in family for each in Path(f"/proc/{process.pid}/fd").iterdir()]
        shared = sum(each.startswith(SHARED) for each in files)
        return cls(
            sum(each.memory_info().rss for each in family) / 1e6,
            sum(each.rss for each in maps if each.path.startswith(SHARED)) / 1e6,
            len(family),
            sum(each.num_threads() for each in family),
            len(files) - shared,
            shared,
        )


def peak_megabytes(server: psutil.Process, workers: int) -> float:
    """The most memory that the processes with a budget have ever held, as the kernel recorded it."""
    statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in [server] + server.children() * (workers > 1))
    return sum(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in statuses) * 1024 / 1e6


@contextmanager
def running(folder: Path, flags: list[str]) -> Iterator[tuple[Soak, psutil.Process]]:
    command, log = [sys.executable, "-m", "trtserve", "serve", folder / "models", "--grpc-port", "0"], folder / "log"
    flags = ["--allow-host-code", "--memory-budget", f"{BUDGET_MB}MB", *flags]
    with log.open("w") as stream, subprocess.Popen([*map(str, command), *flags], stderr=stream) as server:
        try:
            while not (found := re.search(r"(?s)HTTP is at http://(\S+)/v2.*serving gRPC on (\S+)", log.read_text())):
                if server.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield Soak(folder, found[2], found[1]), psutil.Process(server.pid)
        finally:
            server.terminate()
    if server.returncode or "Traceback" in log.read_text():
        sys.exit(f"the server ended with status {server.returncode}:\n{log.read_text()[-5000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--serve", default="", help="more options for `trtserve serve`")
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    bounds, started = [args.requests * phase // PHASES for phase in range(PHASES + 1)], time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        make_repository(Path(folder))
        with running(Path(folder), ["--workers", str(args.workers), *shlex.split(args.serve)]) as (soak, server):
            usages, at_start = [], peak_megabytes(server, args.workers)
            for start, end in itertools.pairwise(bounds):
                soak.phase(range(start, end))
                usages.append(Usage.of(server))
                line = (
                    "{:>9,} requests: {:.0f} MB ({:.0f} shared), {} processes, {} threads, {} + {} shared descriptors"
                )
                print(line.format(end, *usages[-1]), flush=True)
            peak = peak_megabytes(server, args.workers) - at_start
    for what, count in soak.tally.most_common():
        print(f"{count:>9,} {what}")
    series = dict(zip(Usage._fields, zip(*usages, strict=True), strict=True))
    memory, half = series["megabytes"], PHASES // 2
    growth = max(memory) - memory[0]
    print(f"Memory grew by at most {growth:.1f} MB after the first phase, in {time.monotonic() - started:.0f} s.")
    print(f"At its peak, the server held {peak:.0f} MB more than at its start, with a budget of {BUDGET_MB} MB.")
    answered = sum(count for what, count in soak.tally.items() if what.startswith(("right", "refused")))
    has_bad_verdict = any(what.startswith(("WRONG", "LOST")) for what in soak.tally)
    faults = {
        "wrong or lost answers": answered != args.requests or has_bad_verdict,
        "memory over the budget": peak > BUDGET_MB,
        "memory growth": growth >= MAX_GROWTH_MB * args.workers,
    }
    for name, values in series.items():
        faults[name] = min(values[-3:]) > max(values[:half]) + ALLOWANCES.get(name, 0) * args.workers
    sys.exit(f"FAILED: {', '.join(name for name in faults if faults[name])}" if any(faults.values()) else 0)


if __name__ == "__main__":
    main()
