"""The names and facts of a profile, for the terminal and for the page."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import filterfalse

from trtserve.core.shapes import format_shapes
from trtserve.core.text import quoted
from trtserve.core.timing import OPTIMIZED_AWAY, LayerTime, ProfileResult, is_preprocessing, is_processing


def row_name(layer: LayerTime) -> str:
    return f"{layer.name} {quoted(layer.nodes, limit=5)}" if layer.name == OPTIMIZED_AWAY else layer.name


def fact_rows(result: ProfileResult) -> Iterator[tuple[str, str]]:
    is_engine, layers_ms = bool(result.precision), sum(layer.ms for layer in filterfalse(is_processing, result.layers))
    yield "Engine" if is_engine else "Model", result.name
    yield "Backend", f"{result.backend}, {result.precision}" if is_engine else result.backend
    yield "Inputs", f"{format_shapes(result.shapes) or 'none'} ({result.input_origin})"
    if is_engine:
        yield "Build", f"{result.build_ms:.0f} ms"
        yield "Load", f"{result.load_ms:.0f} ms"
    yield "First run", f"{result.first_run_ms:.3f} ms"
    runs = f"{result.runs} {'sampled ' if result.sampled else ''}runs"
    yield "Mean run", f"{result.mean_ms:.3f} ms over {runs}; the layers, under the profiler, {layers_ms:.3f} ms"
    processing_ms = defaultdict[str, float](float)
    for layer in filter(is_processing, result.layers):
        processing_ms["Preprocessing" if is_preprocessing(layer) else "Postprocessing"] += layer.ms
    relation = "in addition to" if is_engine else "within"
    yield from ((label, f"{ms:.3f} ms, {relation} the mean run") for label, ms in processing_ms.items())
    step_ms = defaultdict[str, float](float)
    for layer in result.layers:
        step_ms[layer.step] += layer.ms
    yield from ((f"Step {step}", f"{ms:.3f} ms") for step, ms in step_ms.items() if step)
    if result.compute_ms is not None:
        copies = f"copy in {result.h2d_ms:.3f} ms", f"copy out {result.d2h_ms:.3f} ms"
        yield "On the GPU", f"{copies[0]}, compute {result.compute_ms:.3f} ms, {copies[1]}"
    yield "Machine", result.machine
    yield "Date", result.date
