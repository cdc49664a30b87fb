"""Convert Core ML models in this process, because each child would import coremltools again."""

import numpy as np
import onnxruntime as ort

from trtserve.graph.importers.coreml import importer
from trtserve.graph.importers.table import ImportOptions


def converted(model, folder):
    """`model` is a coremltools model, or a neural network's specification."""
    path = folder / ("m.mlpackage" if hasattr(model, "save") and model.weights_dir else "m.mlmodel")
    model.save(str(path)) if hasattr(model, "save") else path.write_bytes(model.SerializeToString())
    return importer.convert(path, ImportOptions()).model


def answers(onnx_model, **inputs):
    session = ort.InferenceSession(onnx_model.SerializeToString())
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True))


def close(actual, expected, tolerance=1e-4):
    assert actual.shape == tuple(expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
