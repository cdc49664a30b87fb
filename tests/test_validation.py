import numpy as np
import pytest
from PIL import Image

from tests.precision.models import images, resnet
from tests.support import RELU, build, f32, floats, model, reference, run, save
from trtserve import InputError, validate
from trtserve.precision.accuracy.error_sums import ErrorSums
from trtserve.precision.accuracy.top1 import Top1Counts, wilson_interval


@pytest.fixture(scope="module")
def engine():
    return build(resnet(), int8=True, calib=images(2) / 2)  # Poor on purpose, so that the answers differ.


def test_every_figure_is_what_numpy_gives(engine, tmp_path):
    x = images(30, seed=5) * 4
    found, wanted = (outputs["y"].astype(np.float64) for outputs in (run(engine, x=x), reference(resnet(), x=x)))
    labels = np.where(np.arange(30) % 3, wanted.argmax(1), 0)
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "labels.csv").write_text("file,label\n" + "".join(f"x.npy,{label}\n" for label in labels))
    result = validate(engine, tmp_path / "x.npy", labels=tmp_path / "labels.csv")
    expected = {
        "samples": 30,
        "relative_error": np.linalg.norm(found - wanted) / np.linalg.norm(wanted),
        "rmse": np.sqrt(np.mean((found - wanted) ** 2)),
        "mae": np.mean(np.abs(found - wanted)),
        "cosine": np.vdot(found, wanted) / np.linalg.norm(found) / np.linalg.norm(wanted),
        "agreement": np.mean(found.argmax(1) == wanted.argmax(1)),
        "accuracy": np.mean(found.argmax(1) == labels),
        "reference_accuracy": np.mean(wanted.argmax(1) == labels),
    }
    assert {name: getattr(result, name) for name in expected} == pytest.approx(expected, rel=1e-4)
    assert 0 < result.agreement < 1
    confusion = np.zeros((10, 10), int)
    np.add.at(confusion, (labels, found.argmax(1)), 1)
    np.testing.assert_array_equal(result.confusion, confusion)


def test_images_in_nested_folders_with_a_spreadsheets_labels(cli, tmp_path):
    text = "(float[N,3,4,4] x) => (float[N,3] y) { p = GlobalAveragePool(x)  y = Flatten(p) }"
    cli("build", save(tmp_path / "m.onnx", text), "-o", "m.engine", "--fp16", "--preprocess", "scale=255")
    for name, color in (("red/a.PNG", "red"), ("green/a.JPG", "green"), ("green/deep/é.jpeg", "blue")):
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 7), color).save(path)
    (tmp_path / "data/Thumbs.db").write_bytes(b"stray")
    table = "Colors\r\n\r\n Label ;File;Note\r\n0;red\\a.PNG;\r\n1,0;./green/a.JPG;x\r\n1;é.jpeg;\r\n;;\r\n"
    (tmp_path / "labels.csv").write_bytes(table.encode("utf-8-sig"))
    report = cli("validate", "m.engine", "--data", "data", "--labels", "labels.csv", "--json").json
    assert (report["samples"], report["agreement"], report["accuracy"]) == (3, 1, pytest.approx(2 / 3))
    assert (report["confusion"], report["class_names"]) == ([[1, 0, 0], [0, 1, 1], [0, 0, 0]], [])
    out = cli("validate", "m.engine", "--data", "data", "--labels", "labels.csv").out
    assert all(words in out for words in ("66.7%", "RMSE", "Label \\ engine", "passed"))


def test_parts_are_followed_through_reshapes_and_nested_concatenations():
    source = model(
        """(float[N,2,3] x) => (float[N,3,6] y, float[N,2,3] other) {
            wide = Mul(x, thousand)
            fine = Mul(x, speck)
            inner = Concat<axis=1>(wide, fine)
            outer = Concat<axis=1>(x, inner)
            turned = Transpose<perm=[0,2,1]>(outer)
            y = Reshape(turned, shape)
            other = Neg(x)
        }""",
        thousand=f32(1000),
        speck=f32(1e-9),
        shape=[-1, 3, 6],
    )
    result = validate(build(source, layer_precision="fine=fp16"), floats(3, 2, 3))
    errors = {output.name: output.relative_error for output in result.outputs}
    assert errors == {"y[x]": 0, "y[wide]": 0, "y[fine]": 1, "other": 0}
    assert result.first_jump.node == "fine"


def test_outputs_whose_shape_changes_or_that_hold_text_or_a_mask():
    source = model(
        """(float[1,4] x) => (int64[2,K] places, string[1,4] text, float[1,4] logarithm) {
            r = Relu(x)
            places = NonZero(r)
            text = Cast<to=8>(x)
            logarithm = Log(x)
        }"""
    )
    result = validate(build(source, layer_precision="r=fp16"), f32([[0, 1, 1e-9, 2]]))
    assert [output.relative_error for output in result.outputs] == [1, 0, 0]
    assert result.non_finite == 0


def test_an_fp32_engine_equals_its_source_and_a_short_last_batch_is_not_counted_twice():
    result = validate(build(resnet(), shapes="x:4x3x16x16"), images(6))
    assert (result.samples, result.agreement, result.first_jump, result.failures) == (6, 1, None, ())
    assert (result.relative_error < 1e-5, np.sum(result.confusion)) == (True, 6)


@pytest.mark.parametrize("last", ["Slice(joined, start, end, axis)", "Gather<axis=1>(joined, picked)"])
def test_parts_are_followed_through_selections(last):
    body = f"fine = Mul(x, speck)  joined = Concat<axis=1>(x, fine)  y = {last}"
    constants = {"speck": f32(1e-9), "start": [1], "end": [4], "axis": [1], "picked": [0, 1, 3]}
    engine = build(model(f"(float[N,2] x) => (float[N,3] y) {{ {body} }}", **constants), layer_precision="fine=fp16")
    assert {each.name: each.relative_error for each in validate(engine, floats(3, 2)).outputs} == {
        "y[x]": 0,
        "y[fine]": 1,
    }


def test_the_output_that_agrees_least_counts_and_labels_go_to_the_one_they_fit(tmp_path):
    body = "box = Neg(x)  y = Add(x, big)  index = ArgMax<axis=1>(y)"
    source = model(f"(float[N,4] x) => (float[N,4] box, float[N,4] y, int64[N,1] index) {{ {body} }}", big=f32(3000))
    np.save(tmp_path / "x.npy", x := floats(50, 4))
    (tmp_path / "labels.csv").write_text("file,label\n" + "".join(f"x.npy,{label}\n" for label in x.argmax(1)))
    result = validate(build(source, layer_precision="y=fp16"), tmp_path / "x.npy", labels=tmp_path / "labels.csv")
    assert (result.agreement_output, result.class_output, result.reference_accuracy) == ("y", "y", 1)
    assert result.accuracy == result.agreement == pytest.approx(1 - result.outputs[2].relative_error)
    assert (result.agreement < 0.9, result.worst_output) == (True, "y")
    np.save(tmp_path / "x.npy", x[10:])
    with pytest.raises(InputError, match=r"50 rows for x\.npy, which holds 40"):
        validate(build(source), tmp_path / "x.npy", labels=tmp_path / "labels.csv")


def test_labels_need_a_classifier(tmp_path):
    np.save(tmp_path / "x.npy", floats(2, 4, 4))
    (tmp_path / "labels.csv").write_text("file,label\nx.npy,1")
    with pytest.raises(InputError, match="one class for each sample"):
        engine = build("(float[N,2,4,4] x) => (float[N,2,4,4] y) { y = Neg(x) }")
        validate(engine, tmp_path / "x.npy", labels=tmp_path / "labels.csv")


def test_the_intervals_cover_the_truth_about_95_times_in_100():
    random, covered = np.random.default_rng(0), []
    for _ in range(200):
        sums = ErrorSums(["y"])
        for wanted in random.normal(size=(40, 8)):
            sums.add(wanted, wanted + random.normal(size=8) / 10)
        (low, high), shares = sums.results()[0][1], wilson_interval(np.mean(random.random(100) < 0.9), 100)
        covered.append((low < 0.1 < high, shares[0] < 0.9 < shares[1]))
    np.testing.assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.04)


def test_labels_that_count_from_1_are_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.eye(4, dtype=np.float32))
    (tmp_path / "labels.csv").write_text("file,label\n" + "".join(f"x.npy,{label}\n" for label in (1, 2, 3, 4)))
    with pytest.raises(InputError, match="count the labels from 0"):
        validate(build(RELU), tmp_path / "x.npy", labels=tmp_path / "labels.csv")


@pytest.mark.parametrize(("shape", "axis"), [((1, 3, 32, 32), 1), ((1, 32, 32, 3), 3), ((1, 40, 16, 12), 1)])
def test_a_segmenters_classes_may_come_first_or_last(shape, axis):
    scores = floats(*shape)
    shifted = scores + 9 * np.abs(scores).sum(axis, keepdims=True)
    counts = Top1Counts()
    counts.add(scores, shifted, [None])  # Each pixel's scores moved together, so no pixel has another class.
    assert counts.agreement == 1
