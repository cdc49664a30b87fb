"""Turn a build's shape options into a range for each axis that they speak of."""

from collections.abc import Sequence
from dataclasses import dataclass

from trtserve.core.config import BuilderConfig
from trtserve.core.errors import InputError
from trtserve.core.shapes import OPEN, Shape, ShapesLike, format_shape, parse_shapes
from trtserve.core.tensors import TensorSpec
from trtserve.core.text import quoted


@dataclass(frozen=True)
class Span:
    """One axis. `stated` tells for min, opt and max whether the user gave it, and so whether it must be runnable."""

    min: int
    opt: int
    max: int
    stated: tuple[bool, bool, bool] = (True, True, True)

    @classmethod
    def fixed(cls, size: int) -> "Span":
        return cls(size, size, size)


Spans = dict[str, list[Span | None]]  # By input of known rank; None for an axis that nothing has decided.


def requested_spans(inputs: Sequence[TensorSpec], config: BuilderConfig) -> Spans:
    opt_flag = "--opt-shapes" if config.shapes is None else "--shapes"
    low = _checked(inputs, config.min_shapes, "--min-shapes")
    usual = _checked(inputs, config.opt_shapes if config.shapes is None else config.shapes, opt_flag)
    high = _checked(inputs, config.max_shapes, "--max-shapes")
    spans: Spans = {}
    by_dim_name: dict[str, Span | None] = {}
    for spec in inputs:
        given = low.get(spec.name), usual.get(spec.name), high.get(spec.name)
        if given != (None, None, None):
            spans[spec.name] = list(_spans(spec, *given))
            by_dim_name = dict(zip(spec.dim_names, spans[spec.name], strict=False)) | by_dim_name
    by_dim_name.pop("", None)
    for spec in inputs:
        if spec.name not in spans and spec.shape is not None:
            axes = zip(spec.shape, spec.dim_names, strict=True)
            spans[spec.name] = [by_dim_name.get(name) if size == OPEN else Span.fixed(size) for size, name in axes]
    if config.max_batch is not None:
        _apply_max_batch(inputs, spans, config.max_batch, stated_ranges={*low, *high})
    return {spec.name: spans[spec.name] for spec in inputs if spec.name in spans}


def _checked(inputs: Sequence[TensorSpec], shapes: ShapesLike | None, flag: str) -> dict[str, Shape]:
    specs = {spec.name: spec for spec in inputs}
    parsed = parse_shapes({} if shapes is None else shapes)
    for name, shape in parsed.items():
        if name not in specs:
            raise InputError(f"{flag} names {name!r}, which is not an input: the model's inputs are {quoted(specs)}")
        declared = specs[name].shape
        if declared is not None and (
            len(shape) != len(declared)
            or any(fixed not in (OPEN, size) for size, fixed in zip(shape, declared, strict=True))
        ):
            raise InputError(
                f"{flag} gives {name!r} the shape {format_shape(shape)}, but the model declares "
                f"{format_shape(specs[name].spelled())}: keep its fixed sizes, or export it with dynamic axes"
            )
    return parsed


def _spans(spec: TensorSpec, low: Shape | None, usual: Shape | None, high: Shape | None) -> list[Span]:
    given = [shape for shape in (low, usual, high) if shape is not None]
    if len({len(shape) for shape in given}) > 1 or any(
        list(sizes) != sorted(sizes) for sizes in zip(*given, strict=True)
    ):
        raise InputError(
            f"the shapes of {spec.name!r} ({', '.join(map(format_shape, given))}) are out of order: "
            "they need one rank, and min <= opt <= max on every axis"
        )
    if low is None and high is None:  # As in trtexec, opt alone sets all three.
        return [Span.fixed(size) for size in given[0]]
    usual = given[0] if usual is None else usual
    spans = []
    for axis, size in enumerate(usual):
        if spec.shape is not None and spec.shape[axis] != OPEN:
            spans.append(Span.fixed(size))
            continue
        upper = high[axis] if high is not None else size if len(given) > 1 else OPEN
        spans.append(
            Span(min(size, 1) if low is None else low[axis], size, upper, (low is not None, True, upper != OPEN))
        )
    return spans


def _apply_max_batch(inputs: Sequence[TensorSpec], spans: Spans, limit: int, stated_ranges: set[str]) -> None:
    batched = [spec for spec in inputs if spans.get(spec.name) and (spec.shape is None or spec.shape[0] == OPEN)]
    if not batched and not all(spec.shape and spec.shape[0] == limit for spec in inputs):
        shapes = ", ".join(f"{spec.name!r} is {format_shape(spec.spelled())}" for spec in inputs)
        raise InputError(
            f"--max-batch {limit} needs an input whose first dimension can vary, but {shapes}: "
            "export the model with a dynamic batch axis, or leave the option out"
        )
    for spec in batched:
        span = spans[spec.name][0] or Span.fixed(1)
        ranged = spec.name in stated_ranges or span.min != span.max
        if span.opt > limit or (ranged and span.max not in (OPEN, limit)):
            raise InputError(
                f"--max-batch {limit} disagrees with the first dimension that the shapes give {spec.name!r}: "
                "make them agree, or leave one out"
            )
        spans[spec.name][0] = Span(span.min if ranged else 1, span.opt, limit)
