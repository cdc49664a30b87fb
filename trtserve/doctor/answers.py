"""Compare an engine's answers with the right ones."""

import numpy as np
from onnx.reference import ReferenceEvaluator

from trtserve.core.tensors import Array, Arrays
from trtserve.doctor.models import Model
from trtserve.doctor.steps import require

_SHOWN = 6


def reference(model: Model, inputs: Arrays) -> dict[str, Array]:
    """By ONNX's own implementation in NumPy. It shares no fault with a backend, and needs no ONNX Runtime."""
    evaluator = ReferenceEvaluator(model.onnx())
    return dict(zip(evaluator.output_names, evaluator.run(None, dict(inputs)), strict=True))


def require_equal(found: Arrays, expected: Arrays, when: str = "") -> None:
    prefix = f"{when}, " if when else ""
    for name, wanted in expected.items():
        _require_alike(name, found, wanted, prefix)
        wrong = found[name] != wanted
        require(
            not wrong.any(),
            f"{prefix}{name!r} is wrong in {wrong.sum()} of {wrong.size} places: "
            f"{found[name][wrong][:_SHOWN].tolist()}, expected {wanted[wrong][:_SHOWN].tolist()}",
        )


def relative_error(found: Arrays, expected: Arrays, limit: float) -> float:
    """The worst output's L2 error, which must be within `limit`."""
    errors = []
    for name, wanted in expected.items():
        _require_alike(name, found, wanted)
        require(np.isfinite(found[name]).all(), f"{name!r} holds NaN or infinity")
        errors.append(float(np.linalg.norm(found[name].astype(np.float64) - wanted) / np.linalg.norm(wanted)))
        require(errors[-1] <= limit, f"{name!r} has a relative error of {errors[-1]:.2g}, over the limit of {limit:g}")
    return max(errors)


def _require_alike(name: str, found: Arrays, wanted: Array, prefix: str = "") -> None:
    require(name in found, f"{prefix}there is no output {name!r}")
    got, expected = (f"{each.dtype}{list(each.shape)}" for each in (found[name], wanted))
    require(got == expected, f"{prefix}{name!r} is {got}, expected {expected}")
