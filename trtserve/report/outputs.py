"""What `run` prints."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from trtserve.core import dtypes
from trtserve.core.info import EngineInfo
from trtserve.core.tensors import Array, Arrays
from trtserve.processing.postprocessors.class_names import classes_of
from trtserve.report import terminal
from trtserve.report.classes import Ranking, show_rankings

_SHOWN_VALUES = 6


def outputs_document(
    info: EngineInfo, outputs: Arrays, rankings: Sequence[Ranking], saved_to: str | None
) -> dict[str, Any]:
    return {
        "backend": info.backend,
        "precision": info.precision,
        "output_file": saved_to,
        "outputs": [
            {"name": name, "dtype": dtypes.dtype_of(array.dtype).name, "shape": array.shape}
            for name, array in outputs.items()
        ],
        "top_classes": [asdict(each) for each in rankings],
    }


def show_outputs(info: EngineInfo, outputs: Arrays, rankings: Sequence[Ranking], saved_to: str | None) -> None:
    rows = [(name, dtypes.dtype_of(a.dtype).name, str(list(a.shape)), _summary(a)) for name, a in outputs.items()]
    closing = f"Ran on the {info.backend} backend in {info.precision}{' precision' * info.bare_plan}. "
    closing += f"Saved to {saved_to}" if saved_to else "Add --output FILE.npz to save the outputs."
    if info.preprocess and not info.class_names and any(classes_of(spec.shape) for spec in info.outputs):
        closing += "" if closing.endswith(".") else "."
        closing += " For the top five classes, build with --class-names FILE."
    show_rankings(rankings)
    terminal.show(terminal.table(("Output", "Type", "Shape", "Values"), rows), "", terminal.text(closing))


def _summary(array: Array) -> str:
    if array.dtype.kind in "Ob" or array.size <= _SHOWN_VALUES:
        shown = array.reshape(-1)[:_SHOWN_VALUES].tolist()
        values = (f"{item:.6g}" if isinstance(item, float) else repr(item)[:60] for item in shown)
        return (", ".join(values) or "none") + (", ..." if array.size > _SHOWN_VALUES else "")
    numbers = array.astype(np.float64)
    if faulty := np.count_nonzero(~np.isfinite(numbers)):
        return f"{faulty:,} of {array.size:,} are NaN or infinite"
    peak = [int(index) for index in np.unravel_index(numbers.argmax(), numbers.shape)]
    return f"min {numbers.min():.6g}, mean {numbers.mean():.6g}, max {numbers.max():.6g} at {peak}"
