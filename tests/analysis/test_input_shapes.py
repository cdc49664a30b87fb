"""The shapes that a fit is judged at, and which axis is the batch."""

import pytest

from tests.analysis.analyzed import analyzed
from tests.support import build, floats, model
from tests.text_models import POSITIONS, text_engine
from trtserve import InputError, analyze, list_targets
from trtserve.analysis.fit import largest_batch
from trtserve.core.sizes import format_size
from trtserve.graph.dynamic_shapes.shape_plan import default_max_batch
from trtserve.report.verdict import verdict_rows

ROWS = "(float[N,4] x) => (float[N,4] y) { y = Relu(x) }"
GRID = "(float[N,L] x) => (float[N,L] y) { y = Relu(x) }"
ONE_ROW = "(float[1,4] x) => (float[1,4] y) { y = Relu(x) }"
ATTENTION = (
    "q = Transpose<perm=[1,0,2]>(x)  k = Transpose<perm=[1,2,0]>(x)  s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, q)"
)
ROOMY = 1 << 30


def words(analysis):
    return dict(verdict_rows(analysis))["Verdict"]


@pytest.mark.parametrize(
    ("source", "config", "largest", "scope"),
    [
        (ROWS, {"max_batch": 8}, (8, 4), "at a batch of 8, the largest that the engine takes"),
        (ONE_ROW, {"max_batch": 8}, (8, 4), "at a batch of 8, the largest that the engine takes"),
        (ROWS, {}, (default_max_batch(), 4), "the largest that the engine takes"),
        (GRID, {"min_shapes": "x:1x1", "max_shapes": "x:4x9"}, (4, 9), "at x:4x9, the largest"),
        (GRID, {"profiles": ["x:1x1..16x4", "x:1x1..2x64", "x:1x1..4x8"]}, (2, 64), "needs the most memory"),
    ],
)
def test_an_engine_is_judged_at_the_largest_shapes_that_it_takes(source, config, largest, scope):
    engine, size = build(source, **config), 2 * 4 * largest[0] * largest[1]
    roomy, tight = (analyze(engine, ram=each) for each in (size, size - 1))
    assert (roomy.inputs[0].shape, roomy.fits, tight.fits) == (largest, True, False)
    assert scope in words(roomy) and scope in words(tight)
    given = analyze(engine, shapes="x:2x4", ram=size - 1)
    assert (given.inputs[0].shape, words(given)) == ((2, 4), "It fits at x:2x4")
    assert analyze(engine, ram=size - 1, **tight.verdict.advice[-1].options).fits


def test_without_a_device_an_engine_with_a_default_limit_has_its_models_figures():
    analysis = analyze(build(ROWS))
    assert analysis.totals == analyzed(ROWS).totals
    assert f"for a batch of 1, but `target` judges the fit at a batch of {default_max_batch()};" in analysis.notes[0]


def test_an_engine_for_another_device_is_only_estimated_for_the_dla():
    assert analyze(build(ONE_ROW), dla_core=0).precision == "fp16, estimated for the DLA"


def test_a_batch_with_no_limit_never_just_fits():
    unproved = "(float[N,4] x) => (uint8[N,4] y) { y, s, z = DynamicQuantizeLinear(x) }"
    for engine in (build(unproved), build(ROWS, max_batch=2**31 - 1)):
        assert words(analyze(engine, ram=ROOMY)) == "It fits at a batch of 1, but the engine also takes larger ones"
    assert words(analyzed(ROWS, ram=ROOMY)) == "It fits at a batch of 1, but the model also takes larger ones"
    assert words(analyzed(ROWS, ram=1)) == "It does not fit at a batch of 1"
    assert words(analyzed(ONE_ROW, ram=ROOMY)) == "It fits"


def test_a_model_that_fits_only_below_the_default_batch_of_a_build():
    (warning,) = analyzed(ROWS, target="t4", ram=list_targets()["t4"].reserved_bytes + 100).warnings
    assert warning.endswith("do not fit: give max_batch=3")


@pytest.mark.slow
def test_a_text_engine_is_judged_at_its_longest_texts(tmp_path):
    engine = text_engine(tmp_path, max_batch=64)
    analysis, served = analyze(engine, ram=ROOMY), analyze(engine, shapes=f"input_ids:16x{POSITIONS}")
    assert (analysis.inputs[0].shape, served.inputs[0].shape) == ((64, POSITIONS), (16, POSITIONS))
    assert words(analysis).startswith(f"It fits at 64x{POSITIONS} for each input")
    saved = format_size(analysis.totals.ram_bytes - analyze(engine, max_batch=16, ram=ROOMY).totals.ram_bytes)
    assert any(f"at most 512 tokens, which need {saved} less RAM" in note for note in analysis.notes)


def recurrent(kind, shape, layout=0):
    rows = {"RNN": 4, "GRU": 12, "LSTM": 16}[kind]
    text = f"(float[{shape}] x) => (float[] y) {{ y = {kind}<hidden_size=4, layout={layout}>(x, w, r) }}"
    return model(text, w=floats(1, rows, 8), r=floats(1, rows, 4))


def attention(shape):
    return model(f"(float[{shape}] x) => (float[] y) {{ {ATTENTION} }}")


@pytest.mark.parametrize(
    ("source", "shapes", "template"),
    [
        (recurrent("LSTM", "T,N,8"), "x:5x1x8", "x:5x{}x8"),
        (recurrent("GRU", "batch,N,8"), "x:5x2x8", "x:5x{}x8"),
        (recurrent("RNN", "5,N,8"), None, "x:5x{}x8"),
        (recurrent("LSTM", "N,5,8", layout=1), None, "x:{}x5x8"),
        (attention("A,B,8"), "x:5x1x8", "x:5x{}x8"),
        (attention("5,B,8"), None, "x:5x{}x8"),
    ],
)
def test_the_largest_batch_is_along_the_true_batch_axis(source, shapes, template):
    largest = analyzed(source, shapes, ram=100_000).verdict.largest_batch
    fits = [analyzed(source, template.format(each), ram=100_000).fits for each in (largest, largest + 1)]
    assert fits == [True, False]


def test_a_fixed_sequence_first_model_has_the_largest_batch_of_a_dynamic_one():
    fixed, dynamic = (analyzed(recurrent("LSTM", shape), ram=100_000) for shape in ("5,1,8", "5,N,8"))
    assert fixed.verdict.largest_batch == dynamic.verdict.largest_batch
    assert "the batch is dimension 1 of 'x', not the first" in {*fixed.notes} & {*dynamic.notes}


def test_a_sequences_length_must_be_given_beside_a_dynamic_batch():
    with pytest.raises(InputError, match="x:Tx1x8"):
        analyzed(recurrent("GRU", "T,N,8"))


@pytest.mark.parametrize("source", [recurrent("GRU", "T,1,8"), attention("A,1,8")])
def test_a_sequences_length_that_is_taken_as_1_is_not_called_a_batch(source):
    analysis = analyzed(source, ram=ROOMY)
    assert words(analysis) == "It fits at x:1x1x8, but the model also takes larger ones"
    assert "does not count as a batch" in analysis.notes[0]


@pytest.mark.parametrize("nodes", ["y = Softmax<axis=0>(x)", "t = Transpose(x)  y = MatMul(x, t)"])
def test_a_first_axis_that_the_graph_mixes_across_is_no_batch(nodes):
    source = f"(float[N,4] x) => (float[] y) {{ {nodes} }}"
    analysis = analyzed(source, ram=ROOMY)
    assert (analysis.inputs[0].shape, analysis.verdict.largest_batch) == ((1, 4), None)


def test_a_batch_that_the_graph_flattens_into_one_row_stays_1():
    source = model("(float[batch,4] x) => (float[] y) { y = Reshape(x, to) }", to=[1, -1])
    assert analyzed(source, ram=ROOMY).verdict.largest_batch == 1


def test_a_note_says_that_data_dependent_sizes_count_at_their_largest():
    (note,) = analyzed("(float[1,4] x) => (int64[] y) { y = NonZero(x) }").notes
    assert "(NonZero)" in note and note.endswith("count them at their largest")


def test_the_search_where_memory_grows_with_the_square_of_the_batch():
    assert largest_batch(1, 10**10 - 1, lambda size: 10**10 - size**2) == 10**5


def test_the_largest_batch_beside_inputs_that_have_none():
    source = "(float[N,4] x, float k, float[4] b) => (float[N,4] y) { a = Mul(x, k)  y = Add(a, b) }"
    largest = analyzed(source, "x:2x4", ram=1000).verdict.largest_batch
    assert [analyzed(source, f"x:{rows}x4", ram=1000).verdict.fits for rows in (largest, largest + 1)] == [True, False]


def test_a_batch_that_the_graph_fixes_is_not_blamed_on_memory():
    fixed = model("(float[8,4] x) => (float[] y) { r = Reshape(x, to)  y = Neg(r) }", to=[8, 4])
    roomy, tight = (analyzed(fixed, ram=size) for size in (1 << 20, 100))
    assert (roomy.verdict.largest_batch, tight.verdict.largest_batch) == (8, None)
    assert "only for a batch of 8" in roomy.notes[-1]
