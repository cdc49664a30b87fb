"""Whose fault a failed run is: its status, its count and its line in the log."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.server.local import errors
from tests.support import RELU, ask_http, build, f32, floats, metric, model, put_model, run, scrape, serving
from trtserve import Client, ExecutionError, InputError, ServerError
from trtserve.backends.cpu import executable
from trtserve.core.errors import OutOfMemoryError
from trtserve.protocol import status

EXPAND = "(float[1] x, int64[1] size) => (float[M] y) { y = Expand(x, size) }"
POSITIONS = model(
    """(float[1,L] x) => (float[1,L] y) {
        shape = Shape(x)  positions = Slice(table, start, shape)  y = Add(x, positions)
    }""",
    table=floats(1, 8),
    start=[0, 0],
)


def failures(server):
    samples = scrape(server.addresses["metrics"])
    return [metric(samples, "nv_inference_request_failure", reason=reason) for reason in ("OTHER", "BACKEND")]


@pytest.mark.parametrize(
    ("source", "inputs"),
    [
        (POSITIONS, {"x": floats(1, 9)}),
        (EXPAND, {"x": f32([1]), "size": np.array([-5])}),
        (EXPAND, {"x": f32([1]), "size": np.array([2**50])}),
        ("(int64[N] a, int64[N] b) => (int64[N] y) { y = Div(a, b) }", {"a": np.array([1]), "b": np.array([0])}),
        ("(string[N] s) => (float[N] y) { y = Cast<to=1>(s) }", {"s": np.array(["one"], object)}),
    ],
    ids=["too long", "negative size", "impossible size", "zero divisor", "no number"],
)
def test_shapes_or_values_that_an_operator_refuses_are_the_inputs_fault(source, inputs):
    with pytest.raises(InputError, match=r"the model refused its inputs: node 'y(/divides_by_zero)?'"):
        run(build(source), **inputs)


def test_such_a_request_is_invalid_and_counts_as_the_clients(tmp_path, caplog):
    with serving(put_model(tmp_path / "m", POSITIONS)) as server, Client(server.address) as client:
        for layer_times in (False, True):
            with pytest.raises(ServerError, match=r"node 'y' \(Add\)") as failure:
                client.infer("m", {"x": floats(1, 9)}, layer_times=layer_times)
            assert failure.value.status == "INVALID_ARGUMENT"
        body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 9], "data": [0] * 9}]}
        assert ask_http(server.addresses["http"], "POST", "/v2/models/m/infer", body)[0] == 400
        assert (failures(server), errors(caplog)) == ([3, 0], [])


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("Failed to allocate memory for requested buffer of size 4096", OutOfMemoryError),
        ("std::bad_alloc", OutOfMemoryError),
        ("Shape mismatch attempting to re-use buffer. {1,6} != {1,3}", ExecutionError),
    ],
)
def test_a_lack_of_memory_or_a_faulty_graph_is_not_the_inputs_fault(text, kind):
    start = "[ONNXRuntimeError] : 1 : FAIL : Non-zero status code returned while running Add node. Name:'y'"
    assert type(executable._failure(RuntimeError(f"{start} Status Message: {text}"), has_inputs=True)) is kind


def test_the_servers_own_fault_is_internal_and_logged_at_a_limited_rate(tmp_path, caplog, monkeypatch):
    def fail(times):
        for _ in range(times):
            with pytest.raises(ServerError, match=r"as in its config\.pbtxt") as failure:
                client.infer("m", {"x": floats(1, 3)})
            assert failure.value.status == "INTERNAL"

    now = [1.0]
    monkeypatch.setattr(status, "time", SimpleNamespace(monotonic=lambda: now[0]))
    config = 'max_batch_size: 2 output { name: "y" dims: [2, 2] reshape { shape: 4 } }'
    folder = put_model(tmp_path / "m", RELU.replace("4", "L"), config=config)
    with serving(folder) as server, Client(server.address) as client:
        fail(3)
        now[0] += 60
        fail(1)
        assert failures(server) == [0, 4]
    first, second = errors(caplog)
    assert first.startswith("'m': a request failed: the model gave the shape [1, 3]")
    assert "as did 2 more" in second
