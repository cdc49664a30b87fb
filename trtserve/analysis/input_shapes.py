"""Choose the input shapes to analyze a model at, and say how they relate to the shapes that it takes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from trtserve.analysis.batch_axis import BatchAxes, batch_axes, declared_inputs
from trtserve.core.config import SHAPE_OPTIONS, BuilderConfig, has_shapes
from trtserve.core.info import EngineInfo
from trtserve.core.option_names import option
from trtserve.core.profiles import OptimizationProfile, usable
from trtserve.core.shapes import DYNAMIC, Shape, ShapeRange, format_shapes, shapes_needed
from trtserve.graph.dynamic_shapes.shape_plan import ShapePlan
from trtserve.graph.dynamic_shapes.size_limits import NO_LIMIT
from trtserve.graph.passes.prepare import PreparedGraph

Shapes = Mapping[str, Shape]
_FIXES_THE_BATCH = "fixes the batch"
_DIVISORS = (2, 4, 8)
_STRIDE = 32  # Most image models need sides that are a multiple of it.


@dataclass(frozen=True)
class InputShapes:
    prepared: PreparedGraph
    plan: ShapePlan
    config: BuilderConfig  # What `plan` was made with: `given`, or else an engine's stored options.
    given: BuilderConfig
    built: EngineInfo | None
    is_judged: bool  # There is a device to fit in.

    @cached_property
    def batch_axes(self) -> BatchAxes:
        return batch_axes(self.prepared, self.plan)

    @cached_property
    def candidates(self) -> list[Shapes]:
        """The shapes of each optimization profile. The analysis is of those that need the most memory."""
        found = [self._shapes_in(profile) for profile in self._profiles]
        return [each for index, each in enumerate(found) if each not in found[:index]]

    def batch_of(self, shapes: Shapes) -> int | None:
        sizes = {shapes[name][axis] for name, axis in self.batch_axes.items()}
        return (sizes.pop() or None) if len(sizes) == 1 else None

    def with_batch(self, shapes: Shapes, batch: int) -> Shapes:
        axes = self.batch_axes.items()
        return {**shapes, **{name: (*shapes[name][:at], batch, *shapes[name][at + 1 :]) for name, at in axes}}

    @property
    def varies(self) -> bool:
        return bool(self._varying)

    @property
    def is_batch_fixed(self) -> bool:
        """Whether a build holds a dynamic batch at one size, because the graph would be wrong at any other."""
        return 0 in self.batch_axes.values() and any(_FIXES_THE_BATCH in note for note in self.plan.notes)

    def smaller_than(self, shapes: Shapes) -> Iterator[Shapes]:
        """Yield ever smaller images or shorter texts. Only a range shows that the model works at other sizes."""
        lowest = {
            (name, axis): min(each[name].min[axis] for each in self._profiles)
            for name, axis in self._varying - self.batch_axes.items()
        }
        for divisor in _DIVISORS:
            smaller = {name: list(shape) for name, shape in shapes.items()}
            for (name, axis), low in lowest.items():
                size = shapes[name][axis] // divisor
                smaller[name][axis] = min(shapes[name][axis], max(size // _STRIDE * _STRIDE or size, low, 1))
            if (found := {name: tuple(shape) for name, shape in smaller.items()}) != shapes:
                yield found

    def options_for(self, old: Shapes, new: Shapes) -> dict[str, object] | None:
        """Return the options that change `old` to `new`, with None to drop one. A fixed batch has none."""
        declared = {spec.name: spec.shape or () for spec in declared_inputs(self.prepared, self.plan)}
        batch, is_first = self.batch_of(new), not any(self.batch_axes.values())
        is_fixed = not self.plan.freed and any(declared[name][at] != DYNAMIC for name, at in self.batch_axes.items())
        if is_fixed and batch != self.batch_of(old):
            return None
        if batch and is_first and not has_shapes(self.config) and new == self.with_batch(old, batch):
            return {"max_batch": batch}
        options: dict[str, object] = {name: None for name in SHAPE_OPTIONS if getattr(self.given, name)}
        if self.given.max_batch:  # It may be what frees the batch.
            options["max_batch"] = batch if is_first else None
        is_text = self.built is not None and self.built.text is not None  # Fixed shapes would end its batching.
        return options | {"max_shapes" if is_text else "shapes": format_shapes(new)}

    def scope(self, shapes: Shapes, *, is_too_large: bool = False) -> str:
        """Return the words that limit a verdict to `shapes`. They are empty if the model takes no others."""
        if not self.varies:
            is_dynamic = any(DYNAMIC in (spec.shape or ()) for spec in declared_inputs(self.prepared, self.plan))
            return f"at {_briefly(shapes)}" if is_dynamic or self.plan.freed else ""
        where = f"at {self._named(shapes)}"
        whose = "that the engine takes" if self.built and not self._is_given else "of the range"
        if not self._assumed:
            most = "the largest" if len(self.candidates) == 1 else "the profile that needs the most memory of those"
            return f"{where}, {most} {whose}"
        larger = f", but {'the engine' if self.built else 'the model'} also takes larger ones"
        return where if is_too_large else where + larger

    def notes(self, shapes: Shapes) -> list[str]:
        notes = list(self._about_choice(shapes))
        if self.batch_axes and 0 not in self.batch_axes.values():
            name, axis = next(iter(self.batch_axes.items()))
            notes.append(f"the batch is dimension {axis} of {name!r}, not the first")
        for note in (note for note in self.plan.notes if _FIXES_THE_BATCH in note or "DLA" in note):
            notes.append(note if 0 in self.batch_axes.values() else note.replace("the batch", "the first dimension"))
        return notes + ([self.plan.freed.note] if self.plan.freed else [])

    def _about_choice(self, shapes: Shapes) -> Iterator[str]:
        """Say which shapes the figures are for, if the model takes others too."""
        if not self.varies:
            return
        said, what = f"the figures are for {self._named(shapes)}", "other shapes"
        if not self._assumed:
            said = f"the figures are {self.scope(shapes)}"
        elif self.built and not self.is_judged and (judged := replace(self, is_judged=True).candidates) != [shapes]:
            said += f", but {option('target')} judges the fit at {self._named(judged[0])}"
        elif any(axis == 0 != self.batch_axes.get(name) for name, axis in self._assumed):
            said += ", where the first dimension may be the length of a sequence and does not count as a batch"
        elif self._assumed <= self.batch_axes.items():
            name, axis = min(self._assumed)
            said = f"{'the batch' if axis else 'the first dimension'} is dynamic, and is taken as {shapes[name][axis]}"
            what = "it"
        yield f"{said}; set {what} with {option('shapes')}"

    def _named(self, shapes: Shapes) -> str:
        is_batch = self._varying <= self.batch_axes.items() and (batch := self.batch_of(shapes))
        return f"a batch of {batch:,}" if is_batch else _briefly(shapes)

    @property
    def _is_given(self) -> bool:
        return bool(has_shapes(self.given) or self.given.max_batch)

    @cached_property
    def _wants_largest(self) -> bool:
        """An engine's default limits count only for a verdict, so that its table otherwise matches its model's."""
        config = self.given if self._is_given else self.config
        is_ranged = any((config.max_shapes, config.profiles, config.max_batch))
        return is_ranged or (self.is_judged and self.built is not None and not self._is_given)

    @cached_property
    def _profiles(self) -> list[OptimizationProfile]:
        if self.built is None:
            return [self.plan.ranges]
        own = usable(self.built.profiles) if self._wants_largest and not self._is_given else {}
        return [
            {name: self._as_built(planned, profile.get(name)) for name, planned in self.plan.ranges.items()}
            for profile in own.values() or [self.built.shape_ranges]
        ]

    def _as_built(self, planned: ShapeRange, built: ShapeRange | None) -> ShapeRange:
        """An engine has limits that no option gave, from its tokenizer and from the machine that built it."""
        if built is None or len(built.max) != len(planned.max):
            return planned
        ends = zip(planned.min, planned.max, strict=True)
        sources = [built if high == DYNAMIC or (low != high and not self._is_given) else planned for low, high in ends]
        return ShapeRange(
            tuple(each.min[axis] for axis, each in enumerate(sources)),
            tuple(each.opt[axis] for axis, each in enumerate(sources)),
            tuple(each.max[axis] for axis, each in enumerate(sources)),
        )

    @cached_property
    def _varying(self) -> set[tuple[str, int]]:
        """The inputs and axes that take more than one size."""
        return {
            (name, axis)
            for profile in self._profiles
            for name, limits in profile.items()
            for axis, size in enumerate(limits.max)
            if size != self._profiles[0][name].min[axis]
        }

    @cached_property
    def _assumed(self) -> set[tuple[str, int]]:
        """The inputs and axes that are not analyzed at their largest."""
        return {
            (name, axis)
            for profile in self._profiles
            for name, shape in self._shapes_in(profile).items()
            for axis, size in enumerate(shape)
            if size != profile[name].max[axis]
        }

    def _shapes_in(self, profile: OptimizationProfile) -> Shapes:
        """An axis with no limit has its opt size. With none either, the batch, or else a first axis, is 1."""
        shapes, wanted = {}, {}
        for spec in self.plan.inputs:
            sizes = [DYNAMIC, DYNAMIC]
            if (limits := profile.get(spec.name)) is not None:
                pairs = zip(limits.opt, limits.max, strict=True)
                sizes = [high if self._wants_largest and 0 <= high < NO_LIMIT else opt for opt, high in pairs]
                if DYNAMIC in sizes:
                    axis = next((at for at in (self.batch_axes.get(spec.name, 0), 0) if sizes[at] == DYNAMIC), None)
                    sizes = [1 if at == axis else size for at, size in enumerate(sizes)]
            shapes[spec.name] = tuple(sizes)
            if DYNAMIC in sizes:
                labels = zip(sizes, spec.spelled(), strict=False)
                wanted[spec.name] = tuple(label if size == DYNAMIC else size for size, label in labels)
        if wanted:
            raise shapes_needed(wanted)
        return shapes


def _briefly(shapes: Shapes) -> str:
    """Spell the shapes, but only once if several inputs share one, as those of a text model do."""
    if len(shapes) > 1 and len(set(shapes.values())) == 1:
        return f"{'x'.join(map(str, next(iter(shapes.values())))) or 'a scalar'} for each input"
    return format_shapes(shapes)
