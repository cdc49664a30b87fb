"""ONNX's own operator tests, through build, save, load and run, wherever plain ONNX Runtime passes them."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from tests.support import build, reference
from trtserve import Engine

pytestmark = pytest.mark.slow


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def check(case, infer):
    names = [value.name for value in case.model.graph.input]
    for inputs, expected in case.data_sets:
        outputs = infer(dict(zip(names, map(as_array, inputs), strict=True)))
        for value, wanted in zip(case.model.graph.output, map(as_array, expected), strict=True):
            if wanted.dtype.kind in "OUS":
                np.testing.assert_array_equal(outputs[value.name].astype(str), wanted.astype(str))
            else:
                np.testing.assert_allclose(outputs[value.name], wanted, rtol=case.rtol, atol=case.atol)
                assert (outputs[value.name].dtype, outputs[value.name].shape) == (wanted.dtype, wanted.shape)


def runtime_passes(case):
    if not all(value.type.HasField("tensor_type") for value in (*case.model.graph.input, *case.model.graph.output)):
        return False
    try:
        check(case, lambda inputs: reference(case.model, **inputs))
    except Exception:
        return False
    return True


def test_node_tests(tmp_path, capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [case for case in load_model_tests(kind="node") if runtime_passes(case)]
    failures, path = {}, tmp_path / "case.engine"
    for case in cases:
        try:
            build(case.model).save(path)
            engine = Engine.load(path)
            check(case, engine.create_context().run)
            for spec, wanted in zip(engine.outputs, map(as_array, case.data_sets[0][1]), strict=True):
                sizes = zip(wanted.shape if spec.shape is None else spec.shape, wanted.shape, strict=True)
                assert all(stated in (-1, size) for stated, size in sizes), f"{spec} is not {wanted.shape}"
        except Exception as error:
            failures[case.name] = f"{type(error).__name__}: {error}"[:300]
    with capsys.disabled():
        print(f"\nONNX node tests: {len(cases) - len(failures)} of the {len(cases)} that ONNX Runtime passes", failures)
    assert len(cases) > 1000
    assert len(failures) <= 0.002 * len(cases), failures
