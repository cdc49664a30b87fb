import os
import sys
import uuid
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, shared_memory

from tests.support import floats, save, serving, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")
SIZE = 256


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    source = "(float[N,4] a, float[N,4] b) => (float[N,4] y, float[N,4] z) { y = Add(a, b)  z = Sub(a, b) }"
    with serving(save(tmp_path_factory.mktemp("m") / "m.onnx", source), shared_memory=True) as running:
        yield running


class Shared:
    """A client, and memory whose bytes 64 to 192 it has registered as "r"."""

    def __init__(self, library, address):
        self.library, self.client = library, library.InferenceServerClient(address)
        self.key = f"/trtserve-test-{uuid.uuid4().hex}"
        self.handle = shared_memory.create_shared_memory_region("r", self.key, SIZE)
        self.file = Path("/dev/shm" + self.key)
        self.client.register_system_shared_memory("r", self.key, 128, 64)

    def values(self):
        return np.fromfile(self.file, np.float32)

    def infer(self, a=("r", 16, 0), y=("r", 16, 112)):
        inputs = [self.library.InferInput(name, [1, 4], "FP32") for name in "ab"]
        outputs = [self.library.InferRequestedOutput(name) for name in "yz"]
        inputs[0].set_shared_memory(*a)
        inputs[1].set_data_from_numpy(np.ones((1, 4), np.float32))
        outputs[0].set_shared_memory(*y)
        return self.client.infer("m", inputs, outputs=outputs)


@pytest.fixture(params=["grpc", "http"])
def shared(server, request):
    made = Shared(getattr(tritonclient, request.param), server.addresses[request.param])
    yield made
    made.client.unregister_system_shared_memory()
    made.client.close()
    shared_memory.destroy_shared_memory_region(made.handle)


def test_tensors_in_shared_memory_mix_with_others_and_nothing_else_is_written(shared):
    for seed in range(3):
        expected = floats(SIZE // 4, seed=seed)
        shared_memory.set_shared_memory_region(shared.handle, [expected])
        np.testing.assert_array_equal(shared.infer().as_numpy("z")[0], expected[16:20] - 1)
        expected[44:48] = expected[16:20] + 1
        np.testing.assert_array_equal(shared.values(), expected)


@pytest.mark.parametrize(
    ("places", "words"),
    [
        ({"a": ("r", 16, 113)}, "within its 128 bytes"),
        ({"a": ("r", 16, 2**63 - 1)}, "within its 128 bytes"),
        ({"a": ("r", 16, -16)}, "expected 0 or more"),
        ({"a": ("r", -1, 16)}, "expected 0 or more"),
        ({"a": ("r", 12, 0)}, "12 bytes, expected 16"),
        ({"a": ("absent", 16, 0)}, "no shared memory region 'absent'"),
        ({"y": ("r", 16, 113)}, "within its 128 bytes"),
        ({"y": ("r", 16, -1)}, "expected 0 or more"),
        ({"y": ("r", 15, 0)}, "raise its shared_memory_byte_size"),
    ],
)
def test_every_offset_is_checked(shared, places, words):
    with pytest.raises(InferenceServerException, match=words):
        shared.infer(**places)
    assert not shared.values().any()


def test_faulty_registrations(shared, tmp_path):
    (tmp_path / "private").write_bytes(bytes(SIZE))
    link = Path(f"{shared.file}-link")
    link.symlink_to(tmp_path / "private")
    try:
        for arguments, words in [
            (("r", shared.key, 8), "already registered"),
            (("s", shared.key, SIZE, 1), "expected at most its 256"),
            (("s", shared.key, 2**63, 2**63), "expected at most its 256"),
            (("s", f"{shared.key}-absent", 8), "create it first"),
            (("s", f"/../..{tmp_path}/private", 8), "not a shared memory key"),
            (("s", link.name, 8), "cannot open"),
            (("s" * 256, shared.key, 8), "at most 255"),
        ]:
            with pytest.raises(InferenceServerException, match=words):
                shared.client.register_system_shared_memory(*arguments)
    finally:
        link.unlink()
    status = shared.client.get_system_shared_memory_status()
    assert (status[0]["byte_size"] if isinstance(status, list) else status.regions["r"].byte_size) == 128
    assert shared.infer()


def test_memory_that_shrinks_fails_only_its_request(shared):
    os.truncate(shared.file, 70)
    with pytest.raises(InferenceServerException, match="has shrunk"):
        shared.infer()
    os.truncate(shared.file, SIZE)
    assert shared.infer()


def test_an_unregistered_region_is_gone_and_closed(shared):
    def holders():
        return sum(each.path == str(shared.file) for each in psutil.Process().open_files())

    shared.infer()
    before = holders()
    shared.client.unregister_system_shared_memory("r")
    with pytest.raises(InferenceServerException, match="no shared memory region 'r'"):
        shared.infer()
    wait_until(lambda: holders() == before - 1)
