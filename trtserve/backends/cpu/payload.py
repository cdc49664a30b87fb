"""The files of the CPU payload: portable ONNX, its weights, and the metadata to load and profile it unparsed."""

from dataclasses import dataclass

from pydantic import TypeAdapter

from trtserve.core.lineage import Lineage

MODEL = "cpu/model.onnx"
WEIGHT_INDEX = "cpu/weights.json"
LINEAGE = "cpu/lineage.json"
SETTINGS = "cpu/settings.json"  # Optional.


@dataclass(frozen=True)
class WeightEntry:
    name: str
    onnx_type: int
    shape: tuple[int, ...]
    member: str
    offset: int
    size: int


@dataclass(frozen=True)
class CpuSettings:
    literal_qdq: bool = False  # Run Q/DQ nodes as written, without fusing them into integer kernels.


SETTINGS_JSON = TypeAdapter(CpuSettings)
WEIGHTS_JSON = TypeAdapter(list[WeightEntry])
LINEAGE_JSON = TypeAdapter(Lineage)
