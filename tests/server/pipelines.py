"""Models of every kind, and the checks that they must pass with workers and on Ray."""

import json
import queue
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from itertools import accumulate, islice
from pathlib import Path

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support import ask_http, build, metric, model, put_files, put_model, scrape, wait_until
from trtserve import Client, ServerError

PRIME = 1_000_003
TENSORS = """
input { name: "x" data_type: TYPE_INT64 dims: -1 }
output { name: "y" data_type: TYPE_INT64 dims: -1 }
"""
DIGEST = """(int64[N,K] x, int64[N,1] before) => (int64[N,1] y, int64[N,1] after) {
    axes = Constant<value_ints=[1]>()  sum = ReduceSum(x, axes)  scaled = Mul(before, factor)  next = Add(scaled, sum)
    y = Mod(next, prime)  after = Identity(y)
}"""
DIGEST_CONFIG = """
max_batch_size: 8
input { name: "x" data_type: TYPE_INT64 dims: -1 }
output { name: "y" data_type: TYPE_INT64 dims: 1 }
sequence_batching {
    max_sequence_idle_microseconds: 300000000
    oldest { max_candidate_sequences: 256 }
    state {
        input_name: "before" output_name: "after" data_type: TYPE_INT64 dims: 1
        initial_state { name: "seed" data_type: TYPE_INT64 dims: 1 data_file: "seed" }
    }
}"""
CHAIN_CONFIG = """
platform: "ensemble" max_batch_size: 8
input { name: "x" data_type: TYPE_INT64 dims: -1 }
output { name: "y" data_type: TYPE_INT64 dims: 1 }
ensemble_scheduling { step {
    model_name: "digest" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "y" }
} }"""
SEED = 7
CALLER = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [self.call(request) for request in requests]

    def call(self, request):
        sequence = request.correlation_id() + 1  # Another id may have another owner.
        reply = pb.InferenceRequest(
            model_name="digest", requested_output_names=["y"], inputs=request.inputs(),
            correlation_id=sequence, flags=request.flags(),
        ).exec()
        return pb.InferenceResponse(reply.output_tensors(), error=reply.error() if reply.has_error() else None)
"""
# Its input is (replies, values in each). It writes its progress to the file that the request's id names.
COUNTER = """
import pathlib, threading
import triton_python_backend_utils as pb
from replies import reply

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.set_model_transaction_policy({"decoupled": True})
        return config

    def is_ready(self):
        return not self.unready.exists()

    def initialize(self, args):
        self.unready = pathlib.Path(args["model_repository"], "unready")
        self.first = int(pathlib.Path(args["model_repository"], "data/first").read_text())
        self.family = pb.MetricFamily(name="counted", description="Requests", kind=pb.MetricFamily.COUNTER)
        self.counted = self.family.Metric(labels={})

    def execute(self, requests):
        for request in requests:
            self.counted.increment(1)
            threading.Thread(target=self.count, args=(request,), daemon=True).start()

    def count(self, request):
        sender, (count, size) = request.get_response_sender(), request.inputs()[0].as_numpy()
        with open(request.request_id() or "/dev/null", "ab", 0) as progress:
            for number in range(count):
                if sender.is_cancelled():
                    break
                sender.send(reply(size, self.first + number))
                progress.write(b".")
            progress.write(b"!")
        error = pb.InferenceResponse(error=pb.TritonError("no count", pb.TritonError.NOT_FOUND)) if count < 0 else None
        sender.send(error, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
REPLIES = """
import numpy, triton_python_backend_utils as pb
def reply(size, number): return pb.InferenceResponse([pb.Tensor("y", numpy.full(size, number, numpy.int64))])
"""


def put_stateful(folder):
    """`digest` answers a digest of its sequence so far, which proves the order. `chain` is an ensemble of it."""
    engine = build(model(DIGEST, factor=np.int64(31), prime=np.int64(PRIME)))
    put_model(folder / "digest", engine, config=DIGEST_CONFIG)
    files = {"digest/initial_state/seed": np.int64(SEED).tobytes(), "chain/config.pbtxt": CHAIN_CONFIG.encode()}
    (folder / "chain/1").mkdir(parents=True)
    return put_files(folder, files)


def put_python(folder):
    files = {
        "caller/config.pbtxt": f'backend: "python" max_batch_size: 8 {TENSORS}',
        "caller/1/model.py": CALLER,
        "counter/config.pbtxt": f'backend: "python" {TENSORS}',
        "counter/1/model.py": COUNTER,
        "counter/1/replies.py": REPLIES,
        "counter/data/first": "100",
    }
    return put_files(folder, {name: text.encode() for name, text in files.items()})


def digests(values):
    return list(accumulate(values, lambda state, value: (31 * state + value) % PRIME, initial=SEED))[1:]


def flags(sequence, start=False, end=False):
    return {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}


def message(name, x, request_id="", **parameters):
    kinds = {bool: "bool_param", int: "int64_param", str: "string_param"}
    return service_pb2.ModelInferRequest(
        model_name=name,
        id=request_id,
        inputs=[{"name": "x", "datatype": "INT64", "shape": np.shape(x)}],
        raw_input_contents=[np.asarray(x, np.int64).tobytes()],
        parameters={key: {kinds[type(value)]: value} for key, value in parameters.items()},
    )


def first_value(reply):
    """The first value of a stream's reply, or its error."""
    return reply.error_message or int(np.frombuffer(reply.infer_response.raw_output_contents[0], np.int64)[0])


@dataclass
class Ports:
    grpc: str
    http: str
    metrics: str

    def step(self, sequence, value, name="digest", **marks):
        """Send one request on a new connection, and return its answer or its error."""
        tensor = {"name": "x", "datatype": "INT64", "shape": [1, 1], "data": [value]}
        body = {"inputs": [tensor], "parameters": flags(sequence, **marks)}
        status, reply = ask_http(self.http, "POST", f"/v2/models/{name}/infer", body)
        return reply["outputs"][0]["data"][0] if status == 200 else reply["error"]

    @contextmanager
    def stream(self):
        """Yield a function that sends a request, and the iterator of the replies. The connection is a new one."""
        requests, options = queue.SimpleQueue(), [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(self.grpc, options) as channel:
            replies = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter(requests.get, None), 60)
            try:
                yield requests.put, replies
            finally:
                requests.put(None)
                replies.cancel()

    def count(self, name, **labels):
        return metric(scrape(self.metrics), name, **labels)


def check_sequences_across_connections(ports, name):
    ids, values = [*range(1000, 1012, 2), *(["a", "é" * 40] if name != "caller" else [])], [5, 3, 8, 1, 9]
    before = ports.count("nv_inference_request_success", model="digest")
    with Client(ports.grpc) as client:

        def over_grpc(sequence, value, **marks):
            return client.infer(name, {"x": np.array([[value]])}, **flags(sequence, **marks))["y"].item()

        def by_generate(sequence, value, **marks):
            body = {"x": value, "padding": " " * 20_000, **flags(sequence, **marks)}
            return ask_http(ports.http, "POST", f"/v2/models/{name}/generate", body)[1]["y"]

        def over_http(sequence, value, **marks):
            return ports.step(sequence, value, name, **marks)

        senders = over_http, over_grpc, by_generate, over_http, over_http
        for index, (send, value, digest) in enumerate(zip(senders, values, digests(values), strict=True)):
            assert [send(each, value, start=index == 0, end=index == 4) for each in ids] == [digest] * len(ids)
    assert ports.count("nv_inference_request_success", model="digest") == before + len(ids) * len(values)
    assert "START flag" in ports.step(ids[0], 1, name)


def check_pipelined_sequences(ports, name):
    """Some requests are large, so a small one would overtake them if it could."""
    ids, values = range(2000, 2012, 2), list(range(1, 21))
    with ports.stream() as (send, replies):
        for value in values:
            for sequence in ids:
                x = [[value] + [0] * (value % 5 == 2) * 40_000]
                send(message(name, x, **flags(sequence, value == 1, value == 20)))
        answers = list(map(first_value, islice(replies, len(ids) * len(values))))
    assert answers == [digest for digest in digests(values) for _ in ids]


def check_a_refusal_ends_the_sequence(ports, name):
    with ports.stream() as (send, replies):
        for sequence in range(3000, 3010):
            for x, start in (([[1]], True), ([[[2]]], False), ([[3]], False)):
                send(message(name, x, **flags(sequence, start)))
            first, refused, next_one = map(first_value, islice(replies, 3))
            assert first == digests([1])[0] and "shape" in refused and "START flag" in str(next_one)
            assert [ports.step(sequence, 4, name, start=True), ports.step(sequence, 5, name)] == digests([4, 5])


def check_decoupled_replies(ports, **sequence):
    before = ports.count("nv_inference_request_success", model="counter")
    with Client(ports.grpc) as client:
        for count in (0, 1, 300):
            replies = client.stream("counter", {"x": np.array([count, 2])}, **sequence)
            assert [each["y"][0] for each in replies] == list(range(100, 100 + count))
        with pytest.raises(ServerError, match="no count") as raised:
            list(client.stream("counter", {"x": np.array([-1, 2])}, **sequence))
        assert raised.value.status == "NOT_FOUND"
        with pytest.raises(ServerError, match="decoupled"):
            client.infer("counter", {"x": np.array([1, 1])}, **sequence)
    status, events = ask_http(ports.http, "POST", "/v2/models/counter/generate_stream", {"x": [300, 1], **sequence})
    lines = events.decode().split("\n\n")[:-1]
    assert (status, [json.loads(each.removeprefix("data: "))["y"] for each in lines]) == (200, list(range(100, 400)))
    assert ask_http(ports.http, "POST", "/v2/models/counter/generate_stream", {"x": "text", **sequence})[0] == 400
    assert ask_http(ports.http, "POST", "/v2/models/counter/generate", {"x": [1, 1], **sequence})[1]["y"] == 100
    assert ports.count("nv_inference_request_success", model="counter") == before + 5


def check_back_pressure_and_cancellation(ports, folder, **sequence):
    """An endless request, of 1 MB a reply, stops while its client does not read, and ends when the client leaves."""
    with ports.stream() as (send, replies):
        send(message("counter", [10**9, 125_000], str(progress := Path(folder, "grpc")), **sequence))
        assert [first_value(each) for each in islice(replies, 60)] == list(range(100, 160))
        assert _settled_size(progress) < 60 + 100
        with Client(ports.grpc) as client:
            assert len(list(client.stream("counter", {"x": np.array([3, 1])}, **sequence))) == 3
    wait_until(lambda: progress.read_bytes().endswith(b"!"))

    with closing(HTTPConnection(ports.http, timeout=60)) as connection:
        body = {"id": str(progress := Path(folder, "http")), "x": [10**9, 25_000], **sequence}
        connection.request("POST", "/v2/models/counter/generate_stream", json.dumps(body))
        with connection.getresponse() as reply:
            assert reply.readline().startswith(b"data: ")
            assert _settled_size(progress) < 500
    wait_until(lambda: progress.read_bytes().endswith(b"!"))


def _settled_size(file):
    sizes = [-1, file.stat().st_size]
    while sizes[-1] != sizes[-2] and sizes[-1] < 1000:
        time.sleep(0.3)
        sizes.append(file.stat().st_size)
    return sizes[-1]
