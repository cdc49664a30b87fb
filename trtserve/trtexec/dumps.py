"""Format layers, profiles and tensors for trtexec's --dump and --export flags."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtserve.core.files import atomic_write
from trtserve.core.shapes import format_shape
from trtserve.core.tensors import Array, Arrays
from trtserve.core.text import dotted
from trtserve.core.timing import OPTIMIZED_AWAY, Trace
from trtserve.data.destination import check_destination
from trtserve.protocol.codec import to_raw
from trtserve.trtexec.log import TrtexecLog

_SHORT_TYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_LONGEST_FILE_NAME = 150


def write_json_array(path: str, entries: Iterable[Any]) -> None:
    with atomic_write(Path(path)) as file:
        file.write(b"[")
        for index, entry in enumerate(entries):
            file.write(b"%b\n  %b" % (b"," if index else b"", json.dumps(entry).encode()))
        file.write(b"\n]\n")


def profile_entries(trace: Trace) -> list[dict[str, Any]]:
    """Return the run count, an entry for each layer, and the total."""
    ran = [
        (layer.name, ms) for layer, ms in zip(trace.layers, trace.runs_ms, strict=True) if layer.name != OPTIMIZED_AWAY
    ]
    whole = np.sum([ms for _, ms in ran] or [(0.0,)], axis=0)
    rows = [
        {"name": name, "timeMs": float(np.sum(ms)), "averageMs": float(np.mean(ms)), "medianMs": float(np.median(ms))}
        | {"percentage": 100 * float(np.sum(ms)) / (float(whole.sum()) or 1)}
        for name, ms in (*ran, ("Total", whole))
    ]
    return [{"count": len(whole)}, *rows]


def profile_lines(entries: list[dict[str, Any]]) -> Iterator[str]:
    yield from ("", f"=== Profile ({entries[0]['count']} iterations ) ===")
    yield "   Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer"
    yield from (
        "{timeMs:11.2f}{averageMs:13.4f}{medianMs:13.4f}{percentage:10.1f}   {name}".format(**each)
        for each in entries[1:]
    )
    yield ""


def only_names(layer_info: dict[str, Any]) -> dict[str, Any]:
    """Reduce the layers and bindings to their names, as trtexec does unless it is asked for details."""
    return layer_info | {
        key: [each.get("Name", "") if isinstance(each, dict) else each for each in entries]
        for key, entries in layer_info.items()
        if isinstance(entries, list)
    }


def output_entries(outputs: Arrays, log: TrtexecLog) -> Iterator[dict[str, Any]]:
    for name, array in outputs.items():
        values = [None if isinstance(each, float) and not math.isfinite(each) else each for each in _values(array)]
        if lost := values.count(None):
            log.warn(f"{name} has {lost:,} NaN or infinite value(s). JSON has neither, so they are exported as null")
        yield {"name": name, "dimensions": format_shape(array.shape), "values": values}


def output_lines(outputs: Arrays) -> Iterator[str]:
    yield "Output Tensors:"
    for name, array in outputs.items():
        yield f"{name}: ({format_shape(array.shape)})"
        yield " ".join(f"{value:g}" if isinstance(value, float) else str(value) for value in _values(array))


def _values(array: Array) -> list[Any]:
    is_plain = array.dtype.kind in "iuO" or array.dtype == np.float64
    plain = array if is_plain else array.astype(np.float32 if "float" in array.dtype.name else int)
    return list(plain.ravel().tolist())


def write_raw(role: str, arrays: Arrays, log: TrtexecLog, read: Sequence[str] = ()) -> None:
    """Write each tensor into the working folder. A tensor's name cannot escape it, or overwrite a file in `read`."""
    for name, array in arrays.items():
        dimensions, kind = dotted(array.shape), _SHORT_TYPES.get(array.dtype.name, array.dtype.name)
        file_name = re.sub(r"[^\w.,-]", "_", f"{name}.{role}.{dimensions}.{kind}.raw", flags=re.ASCII)
        check_destination(path := Path(file_name[-_LONGEST_FILE_NAME:]), *read)
        with atomic_write(path) as file:
            file.write(to_raw(array))
        log.info(f"Wrote the {role} {name} to {path}")
