"""Find the inputs that lack the upper bound that TensorRT needs, and tell the user which options to give."""

from trtserve.core.info import EngineInfo
from trtserve.core.option_names import option
from trtserve.core.shapes import DYNAMIC, format_shapes
from trtserve.core.tensors import TensorSpec


def unbounded_inputs(info: EngineInfo) -> list[TensorSpec]:
    ranges = info.shape_ranges
    return [spec for spec in info.inputs if spec.name not in ranges or DYNAMIC in ranges[spec.name].max]


def how_to_bound(info: EngineInfo) -> str:
    """Return advice on the shape options. It omits inputs whose dynamic axes share their names with another input's."""
    specs, named = [], set[str]()
    for spec in unbounded_inputs(info):
        labels = {label for label, size in zip(spec.dim_names, spec.shape or (), strict=False) if size == DYNAMIC}
        if spec.shape is None or "" in labels or not labels <= named:
            specs.append(spec)
            named |= labels

    def spelled(bound: str, prefix: str = "") -> str:
        shapes: dict[str, list[int | str]] = {}
        for spec in specs:
            known = getattr(info.shape_ranges[spec.name], bound) if spec.name in info.shape_ranges else (DYNAMIC,)
            pairs = zip(known, spec.spelled(), strict=True)
            shapes[spec.name] = [f"{prefix}{label}".upper() if size == DYNAMIC else size for size, label in pairs]
        return format_shapes(shapes)

    opt, largest = option("opt_shapes", spelled("opt", "typical_")), option("max_shapes", spelled("max", "largest_"))
    fixed = option("shapes", spelled("opt"))
    return f"give {opt} and {largest} with a number for each name, or {fixed} for one fixed shape"
