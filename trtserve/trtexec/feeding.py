"""The inputs of a run: their shapes, and their values."""

from pathlib import Path

import numpy as np

from trtserve.bench.inputs import BenchmarkInputs, Run
from trtserve.core import dtypes
from trtserve.core.errors import InputError
from trtserve.core.files import open_to_read
from trtserve.core.info import EngineInfo
from trtserve.core.progress import BuildLog
from trtserve.core.shapes import DYNAMIC, Shape, format_shape
from trtserve.core.tensors import Array, Arrays
from trtserve.protocol.codec import from_raw
from trtserve.trtexec.flags import Flags
from trtserve.trtexec.log import Log
from trtserve.trtexec.names import holds_values, inputs_named, pairs, shapes_by_input


def inputs_for(info: EngineInfo, run: Run, flags: Flags, log: Log) -> Arrays:
    names, build_log = [spec.name for spec in info.inputs], BuildLog(None)
    given = shapes_by_input("shapes", flags.text("shapes"), names)
    values = _given_values(info, given, flags)
    shapes = _shapes(info, {name: each for name, each in given.items() if name not in values}, flags, log)
    files = {
        name: Path(file)
        for pattern, file in pairs("loadInputs", flags.text("loadInputs"))
        for name in inputs_named("loadInputs", pattern, names)
    }
    types = {spec.name: dtypes.BY_NAME[spec.dtype] for spec in info.inputs}
    fixed = {name: _values(name, each, types[name], shapes[name]) for name, each in values.items()}
    fixed |= {name: _read(file, name, types[name], shapes[name]) for name, file in files.items()}
    inputs = BenchmarkInputs(info, lambda arrays: run({**arrays, **fixed}), None, shapes, build_log)
    log.info(*build_log.notes)
    for name in names:
        usual = f"the values {format_shape(values[name])}" if name in values else "random values"
        origin = f"values loaded from {files[name]}" if name in files else usual
        log.info(f"Using {origin} for input {name}")
        log.info(f"Input binding for {name} with dimensions {format_shape(shapes[name])} is created.")
    return {**inputs.at(None).arrays[0], **fixed}


def _given_values(info: EngineInfo, given: dict[str, Shape], flags: Flags) -> dict[str, Shape]:
    """Of the inputs that decide shapes. An engine for the CPU knows neither which they are, nor their usual values."""
    if info.backend != "cpu":
        return {name: given[name] for name in info.shape_values if name in given}
    names = [spec.name for spec in info.inputs]
    for flag in ("optShapes", "maxShapes", "minShapes") if "onnx" in flags else ():
        given = shapes_by_input(flag, flags.text(flag), names) | given
    specs = (spec for spec in info.inputs if spec.name in given)
    return {spec.name: given[spec.name] for spec in specs if holds_values(spec.dtype, spec.shape, given[spec.name])}


def _shapes(info: EngineInfo, given: dict[str, Shape], flags: Flags, log: Log) -> dict[str, Shape]:
    """After a build they are its usual ones. For a loaded engine, what varies is as small as it may be, from 1."""
    batch, shapes = flags.whole("batch", 1, 2**31 - 1), dict(given)
    for spec in (spec for spec in info.inputs if spec.name not in given):
        if (limits := info.shape_ranges.get(spec.name)) is None:
            raise InputError(f"input {spec.name!r} has no known rank: give --shapes")
        least = tuple(low if low == high else max(low, 1) for low, high in zip(limits.min, limits.max, strict=True))
        shapes[spec.name] = limits.opt if "onnx" in flags and DYNAMIC not in limits.opt else least
        if batch and least and limits.min[0] != limits.max[0]:
            shapes[spec.name] = batch, *shapes[spec.name][1:]
        elif "onnx" not in flags and limits.min != limits.max:
            log.warn(f"No shapes were given for the dynamic input {spec.name}, so it is {format_shape(least)}")
    if batch and not any(shape[:1] == (batch,) for shape in shapes.values()):
        log.warn(*flags.without_effect(["batch"], "the model, or its shapes, fix the batch"))
    return shapes


def _values(name: str, values: Shape, dtype: dtypes.DType, shape: Shape) -> Array:
    try:
        return np.array(values, dtype.numpy).reshape(shape)
    except (ValueError, OverflowError):
        raise InputError(
            f"input {name!r} decides shapes, so --shapes takes its values, of shape {list(shape)}"
        ) from None


def _read(path: Path, name: str, dtype: dtypes.DType, shape: Shape) -> Array:
    with open_to_read(path, InputError) as file:
        size, expected = path.stat().st_size, int(np.prod(shape, dtype=object)) * dtype.numpy.itemsize
        if size != expected:
            hint = ". It must be raw bytes, as from NumPy's tofile" if file.read(6) == b"\x93NUMPY" else ""
            raise InputError(
                f"{path} has {size:,} bytes, expected {expected:,} for input {name!r}, "
                f"which is {dtype.name} of {format_shape(shape)}{hint}"
            )
        return from_raw(name, dtype, shape, file.read())
