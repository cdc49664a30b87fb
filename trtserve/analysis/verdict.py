"""Judge whether an analyzed model can be deployed on its target."""

from collections.abc import Iterator
from dataclasses import replace

from trtserve.analysis import fit
from trtserve.analysis.advice import Adviser, describe_shortages, largest_batch_of
from trtserve.analysis.analyzer import Analyzer
from trtserve.analysis.input_shapes import InputShapes
from trtserve.analysis.results import Analysis, Verdict
from trtserve.core.option_names import option
from trtserve.core.sizes import format_size
from trtserve.core.text import quoted
from trtserve.core.token_budget import CPU_BUDGET, GPU_BUDGET
from trtserve.graph.dla.rules import MAX_BATCH


def with_verdict(analysis: Analysis, adviser: Adviser) -> Analysis:
    analyzer, inputs, target = adviser.analyzer, adviser.inputs, analysis.target
    needs, options, prepared = analyzer.needs, analyzer.options, inputs.prepared
    largest, is_fixed = largest_batch_of(analyzer, inputs)
    advice = adviser.advice(largest)
    obstacles, lacking = list(describe_shortages(analyzer, analysis, advice)), dict[str, tuple[str, ...]]()
    if target is not None and target.release is not None:
        lacking = fit.lacking_operators(prepared.model.graph, prepared.origins(), target.release)
        obstacles += fit.describe_lacking(lacking, target)
    if target is not None:
        obstacles += fit.lacking_precisions({*options.precisions, *analyzer.lowering.by_node.values()}, target)
    if options.dla_core is not None and not options.allow_gpu_fallback:
        obstacles += _off_the_dla(analysis)
    if largest and any(need.memory != "RAM" and need.margin_bytes < 0 for need in needs):
        largest = 0
    elif largest and options.dla_core is not None:
        largest = min(largest, MAX_BATCH)
    verdict = Verdict(
        fits=False if obstacles else analyzer.fits_memory,
        scope=inputs.scope(analyzer.shapes, is_too_large=analyzer.fits_memory is False) if needs else "",
        needs=needs,
        largest_batch=largest,
        lacking_operators=lacking,
        obstacles=tuple(obstacles),
        advice=advice,
    )
    notes = [*analysis.notes, *_served_texts(analyzer, inputs)]
    if is_fixed and not inputs.is_batch_fixed:  # Otherwise, a note already names the node.
        batch = inputs.batch_of(analyzer.shapes)
        notes.append(f"the graph works only for a batch of {batch:,}, however much memory there is")
    warnings = (*analysis.warnings, *adviser.about_slow_int8(), *_default_build(verdict, analyzer, inputs))
    return replace(analysis, verdict=verdict, notes=tuple(notes), warnings=warnings)


def _off_the_dla(analysis: Analysis) -> Iterator[str]:
    if names := [each.name for each in analysis.layers if each.device != "dla"]:
        remedy = f"give {option('allow_gpu_fallback', True)} to run {len(names)} of {len(analysis.layers)} layers on"
        remedy = remedy if len(names) < len(analysis.layers) else f"leave out {option('dla_core')} to use"
        yield f"the DLA cannot run {quoted(names, 3)}: change those, or {remedy} the GPU"


def _default_build(verdict: Verdict, analyzer: Analyzer, inputs: InputShapes) -> Iterator[str]:
    """Warn if the model fits, but the engine that a build makes of it would not."""
    largest = verdict.largest_batch
    if verdict.fits and largest and inputs.plan.batching.mergeable and not analyzer.options.memory.is_microcontroller:
        limit = min(each.max[0] for each in inputs.plan.ranges.values())
        if inputs.built is None and largest < limit:
            yield f"a build here takes batches of up to {limit}, which do not fit: give {option('max_batch', largest)}"


def _served_texts(analyzer: Analyzer, inputs: InputShapes) -> Iterator[str]:
    """A server forms smaller batches of texts than the engine takes. The verdict stays, since tensors are not split."""
    built, memory = inputs.built, analyzer.options.memory
    if built is None or built.text is None or not analyzer.needs:
        return
    is_on_cpu = memory.target.is_microcontroller if memory.target else built.backend == "cpu"
    most = (CPU_BUDGET if is_on_cpu else GPU_BUDGET).max_tokens
    rows, length = analyzer.shapes[built.text.ids_input]
    if rows == 1 or rows * length <= most or not built.batching.mergeable:
        return
    whole = max(1, most // length)  # One more row, of shorter texts, may come closer to the budget.
    batches = (whole, length), (whole + 1, most // (whole + 1))
    served = [
        each.ram_bytes for shape in batches if (each := analyzer.at_shapes(dict.fromkeys(analyzer.shapes, shape)))
    ]
    if served:
        yield (
            f"a server joins texts into batches of at most {most:,} tokens, which need "
            f"{format_size(analyzer.ram_bytes - max(served))} less RAM. The verdict also covers requests of tensors"
        )
