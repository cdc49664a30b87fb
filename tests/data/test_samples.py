import numpy as np
import pytest
from PIL import Image

from tests.support import RELU, build, floats
from trtserve import InputError
from trtserve.data.samples import read_batch

IMAGE_MODEL = "(float[N,3,28,28] x) => (float[N,3,28,28] y) { y = Identity(x) }"


def read(path, text=RELU, notes=None, **config):
    return read_batch(path, build(text, **config).info, (notes if notes is not None else []).append)["x"]


def test_a_sample_a_stack_and_a_folder(tmp_path):
    np.save(tmp_path / "a.npy", floats(4))
    np.savez_compressed(tmp_path / "b.npz", x=floats(2, 4))
    np.savez(tmp_path / "c.npz", np.asfortranarray(floats(3, 4).astype(">f4")))
    (tmp_path / "._a.npy").write_bytes(b"left by macOS")
    (tmp_path / "notes.txt").touch()
    assert read(tmp_path / "a.npy").shape == (1, 4)
    np.testing.assert_array_equal(read(tmp_path), np.vstack([floats(4), floats(2, 4), floats(3, 4)]), strict=True)


def test_other_types_are_converted_by_value_with_a_note(tmp_path):
    np.save(tmp_path / "a.npy", np.array([0.1, 2, np.nan, np.inf]))
    notes = []
    np.testing.assert_array_equal(read(tmp_path / "a.npy", notes=notes), np.float32([[0.1, 2, np.nan, np.inf]]))
    assert notes == ["input 'x' was converted from float64 to float32, by value"]


@pytest.mark.parametrize(
    ("kind", "values"),
    [("float", [1e300]), ("int32", [2**40]), ("int64", [0.5]), ("uint8", [-1]), ("bool", [2]), ("float", ["1"])],
)
def test_values_that_would_change_are_refused(tmp_path, kind, values):
    np.save(tmp_path / "a.npy", np.array(values))
    with pytest.raises(InputError, match=r"input 'x' is .* expected"):
        read(tmp_path / "a.npy", f"({kind}[1] x) => ({kind}[1] y) {{ y = Identity(x) }}")


@pytest.mark.parametrize(
    ("name", "write", "words"),
    [
        ("a.npy", lambda path: np.save(path, np.array([{}])), "unsafe"),
        ("a.npy", lambda path: path.write_bytes(b"\x93NUMPY\x01\x00\x76\x00{'descr'"), "cannot read"),
        ("a.npz", lambda path: np.savez(path, other=floats(4)), "'other', and the model's inputs are 'x'"),
        ("a.npy", lambda path: path.touch(), "empty"),
        ("a.csv", lambda path: path.write_text("1,2,3,4"), "numpy.save"),
        ("a.png", lambda path: Image.new("RGB", (4, 4)).save(path), "preprocess='imagenet'"),
        ("folder", lambda path: path.mkdir(), "holds no"),
        ("absent.npy", lambda path: None, "does not exist"),
    ],
)
def test_faulty_data(tmp_path, name, write, words):
    write(tmp_path / name)
    with pytest.raises(InputError, match=words):
        read(tmp_path / name)


def test_the_imagenet_recipe_crops_the_middle_and_normalizes(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 48, 3), dtype=np.uint8)  # 32 is 256/224 of 28.
    Image.fromarray(pixels).save(tmp_path / "a.png")
    expected = (pixels[2:30, 10:38] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(
        read(tmp_path / "a.png", IMAGE_MODEL, preprocess="imagenet")[0], expected.transpose(2, 0, 1), atol=1e-5
    )


def test_explicit_settings_and_channels_last(tmp_path):
    Image.new("RGB", (9, 5), (10, 20, 30)).save(tmp_path / "a.png")
    text = "(uint8[N,H,W,3] x) => (uint8[N,H,W,3] y) { y = Identity(x) }"
    image = read(tmp_path / "a.png", text, preprocess="scale=1,order=bgr,size=4x6")
    assert (image.shape, image.dtype, image[0, 0, 0].tolist()) == ((1, 4, 6, 3), np.uint8, [30, 20, 10])


@pytest.mark.parametrize(
    ("mode", "gray", "suffix"),
    [("L", 128, "png"), ("RGBA", (0, 0, 0, 127), "png"), ("CMYK", (0, 0, 0, 127), "jpg"), ("I;16", 128 << 8, "png")],
)
def test_images_as_people_save_them(tmp_path, mode, gray, suffix):
    Image.new(mode, (30, 30), gray).save(tmp_path / f"a.{suffix}")
    np.testing.assert_allclose(read(tmp_path / f"a.{suffix}", IMAGE_MODEL, preprocess="scale=1"), 128, atol=1)


def test_a_image_is_turned_upright(tmp_path):
    pixels, exif = np.zeros((28, 28), np.uint8), Image.Exif()
    pixels[:14], exif[0x0112] = 255, 3  # Stored upside down.
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    assert read(tmp_path / "a.png", IMAGE_MODEL, preprocess="scale=255")[0, 0, [0, -1], 0].tolist() == [0, 1]


def test_damaged_and_enormous_images(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64), dtype=np.uint8)).save(tmp_path / "a.jpg")
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:900])
    Image.new("1", (9000, 9000)).save(tmp_path / "b.png")
    for name, words in (("a.jpg", "damaged"), ("b.png", "64,000,000 pixels")):
        with pytest.raises(InputError, match=words):
            read(tmp_path / name, IMAGE_MODEL, preprocess="imagenet")


@pytest.mark.parametrize(
    ("text", "recipe", "words"),
    [
        (IMAGE_MODEL, "imagenett", "cannot read"),
        (IMAGE_MODEL, "std=0", "cannot read"),
        (IMAGE_MODEL, "mean=1:2", "that many"),
        (IMAGE_MODEL, "size=9x9", "size that fits"),
        (RELU, "imagenet", "not an image"),
    ],
)
def test_a_recipe_is_checked_at_build_time(text, recipe, words):
    with pytest.raises(InputError, match=words):
        build(text, preprocess=recipe)
