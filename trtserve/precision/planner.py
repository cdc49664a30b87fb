"""Make a build's precision plan and measure its error."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trtserve.core.config import BuilderConfig, requested, requested_or_pinned
from trtserve.core.errors import InputError
from trtserve.core.evidence import Evidence
from trtserve.core.info import TIMING_ONLY, EngineInfo
from trtserve.core.option_names import option
from trtserve.core.progress import BuildLog
from trtserve.core.schemes import FP32, HALF, INT8, QUANTIZED, SCHEMES
from trtserve.core.text import quoted
from trtserve.data.dataset import Dataset
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.precision.accuracy.box_reader import BoxReader, box_reader_for
from trtserve.precision.accuracy.budget import (
    DEFAULT_BUDGET,
    LOWERING_NAMES,
    ErrorBudget,
    compares_raw_boxes,
    example_budget,
    large_errors,
    wrong_answers,
)
from trtserve.precision.accuracy.evaluator import AccuracyEvaluator
from trtserve.precision.accuracy.source_detector import SourceDetector
from trtserve.precision.calibration.cache import remove_scales
from trtserve.precision.calibration.int8 import cache_names
from trtserve.precision.candidates import PrecisionCandidates, find_candidates
from trtserve.precision.layers import layers_of
from trtserve.precision.plan import PrecisionPlan
from trtserve.precision.probe import measurable_outputs, unrunnable_nodes
from trtserve.precision.search import default_mix, meet_budget

_MIN_TO_HOLD_OUT, _HELD_OUT_EVERY, _MAX_HELD_OUT = 20, 5, 128
_FEW_SAMPLES = 16


@dataclass(frozen=True)
class PlannedGraph:
    graph: PreparedGraph  # The float graph whose nodes and tensors the plan names.
    plan: PrecisionPlan
    evidence: tuple[Evidence, ...] = ()
    evaluation: Dataset | None = None  # The data that a new plan's error was measured on.
    error_is_accepted: bool = False  # The user allowed the measured error, with a pin or with `max_error`.
    box_reader: BoxReader | None = None  # Set if the error on `evaluation` was measured by boxes.


def make_plan(
    prepared: PreparedGraph, config: BuilderConfig, info: EngineInfo, weight_limit: int, build_log: BuildLog
) -> PlannedGraph:
    new_cache = None if config.calib_cache is None or Path(config.calib_cache).exists() else Path(config.calib_cache)
    data, evaluation = (
        None if each is None else Dataset(each, info, build_log) for each in (config.calib, config.eval)
    )
    datasets = [each for each in (data, evaluation) if each is not None]
    raw = compares_raw_boxes(requested_or_pinned(config), config.max_error)
    detector = checked_detector(prepared, info, datasets, build_log, raw=raw)
    attempt = partial(_plan_and_measure, prepared, config, info, detector, weight_limit, new_cache)
    if data is None or evaluation is not None:
        return attempt(data, evaluation, build_log, held_out=not _overlap(data, evaluation, build_log))
    if budget_of(config):
        return attempt(*_split_in_half(data, build_log), build_log, held_out=True)
    # The held-out samples may be outliers that calibration needs, so a failure is retried with another split.
    for split in range(2 if len(data) >= _MIN_TO_HOLD_OUT else 0):
        held = data.one_in(_HELD_OUT_EVERY, split).spread(_MAX_HELD_OUT)
        if detector is not None and not detector.finds_any(held):
            continue
        trial = BuildLog(build_log.progress)
        planned = attempt(data.without(held), held, trial, held_out=True)
        # If a held-out sample overflows FP16, calibrate on all the samples, which keeps its nodes in FP32.
        if config.fp16 and any(_may_have_overflowed(each, planned.plan) for each in planned.evidence):
            break
        if split or planned.error_is_accepted or not any(map(wrong_answers, planned.evidence)):
            build_log.note(f"{len(held)} of {len(data)} requests were held out of calibration to measure the error")
            build_log.notes += trial.notes
            build_log.warnings += trial.warnings
            return planned
    return attempt(data, data.spread(_MAX_HELD_OUT), build_log, held_out=False)


def checked_detector(
    prepared: PreparedGraph, info: EngineInfo, datasets: list[Dataset], build_log: BuildLog, *, raw: bool = False
) -> SourceDetector | None:
    """Return None unless the model is a detector and there is data. Raise if it finds no real object in that."""
    if not datasets or (reader := box_reader_for(prepared.model, info, datasets[0], build_log, raw=raw)) is None:
        return None
    detector = SourceDetector(prepared.model, info, reader)
    if problem := detector.problem_with(datasets, build_log):
        raise InputError(problem)
    return detector


def budget_of(config: BuilderConfig) -> ErrorBudget:
    """Return the error budget. `min_agreement` alone also implies the relative error limit that `validate` applies."""
    implied = None if config.min_agreement is None else DEFAULT_BUDGET.max_error
    return ErrorBudget(implied if config.max_error is None else config.max_error, config.min_agreement)


def _plan_and_measure(
    prepared: PreparedGraph,
    config: BuilderConfig,
    info: EngineInfo,
    detector: SourceDetector | None,
    weight_limit: int,
    new_cache: Path | None,
    calibration: Dataset | None,
    evaluation: Dataset | None,
    build_log: BuildLog,
    *,
    held_out: bool,
) -> PlannedGraph:
    reader = None if detector is None else detector.reader
    if detector is not None and evaluation is not None and not detector.finds_any(evaluation):
        problem = (
            f"the FP32 model finds nothing in the {len(evaluation):,} request(s) that the error is measured on: "
            f"give {option('eval', 'DATA')} with objects in it"
        )
        if budget_of(config):
            raise InputError(problem)
        build_log.warn(problem)
    if new_cache is not None and new_cache.exists():  # An earlier attempt wrote it from other samples.
        new_cache.resolve().unlink()
    candidates = find_candidates(prepared, config, calibration, weight_limit, build_log)
    plan = candidates.plan(candidates.free)
    evidence: list[Evidence] = []
    accepted = config.max_error is not None
    if evaluation is not None:
        evaluator = AccuracyEvaluator(
            prepared, candidates.graph, evaluation, reader, info, build_log, held_out=held_out
        )
        if budget := budget_of(config):
            plan, evidence = meet_budget(candidates, budget, evaluator, calibration or evaluation, build_log)
        else:
            plan, evidence = _default_plan(candidates, evaluator, calibration or evaluation, build_log)
            _warn_of_large_errors(evidence, plan, evaluator, build_log)
            accepted = any(map(wrong_answers, evidence)) and _pins_give_wrong_answers(candidates, evaluator)
    if new_cache is not None and new_cache.exists():
        _remove_scales_of_float_layers(new_cache, candidates, plan)
    _add_notes(prepared, plan, config, calibration, build_log, measured=bool(evidence))
    for note in candidates.graph.notes:
        build_log.note(note)
    evidence.sort(key=lambda each: each.lowering)
    return PlannedGraph(candidates.graph, plan, tuple(evidence), evaluation, accepted, reader)


def _remove_scales_of_float_layers(cache: Path, candidates: PrecisionCandidates, plan: PrecisionPlan) -> None:
    """A later build from the cache alone cannot measure anything, so it must find no scale for these layers."""
    layers = layers_of(candidates.graph.model.graph)
    raised = [layers[name] for name in candidates.free[INT8] if plan.types.get(name) != INT8]
    remove_scales(cache, {name for layer in raised for name in cache_names(layer.input)})


def _default_plan(
    candidates: PrecisionCandidates, evaluator: AccuracyEvaluator, data: Dataset, build_log: BuildLog
) -> tuple[PrecisionPlan, list[Evidence]]:
    """The search runs on `data`, so that the samples that were held out still measure its result fairly."""
    plan, evidence = candidates.plan(candidates.free), []
    may_search = any(candidates.free.get(precision) for precision in QUANTIZED)
    for measured in evaluator.measure(plan):
        if may_search and measured.loss > 1:
            mixed, may_search = default_mix(candidates, evaluator, data, build_log), False
            if mixed.types != plan.types:  # Otherwise the measurement that is under way still applies.
                return mixed, list(evaluator.evidence(mixed))
        evidence.append(measured.evidence)
    return plan, evidence


def _may_have_overflowed(evidence: Evidence, plan: PrecisionPlan) -> bool:
    return bool(evidence.non_finite or (not plan.nodes_in(*QUANTIZED) and large_errors(evidence, is_classifier=False)))


def _pins_give_wrong_answers(candidates: PrecisionCandidates, evaluator: AccuracyEvaluator) -> bool:
    """Whether the pinned nodes alone give wrong answers. Only then does a pin count as accepting the error."""
    if all(candidates.base.types[name] == FP32 for name in candidates.base.pinned):
        return False
    return any(map(wrong_answers, evaluator.evidence(candidates.plan({}), "With pins only, checking")))


def _overlap(calibration: Dataset | None, evaluation: Dataset | None, build_log: BuildLog) -> bool:
    if calibration is None or evaluation is None:
        return False
    if shared := len(set(calibration.digests()).intersection(evaluation.digests())):
        overlap = f"{shared} request(s) of {option('eval')} are also in {option('calib')}"
        build_log.warn(f"{overlap}, so the measured error is too low: use separate data")
    return bool(shared)


def _split_in_half(data: Dataset, build_log: BuildLog) -> tuple[Dataset, Dataset]:
    eval_data = option("eval", "DATA")
    if len(data) < 2:
        raise InputError(f"an error budget is checked on samples not used for calibration: give more, or {eval_data}")
    build_log.note(f"every second sample was held out of calibration to check the budget; {eval_data} keeps them all")
    return data[0::2], data[1::2]


def _warn_of_large_errors(
    evidence: list[Evidence], plan: PrecisionPlan, evaluator: AccuracyEvaluator, build_log: BuildLog
) -> None:
    is_quantized = bool(plan.nodes_in(*QUANTIZED))
    for each in evidence if is_quantized else evidence[:1]:
        if problems := large_errors(each, is_classifier=evaluator.is_classifier, precisions=plan.schemes):
            where = LOWERING_NAMES[each.lowering] if is_quantized else "+".join(plan.schemes).upper() or "FP32"
            either = f"{option('max_error')} or {option('min_agreement')}"
            budget = example_budget(each) if each.compares_boxes else either
            build_log.warn(
                f"{where} is far from the source: {', and '.join(problems)}. "
                f"{budget} keeps sensitive nodes in higher precision; `trtserve validate` names one"
            )


def _add_notes(
    prepared: PreparedGraph,
    plan: PrecisionPlan,
    config: BuilderConfig,
    data: Dataset | None,
    build_log: BuildLog,
    *,
    measured: bool,
) -> None:
    if config.timing_only:
        build_log.warn(TIMING_ONLY)
    elif not measured and (plan.nodes_in(*HALF) or (plan.schemes and not plan.prequantized)):
        remedy = f"give {option('calib', 'DATA')}, or run `trtserve validate`"
        build_log.note(f"accuracy was not checked, because there is no data: {remedy}")
    if plan.prequantized:
        build_log.note("the model is already quantized, so it keeps its own scales and is not quantized again")
    elif plan.nodes_in(*QUANTIZED) and data is not None and len(data) < _FEW_SAMPLES and not config.calib_cache:
        title = SCHEMES[plan.schemes[-1]].title
        build_log.note(f"{title} was calibrated on only {len(data)} request(s): 100 or more give safer ranges")
    halves = [each for each in requested(config) if each in HALF]
    if halves and not {*halves}.intersection(plan.schemes):
        build_log.note(f"no node was converted to {' or '.join(halves).upper()}")
    graph = prepared.model.graph
    if unrunnable := unrunnable_nodes(graph):
        nodes, reached = [node.name or "" for node in graph if node in unrunnable], measurable_outputs(graph)
        build_log.note(
            f"ONNX Runtime cannot run {quoted(nodes, 5)}, which pass through to TensorRT as they are: "
            f"calibration and validation stop at {quoted([value.name or '' for value in reached], 5)}"
        )
