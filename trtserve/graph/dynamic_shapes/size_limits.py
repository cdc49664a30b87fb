"""Keep an engine inside the sizes that its model was exported for. An importer records them on the inputs."""

import json
from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from trtserve.core.errors import InputError
from trtserve.core.shapes import DYNAMIC
from trtserve.graph.dynamic_shapes.shape_options import AxisRange, AxisRanges

_KEY = "trtserve.size_limits"
NO_LIMIT = 2**31 - 1  # As `max_batch`, this only lifts the default limit. It does not say that the axis is a batch.


def set_size_limits(value: ir.Value, limits: Mapping[int, tuple[int, int, int]]) -> None:
    """Record the least, a typical and the largest size of each limited axis. The largest may be DYNAMIC."""
    if limits:
        value.metadata_props[_KEY] = json.dumps(limits)


def apply_size_limits(graph: ir.Graph, by_input: AxisRanges, default_batch: int) -> None:
    """Close the ranges that the options leave open, and refuse those that go past a limit."""
    for value in graph.inputs:
        for key, (low, typical, high) in json.loads(value.metadata_props.get(_KEY, "{}")).items():
            axes, axis = by_input[value.name or ""], int(key)
            if (asked := axes[axis]) is None:
                top = high if axis or high == DYNAMIC else min(high, max(default_batch, typical))
                axes[axis] = AxisRange(low, typical if axis else low, top, (False, False, False))
                continue
            is_open = asked.max in (DYNAMIC, NO_LIMIT)
            sizes = [asked.max] * (not is_open) + [asked.min] * (asked.explicit[0] and asked.min > 1)
            if wrong := [size for size in sizes if size < low or size > high >= 0]:
                allowed = f"{low} or more" if high == DYNAMIC else f"{low} to {high}"
                raise InputError(
                    f"axis {axis} of input {value.name!r} cannot have the size {wrong[0]}, because the model was "
                    f"exported for {allowed}: keep to that, or export it again with a wider range"
                )
            top = high if is_open and high != DYNAMIC else asked.max
            axes[axis] = replace(asked, min=max(asked.min, low), opt=max(asked.opt, low), max=top)
