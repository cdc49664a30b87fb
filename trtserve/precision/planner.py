"""Make a build's precision plan, and measure it."""

from dataclasses import dataclass, replace
from functools import partial

from trtserve.core.config import BuilderConfig, has_fp32
from trtserve.core.errors import InputError
from trtserve.core.evidence import Evidence
from trtserve.core.info import TIMING_ONLY, EngineInfo
from trtserve.core.progress import BuildLog
from trtserve.core.text import quoted
from trtserve.data.dataset import Dataset
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.shape_inference.inference import nested_facts
from trtserve.precision import fp16_rules
from trtserve.precision.accuracy.budget import LOWERING_NAMES, RUINOUS, Budget, large_errors
from trtserve.precision.accuracy.evaluator import AccuracyEvaluator
from trtserve.precision.candidates import PrecisionCandidates, gather_choices
from trtserve.precision.lowering.fp16 import half_slots
from trtserve.precision.plan import FP16, FP32, INT8, PrecisionPlan
from trtserve.precision.probe import measurable_outputs, out_of_reach
from trtserve.precision.search import meet_budget

_ENOUGH_TO_HOLD_OUT, _HELD_OUT_EVERY, _MOST_HELD_OUT = 20, 5, 128
_FEW_SAMPLES = 16
_OTHER_SHAPES = "the ranges and the error were measured before the shapes changed: check them with `trtserve validate`"


@dataclass(frozen=True)
class Planned:
    graph: PreparedGraph  # The float graph that the plan speaks of.
    plan: PrecisionPlan
    evidence: tuple[Evidence, ...] = ()
    evaluation: Dataset | None = None  # What a new plan was measured on.
    error_is_accepted: bool = False  # A pin or --max-error asked for it, however large it is.


def make_plan(
    prepared: PreparedGraph, config: BuilderConfig, info: EngineInfo, weight_limit: int, build_log: BuildLog
) -> Planned:
    data, evaluation = (
        None if each is None else Dataset(each, info, build_log) for each in (config.calib, config.eval)
    )
    attempt = partial(_plan_and_measure, prepared, config, weight_limit)
    if data is None or evaluation is not None:
        return attempt(data, evaluation, build_log, held_out=not _overlap(data, evaluation, build_log))
    if budget_of(config):
        return attempt(*_halves(data, build_log), build_log, held_out=True)
    # The first samples to be held out may be the only ones of their kind, so there is a second turn.
    for turn in range(2 if len(data) >= _ENOUGH_TO_HOLD_OUT else 0):
        held = data.one_in(_HELD_OUT_EVERY, turn).spread(_MOST_HELD_OUT)
        trial = BuildLog(build_log.progress)
        planned = attempt(data.without(held), held, trial, held_out=True)
        # FP16's ranges only keep nodes in FP32, so a held-out sample that overflows is worth more in calibration.
        if config.fp16 and any(_may_have_overflowed(each, config) for each in planned.evidence):
            break
        if turn or planned.error_is_accepted or not any(map(RUINOUS.breaches, planned.evidence)):
            build_log.note(f"{len(held)} of {len(data)} requests were held out of calibration, to measure the error on")
            build_log.notes += trial.notes
            build_log.warnings += trial.warnings
            return planned
    return attempt(data, data.spread(_MOST_HELD_OUT), build_log, held_out=False)


def budget_of(config: BuilderConfig) -> Budget:
    """Agreement alone does not excuse an error that `validate` fails."""
    implied = None if config.min_agreement is None else RUINOUS.max_error
    return Budget(implied if config.max_error is None else config.max_error, config.min_agreement)


def _plan_and_measure(
    prepared: PreparedGraph,
    config: BuilderConfig,
    weight_limit: int,
    calibration: Dataset | None,
    evaluation: Dataset | None,
    build_log: BuildLog,
    *,
    held_out: bool,
) -> Planned:
    choices = gather_choices(prepared, config, calibration, weight_limit, build_log)
    plan = choices.plan(choices.free[FP16], choices.free[INT8])
    evidence: list[Evidence] = []
    accepted = config.max_error is not None
    if evaluation is not None:
        evaluator = AccuracyEvaluator(prepared, choices.graph, evaluation, build_log, held_out=held_out)
        if budget := budget_of(config):
            plan, evidence = meet_budget(choices, budget, evaluator, calibration or evaluation, build_log)
        else:
            evidence = list(evaluator.evidence(plan))
            _warn_of_large_errors(evidence, plan, evaluator, build_log)
            accepted = any(map(RUINOUS.breaches, evidence)) and _pins_are_ruinous(choices, evaluator)
    _explain(prepared, plan, config, calibration, build_log, measured=bool(evidence))
    for note in choices.graph.notes:
        build_log.note(note)
    return Planned(choices.graph, plan, tuple(sorted(evidence, key=lambda each: each.lowering)), evaluation, accepted)


def _may_have_overflowed(evidence: Evidence, config: BuilderConfig) -> bool:
    return bool(evidence.non_finite or (not config.int8 and large_errors(evidence, is_classifier=False)))


def _pins_are_ruinous(choices: PrecisionCandidates, evaluator: AccuracyEvaluator) -> bool:
    """Whether the pinned nodes do it by themselves. A harmless pin excuses nothing."""
    if all(choices.base.types[name] == FP32 for name in choices.base.pinned):
        return False
    return any(map(RUINOUS.breaches, evaluator.evidence(choices.plan((), ()), "With only the pins, checking")))


def _overlap(calibration: Dataset | None, evaluation: Dataset | None, build_log: BuildLog) -> bool:
    if calibration is None or evaluation is None:
        return False
    if shared := len(set(calibration.digests()).intersection(evaluation.digests())):
        build_log.warn(f"{shared} request(s) of --eval are also in --calib, which flatters the result: keep them apart")
    return bool(shared)


def without_hazards(planned: Planned, config: BuilderConfig, *, reshaped: bool) -> Planned:
    """A stored plan, made safe: a sum that was short may now overflow FP16, and an older release knew fewer hazards."""
    plan, model = planned.plan, planned.graph.model
    free = [name for name in plan.nodes_in(FP16) if name not in plan.pinned]
    hazards = fp16_rules.from_patterns(model, nested_facts(model), has_fp32=has_fp32(config)) if free else {}
    raised = {name: hazards[name] for name in free if name in hazards}
    notes = [f"{quoted(raised, 5)} went from FP16 back to FP32: `trtserve inspect` says why"] if raised else []
    notes += [_OTHER_SHAPES] if reshaped and planned.evidence and _OTHER_SHAPES not in plan.notes else []
    if raised and not plan.nodes_in(INT8) and any(large_errors(each, is_classifier=False) for each in planned.evidence):
        notes.append("the engine's large error was measured before that: check it again with `trtserve validate`")
        planned, plan = replace(planned, evidence=()), replace(plan, warnings=())
    types = {name: precision for name, precision in plan.types.items() if name not in raised}
    return replace(planned, plan=replace(plan, types=types, reasons=plan.reasons | raised, notes=(*plan.notes, *notes)))


def with_the_rest_in_fp16(planned: Planned, config: BuilderConfig) -> Planned:
    """A stored plan, made fit for a DLA. What a pin, a budget or FP16's hazards keep in FP32 stays there."""
    plan, model = planned.plan, planned.graph.model
    facts = nested_facts(model)
    settled = {*plan.types, *plan.reasons, *(node.name for node in out_of_reach(model.graph))}
    able = [node.name or "" for node in model.graph.all_nodes() if node.name not in settled and half_slots(node, facts)]
    hazards = fp16_rules.from_patterns(model, facts, has_fp32=has_fp32(config))
    types = plan.types | {name: FP16 for name in able if name not in hazards}
    reasons = plan.reasons | {name: hazards[name] for name in able if name in hazards}
    notes = (*plan.notes, "a DLA has no FP32, so the nodes that the engine's plan left there are now FP16")
    return replace(planned, plan=replace(plan, types=types, reasons=reasons, notes=notes))


def _halves(data: Dataset, build_log: BuildLog) -> tuple[Dataset, Dataset]:
    if len(data) < 2:
        raise InputError("a budget is checked on samples not used for calibration: give more of them, or --eval DATA")
    build_log.note("every second sample was held out of calibration to check the budget; --eval DATA keeps them all")
    return data[0::2], data[1::2]


def _warn_of_large_errors(
    evidence: list[Evidence], plan: PrecisionPlan, evaluator: AccuracyEvaluator, build_log: BuildLog
) -> None:
    for each in evidence if plan.nodes_in(INT8) else evidence[:1]:
        if problems := large_errors(each, is_classifier=evaluator.is_classifier):
            where = LOWERING_NAMES[each.lowering] if plan.nodes_in(INT8) else "FP16"
            build_log.warn(
                f"{where} is far from the source: {', and '.join(problems)}. "
                "--max-error or --min-agreement raises the nodes at fault, and `trtserve validate` names the first"
            )


def _explain(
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
    elif not measured and (plan.nodes_in(FP16) or plan.weights):
        build_log.note(
            "accuracy was not checked, because there is no data: give --calib DATA, or run `trtserve validate`"
        )
    if plan.prequantized:
        build_log.note("the model arrived quantized, so it keeps its own scales and is not quantized again")
    elif plan.nodes_in(INT8) and data is not None and len(data) < _FEW_SAMPLES and not config.calib_cache:
        build_log.note(f"the ranges come from only {len(data)} request(s); a hundred or more are safer")
    if config.fp16 and not plan.nodes_in(FP16):
        build_log.note("no node was converted to FP16")
    graph = prepared.model.graph
    if beyond := out_of_reach(graph):
        nodes, reached = [node.name or "" for node in graph if node in beyond], measurable_outputs(graph)
        build_log.note(
            f"ONNX Runtime cannot run {quoted(nodes, 5)}, which pass through to TensorRT as they are: "
            f"calibration and validation stop at {quoted([value.name or '' for value in reached], 5)}"
        )
