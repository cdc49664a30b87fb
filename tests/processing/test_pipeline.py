"""A preprocessor's context reaches the postprocessor in every way that an engine can be run."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import build, model, serving
from trtserve import Client, InputError, validate
from trtserve.core.tensors import TensorSpec
from trtserve.processing import pipeline
from trtserve.processing.preprocessors.image import ImagePreprocessor

# It finds the x and y of the brightest pixel of its input.
FINDER = """(float[N,1,32,32] image) => (float[N,2] point) {
    columns = ReduceMax<axes=[2], keepdims=0>(image)  rows = ReduceMax<axes=[3], keepdims=0>(image)
    x = ArgMax<axis=2, keepdims=0>(columns)  y = ArgMax<axis=2, keepdims=0>(rows)
    both = Concat<axis=1>(x, y)  point = Cast<to=1>(both)
}"""
DOTS = [((96, 48), (70, 10)), ((40, 100), (9, 80))]  # Each image's size, and the center of its dot.


@dataclass
class ToImagePixels:
    outputs: tuple[TensorSpec, ...]
    calls: list

    def postprocess(self, outputs, contexts):
        points = [
            point if geometry is None else (point + 0.5 - geometry.offset) / geometry.scale - 0.5
            for point, geometry in zip(outputs["point"], contexts or [None] * len(outputs["point"]), strict=True)
        ]
        self.calls.append(np.array(points, np.float32))
        return {"point": self.calls[-1]}


def dotted(size, center, **options):
    pixels, content = np.zeros(size[::-1], np.uint8), io.BytesIO()
    pixels[center[1] - 2 : center[1] + 3, center[0] - 2 : center[0] + 3] = 255
    Image.fromarray(pixels).save(content, "PNG", **options)
    return content.getvalue()


def is_at_the_dots(points):
    return np.abs(np.asarray(points) - [center for _, center in DOTS]).max() < 2.5


@pytest.fixture
def calls(monkeypatch):
    calls = []
    monkeypatch.setattr(pipeline, "postprocessor_for", lambda info: ToImagePixels(info.outputs, calls))
    return calls


@pytest.fixture
def engine(calls, tmp_path):
    (tmp_path / "images").mkdir()
    for number, dot in enumerate(DOTS):
        (tmp_path / f"images/{number}.png").write_bytes(dotted(*dot))
    (built := build(model(FINDER), preprocess="resize=letterbox,pad=0")).save(tmp_path / "m.engine")
    return built


def test_in_a_local_run(engine):
    assert is_at_the_dots(engine.create_context().run({"image": [dotted(*dot) for dot in DOTS]})["point"])


def test_on_the_command_line_even_among_tensors(engine, cli, tmp_path):
    tensor = np.zeros((1, 32, 32), np.float32)
    tensor[0, 5, 7] = 1
    np.save(tmp_path / "images/2.npy", tensor)
    assert cli("run", "m.engine", "-i", "images", "-o", "out.npz").status == 0
    points = np.load("out.npz")["point"]
    assert is_at_the_dots(points[:2]) and points[2].tolist() == [7, 5]


def test_in_validation_for_the_engine_and_for_its_source(engine, calls, tmp_path):
    assert validate(engine, tmp_path / "images").relative_error == 0
    assert is_at_the_dots(np.concatenate(calls[::2])) and is_at_the_dots(np.concatenate(calls[1::2]))


def test_on_a_server(engine, tmp_path):
    with serving(tmp_path / "m.engine") as server, Client(server.address) as client:
        assert is_at_the_dots(client.infer("m", {"image": [dotted(*dot) for dot in DOTS]})["point"])


@pytest.mark.parametrize("resize", ["stretch", "letterbox,pad=0", "crop,crop=0.9"])
@pytest.mark.parametrize(("orientation", "size", "dot"), [(1, (90, 60), (50, 20)), (6, (60, 90), (39, 50))])
def test_the_geometry_says_where_the_upright_image_lies(resize, orientation, size, dot):
    (exif := Image.Exif())[0x0112] = orientation
    info = build(model(FINDER), preprocess=f"resize={resize}").info
    row = ImagePreprocessor(info).preprocess(dotted((90, 60), (50, 20), exif=exif), 0)
    (geometry,), weights = row.contexts, row["image"][0, 0] / row["image"].sum()
    center = [(weights.sum(axis) * np.arange(32)).sum() for axis in (0, 1)]
    assert geometry.size == size
    np.testing.assert_allclose(center, (np.array(dot) + 0.5) * geometry.scale + geometry.offset - 0.5, atol=0.1)


def test_a_bytearray_is_a_file_too(engine):
    assert is_at_the_dots(engine.create_context().run({"image": [bytearray(dotted(*dot)) for dot in DOTS]})["point"])


@pytest.mark.parametrize(
    "value", [b"RIFF0000WEBP", b"", [b"<html>"], "cat.jpg", Path("cat.jpg"), Image.new("L", (32, 32))]
)
def test_what_is_not_an_image_file_is_told_to_be_one(engine, value):
    with pytest.raises(InputError, match="bytes of a JPEG or PNG file"):
        engine.create_context().run({"image": value})
