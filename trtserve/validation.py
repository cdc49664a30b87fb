"""Compare an engine with the model that it was built from."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtserve.backends.base import LoadOptions
from trtserve.backends.selection import CPU
from trtserve.core.config import BuilderConfig, Data, check_budget
from trtserve.core.errors import InputError
from trtserve.core.evidence import LOWERINGS, ON_DEVICE, Validation
from trtserve.core.files import StrPath
from trtserve.core.import_options import ImportOptions, source_file
from trtserve.core.info import EngineInfo
from trtserve.core.option_names import option
from trtserve.core.progress import BuildLog, Progress
from trtserve.core.tensors import Arrays
from trtserve.data.coco_labels import CocoFile
from trtserve.data.dataset import Dataset
from trtserve.data.labels import Labels, LineLabels, text_labels
from trtserve.data.origin import Origin
from trtserve.enginefile import container
from trtserve.enginefile.container import EngineFile
from trtserve.graph.network import Network
from trtserve.precision.accuracy.box_reader import box_reader_for
from trtserve.precision.accuracy.budget import ErrorBudget, compares_raw_boxes, default_failures, large_errors
from trtserve.precision.accuracy.comparison import BoxComparison, Comparison
from trtserve.precision.accuracy.divergence import first_jump, tensor_errors
from trtserve.precision.accuracy.mean_ap import MapScorer
from trtserve.precision.accuracy.reference import ReferenceModel, ReferenceResult
from trtserve.precision.accuracy.source_detector import SourceDetector
from trtserve.precision.accuracy.top1 import Top1Counts
from trtserve.precision.lowering.lower import probe_lowering
from trtserve.precision.probe import TensorProbe
from trtserve.prepared_model import PreparedModel
from trtserve.processing.postprocessors.layout_matching import fitting_kinds
from trtserve.processing.postprocessors.suggestions import detector_options
from trtserve.runtime.engine import Engine, loaded_engine
from trtserve.runtime.loaded import LoadedContext, LoadedEngine, load_options
from trtserve.stored_model import stored_network, with_stored_options

MAX_CONFUSION_CLASSES = 20
_BOX_LABELS = "a COCO JSON file or a folder of YOLO labels"
ERROR_SAMPLES = 8
_LARGEST_ERROR = 1e9  # JSON has no infinity.


def validate(
    engine: Engine | StrPath,
    data: Data,
    *,
    labels: StrPath | None = None,
    postprocess: str | None = None,
    lowering: str | None = None,
    max_error: float | None = None,
    min_agreement: float | None = None,
    source: StrPath | None = None,
    device: int | None = None,
    plugins: StrPath | Iterable[StrPath] | None = None,
    allow_host_code: bool = False,
    progress: Progress | None = None,
) -> Validation:
    """Run `data` through an engine and through its source. The result's `failures` is empty if it passed.

    Example:
        result = trtserve.validate("int8.engine", "images/", labels="labels.csv")
        print(result.relative_error, result.accuracy, result.failures)

    Args:
        engine: An Engine, or the path of an engine file. With a `lowering`, a path needs no GPU.
        labels: A CSV file with the columns `file` and `label`. For a detector, a COCO JSON file or a folder of YOLO
            label files, from which the result gets its `map`. For texts, a file with a label on each line.
        postprocess: Other thresholds for a detector than the engine's own, as in "score=0.01,iou=0.65".
        lowering: "tensorrt" checks the plan as TensorRT would be given it, on the CPU with exact arithmetic.
            "ranges" does so for INT8 on a DLA. By default the engine itself runs.
        max_error: Fail past this relative L2 error. With no budget, fail past 0.5. A detector's error is 1 minus
            its box agreement, and with no budget it fails past 0.25.
        min_agreement: Fail under this top-1 or box agreement.
        source: The model file of an engine that does not store it.
        device, plugins, allow_host_code: How to load a path, as in `Engine.load`. The last also applies to `source`.
    """
    options = load_options(None, device, plugins, allow_host_code)
    if isinstance(engine, str | os.PathLike):
        loaded = LoadedEngine(container.read(Path(engine)), options, str(engine), lazy=lowering is not None)
    else:
        loaded = loaded_engine(engine)
        if options != LoadOptions(allow_host_code=allow_host_code and source is not None):
            raise InputError("the engine is already loaded, so give the GPU options to Engine.load instead")
    own = "cpu" if loaded.info.backend == "cpu" else ON_DEVICE
    lowering = lowering or own
    if lowering not in (*LOWERINGS, own):
        raise InputError(f"there is no lowering {lowering!r}: choose one of {', '.join(LOWERINGS)}")
    check_budget(max_error, min_agreement)
    build_log = BuildLog(progress, warnings=list(loaded.info.warnings if loaded.info.timing_only else ()))
    if loaded.info.has_made_up_weights:
        raise InputError("the engine has made-up weights, so it has no accuracy: build it with the net's .caffemodel")
    source = source_file(source, ImportOptions(allow_host_code, progress=progress))
    network = stored_network(loaded.file, "the engine", source)
    table, box_labels = (None, None) if labels is None else _open_labels(Path(labels), loaded.info)
    origins: list[Origin] = []
    samples = Dataset(data, loaded.info, build_log, check_origin=table.of if table else origins.append)
    if table is not None:
        table.check_stacks()
    prepared_model = _prepared_model_of(loaded.file, network)
    model = prepared_model.graph.model
    raw = compares_raw_boxes({*loaded.info.precisions.values()}, max_error) and not (postprocess or labels)
    reader = box_reader_for(model, loaded.info, samples, build_log, postprocess, raw=raw)
    if reader is None and (postprocess or box_labels):
        raise _not_a_detector(option("postprocess") if postprocess else _BOX_LABELS, loaded.info)
    if reader is not None and table is not None:
        raise InputError(f"the model is a detector, so give {option('labels')} {_BOX_LABELS}")
    if lowering != own and prepared_model.planned is None:
        prepared_model = prepared_model.with_new_plan(BuilderConfig(), BuildLog())
    reference = ReferenceModel(model, only_outputs=lowering == ON_DEVICE)
    runner: LoadedContext | TensorProbe
    if lowering == own or (planned := prepared_model.planned) is None:
        runner = loaded.create_context()
    else:
        runner = probe_lowering(planned.graph, planned.plan, lowering, reference.parts)

    def answers() -> Iterator[tuple[ReferenceResult, Arrays]]:
        for expected in build_log.track("Validating", reference.run_all(samples), len(samples)):
            request = expected.request
            yield expected, runner.execute(request.arrays) if isinstance(runner, LoadedContext) else runner.run(request)

    budget = ErrorBudget(max_error, min_agreement)
    if reader is None:
        comparison = Comparison(reference)
        figures = _compare_tensors(comparison, answers(), table)
        if len(figures.get("confusion") or ()) == len(loaded.info.class_names):
            figures["class_names"] = loaded.info.class_names
        return _result(comparison, figures, lowering, budget, prepared_model, build_log)
    scorer = None if box_labels is None else MapScorer(box_labels, data, origins, loaded.info, reader, build_log)
    boxes = BoxComparison(reader)
    figures = {"postprocess": str(reader.detector.settings), **_compare_boxes(boxes, answers(), scorer)}
    problem = SourceDetector(model, loaded.info, reader).problem_with([samples], build_log)
    result = _result(boxes, figures, lowering, budget, prepared_model, build_log)
    return result if problem is None else replace(result, failures=(problem, *result.failures))


def _open_labels(path: Path, info: EngineInfo) -> tuple[Labels | LineLabels | None, CocoFile | Path | None]:
    """Return a classifier's labels or a detector's. A YOLO folder stays a path, as the data's names pick its files."""
    if info.text is not None:
        return text_labels(path, info.class_names), None
    if info.postprocess is None and not path.is_dir() and path.suffix.lower() != ".json":
        return Labels(path), None
    if info.postprocess is None and fitting_kinds(info) != ["end2end"]:
        raise _not_a_detector(_BOX_LABELS, info)
    return None, path if path.is_dir() else CocoFile(path)


def _not_a_detector(subject: str, info: EngineInfo) -> InputError:
    if info.text is not None:
        return InputError(f"{subject} is for a detector's thresholds, and the model takes text: leave it out")
    if info.postprocess is not None:
        return InputError(f"{subject} needs the FP32 model's boxes, which come from a plugin that it cannot run")
    return InputError(
        f"{subject} needs a detector: build the engine with {detector_options(info) or option('postprocess')}"
    )


def _compare_tensors(
    comparison: Comparison, answers: Iterable[tuple[ReferenceResult, Arrays]], table: Labels | LineLabels | None
) -> dict[str, Any]:
    """Return the fields of a `Validation` that only a classifier has."""
    for expected, found in answers:
        comparison.add(expected, found, table.of if table else None)
        if table is not None and not comparison.is_classifier:
            raise InputError(f"{option('labels')} needs a model that gives one class for each sample: leave it out")
    counts = comparison.top1_counts
    if not counts:
        return {}
    if table is None:
        name = min(counts, key=lambda name: counts[name].agreement)
        return {"class_output": name, "confusion": _confusion(counts[name])}
    name = max(counts, key=lambda name: counts[name].correct()[0])
    _check_label_range(counts[name], table)
    reference_accuracy, accuracy = (count / comparison.samples for count in counts[name].correct())
    figures = {"accuracy": accuracy, "reference_accuracy": reference_accuracy}
    return {**figures, "class_output": name, "confusion": _confusion(counts[name])}


def _compare_boxes(
    comparison: BoxComparison, answers: Iterable[tuple[ReferenceResult, Arrays]], scorer: MapScorer | None
) -> dict[str, Any]:
    """Return the fields of a `Validation` that only a detector has."""
    for expected, found in answers:
        detections = comparison.add(expected, found)
        if scorer is not None:
            scorer.add(expected.request.origins, detections)
    return {"boxes": comparison.source_boxes, **({} if scorer is None else scorer.figures())}


def _result(
    comparison: Comparison | BoxComparison,
    figures: dict[str, Any],
    lowering: str,
    budget: ErrorBudget,
    prepared_model: PreparedModel,
    build_log: BuildLog,
) -> Validation:
    evidence = comparison.evidence(lowering, held_out=True)
    failures = budget.violations(evidence) if budget else default_failures(evidence)
    precisions = {*prepared_model.info.precisions.values()}
    large = large_errors(evidence, is_classifier=comparison.is_classifier, precisions=precisions)
    problems = [] if budget or failures else large
    if problems:
        build_log.warn(f"the engine is far from its source: {', and '.join(problems)}")
    worst = next(output for output in comparison.outputs if output.name == evidence.worst_output)
    jump = None
    # NMS turns any rounding into a jump, which would point at a node of a detector that is fine.
    if (planned := prepared_model.planned) is not None and (not evidence.compares_boxes or failures or problems):
        simulated = "tensorrt" if lowering == ON_DEVICE else lowering
        jump = first_jump(planned.graph, planned.plan, simulated, comparison.worst_requests, evidence.relative_error)
    return Validation(
        **{name: value for name, value in vars(evidence).items() if name != "held_out"},
        **figures,
        rmse=worst.rmse,
        mae=worst.mae,
        cosine=worst.cosine,
        outputs=tuple(comparison.outputs),
        first_jump=jump,
        failures=tuple(failures),
        notes=tuple(build_log.notes),
        warnings=tuple(build_log.warnings),
    )


def node_errors(stored: EngineFile, network: Network, data: Data) -> dict[str, float]:
    """The relative error of each node's output, on a few samples. A TensorRT engine is simulated on the CPU."""
    prepared_model = _prepared_model_of(stored, network)
    assert prepared_model.planned is not None
    samples, lowering = Dataset(data, stored.info, BuildLog()), "cpu" if stored.info.backend == "cpu" else "tensorrt"
    graph, errors, _ = tensor_errors(
        prepared_model.planned.graph, prepared_model.planned.plan, lowering, samples.spread(ERROR_SAMPLES)
    )
    return {
        origin: min(errors[name], _LARGEST_ERROR)
        for node in graph.model.graph
        if (name := node.outputs[0].name or "") in errors
        for origin in graph.stands_for.get(node.name or "", ())
    }


def _prepared_model_of(stored: EngineFile, network: Network) -> PreparedModel:
    return PreparedModel.of(network, with_stored_options(BuilderConfig(), stored), CPU).with_stored_plan(stored)


def _check_label_range(tally: Top1Counts, table: Labels | LineLabels) -> None:
    largest = max((label or 0 for label, _, _ in tally.counts), default=0)
    if tally.has_scores and largest >= tally.classes:
        raise InputError(
            f"{table.path.name} has the label {largest}, and the model's classes end at {tally.classes - 1}, "
            "so its accuracy would be wrong: count the labels from 0"
        )


def _confusion(tally: Top1Counts) -> tuple[tuple[int, ...], ...] | None:
    classes = range(tally.classes)
    if not 1 < len(classes) <= MAX_CONFUSION_CLASSES:
        return None
    matrix = [[0] * len(classes) for _ in classes]
    for (label, theirs, ours), count in tally.counts.items():
        if (row := theirs if label is None else label) in classes and ours in classes:
            matrix[row][ours] += count
    return tuple(map(tuple, matrix))
