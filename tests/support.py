"""Small models, and servers to put them in."""

import fcntl
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper
from prometheus_client.parser import text_string_to_metric_families

import trtserve
from trtserve.server.local_server import LocalServer
from trtserve.server.options import ServerOptions
from trtserve.server.transport.ports import GRPC, HTTP, METRICS, Address

SHARED = Path(__file__).resolve().parents[2] / "shared"
IMAGENET, COCO_DATA = SHARED / "data/imagenet", SHARED / "data/coco"
RELU = "(float[N,4] x) => (float[N,4] y) { y = Relu(x) }"


def model(text, opset=17, ir=8, functions="", **weights):
    """A model from ONNX's text syntax. Each node is named after its first output; keywords are initializers."""
    imports = f'["": {opset}, "local": 1, "com.microsoft": 1]'
    made = onnx.parser.parse_model(f"<ir_version: {ir}, opset_import: {imports}> graph {text} {functions}")
    for node in made.graph.node:
        node.name = node.output[0]
    made.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    return made


def real_model(name):
    """The path of a reference model, which is made on first use."""
    maker, cache = SHARED / "reference/make_models.py", Path(__file__).resolve().parents[1] / ".cache/models"
    if not maker.exists():
        pytest.skip(f"the reference models come from {maker}, which is absent")
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another worker may be writing it.
        if not (cache / f"{name}.onnx").exists():
            subprocess.run([sys.executable, maker, cache, name], check=True)
    return cache / f"{name}.onnx"


def save(path, source, **options):
    onnx.save(model(source, **options) if isinstance(source, str) else source, path)
    return path


def put_files(folder, files):
    """Write bytes or text under each relative path."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def put_model(folder, source, version=1, config=None):
    """Lay out a model's folder as Triton does. `source` is an engine, or what `save` takes."""
    (folder / str(version)).mkdir(parents=True, exist_ok=True)
    if isinstance(source, trtserve.Engine):
        source.save(folder / f"{version}/model.engine")
    else:
        save(folder / f"{version}/model.onnx", source)
    if config is not None:
        (folder / "config.pbtxt").write_text(config)
    return folder


def build(source, **config):
    network = trtserve.Network.from_onnx(model(source) if isinstance(source, str) else source)
    return trtserve.Builder().build(network, trtserve.BuilderConfig(**config))


def run(engine, **inputs):
    return engine.create_context().run(inputs)


def reference(source, **inputs):
    """What plain ONNX Runtime answers. Q/DQ nodes run as written, because fused ones saturate without VNNI."""
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 4
    session = ort.InferenceSession(str(source) if isinstance(source, Path) else source.SerializeToString(), options)
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True))


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def f32(values):
    return np.array(values, dtype=np.float32)


def heavy_model():
    """One product of about a billion operations for each row, between trivial nodes."""
    return model(
        """(float[N,512] x) => (float[N,512] y) {
            before = Relu(x)
            wide = Unsqueeze(before, one)
            spread = Expand(wide, shape)
            heavy = MatMul(spread, w)
            first = Gather<axis=1>(heavy, zero)
            y = Neg(first)
        }""",
        one=[1],
        shape=[1, 2048, 512],
        zero=0,
        w=floats(512, 512),
    )


def adding(amount):
    """Its answer shows which model gave it."""
    return model("(float[N,4] x) => (float[N,4] y) { y = Add(x, amount) }", amount=f32(amount))


def counting_model():
    """Takes as long as its input asks, and returns that count."""
    return model(
        """(int64 steps) => (int64 total) {
            total = Loop(steps, "", zero) <body = body (int64 i, bool going, int64 sum) => (bool still, int64 next) {
                still = Identity(going)
                next = Add(sum, one)
            }>
        }""",
        zero=0,
        one=1,
    )


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return result


def unloaded_server(*paths, **options):
    return LocalServer(paths, ServerOptions(**options), dict.fromkeys((GRPC, HTTP, METRICS), Address("127.0.0.1", 0)))


def served(server, name, version=""):
    """The model object behind a name, in a server of this process."""
    return server.registry.get(name, version)


@contextmanager
def serving(*paths, **options):
    with unloaded_server(*paths, **options) as server:
        server.load()
        yield server
    assert not server.cut_off_calls


def ask_http(address, method, path, body=None, headers=None, context=None):
    """The status and the body, which is parsed if it is JSON."""
    host, _, port = address.rpartition(":")
    kind = partial(http.client.HTTPSConnection, context=context) if context else http.client.HTTPConnection
    with closing(kind(host, int(port), timeout=60)) as connection:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        reply = connection.getresponse()
        content = reply.read()
    is_json = content and reply.getheader("content-type") == "application/json"
    return reply.status, json.loads(content) if is_json else content


def scrape(address):
    """The samples of a metrics port, as Prometheus' own parser reads them."""
    status, text = ask_http(address, "GET", "/metrics")
    assert status == 200
    return [sample for family in text_string_to_metric_families(text.decode()) for sample in family.samples]


def metric(samples, name, **labels):
    """The sum of the series with these labels. The parser adds `_total` to a counter's name."""
    found = [each for each in samples if each.name in (name, f"{name}_total") and labels.items() <= each.labels.items()]
    assert found, name
    return sum(each.value for each in found)


def other_addresses(log):
    """HTTP's and the metrics', from the log of a `server_process`."""
    return re.findall(r"(?:HTTP is|metrics are) at https?://([\d.]+:\d+)", log.read_text())


@contextmanager
def server_process(log, *arguments, python_options=()):
    """`trtserve serve` as a user runs it. Yields the process and its address."""
    command = [sys.executable, *python_options, "-m", "trtserve", "serve", *map(str, arguments), "--grpc-port", "0"]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,  # A killed server leaves its files behind.
        log.open("w") as stream,
        subprocess.Popen(command, stderr=stream, env={**os.environ, "TMPDIR": scratch}) as process,
    ):
        try:
            wait_until(lambda: "serving gRPC on" in log.read_text() or process.poll() is not None)
            found = re.search(r"serving gRPC on ([\d.]+:\d+)", log.read_text())
            assert found, log.read_text()
            yield process, found[1]
        finally:
            process.kill()
