import logging
import time
from types import SimpleNamespace

import grpc
import pytest
import tritonclient.grpc as triton
import trustme
from tritonclient.grpc import service_pb2_grpc

from tests.server.local import Served
from tests.server.transport.probe import Probe
from tests.support import counting_model, heavy_model, put_model, save, serving
from trtserve.server.options import TRANSPORTS
from trtserve.server.scheduling import dynamic_batcher

MODELS = {
    "tiny": "(float[N,16] input) => (float[N,16] output) { output = Identity(input) }",
    "types": """(string[3] s, bool[2] b, int64[1] i, float f) => (string[3] s2, bool[2] b2, int64[1] i2, float f2) {
        s2 = Identity(s)  b2 = Identity(b)  i2 = Identity(i)  f2 = Identity(f)
    }""",
    "brain": "(bfloat16[2] x) => (bfloat16[2] y) { y = Identity(x) }",
    "size": "(uint8[N] x) => (int64 y) { y = Size(x) }",
    "heavy": heavy_model(),
    "counting": counting_model(),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, source in MODELS.items():
        save(folder / f"{name}.onnx", source)
    return folder


@pytest.fixture(scope="module", params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def server(models, transport):
    with serving(models, transport=transport, shared_memory=True) as running:
        yield running


@pytest.fixture(scope="module")
def address(server):
    return server.address


@pytest.fixture
def probe():
    return Probe()


@pytest.fixture
def no_errors_logged(caplog):
    yield
    records = caplog.get_records("call") + caplog.records
    assert not [caplog.handler.format(record) for record in records if record.levelno >= logging.ERROR]


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    """The files of a server on loopback, and of the authority that signed for it."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    files = SimpleNamespace(**{name: folder / f"{name}.pem" for name in ("authority", "cert", "key")})
    issued = authority.issue_cert("localhost", "127.0.0.1")
    authority.cert_pem.write_to_path(files.authority)
    issued.cert_chain_pems[0].write_to_path(files.cert)
    issued.private_key_pem.write_to_path(files.key)
    return files


@pytest.fixture
def client(address):
    with triton.InferenceServerClient(address) as opened:
        yield opened


@pytest.fixture
def channel(address):
    with grpc.insecure_channel(address) as opened:
        yield opened


@pytest.fixture
def stub(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


@pytest.fixture
def serve(monkeypatch, tmp_path):
    monkeypatch.setattr(dynamic_batcher, "INLINE_NS", 0)
    opened = []

    def start(engine, config=None, **options):
        opened.append(Served(put_model(tmp_path / str(len(opened)) / "m", engine, config=config), **options))
        return opened[-1]

    yield start
    for served in opened:
        served.model_host.close(time.monotonic())


@pytest.fixture
def exposed(monkeypatch):
    """The server takes its loopback address for a public one."""
    monkeypatch.setattr("trtserve.server.local_server.is_loopback", lambda host: False)
