"""Interleaved sequences with random faults. Each answer is a digest of its sequence, so it proves the whole history."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count, islice
from uuid import uuid4

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.server.pipelines import PRIME, SEED, digests, first_value, flags, message, put_stateful
from tests.support import ask_http, put_files, serving

CLIENTS, SEQUENCES = 8, 12
WRONG_SHAPE, WRONG_COUNT, MODEL_ERROR = "shape", "count", -1
# It keeps each state at its row of the batch, and replies from another thread.
BY_ROW = f"""
import threading, numpy, triton_python_backend_utils as pb

class TritonPythonModel:
    states = {{}}

    def execute(self, requests):
        for row, request in enumerate(requests):
            x, start, ready = (pb.get_input_tensor_by_name(request, n).as_numpy() for n in ("x", "start", "ready"))
            if ready and x.min() >= 0:
                self.states[row] = (31 * ({SEED} if start else self.states[row]) + int(x.sum())) % {PRIME}
            y = pb.Tensor("y", numpy.array([[self.states.get(row, 0)]]))
            reply = pb.InferenceResponse([y], pb.TritonError("negative") if x.min() < 0 else None)
            final = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            threading.Thread(target=request.get_response_sender().send, args=(reply, final)).start()
"""
BY_ROW_CONFIG = """
backend: "python" max_batch_size: 3 instance_group { count: 2 }
input { name: "x" data_type: TYPE_INT64 dims: -1 }
output { name: "y" data_type: TYPE_INT64 dims: 1 }
sequence_batching {
    max_sequence_idle_microseconds: 200000
    control_input { name: "start" control { kind: CONTROL_SEQUENCE_START bool_false_true: [false, true] } }
    control_input { name: "ready" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } }
}"""


class RandomClient:
    """Each way to send takes a sequence's steps, and returns an answer or an error's text for each."""

    def __init__(self, server, stub, name, seed):
        self.server, self.stub, self.name, self.random = server, stub, name, random.Random(seed)
        self.ids, self.outcomes = count(1000 * seed + 1), Counter()

    def run(self):
        for _ in range(SEQUENCES):
            sequence = self.random.choice((int, str))(next(self.ids))
            self.check(sequence, ends=False)
            self.check(sequence, ends=True)
            if self.random.random() < 0.3:
                self.abandon(next(self.ids))
        return self.outcomes

    def check(self, sequence, *, ends):
        faults = [WRONG_SHAPE, WRONG_COUNT] + [MODEL_ERROR] * (self.name == "by_row")
        values = self.random.choices([*range(1, 40), *faults], k=self.random.randint(1, 12))
        steps = [(x, flags(sequence, n == 0, ends and n == len(values) - 1)) for n, x in enumerate(values)]
        answers = []
        while len(answers) < len(values):
            part = steps[len(answers) :][: self.random.randint(1, 5)]
            answers += self.random.choice((self.unary, self.pipelined, self.over_http))(part)
        good = next((n for n, answer in enumerate(answers) if isinstance(answer, str)), len(answers))
        assert answers[:good] == digests(values[:good]), (sequence, values, answers)
        assert all(isinstance(answer, str) for answer in answers[good:]), (sequence, values, answers)
        self.outcomes.update(answered=good, refused=len(answers) - good)

    def abandon(self, sequence):
        """Leave requests behind at any stage, to the harm of no other sequence."""
        requests = [self.message(1, flags(sequence, n == 0)) for n in range(5)]
        replies = self.stub.ModelStreamInfer(iter(requests), self.random.random() / 100)
        replies.exception()

    def message(self, x, marks):
        request = message(self.name, [[[1]]] if x == WRONG_SHAPE else [[1 if x == WRONG_COUNT else x]], **marks)
        request.inputs[0].shape[1] += x == WRONG_COUNT
        return request

    def unary(self, steps):
        def send(step):
            try:
                return first_value(service_pb2.ModelStreamInferResponse(infer_response=infer(self.message(*step), 60)))
            except grpc.RpcError as error:
                assert error.code() != grpc.StatusCode.DEADLINE_EXCEEDED
                return error.details()

        infer = self.stub.ModelInfer
        return list(map(send, steps))

    def pipelined(self, steps):
        replies = self.stub.ModelStreamInfer((self.message(*step) for step in steps), 60)
        return list(map(first_value, islice(replies, len(steps))))

    def over_http(self, steps):
        def send(x, marks):
            request = self.message(x, marks)
            tensor, raw = {"name": "x", "datatype": "INT64", "shape": [*request.inputs[0].shape]}, b""
            if self.random.random() < 0.5:
                tensor["data"] = np.frombuffer(request.raw_input_contents[0], np.int64).tolist()
            else:  # Only these requests are cached.
                tensor["parameters"], raw = {"binary_data_size": 8}, request.raw_input_contents[0]
            head = json.dumps({"inputs": [tensor], "parameters": marks}).encode()
            headers = {"Inference-Header-Content-Length": len(head)}
            status, reply = ask_http(address, "POST", f"/v2/models/{self.name}/infer", head + raw, headers)
            return reply["outputs"][0]["data"][0] if status == 200 else reply["error"]

        address = self.server.addresses["http"]
        return [send(*step) for step in steps]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = put_stateful(tmp_path_factory.mktemp("random"))
    return put_files(folder, {"by_row/config.pbtxt": BY_ROW_CONFIG.encode(), "by_row/1/model.py": BY_ROW.encode()})


@pytest.fixture(scope="module")
def server(folder, transport):
    with serving(folder, transport=transport, allow_host_code=True) as running:
        yield running


@pytest.mark.slow
@pytest.mark.parametrize("name", ["digest", "chain", "by_row"])
def test_no_answer_comes_from_state_that_missed_a_step(server, folder, name):
    with grpc.insecure_channel(server.address) as channel, ThreadPoolExecutor(CLIENTS) as pool:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        clients = [pool.submit(RandomClient(server, stub, name, seed).run) for seed in range(CLIENTS)]
        for _ in range(2):
            if wait(clients, 0.2).not_done:
                with (folder / name / "config.pbtxt").open("a") as config:  # An unchanged model is not loaded again.
                    config.write(f'\nparameters {{ key: "{uuid4()}" value {{}} }}')
                stub.RepositoryModelLoad(service_pb2.RepositoryModelLoadRequest(model_name=name), 60)
        outcomes = sum((client.result() for client in clients), Counter())
    assert outcomes["answered"] > 100 and outcomes["refused"] > 100
