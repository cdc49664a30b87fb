"""A classifier's best answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtserve.core.info import EngineInfo
from trtserve.core.tensors import Array, Arrays
from trtserve.processing.postprocessors.class_names import classes_of, named_outputs
from trtserve.report import terminal

_TOP, _SHOWN_SAMPLES = 5, 32


@dataclass(frozen=True)
class Guess:
    index: int
    name: str
    score: float
    softmax: float | None  # None where the scores already lie from 0 to 1, or are whole numbers.


@dataclass(frozen=True)
class Ranking:
    output: str
    sample: int
    file: str | None
    classes: tuple[Guess, ...]


def top_classes(info: EngineInfo, outputs: Arrays, images: Sequence[Path]) -> list[Ranking]:
    """For each sample of the outputs that have class names. An output of NaN has no best class."""
    rankings = []
    for name in named_outputs(info.outputs, info.class_names):
        if classes_of(outputs[name].shape) != len(info.class_names):
            continue
        rows = outputs[name].astype(np.float64).reshape(-1, len(info.class_names))
        are_logits = outputs[name].dtype.kind not in "iu" and bool(np.any((rows < 0) | (rows > 1)))
        for sample, row in enumerate(rows):
            if np.isfinite(row).all():
                file = str(images[sample]) if len(images) == len(rows) else None
                rankings.append(Ranking(name, sample, file, _best(row, info.class_names, are_logits)))
    return rankings


def show_rankings(rankings: Sequence[Ranking]) -> None:
    has_several_outputs = len({each.output for each in rankings}) > 1
    for ranking in rankings[:_SHOWN_SAMPLES]:
        title = (ranking.file or f"Sample {ranking.sample}") + f", output {ranking.output!r}" * has_several_outputs
        headers = ("Softmax",) * (ranking.classes[0].softmax is not None) + ("Score", "Index", "Class")
        rows = [
            (
                *(() if each.softmax is None else (f"{each.softmax:.1%}",)),
                f"{each.score:.4g}",
                str(each.index),
                each.name,
            )
            for each in ranking.classes
        ]
        terminal.show(terminal.text(title, "bold"), terminal.table(headers, rows, numeric=len(headers) - 1), "")
    if rankings[_SHOWN_SAMPLES:]:
        terminal.show(terminal.text(f"--json lists the other {len(rankings) - _SHOWN_SAMPLES:,}."), "")


def _best(scores: Array, names: Sequence[str], are_logits: bool) -> tuple[Guess, ...]:
    weights = np.exp(scores - scores.max())
    shares = weights / weights.sum()
    return tuple(
        Guess(index, names[index], float(scores[index]), float(shares[index]) if are_logits else None)
        for index in np.argsort(-scores, kind="stable")[:_TOP].tolist()
    )
