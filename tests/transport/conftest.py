import grpc
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2_grpc

from tests.support import counting_model, heavy_model, save, serving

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


@pytest.fixture(scope="module")
def address(models):
    with serving(models) as server:
        yield server.address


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
