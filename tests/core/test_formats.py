import io
import pickle
import zipfile

import pytest

from tests.support import RELU, model


def zipped(*names):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in names:
            archive.writestr(name, b"x")
    return content.getvalue()


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234\n"
BY_CONTENT = {
    "git lfs pull": LFS_POINTER,
    "is empty": b"",
    "web page": b"\n<!DOCTYPE html><html>",
    "tf2onnx.convert --tflite": b"\x1c\0\0\0TFL3" + bytes(20),
    "tf2onnx.convert --graphdef": b"\x0a\x14\x0a\x05input\x12\x0bPlaceholder",
    "tf2onnx.convert --saved-model": b"\x08\x01\x12\x09\x0a\x07\x22\x05serve",
    "Keras": b"\x89HDF\r\n\x1a\n",
    "TensorFlow Keras": zipped("config.json", "model.weights.h5"),
    "torch.onnx.export": zipped("archive/data.pkl", "archive/version"),
    "PyTorch": pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2),
    "Caffe": b'name: "LeNet"\nlayer {\n  name: "data"\n}\n',
    "caffe2onnx": b"\x0a\x05LeNet\xa2\x06\x14\x0a\x05conv1\x12\x0bConvolution",
    "UFF": b"\x08\x01\x10\x01\x1a\x02\x0a\x00",
    "Core ML": b"\x08\x04\x12\x09\x0a\x07\x0a\x05image",
    "cut short": model(RELU).SerializeToString()[:30],
    "not an ONNX model": b"hello, world\n",
}


@pytest.mark.parametrize("words", BY_CONTENT)
def test_field_case_4_and_foreign_models_are_recognized_under_any_name(cli, tmp_path, words):
    (tmp_path / "model.onnx").write_bytes(BY_CONTENT[words])
    message = cli("build", "model.onnx", "-o", "model.engine").refusal
    assert words in message
    assert "protobuf" not in message.lower()
    assert not (tmp_path / "model.engine").exists()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("m.caffemodel", "Caffe"),
        ("m.uff", "UFF"),
        ("m.pb", "TensorFlow"),
        ("m.pth", "PyTorch"),
        ("m.mlmodel", "Core ML"),
    ],
)
def test_the_suffix_counts_when_the_content_says_nothing(cli, tmp_path, name, words):
    (tmp_path / name).write_bytes(b"\xff" * 64)
    assert words in cli("build", name, "-o", "model.engine").refusal


def test_folders(cli, tmp_path):
    for name in ("saved", "m.mlpackage", "plain"):
        (tmp_path / name).mkdir()
    (tmp_path / "saved/saved_model.pb").touch()
    assert "--saved-model" in cli("build", "saved", "-o", "m.engine").refusal
    assert "Core ML" in cli("build", "m.mlpackage", "-o", "m.engine").refusal
    assert "is a folder" in cli("build", "plain", "-o", "m.engine").refusal


def test_onnx_builds_under_a_foreign_suffix(cli, tmp_path):
    (tmp_path / "model.pb").write_bytes(model(RELU).SerializeToString())
    assert cli("build", "model.pb", "-o", "model.engine").status == 0
