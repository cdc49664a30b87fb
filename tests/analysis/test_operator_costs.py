"""Every operator has a cost and an output shape, and one that cannot be counted spoils only its own layer."""

import numpy as np
import onnx
import pytest

from tests.analysis.analyzed import analyzed
from tests.support import f32, floats, model, reference
from trtserve import Builder, ModelError, Network
from trtserve.analysis.tensorrt_operators import FIRST_RELEASE
from trtserve.graph.cost import arithmetic, operators
from trtserve.graph.cost.extra_shapes import EXTRA_SHAPE_RULES
from trtserve.graph.shape_inference.quantized_operators import FLOAT_EQUIVALENTS
from trtserve.graph.shape_inference.shape_rules import INFERRED_FROM_OPSET, LIKE_FIRST_INPUT


def test_every_operator_has_a_cost_rule_and_a_shape_rule():
    schemas = [each for each in onnx.defs.get_all_schemas_with_history() if each.domain in ("", "ai.onnx.ml")]
    standard = {each.name for each in schemas}
    ruled = {name.rpartition(".")[2] for name in (*EXTRA_SHAPE_RULES, *FLOAT_EQUIVALENTS, *LIKE_FIRST_INPUT)}
    costed = {*arithmetic._RULES, *operators.DATA_MOVEMENT, *operators.CONTROL_FLOW}
    maps = {"CastMap", "DictVectorizer", "ZipMap"}  # The importer removes a ZipMap, and refuses any other map.
    assert {*standard, *FIRST_RELEASE, *ruled} - maps - costed == set()
    in_onnx_1_24 = {"DequantizePacked", "Expm1", "GeGLU", "GroupedMatMul", "Log1p", "LogCumSumExp", "Pack", "Unpack"}
    assert costed - standard - in_onnx_1_24 - ruled == {"EfficientNMS_TRT"}
    for each in (each for each in schemas if each.name not in ruled):
        opset = max(each.since_version, INFERRED_FROM_OPSET.get(each.name, 1 if each.domain else 7))
        assert onnx.defs.get_schema(each.name, opset, each.domain).has_type_and_shape_inference_function, each.name


@pytest.mark.parametrize(
    ("opset", "nodes", "mergeable"),
    [
        (13, "c = GreaterOrEqual(x, zero)  g = Where(c, x, zero)", True),
        (12, "c = LessOrEqual(x, zero)  g = Cast<to=1>(c)", True),
        (18, "g = GroupNormalization<num_groups=4>(x, gain, gain)", True),
        (13, "g = MeanVarianceNormalization(x)", False),
    ],
)
def test_an_opset_for_which_onnx_infers_no_shape_keeps_the_totals_and_the_batching(opset, nodes, mergeable):
    text = f"(float[N,4,3,3] x) => (float[] y) {{ {nodes}  y = Conv(g, w) }}"
    source = model(text, opset=opset, zero=f32(0), gain=floats(4), w=floats(2, 4, 1, 1))
    assert analyzed(source).totals.macs == 72
    assert Builder().build(Network.from_onnx(source)).info.batching.mergeable == mergeable


def with_ml(text, **weights):
    source = model(text.replace("ml.", "ai.onnx.ml."), **weights)
    source.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    return source


TREE = (
    "nodes_treeids=[0,0,0,0,0,1], nodes_nodeids=[0,1,2,3,4,0], nodes_featureids=[0,0,1,0,0,0], "
    'nodes_modes=["BRANCH_LT","LEAF","BRANCH_LT","LEAF","LEAF","LEAF"], nodes_values=[0.,0.,0.,0.,0.,0.], '
    "nodes_truenodeids=[1,0,3,0,0,0], nodes_falsenodeids=[2,0,4,0,0,0], "
    "@_treeids=[0,0,0,1], @_nodeids=[1,3,4,0], @_ids=[0,1,2,0], @_weights=[1.,1.,1.,1.]"
)
SIX, EIGHT = (f"[{','.join(['1.'] * count)}]" for count in (6, 8))
SVM = f'kernel_type="RBF", kernel_params=[1.,0.,1.], support_vectors={EIGHT}'
CONSTANTS = {
    "zero": 0,
    "one": 1,
    "four": 4,
    "eight": 8,
    "pair": [1, 0],
    "half": f32(0.5),
    "window": floats(8),
    "rois": f32([[0, 0, 3, 3], [1, 1, 5, 5]]),
    "images": [0, 0],
    "w": floats(2, 5),
    "gain": floats(2),
    "lengths": np.int32([2]),
    "total": np.int32(3),
    "keys": floats(1, 3, 8),
    "kernel": floats(1, 2, 3, 3),
}


@pytest.mark.parametrize(
    ("shape", "nodes", "macs", "others"),
    [
        ("1,3,8,8", "y = RoiAlign<output_height=2, output_width=2, sampling_ratio=2>(x, rois, images)", 0, 24 * 16),
        ("1,3,8,8", "y = RoiAlign<output_height=2, output_width=2>(x, rois, images)", 0, 24 * 4 * 16),
        ("2,32,1", "y = STFT(x, four, window)", 0, 2 * 7 * 8 * (3 + 1)),
        ("2,32,1", 'y = STFT<onesided=0>(x, four, "", eight)', 0, 2 * 7 * 8 * 3),
        ("2,16,1", "y = DFT<onesided=1>(x)", 0, 2 * 16 * 4),
        ("2,3,3", "y = Det(x)", 0, 18),
        ("3,2", 'y = Einsum<equation="ij,jk,lk->il">(x, w, w)', 30 + 30, 0),
        ("3,2", "s = SplitToSequence(x)  a = SequenceAt(s, one)  y = MatMul(a, w)", 10, 0),
        ("3,2", "s = SequenceConstruct(x, x)  t = SequenceInsert(s, x)  y = ConcatFromSequence<axis=1>(t)", 0, 0),
        (
            "3,2",
            "s = SplitToSequence(x)  t = SequenceMap<body = b (float[1,2] r) => (float[1,5] p) { p = MatMul(r, w) }>(s)"
            "  y = ConcatFromSequence<axis=0, new_axis=1>(t)",
            30,
            0,
        ),
        (
            "1,1,9,9",
            "s = Shape<start=2>(x)  f = Cast<to=1>(s)  h = Mul(f, half)  c = Ceil(h)  e = Cast<to=7>(c)"
            "  y = ConstantOfShape(e)",
            0,
            0,
        ),
        ("3,2", f"y = ml.LinearRegressor<targets=3, coefficients={SIX}, intercepts=[0.,0.,0.]>(x)", 18, 3),
        ("3,2", "l, y = ml.LinearClassifier<classlabels_ints=[0,1], coefficients=[1.,1.], intercepts=[0.]>(x)", 6, 1),
        ("3,2", f"y = ml.SVMRegressor<{SVM}, n_supports=4, coefficients=[1.,1.,1.,1.], rho=[0.]>(x)", 36, 13),
        (
            "3,2",
            f"l, y = ml.SVMClassifier<{SVM}, classlabels_ints=[0,1,2,3], vectors_per_class=[1,1,1,1], rho={SIX},"
            f" coefficients={SIX[:-1]},{SIX[1:]}>(x)",
            60,
            18,
        ),
        ("3,2", f"y = ml.TreeEnsembleRegressor<n_targets=3, {TREE.replace('@', 'target')}>(x)", 0, 3 * (3 + 1)),
        (
            "3,2",
            f"l, y = ml.TreeEnsembleClassifier<classlabels_int64s=[0,1,2], {TREE.replace('@', 'class')}>(x)",
            0,
            12,
        ),
        ("3,2", "s = ml.Scaler<offset=[1.], scale=[2.]>(x)  n = ml.Normalizer(s)  y = MatMul(n, w)", 30, 24),
        ("3,2", "i = ml.Imputer<imputed_value_floats=[0.]>(x)  y = ml.OneHotEncoder<cats_int64s=[0,1,2]>(i)", 0, 12),
        ("3,4", "a = ml.ArrayFeatureExtractor(x, pair)  y = ml.FeatureVectorizer<inputdimensions=[4,2]>(x, a)", 0, 0),
        ("1,2,8,9", 'y = com.microsoft.FusedConv<strides=[2,2], pads=[1,0,1,0], activation="Relu">(x, kernel)', 288, 0),
        ("4,2,3", "y = com.microsoft.FusedMatMul<transA=1>(x, w)", 4 * 3 * 5 * 2, 0),
        ("3,5", 'y = com.microsoft.CDist<metric="sqeuclidean">(x, w)', 30, 0),
        ("3,2", "y = com.microsoft.SkipSimplifiedLayerNormalization(x, x, gain)", 0, 24),
        ("1,5,8", "y = com.microsoft.MultiHeadAttention<num_heads=2>(x, keys, keys)", 5 * 3 * 16, 3 * 2 * 15),
        (
            "1,3,16",
            "y, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>"
            '(x, keys, keys, "", "", lengths, total)',
            3 * 3 * 32,
            3 * 2 * 9,
        ),
    ],
)
def test_an_operators_cost_and_the_shape_that_a_run_gives(shape, nodes, macs, others):
    used = {name: value for name, value in CONSTANTS.items() if name in nodes}
    source = with_ml(f"(float[{shape}] x) => (float[] y) {{ {nodes} }}", **used)
    found, x = analyzed(source), floats(*map(int, shape.split(",")))
    assert found.outputs[0].shape == reference(source, x=x)["y"].shape
    assert (found.totals.macs, found.totals.macc - macs, found.totals.is_memory_complete) == (macs, others, True)


@pytest.mark.parametrize(("limit", "kept"), [(3, 2 * 3), (2**63 - 1, 2 * 10)])
def test_case_e9_the_layers_after_nms_are_counted_at_their_largest(limit, kept):
    text = """(float[1,4,8,8] x, float[1,10,4] boxes, float[1,2,10] scores) => (float[] y) {
        features = Conv(x, k)  kept = NonMaxSuppression(boxes, scores, limit, one)
        rows = Gather<axis=1>(kept, two)  images = Gather<axis=1>(kept, zero)
        all = Gather(boxes, zero)  rois = Gather(all, rows)
        crops = RoiAlign<output_height=2, output_width=2, sampling_ratio=1>(features, rois, images)
        flat = Flatten(crops)  y = MatMul(flat, w) }"""
    source = model(text, k=floats(3, 4, 1, 1), w=floats(12, 5), limit=[limit], one=f32([1]), two=2, zero=0)
    found = analyzed(source)
    run = reference(source, x=floats(1, 4, 8, 8), boxes=floats(1, 10, 4), scores=floats(1, 2, 10))
    assert run["y"].shape == (kept, 5) and found.outputs[0].shape == (-1, 5)
    assert (found.totals.macs, found.totals.macc) == (768 + kept * 60, 768 + kept * 60 + 20 + kept * 12 * 4)
    assert f"counted at its largest, [{kept}, 5]" in found.layers[-1].reasons[0] and not found.warnings


def after_selection(nodes, **weights):
    """`n` is the number of rows that the data keep, which is 40 at most."""
    first = "kept = Compress<axis=0>(x, keep)  n = Shape<end=1>(kept)"
    return analyzed(model(f"(float[40,4] x, bool[40] keep) => (float[] y) {{ {first}  {nodes} }}", **weights))


def test_a_branch_for_no_rows_is_counted_although_the_largest_size_does_not_take_it():
    nodes = """none = Equal(n, zero)  y = If(none) <
        then_branch = a () => (float[] p) { p = MatMul(x, wide) },
        else_branch = b () => (float[] q) { q = MatMul(kept, w) }>"""
    found = after_selection(nodes, zero=[0], wide=floats(4, 50), w=floats(4, 3))
    assert (found.totals.macs, found.totals.input_output_bytes) == (40 * 4 * 50, 40 * 4 * 4 + 40 + 40 * 50 * 4)


def test_a_branch_for_another_rank_is_left_out_after_a_selection():
    nodes = """width = Shape<start=1>(kept)  thin = Equal(width, one)  rows = If(thin) <
        then_branch = a () => (float[] p) { p = ReduceMax<keepdims=0>(kept) },
        else_branch = b () => (float[] q) { q = Identity(kept) }>  y = MatMul(rows, w)"""
    assert after_selection(nodes, one=[1], w=floats(4, 3)).totals.macs == 40 * 4 * 3


def test_a_tensor_whose_size_the_data_decide_is_not_a_constant():
    nodes = "to = Concat<axis=0>(n, four)  rows = Expand(query, to)  y = MatMul(rows, w)"
    totals = after_selection(nodes, four=[4], query=floats(1, 4), w=floats(4, 3)).totals
    assert (totals.macs, totals.params) == (40 * 4 * 3, 4 + 12)


def test_a_loop_over_the_kept_rows_says_that_its_count_is_a_bound():
    nodes = """count = Squeeze(n)  y = Loop(count, "") <body = b (int64 i, bool go) => (bool on, float[] p) {
        on = Identity(go)  row = Gather(kept, i)  p = MatMul(row, w) }>"""
    loop = after_selection(nodes, w=floats(4, 3)).layers[-1]
    assert (loop.macs, loop.reasons[0]) == (40 * 12, "its body is counted 40 times, at most")


def test_a_signal_that_is_shorter_than_a_frame_is_refused():
    source = model("(float[1,T,1] x) => (float[] y) { y = STFT(x, step, window) }", step=4, window=floats(8))
    assert analyzed(source, "x:1x8x1").outputs[0].shape == (1, 1, 5, 2)
    with pytest.raises(ModelError, match="its signal of 7 samples is shorter than a frame of 8"):
        analyzed(source, "x:1x7x1")


def test_a_classifier_that_ends_in_a_zip_map_has_its_totals():
    labels = 'classlabels_strings=["a","b","c"]'
    nodes = f"l, s = ml.LinearClassifier<{labels}, coefficients={SIX}, intercepts=[0.,0.,0.]>(x)"
    outputs = "string[N] l, seq(map(string, float)) y"
    found = analyzed(with_ml(f"(float[N,2] x) => ({outputs}) {{ {nodes}  y = ml.ZipMap<{labels}>(s) }}"), "x:5x2")
    assert (found.totals.macs, found.totals.macc, found.outputs[1].shape) == (30, 33, (5, 3))


def test_the_nms_plugin_has_a_cost():
    text = "(float[1,10,4] b, float[1,10,2] s) => (float[] y) { n, k, c, l = EfficientNMS_TRT(b, s)  y = MatMul(k, w) }"
    totals = analyzed(model(text, w=floats(4, 3))).totals
    assert (totals.macs, totals.macc) == (1200, 1220)


def test_sizes_that_agree_in_a_run_may_have_different_bounds():
    text = """(float[6,4] x, bool[6] keep, int64[1] n) => (float[] y) {
        a = Compress<axis=0>(x, keep)  top = Slice(x, zero, four)  b = Slice(top, zero, n)
        sum = Add(a, b)  wide = Concat<axis=1>(sum, b)  rows = Reshape(wide, to)  y = MatMul(rows, w) }"""
    totals = analyzed(model(text, zero=[0], four=[4], to=[-1, 32], w=floats(32, 5))).totals
    assert (totals.macs, totals.macc, totals.is_memory_complete) == (160, 160 + 24, True)


def test_a_loop_that_reads_one_row_at_a_time_and_collects_a_sequence():
    text = """(float[7,4] x) => (float[] y) { none = SequenceEmpty()
        all = Loop(seven, "", none) <body = b (int64 i, bool go, seq(float[]) s) => (bool on, seq(float[]) t) {
            on = Identity(go)  start = Unsqueeze(i, zero)  end = Add(start, one)  row = Slice(x, start, end)
            p = MatMul(row, w)  t = SequenceInsert(s, p) }>
        rows = ConcatFromSequence<axis=0>(all)  y = MatMul(rows, v) }"""
    source = model(text, seven=7, zero=[0], one=[1], w=floats(4, 3), v=floats(3, 2))
    assert reference(source, x=floats(7, 4))["y"].shape == (7, 2)
    assert analyzed(source).totals.macs == 7 * 12 + 7 * 6


def test_an_axis_that_is_computed_with_mod_keeps_the_batch_symbolic():
    text = """(float[N,6] x) => (float[] y) { axis = Mod(three, two)  s = Shape(x)  front = Slice(s, zero, axis)
        to = Concat<axis=0>(front, two, three)  y = Reshape(x, to) }"""
    assert Network.from_onnx(model(text, zero=[0], two=[2], three=[3])).outputs[0].shape == (-1, 2, 3)


def test_a_dynamically_quantized_lstm_has_the_costs_and_parameters_of_its_source():
    node = 'y = com.microsoft.DynamicQuantizeLSTM<hidden_size=16>(x, w, r, "", "", "", "", "", s, z, s, z)'
    weights = {"w": np.ones((1, 8, 64), np.int8), "r": np.ones((1, 16, 64), np.int8), "s": f32([1]), "z": np.int8([0])}
    found = analyzed(model(f"(float[10,1,8] x) => (float[] y) {{ {node} }}", **weights))
    assert (found.totals.macs, found.totals.params, found.outputs[0].shape) == (15_360, 1_536, (10, 1, 1, 16))


def test_a_branch_that_cannot_run_at_these_shapes_is_left_out():
    text = """(float[2,4] x, bool c) => (float[] y) { y = If(c) <
        then_branch = a () => (float[] p) { p = MatMul(x, w) },
        else_branch = b () => (float[] q) { r = Reshape(x, to)  q = MatMul(r, w) }> }"""
    found = analyzed(model(text, w=floats(4, 3), to=[9, 4]))
    assert (found.totals.macs, found.outputs[0].shape) == (24, (2, 3))


def test_an_operator_with_no_matrix_product_has_no_macs_even_at_unknown_shapes():
    text = "(float[3,4] x, int64[2] to) => (float[] y) { p = MatMul(x, w)  e = Expand(p, to)  y = Det(e) }"
    totals = analyzed(model(text, w=floats(4, 1))).totals
    assert (totals.macs, totals.macc, totals.known_macc) == (12, None, 12)


@pytest.mark.parametrize(
    ("batch", "size", "recorded", "declared", "macs"),
    [
        ("2", 2, [2, 4], "", 40),
        ("N", 3, ["N", 4], "", 60),
        ("N", 3, None, "N,5", 60),
        ("N", 1, [1, 4], "", 20),
        ("N", 3, [1, 4], "", None),
        ("N", 3, ["other", 4], "", None),
    ],
)
def test_the_layers_after_a_custom_operator_use_the_shapes_in_the_file(batch, size, recorded, declared, macs):
    text = f"(float[{batch},8] x) => (float[{declared}] y) {{ c = local.Custom(x)  r = Relu(c)  y = MatMul(r, w) }}"
    source = model(text, w=floats(4, 5))
    source.graph.value_info.append(onnx.helper.make_tensor_value_info("c", onnx.TensorProto.FLOAT, recorded))
    found = analyzed(source, f"x:{size}x8")
    assert [each.macs for each in found.layers] == [None, 0, macs] and found.totals.macs is None
    assert "no rule for local.Custom" in found.layers[0].reasons[0] and "unknown" in found.warnings[0]
    assert ("value_info" in found.layers[0].reasons[0]) == (found.layers[1].macc is None or recorded is None)
