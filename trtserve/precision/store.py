"""A plan inside an engine file: JSON, with its tensors in the file of weights that the payload reads too."""

from dataclasses import dataclass, fields
from typing import Annotated

import numpy as np
import onnx_ir as ir
from pydantic import Field, TypeAdapter

from trtserve.core.blob import Files, MemoryBlob
from trtserve.core.errors import EngineError
from trtserve.graph.weights import WeightFile
from trtserve.precision.plan import Int8Weights, PrecisionPlan, Range

PLAN_FILE = "plan.json"
LOWERED_WEIGHTS = "lowered.bin"


@dataclass(frozen=True)
class _Place:
    onnx_type: int
    shape: tuple[int, ...]
    offset: int


@dataclass(frozen=True, kw_only=True)
class _Stored:
    nodes: tuple[str, ...]
    types: dict[str, str]
    reasons: dict[str, str]
    pinned: tuple[str, ...]
    unmerged: tuple[str, ...]
    prequantized: Annotated[bool, Field(alias="prequantised")]  # As format version 1 spells it.
    ranges: dict[str, Range]
    factors: dict[str, _Place]
    weights: dict[str, tuple[_Place, _Place, _Place | None]]
    notes: tuple[str, ...]
    warnings: tuple[str, ...] | None = None
    error_accepted: bool = False


_JSON = TypeAdapter(_Stored)
_PLAIN = [field.name for field in fields(PrecisionPlan) if field.name not in ("factors", "weights")]


def plan_tensors(plan: PrecisionPlan) -> list[ir.TensorProtocol]:
    held = [tensor for each in plan.weights.values() for tensor in (each.integers, each.scales, each.bias)]
    return [*plan.factors.values(), *(tensor for tensor in held if tensor is not None)]


def plan_files(plan: PrecisionPlan, weights: WeightFile) -> Files:
    """`weights` must hold `plan_tensors`."""

    def place(tensor: ir.TensorProtocol) -> _Place:
        return _Place(int(tensor.dtype), tuple(tensor.shape.numpy()), weights.offset_of(tensor))

    stored = _Stored(
        **{name: getattr(plan, name) for name in _PLAIN},
        factors={name: place(tensor) for name, tensor in plan.factors.items()},
        weights={
            name: (place(each.integers), place(each.scales), None if each.bias is None else place(each.bias))
            for name, each in plan.weights.items()
        },
    )
    return {PLAN_FILE: MemoryBlob(_JSON.dump_json(stored, by_alias=True)), weights.name: weights.blob}


def read_plan(files: Files) -> PrecisionPlan:
    def tensor(place: _Place) -> ir.TensorProtocol:
        return ir.Tensor(np.ndarray(place.shape, ir.DataType(place.onnx_type).numpy(), content, place.offset).copy())

    try:
        stored, content = _JSON.validate_json(bytes(files[PLAN_FILE].read())), files[LOWERED_WEIGHTS].read()
        return PrecisionPlan(
            **{name: getattr(stored, name) for name in _PLAIN},
            factors={name: tensor(place) for name, place in stored.factors.items()},
            weights={
                name: Int8Weights(tensor(integers), tensor(scales), None if bias is None else tensor(bias))
                for name, (integers, scales, bias) in stored.weights.items()
            },
        )
    except (KeyError, ValueError, TypeError):
        raise EngineError("the engine's precision plan is faulty: build it again from its ONNX model") from None
