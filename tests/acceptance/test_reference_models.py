"""Real models, built by the command line and served to stock tritonclient."""

import queue
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from tests.support import IMAGENET, real_model, server_process
from trtserve import Client, Network
from trtserve.data.samples import read_batch

pytestmark = pytest.mark.slow
LIGHT_MODELS = Path(onnx.__file__).parent / "backend/test/data/light"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    for name, options in (("resnet18", ["--preprocess", "imagenet"]), ("minilm", [])):
        build = [sys.executable, "-m", "trtserve", "build", real_model(name), "-o", folder / f"{name}.engine"]
        subprocess.run([*build, *options], check=True)
    with server_process(folder / "log", folder) as (_, served):
        yield served


def tensors(arrays):
    return [
        triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for name, a in arrays.items()
    ]


def infer_together(client, name, requests):
    """Send them all at once. Return the results in order, and how many runs the server needed."""
    before, arrived = client.get_inference_statistics(name).model_stats[0].execution_count, queue.Queue()
    for index, arrays in enumerate(requests):
        client.async_infer(
            name, tensors(arrays), lambda result, error: arrived.put(error or result), request_id=str(index)
        )
    results = sorted((arrived.get(timeout=120) for _ in requests), key=lambda result: int(result.get_response().id))
    return results, client.get_inference_statistics(name).model_stats[0].execution_count - before


def test_resnet18_gives_onnx_runtimes_logits_alone_and_merged(address):
    """Its accuracy on all the images is in test_images.py."""
    with Client(address) as own:
        info = own.engine_info("resnet18")
    session = ort.InferenceSession(real_model("resnet18"))
    images = [read_batch(path, info, print) for path in sorted((IMAGENET / "validation").iterdir())[:32]]
    with triton.InferenceServerClient(address) as client:
        logits = np.vstack([client.infer("resnet18", tensors(image)).as_numpy("logits") for image in images])
        merged, runs = infer_together(client, "resnet18", images)
    np.testing.assert_array_equal(logits, np.vstack([session.run(None, image)[0] for image in images]))
    np.testing.assert_allclose(np.vstack([result.as_numpy("logits") for result in merged]), logits, atol=1e-4)
    assert runs < 32


def test_minilm_serves_any_length_and_merges_equal_ones(address):
    random, session = np.random.default_rng(0), ort.InferenceSession(real_model("minilm"))

    def sentence(length):
        mask = (np.arange(length) < random.integers(1, length + 1)).astype(np.int64)[None]
        return {"input_ids": random.integers(0, 30522, (1, length)), "attention_mask": mask, "token_type_ids": 0 * mask}

    requests = [sentence(length) for length in (512, 1, 7, 200, *[128, 96] * 10)]
    with triton.InferenceServerClient(address) as client:
        results, runs = infer_together(client, "minilm", requests)
    for arrays, result in zip(requests, results, strict=True):
        np.testing.assert_allclose(result.as_numpy("last_hidden_state"), session.run(None, arrays)[0], atol=1e-4)
    assert runs < len(requests)


@pytest.mark.parametrize(
    ("name", "shapes", "fused"),
    [
        ("resnet18", None, "layer1.0.conv2 + layer1.0.bn2 + layer1.0.add + layer1.0.relu"),
        ("minilm", "input_ids:1x16", "/embeddings/LayerNorm/ReduceMean + /embeddings/LayerNorm/Sub"),
    ],
)
def test_served_profiles_mention_each_node_once(address, name, shapes, fused):
    with Client(address) as client:
        layers = client.profile(name, shapes=shapes, runs=2).layers
    assert sorted(node for layer in layers for node in layer.nodes) == sorted(
        node.name for node in onnx.load(real_model(name)).graph.node
    )
    assert any(layer.name.startswith(fused) for layer in layers)


@pytest.mark.parametrize("name", ["inception_v1", "inception_v2", "densenet121", "shufflenet", "squeezenet"])
def test_googlenet_and_other_zoo_topologies_profile_with_fused_names(cli, name):
    path = LIGHT_MODELS / f"light_{name}.onnx"
    layers, names = cli("profile", path, "--runs", 1, "--json").json["layers"], Network.from_onnx(path).node_names
    assert sorted(node for layer in layers for node in layer["nodes"]) == sorted(names)
    operators = dict(zip(names, (node.op_type for node in onnx.load(path).graph.node), strict=True))
    timed = [[operators[node] for node in layer["nodes"]] for layer in layers if layer["name"] != "(optimised away)"]
    assert all(row.count("Conv") <= 1 for row in timed)
    assert sum(row[:1] == ["Conv"] and row[-1] == "Relu" for row in timed) > 10
