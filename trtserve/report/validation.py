"""The terminal output of `validate`."""

from trtserve.core.evidence import Validation
from trtserve.report import terminal
from trtserve.report.formatting import LOWERING_NAMES, describe_agreement, describe_error

_MAX_OUTPUTS = 20


def show_validation(result: Validation) -> None:
    rows = [("Measured", f"{LOWERING_NAMES[result.lowering]}, against its source, on {result.samples:,} sample(s)")]
    if result.accuracy is not None:
        rows.append(
            (
                "Accuracy",
                f"{result.accuracy:.1%} in {result.class_output}; the source has {result.reference_accuracy:.1%}",
            )
        )
    if agreement := describe_agreement(result):
        rows.append(("Top-1 agreement", agreement))
    rows.append(("Relative error", f"{describe_error(result)} in {result.worst_output}"))
    if jump := result.first_jump:
        cause = "" if jump.cause == jump.node else f"; the last lowered node before it is {jump.cause}"
        rows.append(("First jump", f"at {jump.node}, from {jump.error_before:.3g} to {jump.error_after:.3g}{cause}"))
    rows += [("Note", note) for note in result.notes]
    rows.append(("Verdict", f"failed: {'; '.join(result.failures)}" if result.failures else "passed"))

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
        terminal.show(terminal.table((corner, *classes), counts, numeric=len(classes) + 1), "")
    terminal.show(terminal.facts(rows))
