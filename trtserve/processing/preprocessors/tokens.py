"""Tokenized texts, the padded tensors that an engine takes for them, and their outputs without the padding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trtserve.core import dtypes
from trtserve.core.info import EngineInfo
from trtserve.core.tensors import Array, Arrays
from trtserve.processing.preprocessors.base import Preprocessed

_MAX_PADDING = 0.25  # The share of a row that may be padding.


class Tokens(NamedTuple):
    """One text, or one pair of texts, with its special tokens and no padding."""

    ids: Sequence[int]
    type_ids: Sequence[int]


def padded(info: EngineInfo, rows: Sequence[Tokens], length: int = 0) -> Preprocessed:
    """The engine's inputs, padded on the right to `length` or the longest row. Each row's context is its own length.

    They have at least the engine's smallest shape. Copies of the first row fill a batch that is too small.
    """
    text = info.text
    assert text is not None
    min_rows, min_length = info.shape_ranges[text.ids_input].min
    rows = [*rows, *[rows[0]] * (min_rows - len(rows))]
    lengths = [len(row.ids) for row in rows]
    shape = len(rows), max(length, min_length, *lengths)
    ids, mask, type_ids = np.full(shape, text.pad_id), np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    for index, (row, count) in enumerate(zip(rows, lengths, strict=True)):
        ids[index, :count], mask[index, :count], type_ids[index, :count] = row.ids, 1, row.type_ids
    by_name = {text.ids_input: ids, text.mask_input: mask, text.type_ids_input: type_ids}
    if text.positions_input is not None:
        by_name[text.positions_input] = mask * (np.arange(shape[1]) + text.first_position)
    tensors = {spec.name: by_name[spec.name].astype(dtypes.BY_NAME[spec.dtype].numpy) for spec in info.inputs}
    return Preprocessed(tensors, lengths)


def rows_per_run(info: EngineInfo) -> int:
    """The most texts that may share a run."""
    return info.max_batch or 1


def grouped(info: EngineInfo, rows: Sequence[Tokens]) -> list[list[int]]:
    """Divide rows into runs of similar length, or of one length if they may not be padded. Return their indices."""
    assert info.text is not None
    limit, min_length = rows_per_run(info), info.shape_ranges[info.text.ids_input].min[1]
    max_padding = 0 if info.text.why_unpadded else _MAX_PADDING
    lengths = [max(len(row.ids), min_length) for row in rows]
    groups: list[list[int]] = []
    for index in sorted(range(len(rows)), key=lengths.__getitem__, reverse=True):
        if not groups or len(groups[-1]) == limit or lengths[index] < (1 - max_padding) * lengths[groups[-1][0]]:
            groups.append([])
        groups[-1].append(index)
    return groups


def split_texts(info: EngineInfo, outputs: Arrays, lengths: Sequence[int]) -> list[dict[str, Array]]:
    """The outputs of each text of a run, as views with a batch of 1 and no padding."""
    assert info.text is not None
    token_axes = info.text.token_axes
    return [
        {name: unpadded(array[row : row + 1], token_axes.get(name, ()), length) for name, array in outputs.items()}
        for row, length in enumerate(lengths)
    ]


def unpadded(output: Array, token_axes: Sequence[int], length: int) -> Array:
    """A view of an output, with each token axis cut to `length`."""
    return output[tuple(slice(length if axis in token_axes else None) for axis in range(output.ndim))]


def join_texts(rows: Sequence[Arrays]) -> dict[str, Array]:
    """Join what `split_texts` gave. A token axis gets the longest text's length, with zeros after the shorter ones."""
    joined = {}
    for name, first in rows[0].items():
        sizes = map(max, zip(*(row[name].shape[1:] for row in rows), strict=True))
        joined[name] = array = np.zeros((len(rows), *sizes), first.dtype)
        for index, row in enumerate(rows):
            array[index : index + 1][tuple(map(slice, row[name].shape))] = row[name]
    return joined
