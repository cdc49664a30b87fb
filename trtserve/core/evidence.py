"""Accuracy measurements. Engines store `Evidence`, so never rename or remove its fields."""

from dataclasses import dataclass

LOWERINGS = ("cpu", "tensorrt", "ranges")
ON_DEVICE = "device"
MATCHED_BOXES = "matched boxes"  # A detector's `worst_output` and `agreement_output`. Engines store this text.


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """A comparison with the source model. The intervals are 95% confidence intervals, or None with too few samples.

    A detector is compared by its boxes. Then `agreement` is the box agreement, and `relative_error` is 1 minus that.
    """

    lowering: str  # "cpu"; "tensorrt", simulated on a CPU with exact arithmetic; "device" for a TensorRT engine.
    samples: int
    relative_error: float  # The L2 error of the worst output, or of the worst part of a concatenated one.
    error_interval: tuple[float, float] | None
    worst_output: str
    agreement: float | None  # Top-1 or box agreement. None with no class scores, or with no boxes to compare.
    agreement_interval: tuple[float, float] | None
    agreement_output: str | None  # The classification output with the lowest agreement.
    non_finite: int  # The number of values that are NaN or infinite where the source model's are finite.

    @property
    def compares_boxes(self) -> bool:
        return self.agreement_output == MATCHED_BOXES


@dataclass(frozen=True, kw_only=True)
class Evidence(Measurement):
    """The accuracy that an FP16 or INT8 build measured against the source model.

    Example:
        for evidence in trtserve.Engine.load("int8.engine").info.evidence:
            print(evidence.lowering, evidence.relative_error, evidence.agreement)
    """

    held_out: bool  # False if the same samples were used for calibration.


@dataclass(frozen=True, kw_only=True)
class OutputError:
    """The error of one output, or of one part of a concatenated output."""

    name: str
    relative_error: float
    rmse: float
    mae: float
    max_error: float
    cosine: float
    non_finite: int


@dataclass(frozen=True, kw_only=True)
class ErrorJump:
    """The first node at which the relative error rises steeply."""

    node: str
    cause: str  # `node` itself, or the last FP16 or INT8 node before it if `node` only amplifies that error.
    error_before: float
    error_after: float


@dataclass(frozen=True, kw_only=True)
class ClassPrecision:
    """A detector's average precision for one class, over IoU from 0.50 to 0.95."""

    name: str
    class_index: int
    ap: float
    reference_ap: float


@dataclass(frozen=True, kw_only=True)
class Validation(Measurement):
    """The result of `validate`. `rmse`, `mae` and `cosine` are those of `worst_output`.

    Example:
        result = trtserve.validate(trtserve.Engine.load("int8.engine"), samples)
        print(result.relative_error, result.agreement, result.failures)
    """

    rmse: float
    mae: float
    cosine: float
    outputs: tuple[OutputError, ...]
    accuracy: float | None = None  # This and `reference_accuracy` need a classifier with labels.
    reference_accuracy: float | None = None
    class_output: str | None = None  # The output that `accuracy` and `confusion` describe: the labels' best match.
    confusion: tuple[tuple[int, ...], ...] | None = None  # A row per label, or else per source model's class.
    class_names: tuple[str, ...] = ()  # Those of the rows of `confusion`, if the engine has one for each.
    boxes: int | None = None  # How many detections the source model made, if it is a detector.
    postprocess: str | None = None  # A detector's kind, and the thresholds at which it was measured.
    map: float | None = None  # COCO's mAP over IoU from 0.50 to 0.95, as a fraction. It needs a detector with labels.
    reference_map: float | None = None
    map_50: float | None = None  # The mAP at an IoU of 0.50.
    reference_map_50: float | None = None
    classes: tuple[ClassPrecision, ...] = ()  # Each class with labeled objects, from the largest loss of precision.
    first_jump: ErrorJump | None
    failures: tuple[str, ...]  # Empty if the validation passed.
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
