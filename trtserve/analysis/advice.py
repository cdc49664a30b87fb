"""Find the options that save the memory that a model lacks, by analyzing it again with each of them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations

from trtserve.analysis import fit
from trtserve.analysis.analyzer import AnalysisOptions, Analyzer
from trtserve.analysis.input_shapes import InputShapes, Shapes
from trtserve.analysis.results import Advice, Analysis
from trtserve.core.option_names import option
from trtserve.core.schemes import FP16, INT8, SCHEMES
from trtserve.core.sizes import format_size

Options = dict[str, object]
_LEAST_SHARE = 0.01  # Of what is lacking. A smaller saving is not worth an option.
_NOTABLE_SHARE = 0.1  # The same, for a change to the model.


@dataclass(frozen=True)
class Adviser:
    analyzer: Analyzer
    inputs: InputShapes
    reanalyze: Callable[[AnalysisOptions], Analyzer]

    def advice(self, largest_batch: int | None) -> tuple[Advice, ...]:
        """Return each option that helps. If none is enough, add the smallest combination that is, or else the best."""
        if all(need.margin_bytes >= 0 for need in self.analyzer.needs):
            return ()
        candidates = list(self._candidates())
        tried = [(each, self._with(each)) for each in candidates]
        singles = [self._measured(*each) for each in tried] + self._smaller_inputs({}, self.analyzer, largest_batch)
        found = [each for each in singles if self._helps(each, None)]
        if any(map(_is_enough, found)):
            return tuple(found)
        # An option that saves nothing alone still counts here: an engine's own precision must be named to be kept.
        for group in (each for count in range(2, len(candidates) + 1) for each in combinations(candidates, count)):
            if len(options := {name: value for each in group for name, value in each.items()}) == len(group):
                tried.append((options, self._with(options)))
                if _is_enough(combined := self._measured(*tried[-1])):
                    return (*found, combined)
        best, chosen = None, None
        for options, analyzer in tried:
            if self._helps(measured := self._measured(options, analyzer), best):
                best, chosen = measured, (options, analyzer)
        if chosen is not None:
            for smaller in self._smaller_inputs(*chosen, largest_batch_of(chosen[1], self.inputs)[0]):
                best = smaller if self._helps(smaller, best) else best
        return (*found, *([] if best is None or best in found else [best]))

    def _candidates(self) -> Iterator[Options]:
        options = self.analyzer.options
        for name in fit.usable_precisions(options.memory.target):
            is_on_dla = options.dla_core is not None and (name == FP16 or SCHEMES[name].strongly_typed)
            if name not in options.precisions and not is_on_dla:  # A DLA implies FP16, and has no newer type.
                yield {name: True}
        if options.memory.is_microcontroller:
            for factor in (each for each in (4, 8) if each > (options.compression or 0)):
                yield {"compression": factor}

    def _with(self, added: Options) -> Analyzer:
        options, factor = self.analyzer.options, added.get("compression")
        precisions = tuple(name for name in SCHEMES if name in added or name in options.precisions)
        compression = factor if isinstance(factor, int) else options.compression
        return self.reanalyze(replace(options, precisions=precisions, compression=compression))

    def _smaller_inputs(self, added: Options, analyzer: Analyzer, largest: int | None) -> list[Advice]:
        """Try the largest batch that fits in the RAM, or else 1. Then try smaller images or shorter texts."""
        if not any(need.memory == "RAM" and need.margin_bytes < 0 for need in analyzer.needs):
            return []

        def at(shapes: Shapes) -> Advice | None:
            options = self.inputs.options_for(analyzer.shapes, shapes)
            resized = options and analyzer.at_shapes(shapes)
            return self._measured(added | options, resized) if options and resized else None

        starts, found = [analyzer.shapes], []
        if (largest or 1) < (self.inputs.batch_of(analyzer.shapes) or 1):
            fewer = self.inputs.with_batch(analyzer.shapes, largest or 1)
            if by_batch := at(fewer):
                found.append(by_batch)
                starts += [] if _has_enough_ram(by_batch) else [fewer]
        by_size = None
        for by_size in filter(None, (at(each) for start in starts for each in self.inputs.smaller_than(start))):
            if _has_enough_ram(by_size):
                return [*found, by_size]
        return found if by_size is None or any(map(_has_enough_ram, found)) else [*found, by_size]

    def _measured(self, options: Options, analyzer: Analyzer) -> Advice:
        pairs = list(zip(self.analyzer.needs, analyzer.needs, strict=True))
        return Advice(
            options=options,
            saved_bytes={old.memory: new.margin_bytes - old.margin_bytes for old, new in pairs},
            margin_bytes={new.memory: new.margin_bytes for _, new in pairs},
            fits=analyzer.fits_memory,
        )

    def _helps(self, advice: Advice, other: Advice | None) -> bool:
        """Whether `advice` leaves clearly less of a memory lacking than `other`, or than the options as they are."""
        before = other.margin_bytes if other else {need.memory: need.margin_bytes for need in self.analyzer.needs}
        gains = (old < 0 and advice.margin_bytes[name] >= (1 - _LEAST_SHARE) * old for name, old in before.items())
        return any(gains) and _lacking(advice.margin_bytes) < _lacking(before)

    def about_slow_int8(self) -> Iterator[str]:
        """Warn of INT8 on a target that has none. FP16 is advised only if its estimate is lower than FP32's."""
        options, target = self.analyzer.options, self.analyzer.options.memory.target
        if target is None or INT8 in fit.usable_precisions(target) or INT8 not in self.analyzer.precisions.values():
            return
        warning = f"{target.title} has no fast INT8"
        if FP16 in fit.usable_precisions(target) and FP16 not in options.precisions and options.dla_core is None:
            floats = (replace(options, built=None, precisions=each) for each in ((FP16,), ()))
            half, full = (self.analyzer.with_options(each).analysis("", "", ()).totals.estimated_ms for each in floats)
            if half and full and half <= (1 - _LEAST_SHARE) * full:
                warning += f": with {option('fp16', True)} instead, the estimate is {half / full:.0%} of FP32's"
        yield warning


def largest_batch_of(analyzer: Analyzer, inputs: InputShapes) -> tuple[int | None, bool]:
    """Return the largest batch that fits in the RAM, and whether the graph works for no other batch than its own."""
    ram = next((need for need in analyzer.needs if need.memory == "RAM"), None)
    if ram is None or not analyzer.is_memory_complete or (batch := inputs.batch_of(analyzer.shapes)) is None:
        return None, False

    @cache
    def margin_at(size: int) -> int | None:
        resized = analyzer.at_shapes(inputs.with_batch(analyzer.shapes, size))
        return None if resized is None else ram.margin_bytes + analyzer.ram_bytes - resized.ram_bytes

    if inputs.is_batch_fixed or margin_at(2 * batch) is None:
        return (batch if ram.margin_bytes >= 0 else None if batch > 1 else 0), True
    return fit.largest_batch(batch, ram.margin_bytes, margin_at), False


def describe_shortages(analyzer: Analyzer, analysis: Analysis, advice: Sequence[Advice]) -> Iterator[str]:
    """Say how much of each memory is lacking, and then what each piece of advice gives."""
    if not (short := {need.memory: -need.margin_bytes for need in analyzer.needs if need.margin_bytes < 0}):
        return
    yield "it needs " + " and ".join(f"{format_size(size)} more {name}" for name, size in short.items())
    for each in advice:
        saved = [f"{format_size(each.saved_bytes[name])} of {name}" for name in short if each.saved_bytes[name] > 0]
        outcome = {True: "and then it fits", None: "and then the known tensors fit", False: "which is not enough"}
        yield f"{_spelled(each.options)} saves {' and '.join(saved)}, {outcome[each.fits]}"
    if any(map(_is_enough, advice)):
        return
    floats = sum(math.prod(spec.shape or ()) for spec in analysis.inputs if spec.dtype == "float32")
    is_quantized = analyzer.options.memory.is_microcontroller and INT8 in analyzer.precisions.values()
    if is_quantized and 3 * floats >= _NOTABLE_SHARE * short.get("RAM", math.inf):
        yield f"exporting the model with 8-bit inputs in place of float32 saves {format_size(3 * floats)} of RAM"
    inputs = " or smaller inputs" if short.keys() == {"RAM"} and short["RAM"] < analyzer.ram_bytes else ""
    yield f"no precision or batch size makes it fit: use a smaller model{inputs}, or a device with more memory"


def _spelled(options: Options) -> str:
    added = " with ".join(option(name, value) for name, value in options.items() if value is not None)
    dropped = " and ".join(option(name) for name, value in options.items() if value is None)
    return f"{added} in place of {dropped}" if dropped else added


def _lacking(margins: Mapping[str, int]) -> int:
    return sum(max(0, -margin) for margin in margins.values())


def _is_enough(advice: Advice) -> bool:
    return advice.fits is not False


def _has_enough_ram(advice: Advice) -> bool:
    return advice.margin_bytes["RAM"] >= 0
