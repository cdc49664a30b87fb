import numpy as np
import pytest

from tests.support import build, floats, model, run
from trtserve import Builder, ModelError, Network, TrtserveError

WEIGHTS = {
    "w": floats(4, 4),
    "r": floats(1, 4, 4),
    "token": floats(1, 1, 4),
    "zero": np.array([0]),
    "one": np.array([1]),
    "minus": np.array([-1]),
    "far": np.array([2**63 - 1]),
    "before": np.array([-(2**63)]),
    "scalar0": np.array(0),
    "scalar1": np.array(1),
    "flat": np.array([-1, 4]),
    "back": np.array([-1, 3, 4]),
    "turned": np.array([3, -1, 4]),
    "tail": np.array([1, 4]),
    "twice": np.array([2, 1, 1]),
    "shift": np.array([1, 0, 0, -1, 0, 0]),
    "border": np.array([0, 1, 0, 0, 1, 0]),
    "yes": np.array(True),
    "half": np.float32(0.5),
}
BATCH_SIZE = "s = Shape(x)  n = Gather(s, zero)"
INDEPENDENT = [
    "y = Softmax<axis=1>(x)",
    "y = ReduceMean<axes=[-1], keepdims=0>(x)",
    "a = Reshape(x, flat)  b = MatMul(a, w)  y = Reshape(b, back)",
    "a = Transpose<perm=[1,0,2]>(x)  b = Reshape(a, flat)  c = Gemm(b, w)  "
    "d = Reshape(c, turned)  y = Transpose<perm=[1,0,2]>(d)",
    "t = Transpose<perm=[0,2,1]>(x)  y = MatMul(x, t)",
    f"{BATCH_SIZE}  t = Concat<axis=0>(n, minus)  y = Reshape(x, t)",
    f"{BATCH_SIZE}  t = Concat<axis=0>(n, tail)  c = Expand(token, t)  y = Concat<axis=1>(c, x)",
    f"""{BATCH_SIZE}  t = Concat<axis=0>(n, minus, minus)  k = Shape(t)  o = ConstantOfShape<value=int64[1] {{1}}>(k)
        m = Mul(o, minus)  e = Equal(t, m)  u = Where(e, o, t)  c = Expand(token, u)  y = Concat<axis=1>(c, x)""",
    "s = Shape(x)  z = ConstantOfShape(s)  y = Add(x, z)",
    "a = Transpose<perm=[1,0,2]>(x)  all, last = RNN<hidden_size=4>(a, r, r)  y = Squeeze(last, zero)",
    'y = Einsum<equation="...ij,jk->...ik">(x, w)',
    "y = Pad(x, border)",
    "y = Gather<axis=1>(x, scalar0)",
    "y = CumSum(x, scalar1)",
    "h = CastLike(half, x)  y = Mul(x, h)",
    "y, places = TopK(x, one)",
]
COUPLED = [
    "fault = Softmax<axis=0>(x)  y = Relu(fault)",
    "fault = ReduceMean(x)  y = Sub(x, fault)",
    "fault = CumSum(x, scalar0)  y = Relu(fault)",
    "fault = Slice(x, minus, before, zero, minus)  y = Relu(fault)",
    "fault = Pad(x, shift)  y = Relu(fault)",
    "fault = Tile(x, twice)  y = Relu(fault)",
    "fault = Concat<axis=0>(x, x)  y = Relu(fault)",
    "fault = Gather(x, zero)  y = Add(x, fault)",
    "a = Flatten(x)  fault = Gemm<transB=1>(a, a)  y = Relu(fault)",
    "a = Transpose<perm=[1,0,2]>(x)  fault = Reshape(a, back)  y = Relu(fault)",
    "fault = RNN<hidden_size=4>(x, r, r)  y = Relu(fault)",
    f"{BATCH_SIZE}  f = Cast<to=1>(n)  fault = Div(x, f)  y = Relu(fault)",
    "k = Size(x)  f = Cast<to=1>(k)  fault = Sqrt(f)  y = Div(x, fault)",
    "s = Shape(x)  n = Gather(s, scalar0)  fault = Range(scalar0, n, scalar1)  y = Cast<to=1>(fault)",
    "fault = RandomNormalLike(token)  y = Add(x, fault)",
    "fault = Dropout(x, half, yes)  y = Relu(fault)",
    "fault = Squeeze(x)  y = Relu(fault)",
    'fault = Einsum<equation="nij,mij->nij">(x, x)  y = Relu(fault)',
    "fault = MeanVarianceNormalization<axes=[0]>(x)  y = Relu(fault)",
]


def engine_of(body):
    used = {name: value for name, value in WEIGHTS.items() if name in body}
    return build(model(f"(float[N,3,4] x) => (float[] y) {{ {body} }}", **used))


def assert_rows_are_independent(engine, x):
    """Together, the rows get what they get alone."""
    together = run(engine, x=x)
    for name, merged in together.items():
        alone = np.concatenate([run(engine, x=row[None])[name] for row in x])
        assert (merged.shape, merged.dtype) == (alone.shape, alone.dtype)
        np.testing.assert_allclose(merged, alone, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("body", INDEPENDENT)
def test_independent_rows(body):
    engine = engine_of(body)
    assert engine.info.batching.mergeable, engine.info.batching.reason
    assert_rows_are_independent(engine, floats(3, 3, 4))


@pytest.mark.parametrize("body", COUPLED)
def test_coupled_rows_name_the_node(body):
    batching = engine_of(body).info.batching
    assert (batching.mergeable, batching.node) == (False, "fault")
    assert "'fault'" in batching.reason


GRIDS = {
    "S": np.float32(0.02),
    "Z": np.uint8(128),
    "FINE": np.float32(1 / 256),
    "NIL": np.uint8(0),
    "MATRIX": np.arange(120, 136, dtype=np.uint8).reshape(4, 4),
    "COLUMNS": np.linspace(0.01, 0.02, 4, dtype=np.float32),
    "CENTERS": np.full(4, 128, np.uint8),
    "OFFSETS": np.arange(4, dtype=np.int32),
    "EACH_ROW": np.full((3, 1, 1), 0.02, np.float32),
    "FLAT": np.array([-1, 4]),
    "BACK": np.array([-1, 3, 4]),
    "MASK": np.array([True, False, True, True]),
}
ON_INTEGERS = [
    "r = ms.QLinearAdd(q, S, Z, q, S, Z, S, Z)",
    "r = ms.QLinearMul(CENTERS, S, NIL, q, S, Z, S, Z)",
    "r = ms.QLinearLeakyRelu<alpha=0.1>(q, S, Z, S, Z)",
    "r = ms.QLinearSigmoid(q, S, Z, FINE, NIL)",
    "r = ms.QLinearSoftmax<axis=1, opset=13>(q, S, Z, FINE, NIL)",
    "r = ms.QLinearSoftmax<axis=1, opset=11>(q, S, Z, FINE, NIL)",
    "r = ms.QLinearGlobalAveragePool(q, S, Z, S, Z)",
    "r = ms.QLinearGlobalAveragePool<channels_last=1>(q, S, Z, S, Z)",
    "r = ms.QLinearAveragePool<kernel_shape=[3], strides=[2], ceil_mode=1>(q, S, Z, S, Z)",
    "r = ms.QLinearAveragePool<kernel_shape=[2], channels_last=1>(q, S, Z, S, Z)",
    "r = ms.QLinearConcat<axis=-1>(S, Z, q, S, Z, q, FINE, Z)",
    "r = ms.QLinearWhere(MASK, q, S, Z, CENTERS, S, Z, S, Z)",
    "a = Reshape(q, FLAT)  b = ms.QGemm(a, S, Z, MATRIX, COLUMNS, CENTERS, OFFSETS, S, Z)  r = Reshape(b, BACK)",
    "a = Reshape(q, FLAT)  b = ms.QGemm<transB=1>(a, S, Z, MATRIX, S, Z)  c = Reshape(b, BACK)  "
    "r = QuantizeLinear(c, S, Z)",
    "a = ms.MatMulIntegerToFloat(q, MATRIX, S, COLUMNS, Z, CENTERS, COLUMNS)  r = QuantizeLinear(a, S, Z)",
]
COUPLED_ON_INTEGERS = [
    "r = ms.QLinearSoftmax<axis=0, opset=13>(q, S, Z, FINE, NIL)",
    "t = Transpose<perm=[1,2,0]>(q)  r = ms.QLinearSoftmax<axis=1, opset=11>(t, S, Z, FINE, NIL)",
    "t = Transpose<perm=[1,2,0]>(q)  r = ms.QLinearGlobalAveragePool(t, S, Z, S, Z)",
    "r = ms.QLinearConcat<axis=0>(S, Z, q, S, Z, q, S, Z)",
    "a = Flatten(q)  r = ms.QGemm<transB=1>(a, S, Z, a, S, Z, , S, Z)",
    "a = Flatten(q)  r = ms.QGemm<transA=1>(a, S, Z, a, S, Z, , S, Z)",
    "fault = ms.MatMulIntegerToFloat(q, MATRIX, EACH_ROW, S, Z, Z)  r = QuantizeLinear(fault, S, Z)",
]


def integer_engine(body):
    body = f"q = ms.QuantizeLinear(x, S, Z)  {body}  y = ms.DequantizeLinear(r, S, Z)".replace("ms.", "com.microsoft.")
    used = {name: value for name, value in GRIDS.items() if name in body}
    return build(model(f"(float[N,3,4] x) => (float[] y) {{ {body} }}", **used))


@pytest.mark.parametrize("body", ON_INTEGERS)
def test_onnx_runtimes_integer_operators_keep_rows_apart(body):
    engine, x = integer_engine(body), floats(3, 3, 4)
    assert engine.info.batching.mergeable, engine.info.batching.reason
    assert engine.outputs[0].shape == (-1, *run(engine, x=x)["y"].shape[1:])
    assert_rows_are_independent(engine, x)


@pytest.mark.parametrize("body", COUPLED_ON_INTEGERS)
def test_integer_operators_that_couple_rows(body):
    batching = integer_engine(body).info.batching
    assert (batching.mergeable, batching.node) == (False, "fault" if "fault" in body else "r")


def test_old_softmax_spans_every_later_axis():
    text = """(float[N,3,4] x) => (float[] y) {
        a = Transpose<perm=[1,2,0]>(x)  b = Softmax<axis=1>(a)  y = Transpose<perm=[2,0,1]>(b)
    }"""
    assert build(model(text, opset=13)).info.batching.mergeable
    assert build(model(text, opset=11)).info.batching.node == "b"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("(float[N,4] x, float k) => (float[N,4] y) { y = Mul(x, k) }", "input 'k' has no batch axis"),
        ("(float[N,N] x) => (float[N,N] y) { y = Relu(x) }", "input 'x' has no batch axis"),
        ("(float[N,4] x) => (float[4,N] y) { y = Transpose(x) }", "output 'y'"),
        ("(float[N,4] x) => (int64[2] y) { y = Shape(x) }", "output 'y'"),
        ("(float[N,1,4] x) => (float[] y, int64[] i) { y, i = MaxPool<kernel_shape=[2]>(x) }", "MaxPool"),
    ],
)
def test_inputs_and_outputs_must_have_the_batch_first(text, words):
    assert words in build(text).info.batching.reason


def random_layer(network, tensors, random):
    """An operator with random operands and axes, many of which touch the batch."""
    x, other = tensors[-1], tensors[random.integers(len(tensors))]
    rank, add = len(x.shape), network.add_operator
    axis = int(random.integers(-rank, rank))

    def reshape():
        sizes = add("Shape", other)
        picks = [add("Gather", sizes, [int(index)]) for index in random.permutation(len(other.shape))[:2]]
        return add("Reshape", x, add("Concat", *(picks + [[-1]])[:: random.choice([1, -1])], axis=0))  # noqa: RUF005

    choices = (
        lambda: add("Transpose", x, perm=random.permutation(rank).tolist()),
        lambda: add("Softmax", x, axis=axis),
        lambda: add("CumSum", x, axis),
        lambda: add("ReduceMax", x, axes=[axis], keepdims=int(random.integers(2))),
        lambda: add("Flatten", x, axis=axis),
        lambda: add("Unsqueeze", x, [axis]),
        lambda: add("Reshape", x, random.permutation([-1, 2, 2]).tolist()),
        lambda: add("Slice", x, [int(random.integers(2))], [2**62], [axis]),
        lambda: add("Gather", x, [0, 0], axis=axis),
        lambda: add("Concat", x, other, axis=axis),
        lambda: add("Add", x, other),
        lambda: add("MatMul", x, other),
        lambda: add("Expand", x, add("Shape", other)),
        lambda: add("LayerNormalization", x, np.ones(1, np.float32), axis=axis, epsilon=0.1),
        reshape,
    )
    return choices[random.integers(len(choices))]()


@pytest.mark.slow
def test_whatever_passes_the_proof_is_independent():
    passed = 0
    for seed in range(400):
        random, network = np.random.default_rng(seed), Network()
        tensors = [network.add_input("x", "float32", ["N", 2, 2])]
        try:
            for _ in range(random.integers(2, 6)):
                if tensors[-1].shape:
                    tensors.append(random_layer(network, tensors, random))
            network.mark_output(tensors[-1], "y")
            engine = Builder().build(network)
        except ModelError:
            continue
        if engine.info.batching.mergeable:
            try:
                run(engine, x=floats(1, 2, 2))
            except TrtserveError:  # Wrong for every batch size.
                continue
            passed += 1
            for rows in (2, 3):  # 2 is the size of the other axes, which is when a mix-up goes unnoticed.
                assert_rows_are_independent(engine, floats(rows, 2, 2, seed=seed))
    assert passed > 25
