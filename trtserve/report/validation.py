"""The terminal output of `validate`."""

from trtserve.core.evidence import Validation
from trtserve.report import terminal
from trtserve.report.formatting import LOWERING_NAMES, describe_agreement, describe_box_agreement, describe_error

_MAX_OUTPUTS, _MAX_CLASSES = 20, 5


def show_validation(result: Validation) -> None:
    rows = [("Measured", f"{LOWERING_NAMES[result.lowering]}, against its source, on {result.samples:,} sample(s)")]
    if result.accuracy is not None:
        rows.append(
            (
                "Accuracy",
                f"{result.accuracy:.1%} in {result.class_output}; the source has {result.reference_accuracy:.1%}",
            )
        )
    if result.compares_boxes:
        rows += _detector_rows(result)
    else:
        rows += [("Top-1 agreement", agreement)] if (agreement := describe_agreement(result)) else []
        rows.append(("Relative error", f"{describe_error(result)} in {result.worst_output}"))
    if jump := result.first_jump:
        cause = "" if jump.cause == jump.node else f"; the last lowered node before it is {jump.cause}"
        rows.append(("First jump", f"at {jump.node}, from {jump.error_before:.3g} to {jump.error_after:.3g}{cause}"))
    rows += [("Note", note) for note in result.notes]
    rows.append(("Verdict", f"failed: {'; '.join(result.failures)}" if result.failures else "passed"))
    if not result.compares_boxes:
        _show_outputs(result)
    elif result.classes:
        lines = [(f"{each.ap:.3f}", f"{each.reference_ap:.3f}", each.name) for each in result.classes[:_MAX_CLASSES]]
        terminal.show(terminal.table(("AP", "Source's AP", "Worst classes"), lines, numeric=2), "")
    terminal.show(terminal.facts(rows))


def _detector_rows(result: Validation) -> list[tuple[str, str]]:
    rows = [("Thresholds", result.postprocess or "")]
    if result.map is not None:
        rows.append(("mAP 0.50:0.95", f"{result.map:.4f}; the source has {result.reference_map:.4f}"))
        rows.append(("mAP 0.50", f"{result.map_50:.4f}; the source has {result.reference_map_50:.4f}"))
    rows.append(("Box agreement", f"{describe_box_agreement(result)}; the source finds {result.boxes:,} box(es)"))
    boxes, scores = result.outputs
    if result.agreement:
        rows.append(("Matched boxes", f"differ on average by {boxes.mae:.2f} pixels, and by {scores.mae:.3f} in score"))
    return rows


def _show_outputs(result: Validation) -> None:
    worst = sorted(result.outputs, key=lambda output: -output.relative_error)[:_MAX_OUTPUTS]
    figures = [
        (
            *(f"{figure:.3g}" for figure in (each.relative_error, each.rmse, each.mae, each.max_error)),
            f"{each.cosine:.6f}",
            f"{each.non_finite:,}",
            each.name,
        )
        for each in worst
    ]
    headers = "Relative L2", "RMSE", "MAE", "Largest", "Cosine", "NaN, inf", "Output"
    terminal.show(terminal.table(headers, figures, numeric=6), "")
    if result.confusion is not None:
        corner = "Label \\ engine" if result.accuracy is not None else "Source \\ engine"
        counts = [(str(row), *(str(count or ".") for count in line)) for row, line in enumerate(result.confusion)]
        classes = [str(number) for number in range(len(counts))]
        columns = [corner, *classes]
        if result.class_names:
            columns.append("Class")
            counts = [(*line, name) for line, name in zip(counts, result.class_names, strict=True)]
        terminal.show(terminal.table(columns, counts, numeric=len(classes) + 1), "")
