"""Numbers, shapes and accuracy measurements as text, for both the terminal and the HTML reports."""

import csv
import io
from collections.abc import Iterable

from trtserve.core.evidence import Evidence, Measurement
from trtserve.core.shapes import DYNAMIC, Shape
from trtserve.core.text import printable

LOWERING_NAMES = {
    "cpu": "the CPU engine",
    "tensorrt": "the TensorRT lowering, simulated on the CPU",
    "ranges": "INT8 by ranges, as on a DLA, simulated on the CPU",
    "device": "the TensorRT engine itself",
}


def format_number(value: float) -> str:
    """Show at least three digits, with no exponent."""
    return f"{value:,.{sum(value < bound for bound in (100, 10, 1, 0.1))}f}"


def format_count(number: int | None) -> str:
    return "unknown" if number is None else f"{number:,}"


def csv_line(cells: Iterable[object]) -> str:
    stream = io.StringIO()
    csv.writer(stream).writerow(map(_csv_cell, cells))
    return stream.getvalue()


def _csv_cell(cell: object) -> object:
    """Escape text that a spreadsheet would run as a formula."""
    if isinstance(cell, list | tuple):
        cell = "; ".join(cell)
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def describe_shape(shape: Shape | None) -> str:
    return "unknown" if shape is None else "x".join("?" if size == DYNAMIC else str(size) for size in shape) or "scalar"


def describe_error(measured: Measurement) -> str:
    interval = measured.error_interval
    return f"{measured.relative_error:.3g}" + (f" (95%: {interval[0]:.3g} to {interval[1]:.3g})" if interval else "")


def describe_agreement(measured: Measurement) -> str | None:
    if measured.agreement is None or measured.agreement_interval is None:
        return None
    low, high = measured.agreement_interval
    return f"{measured.agreement:.1%} (95%: {low:.1%} to {high:.1%}) in {measured.agreement_output}"


def describe_box_agreement(measured: Measurement) -> str:
    if measured.agreement is None:
        return "unknown, since neither model finds anything"
    interval = " (95%: {:.1%} to {:.1%})".format(*measured.agreement_interval) if measured.agreement_interval else ""
    return f"{measured.agreement:.1%}{interval}"


def describe_evidence(evidence: Evidence) -> str:
    kind, agreement = "held-out" if evidence.held_out else "calibration", describe_agreement(evidence)
    figures = [f"relative error {describe_error(evidence)} in {evidence.worst_output}"]
    figures += [f"top-1 agreement {agreement}"] if agreement else []
    if evidence.compares_boxes:
        figures = [f"box agreement {describe_box_agreement(evidence)}"]
    figures += [f"{evidence.non_finite:,} NaN or infinite"] if evidence.non_finite else []
    return f"{LOWERING_NAMES[evidence.lowering]}, on {evidence.samples:,} {kind} sample(s): {', '.join(figures)}"
