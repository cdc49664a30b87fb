"""Each precision against the model in FP32. An error can also be too small: then the precision was not used."""

import numpy as np

from trtserve.doctor import models
from trtserve.doctor.answers import reference, relative_error
from trtserve.doctor.models import Model, noise
from trtserve.doctor.steps import CheckError, NotApplicableError, require
from trtserve.doctor.subject import Subject

# The least and the most relative error. Simulated, FP16 gives 0.0006 and INT8 0.016, or 0.16 with ranges 30% short.
_ERRORS = {"fp32": (0, 1e-4), "fp16": (1e-5, 5e-3), "int8": (3e-3, 4e-2)}
_ATTENTION_ERROR = 1e-2  # Simulated, it is 0.001. A fused kernel may also add up in FP16.
_SEEDS = range(100, 104)  # Not those of calibration, and enough to reach a replay.


def fp32(subject: Subject) -> str:
    return measure(subject, models.FP32, "fp32")


def fp16(subject: Subject) -> str:
    return measure(subject, models.FP16, "fp16")


def int8(subject: Subject) -> str:
    return measure(subject, models.INT8, "int8")


def measure(subject: Subject, model: Model, precision: str) -> str:
    context, (least, most), name = subject.context(model), _ERRORS[precision], precision.upper()
    info = context.engine.info
    planned = [node for node in models.CONVOLUTIONS if info.precisions.get(node) == precision]
    require(planned, f"no convolution was planned in {name}: {info.precisions}")
    samples = [{"x": noise(*models.IMAGE, seed=seed)} for seed in _SEEDS]
    error = max(relative_error(context.run(inputs), reference(model, inputs), most) for inputs in samples)
    if error >= least:
        return f"relative error {error:.2g} (limit {most:g})"
    too_exact = f"a relative error of {error:.2g} is too small for {name}"
    on_dla = info.dla_core is not None
    if subject.release and subject.release.is_weakly_typed(dla=on_dla) and (on_dla or precision == "fp16"):
        raise NotApplicableError(f"{too_exact}: {subject.release} chose wider kernels, as it may")
    raise CheckError(f"{too_exact}, so the engine computes in something wider")


def fp16_overflow(subject: Subject) -> str:
    """In true FP16 the first row's squares overflow, and the second row divides 0 by 0."""
    context, most = subject.context(models.LAYER_NORM), _ERRORS["fp16"][1]
    inputs = {"x": np.array([[300, -300, 300, -300], [5, 5, 5, 5]], np.float32)}
    error = relative_error(context.run(inputs), reference(models.LAYER_NORM, inputs), most)
    planned = list(context.engine.info.precisions.values())
    require("fp16" in planned, "nothing was planned in FP16")
    return f"relative error {error:.2g} (limit {most:g}), with {planned.count('fp32')} nodes kept in FP32"


def attention(subject: Subject) -> str:
    """With padding, in a batch and alone, and at a length that fills no kernel's tile."""
    context, errors = subject.context(models.ATTENTION), []
    for rows, tokens in ((3, models.TOKENS), (1, 37)):
        is_padding = np.arange(tokens) >= np.linspace(tokens - 5, 9, rows)[:, None]
        mask = np.where(is_padding, -1e4, 0).astype(np.float32).reshape(rows, 1, 1, tokens)
        inputs = {"x": noise(rows, tokens, models.WIDTH, seed=tokens), "mask": mask}
        errors.append(relative_error(context.run(inputs), reference(models.ATTENTION, inputs), _ATTENTION_ERROR))
    return f"relative error {max(errors):.2g} (limit {_ATTENTION_ERROR:g})"
