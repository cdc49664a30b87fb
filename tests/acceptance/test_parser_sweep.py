"""Every operator of ONNX's node tests through TensorRT-RTX's parser, in FP32 and in FP16."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from tests.precision.models import exported
from tests.precision.rtx import parsed_constants
from tests.support import model
from trtserve import TrtserveError

pytestmark = pytest.mark.slow
FLOAT = onnx.TensorProto.FLOAT


def with_constant_operands(case):
    """The parser takes weights, axes and sizes only as constants."""
    source = onnx.ModelProto.FromString(case.model.SerializeToString())
    for value, content in list(zip(source.graph.input, case.data_sets[0][0], strict=True))[1:]:
        source.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(content), value.name))
    del source.graph.input[1:]
    return source


def disagreement(source, folder):
    """None where the parser does not take the model in FP32, and otherwise the constants that only FP16 has."""
    try:
        single, half = (parsed_constants(exported(source, folder, layer_precision=pin)) for pin in (None, "*=fp16"))
    except TrtserveError:
        return None
    if single is None:
        return None
    if half is None:
        return ["it does not parse"]
    with np.errstate(over="ignore"):
        rounded = single.astype(np.float16)
    half = half[np.abs(half) < 65504]  # A Clip with no bound gets its type's largest number.
    return [float(each) for each in half if not np.isclose(each, rounded, rtol=0.02, atol=2e-3, equal_nan=True).any()]


def test_the_parser_makes_the_same_constants_in_fp16(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [case for case in load_model_tests(kind="node") if len(case.model.graph.node) == 1]
    faults, swept = {}, set()
    for case in cases:
        types = [value.type.tensor_type.elem_type for value in case.model.graph.input]
        is_plain = all(isinstance(each, np.ndarray | np.generic) for each in case.data_sets[0][0])
        if FLOAT in types and is_plain and (found := disagreement(with_constant_operands(case), tmp_path)) is not None:
            swept.add(case.model.graph.node[0].op_type)
            faults |= {case.name: found[:4]} if found else {}
    assert len(swept) > 100
    assert not faults


def test_the_sweep_sees_the_fault_in_mean(tmp_path, monkeypatch):
    monkeypatch.setattr("trtserve.precision.lowering.parser_faults.fp16_fault", lambda node: None)
    assert disagreement(model("(float[2] a, float[2] b) => (float[2] y) { y = Mean(a, b) }"), tmp_path) == [0]
