"""An engine's input and output tensors, with their names and types both in the user's model and in the plan."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trtserve.backends.tensorrt.loaded_plan import LoadedPlan
from trtserve.backends.tensorrt.payload import PlanMetadata
from trtserve.core import dtypes
from trtserve.core.errors import EngineError, InputError
from trtserve.core.info import EngineInfo
from trtserve.core.option_names import option
from trtserve.core.shapes import DYNAMIC, ShapeRange
from trtserve.core.tensors import Array, TensorSpec


@dataclass(frozen=True)
class IoTensor:
    name: str
    plan_name: str
    dtype: np.dtype[Any]
    stored: np.dtype[Any]  # The type in the plan. It is narrower than `dtype` if TensorRT lacks that type.
    on_host: bool
    is_dynamic: bool
    values: ShapeRange | None = None  # For a shape tensor: the values that the profile allows.
    table_rows: int | None = None  # For indices: the table's size. TensorRT returns zeros for an index out of range.

    def check(self, array: Array) -> None:
        """Reject input values that are outside the profile, out of a table's range, or too large for `stored`."""
        if self.values is not None and not all(
            low <= value <= high for low, value, high in zip(self.values.min, array.flat, self.values.max, strict=False)
        ):
            raise InputError(
                f"input {self.name!r} decides a shape and holds {array.ravel().tolist()}, expected from "
                f"{list(self.values.min)} to {list(self.values.max)}: "
                f"build an engine with wider {option('shape_values')}"
            )
        if (rows := self.table_rows) and array.size and not -rows <= array.min() <= array.max() < rows:
            raise InputError(
                f"input {self.name!r} holds {array.min() if array.min() < -rows else array.max()}, but it "
                f"indexes a table of {rows:,} rows: send values from 0 to {rows - 1}"
            )
        if self.stored != self.dtype and array.size:
            is_whole = self.stored.kind == "i"
            limits = np.iinfo(self.stored) if is_whole else np.finfo(self.stored)
            present = array if is_whole else array[np.isfinite(array)]
            for value in (present.min(initial=0), present.max(initial=0)):
                if not limits.min <= value <= limits.max:
                    raise InputError(
                        f"input {self.name!r} holds {value}, which overflows {self.stored}, its type in this TensorRT: "
                        f"send smaller values, or use {'TensorRT 10 or ' if is_whole else ''}{option('backend', 'cpu')}"
                    )


@dataclass(frozen=True)
class IoTensors:
    inputs: tuple[IoTensor, ...]  # Without the unused inputs that the plan dropped.
    outputs: tuple[IoTensor, ...]


def tensor_names(plan: LoadedPlan, mode: str) -> list[str]:
    """Return the names of the plan's tensors whose mode is "INPUT" or "OUTPUT"."""
    names = [plan.engine.get_tensor_name(index) for index in range(plan.engine.num_io_tensors)]
    return [name for name in names if plan.engine.get_tensor_mode(name).name == mode]


def stored_type(plan: LoadedPlan, tensor: str, origin: str) -> str:
    data_type, layout = plan.engine.get_tensor_dtype(tensor), plan.engine.get_tensor_format(tensor).name
    name = plan.library.release.type_name(data_type)
    if name is None or layout != "LINEAR":
        raise EngineError(
            f"{origin} has {tensor!r} as {data_type.name} in the layout {layout}, and trtserve passes only plain, "
            "linear tensors: build it again without --inputIOFormats and --outputIOFormats"
        )
    return name


def read_io_tensors(plan: LoadedPlan, info: EngineInfo, settings: PlanMetadata, origin: str) -> IoTensors:
    def read(specs: tuple[TensorSpec, ...], renamed: dict[str, str], mode: str) -> tuple[IoTensor, ...]:
        present = tensor_names(plan, mode)
        by_tensor = {renamed.get(spec.name, spec.name): spec for spec in specs}
        if unmatched := set(present) - set(by_tensor) or (mode == "OUTPUT" and set(by_tensor) - set(present)):
            raise EngineError(f"the plan in {origin} and its manifest disagree on {min(unmatched)!r}: build it again")
        return tuple(
            IoTensor(
                spec.name,
                tensor,
                dtypes.BY_NAME[spec.dtype].numpy,
                dtypes.BY_NAME[stored_type(plan, tensor, origin)].numpy,
                on_host=plan.engine.get_tensor_location(tensor).name == "HOST",
                is_dynamic=DYNAMIC in tuple(plan.engine.get_tensor_shape(tensor)),
                values=info.shape_values.get(spec.name) if mode == "INPUT" else None,
                table_rows=settings.table_rows.get(spec.name) if mode == "INPUT" else None,
            )
            for tensor, spec in by_tensor.items()
            if tensor in present
        )

    return IoTensors(read(info.inputs, settings.inputs, "INPUT"), read(info.outputs, settings.outputs, "OUTPUT"))
