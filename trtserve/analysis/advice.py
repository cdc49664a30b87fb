"""Find the options that save the memory that a model lacks, by analyzing it again with each of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations

from trtserve.analysis import fit
from trtserve.analysis.analyzer import AnalysisOptions, Analyzer
from trtserve.analysis.input_shapes import InputShapes
from trtserve.analysis.results import Advice, MemoryRequirement
from trtserve.core.option_names import option
from trtserve.core.schemes import FP16, INT8, SCHEMES
from trtserve.core.sizes import format_size

Options = dict[str, object]
_LEAST_SHARE = 0.01  # Of what is lacking. A smaller saving is not worth an option.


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
        singles = [self._measured(*each) for each in tried] + self._smaller_batch({}, self.analyzer, largest_batch)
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
            smaller = self._smaller_batch(*chosen, largest_batch_of(chosen[1], self.inputs)[0])
            best = next((each for each in smaller if self._helps(each, best)), best)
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

    def _smaller_batch(self, added: Options, analyzer: Analyzer, largest: int | None) -> list[Advice]:
        """Try the largest batch that fits in the RAM, or else 1."""
        batch, smaller = self.inputs.batch_of(analyzer.shapes), largest or 1
        if batch is None or smaller >= batch or not any(_lacks_ram(need) for need in analyzer.needs):
            return []
        options = self.inputs.options_for_batch(analyzer.shapes, smaller)
        resized = options and analyzer.at_shapes(self.inputs.with_batch(analyzer.shapes, smaller))
        return [self._measured(added | options, resized)] if options and resized else []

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

    if margin_at(2 * batch) is None:
        return (batch if ram.margin_bytes >= 0 else None if batch > 1 else 0), True
    return fit.largest_batch(batch, ram.margin_bytes, margin_at), False


def describe_shortages(needs: Sequence[MemoryRequirement], advice: Sequence[Advice]) -> Iterator[str]:
    """Say how much of each memory is lacking, and then what each piece of advice gives."""
    short = [need.memory for need in needs if need.margin_bytes < 0]
    for need in (need for need in needs if need.memory in short):
        is_saved = any(each.saved_bytes[need.memory] > 0 for each in advice)
        yield f"it needs {format_size(-need.margin_bytes)} more {need.memory}" + (
            "" if is_saved else ", and no option helps with that"
        )
    for each in advice:
        saved = [f"{format_size(each.saved_bytes[name])} of {name}" for name in short if each.saved_bytes[name] > 0]
        lacking = [f"{format_size(-size)} more {name}" for name, size in each.margin_bytes.items() if size < 0]
        outcome = "and then it fits" if each.fits else "and then the known tensors fit"
        outcome = f"but it still needs {' and '.join(lacking)}" if lacking else outcome
        yield f"{_spelled(each.options)} saves {' and '.join(saved)}, {outcome}"
    if short and not any(map(_is_enough, advice)):
        smaller = "a smaller model or smaller inputs" if short == ["RAM"] else "a smaller model"
        yield f"no precision or batch size makes it fit: use {smaller}, or a device with more memory"


def _spelled(options: Options) -> str:
    added = " with ".join(option(name, value) for name, value in options.items() if value is not None)
    dropped = " and ".join(option(name) for name, value in options.items() if value is None)
    return f"{added} in place of {dropped}" if dropped else added


def _lacking(margins: Mapping[str, int]) -> int:
    return sum(max(0, -margin) for margin in margins.values())


def _is_enough(advice: Advice) -> bool:
    return advice.fits is not False


def _lacks_ram(need: MemoryRequirement) -> bool:
    return need.memory == "RAM" and need.margin_bytes < 0
