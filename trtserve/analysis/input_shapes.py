"""Choose the input shapes to analyze a model at, and say how they relate to the shapes that it takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from trtserve.analysis.batch_axis import BatchAxes, batch_axes, declared_inputs
from trtserve.core.config import SHAPE_OPTIONS, BuilderConfig, has_shapes
from trtserve.core.info import EngineInfo
from trtserve.core.option_names import option
from trtserve.core.profiles import OptimizationProfile, usable
from trtserve.core.shapes import DYNAMIC, Shape, ShapeRange, format_shapes, shapes_needed
from trtserve.graph.dynamic_shapes.shape_plan import ShapePlan
from trtserve.graph.passes.prepare import PreparedGraph

Shapes = Mapping[str, Shape]
NO_LIMIT = 2**31 - 1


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

    def options_for_batch(self, shapes: Shapes, batch: int) -> dict[str, object] | None:
        """Return the options that give `shapes` another batch, with None to drop one. A fixed batch has none."""
        declared = {spec.name: spec.shape or () for spec in declared_inputs(self.prepared, self.plan)}
        if not self.plan.freed and any(declared[name][axis] != DYNAMIC for name, axis in self.batch_axes.items()):
            return None
        is_first = not any(self.batch_axes.values())
        if is_first and not has_shapes(self.config):
            return {"max_batch": batch}
        options: dict[str, object] = {name: None for name in SHAPE_OPTIONS if getattr(self.given, name)}
        if self.given.max_batch:  # It may be what frees the batch.
            options["max_batch"] = batch if is_first else None
        return options | {"shapes": format_shapes(self.with_batch(shapes, batch))}

    def scope(self, shapes: Shapes) -> str:
        """Return the words that limit a verdict to `shapes`. They are empty if the model takes no others."""
        if not self._varying:
            is_dynamic = any(DYNAMIC in (spec.shape or ()) for spec in declared_inputs(self.prepared, self.plan))
            return f"at {_briefly(shapes)}" if is_dynamic or self.plan.freed else ""
        is_batch = self._varying <= self.batch_axes.items() and (batch := self.batch_of(shapes))
        where = f"at a batch of {batch:,}" if is_batch else f"at {_briefly(shapes)}"
        whose = "that the engine takes" if self.built and not self._is_given else "of the range"
        if not self._assumed:
            most = "the largest" if len(self.candidates) == 1 else "the profile that needs the most memory of those"
            return f"{where}, {most} {whose}"
        return f"{where}, but {'the engine' if self.built else 'the model'} also takes larger ones"

    def notes(self, shapes: Shapes) -> list[str]:
        notes = []
        if batches := [(name, axis) for name, axis in sorted(self._assumed) if self.batch_axes.get(name) == axis]:
            name, axis = batches[0]
            which = f"dimension {axis} of {name!r} is a dynamic batch" if axis else "the first dimension is dynamic"
            notes.append(f"{which}, and is taken as {shapes[name][axis]}; set it with {option('shapes')}")
        if len(self._assumed) > len(batches):
            notes.append(f"the figures are for {_briefly(shapes)}; set other shapes with {option('shapes')}")
        elif self._varying and not self._assumed:
            notes.append(f"the figures are {self.scope(shapes)}; set other shapes with {option('shapes')}")
        for note in (note for note in self.plan.notes if "fixes the batch" in note or "DLA" in note):
            notes.append(note if 0 in self.batch_axes.values() else note.replace("the batch", "the first dimension"))
        return notes + ([self.plan.freed.note] if self.plan.freed else [])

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
        """An axis with no limit has its opt size. With none of those either, a batch is 1 and others must be given."""
        shapes, wanted = {}, {}
        for spec in self.plan.inputs:
            sizes = [DYNAMIC, DYNAMIC]
            if (limits := profile.get(spec.name)) is not None:
                pairs = zip(limits.opt, limits.max, strict=True)
                sizes = [high if self._wants_largest and 0 <= high < NO_LIMIT else opt for opt, high in pairs]
                if DYNAMIC in sizes and (axis := self.batch_axes.get(spec.name)) is not None and sizes[axis] == DYNAMIC:
                    sizes[axis] = 1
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
