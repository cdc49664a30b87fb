"""The CPU payload: portable ONNX, its weights, and what is needed to load and profile it without parsing it."""

from dataclasses import dataclass

from pydantic import TypeAdapter

from trtserve.core.lineage import Lineage

MODEL = "cpu/model.onnx"
WEIGHT_INDEX = "cpu/weights.json"
LINEAGE = "cpu/lineage.json"


@dataclass(frozen=True)
class Weight:
    name: str
    onnx_type: int
    shape: tuple[int, ...]
    member: str
    offset: int
    size: int


WEIGHTS_JSON = TypeAdapter(list[Weight])
LINEAGE_JSON = TypeAdapter(Lineage)
