import numpy as np
import pytest

from tests.support import RELU, build, floats, model
from trtserve import InputError
from trtserve.bench.inputs import BenchmarkInputs
from trtserve.core.progress import BuildLog


def inputs_of(source, data=None, shapes=None, build_log=None):
    engine = build(source)
    return BenchmarkInputs(engine.info, engine.create_context().run, data, shapes, build_log or BuildLog())


@pytest.mark.parametrize(
    ("nodes", "limits"),
    [
        ("y = Gather(large, ids)", {"ids": 500}),
        ("flat = Unsqueeze(ids, zero)  narrow = Cast<to=6>(flat)  y = Gather<axis=1>(large, narrow)", {"ids": 3}),
        ("a = Gather(large, ids)  b = Gather(small, ids)  y = Add(a, b)", {"ids": 20}),
        ("moved = Add(ids, zero)  a = Gather(large, ids)  b = Gather(small, moved)  y = Add(a, b)", {}),
        ("n = Gather(ids, zero)  y = Cast<to=1>(n)", {}),
    ],
)
def test_a_build_records_index_limits(nodes, limits):
    source = model(
        f"(int64[N,8] ids) => (float[] y) {{ {nodes} }}", large=floats(500, 3), small=floats(20, 3), zero=[0]
    )
    assert build(source).info.index_limits == limits


def test_generated_inputs_suit_a_language_model():
    names = "int64[N,L] ids, int64[N,L] kinds, int64[N,L] position_ids, "
    names += "float[N,L] mask, bool[N,L] padding_mask, int32[N] lengths"
    nodes = "a = Gather(words, ids)  b = Gather(one, kinds)  c = Gather(words, position_ids)  y = Sum(a, b, c)"
    inputs = inputs_of(
        model(f"({names}) => (float[N,L,2] y) {{ {nodes} }}", words=floats(90, 2), one=floats(1, 2)), shapes="ids:2x64"
    )
    (arrays,) = inputs.at(None)
    assert arrays["ids"].min() >= 0 and arrays["ids"].max() < 90 and len(np.unique(arrays["ids"])) > 40
    assert not arrays["kinds"].any() and not arrays["padding_mask"].any() and (arrays["mask"] == 1).all()
    assert (arrays["position_ids"] == np.arange(64)).all() and arrays["lengths"].tolist() == [64, 64]


def test_other_values_are_tried_before_it_gives_up():
    def shifted(by):
        return model(
            "(int64[N] ids) => (float[N] y) { i = Add(ids, by)  y = Gather(table, i) }", by=by, table=floats(3)
        )

    build_log = BuildLog()
    assert inputs_of(shifted(2), build_log=build_log).at(None)[0]["ids"] == 0
    assert "every integer input is 0" in build_log.notes[0]
    with pytest.raises(InputError, match=r"does not run on generated inputs .*give it real ones"):
        inputs_of(shifted(9))


def test_data_is_taken_in_turn_and_stacked_into_batches(tmp_path):
    np.save(tmp_path / "x.npy", rows := floats(7, 4))
    inputs = inputs_of(RELU, tmp_path / "x.npy")
    for batch, expected in ((None, rows[:, None]), (3, rows[:6].reshape(2, 3, 4)), (9, [rows[np.arange(9) % 7]])):
        np.testing.assert_array_equal([each["x"] for each in inputs.at(batch)], expected)
    assert list(inputs.batches()) == [1, 2, 4, 8, 16, 32]
    with pytest.raises(InputError, match="max_batch=33"):
        inputs.at(33)


@pytest.mark.parametrize(
    ("source", "samples"),
    [
        ("(float[8,4] x) => (float[8,4] y) { y = Relu(x) }", 8),
        ("(float[8,4] x) => (float[4,8] y) { y = Transpose(x) }", 1),
        ("(float[8] x) => (float[8] y) { y = Softmax(x) }", 1),
        ("(float[8,4] x) => (int64[K,2] y) { found = NonZero(x)  y = Transpose(found) }", 8),
    ],
)
def test_what_counts_as_a_sample(source, samples):
    assert inputs_of(source).default_batch == samples


def test_data_of_several_shapes_gets_a_note(tmp_path):
    for name, length in (("a", 3), ("b", 300)):
        np.save(tmp_path / f"{name}.npy", floats(1, length))
    inputs = inputs_of(
        "(float[N,L] x) => (float[N,L] y) { y = Relu(x) }", tmp_path, build_log=(build_log := BuildLog())
    )
    assert [each["x"].shape for each in inputs.at(2)] == [(2, 3)] and "have 2 shapes" in build_log.notes[-1]
