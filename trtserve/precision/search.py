"""Choose the nodes that keep a higher precision: by default the few that do most of the harm, or else by a budget."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial

from trtserve.core.errors import BudgetError
from trtserve.core.evidence import Evidence
from trtserve.core.option_names import option
from trtserve.core.progress import BuildLog
from trtserve.core.schemes import FP32, QUANTIZED
from trtserve.core.text import listed
from trtserve.data.dataset import Dataset
from trtserve.precision.accuracy.budget import LOWERING_NAMES, ErrorBudget, error_scale
from trtserve.precision.accuracy.evaluator import AccuracyEvaluator, lowerings_of
from trtserve.precision.candidates import PrecisionCandidates
from trtserve.precision.plan import PrecisionPlan
from trtserve.precision.sensitivity import Sensitivity, measure_sensitivity

_USUAL_SHARE = 0.25  # Of the MACs. More than this stays in float only if the loss is not tolerable otherwise.
_TOLERABLE = 2.0  # As a multiple of a good engine's loss.
_CONVERSION_MACS = 8  # Roughly what it costs to quantize or dequantize one element.
_SEARCH_SAMPLES, _RANKING_SAMPLES, _MAX_PROBES = 24, 16, 96
_TOO_SENSITIVE = "quantizing it loses too much accuracy for the MACs that it saves"
Nodes = tuple[str, ...]


def default_mix(
    candidates: PrecisionCandidates, evaluator: AccuracyEvaluator, data: Dataset, build_log: BuildLog
) -> PrecisionPlan:
    """Return a plan that leaves the most sensitive layers unquantized, if quantizing all of them loses too much."""
    choice = {precision: () if precision in QUANTIZED else tuple(names) for precision, names in candidates.free.items()}
    for precision in (each for each in QUANTIZED if candidates.free.get(each)):
        choice[precision] = _robust_layers(candidates, choice, precision, evaluator, data, build_log)
        if left := len(candidates.free[precision]) - len(choice[precision]):
            build_log.note(
                f"{left} of {len(candidates.free[precision])} layers are too sensitive for {precision.upper()}. "
                f"To quantize more or fewer, give {option('max_error')} or {option('min_agreement')}"
            )
    return candidates.plan(choice, _TOO_SENSITIVE)


def _robust_layers(
    candidates: PrecisionCandidates,
    choice: Mapping[str, Nodes],
    precision: str,
    evaluator: AccuracyEvaluator,
    data: Dataset,
    build_log: BuildLog,
) -> Nodes:
    """Return the layers that can have `precision`, when `choice` holds the nodes of the higher precisions."""
    samples, everything = data.spread(_SEARCH_SAMPLES), tuple(candidates.free[precision])

    def plan_with(layers: Nodes) -> PrecisionPlan:
        return candidates.plan({**choice, precision: layers})

    whole = plan_with(everything)
    scale, lowerings = error_scale(whole.schemes), lowerings_of(whole)
    # Pins, higher precisions and a source in FP16 cause a loss that this choice cannot remove.
    has_floor = bool(plan_with(()).schemes or candidates.graph.widened)

    @cache
    def loss(layers: Nodes, lowering: str) -> float:
        build_log.report(f"Trying {len(layers)} layer(s) in {precision.upper()}", 0, 0)
        return evaluator.loss(plan_with(layers), lowering, samples, scale)

    def is_good(layers: Nodes, factor: float = 1) -> bool:
        floors = {each: loss((), each) if has_floor else 0 for each in lowerings}
        return all(loss(layers, each) <= floor + max(factor, floor / 4) for each, floor in floors.items())

    if len(everything) == 1 or is_good(everything):
        return everything
    sensitivity = measure_sensitivity(candidates, precision, everything, evaluator, data, build_log)
    ranked = by_harm_for_cost(sensitivity)
    count = _usual_count(ranked, sensitivity)
    if is_good(ranked[count:]):
        count = _fewest_restored(ranked, is_good, 0, count)
    elif not is_good(ranked[count:], _TOLERABLE):
        count = _fewest_restored(ranked, partial(is_good, factor=_TOLERABLE), count, len(ranked) - 1)
    return ranked[count:]


def by_harm_for_cost(sensitivity: Sensitivity) -> Nodes:
    """Sort the layers by the loss that leaving each in float avoids, for the MACs and the conversions that it costs.

    A layer beside float ones adds fewer conversions, or even removes some, so the float layers form whole runs.
    """
    quantized, links = dict.fromkeys(sensitivity.losses), defaultdict(list)
    for link in sensitivity.links:
        for name in link.layers:
            links[name].append(link)

    def gain(name: str) -> float:
        added = 0.0
        for link in links[name]:
            left = sum(each in quantized for each in link.layers)
            added += link.elements * ((left > 1) - (left < len(link.layers)))
        macs = sensitivity.macs.get(name, 0)
        return sensitivity.losses[name] / max(macs + _CONVERSION_MACS * added, macs / 16, 1)

    ranked = []
    while quantized:
        ranked.append(max(quantized, key=gain))
        del quantized[ranked[-1]]
    # If only one layer can stay quantized, it must be the most harmless, however small it is.
    safest = min(reversed(ranked), key=sensitivity.losses.__getitem__)
    return (*(name for name in ranked if name != safest), safest)


def _usual_count(ranked: Nodes, sensitivity: Sensitivity) -> int:
    """Return how many of the first layers fit in the usual share of the MACs, and do more than their share of harm."""
    losses, macs = ([values.get(name, 0) for name in ranked] for values in (sensitivity.losses, sensitivity.macs))
    total = sum(sensitivity.macs.values())
    # Products that are never quantized, as in attention, count against the share, but do not use all of it.
    allowed = max(total * _USUAL_SHARE - (total - sum(macs)), sum(macs) * _USUAL_SHARE / 2)
    fitting = [count for count in range(1, len(ranked)) if sum(macs[:count]) <= allowed]
    useful = (
        count for count in fitting if losses[count - 1] * sum(macs[count:]) > macs[count - 1] * sum(losses[count:])
    )
    return max(useful, default=0)


def meet_budget(
    candidates: PrecisionCandidates,
    budget: ErrorBudget,
    evaluator: AccuracyEvaluator,
    ranking_data: Dataset,
    build_log: BuildLog,
) -> tuple[PrecisionPlan, list[Evidence]]:
    """Return a plan that meets the budget in both lowerings and has a node in each requested precision, or raise."""
    free = {precision: tuple(names) for precision, names in candidates.free.items() if names}
    trials: dict[tuple[tuple[str, Nodes], ...], list[Evidence]] = {}

    def holds(choice: Mapping[str, Nodes]) -> bool:
        """Measure a plan once, stopping at the first lowering that fails."""
        if (key := tuple(choice.items())) not in trials:
            restored = sum(len(names) - len(choice.get(precision, ())) for precision, names in free.items())
            trials[key] = []
            for evidence in evaluator.evidence(candidates.plan(choice), f"With {restored} node(s) restored, checking"):
                trials[key].append(evidence)
                if not budget.holds_with_margin(evidence):
                    break
        return budget.holds_with_margin(trials[key][-1])

    def shortened(chosen: dict[str, Nodes], precision: str, data: Dataset) -> Nodes:
        if precision in QUANTIZED:
            ranked = by_harm_for_cost(
                measure_sensitivity(candidates, precision, free[precision], evaluator, data, build_log)
            )
        else:
            samples = data.spread(_RANKING_SAMPLES)
            ranked = rank(
                free[precision],
                lambda nodes: evaluator.loss(candidates.plan({precision: nodes}), "cpu", samples),
                build_log,
            )
        is_fallback = precision not in QUANTIZED and precision != next(reversed(free))
        most = len(ranked) if is_fallback or candidates.base.nodes_in(precision) else len(ranked) - 1
        return ranked[_fewest_restored(ranked, lambda nodes: holds(chosen | {precision: nodes}), 0, most) :]

    choice = dict(free)
    # The evaluation data ranks the nodes only if needed: it may be clipped where the calibration data is not.
    for data in dict.fromkeys([ranking_data, evaluator.data]):
        if holds(choice):
            break
        choice = {}
        for precision, names in free.items():  # Each lower precision gets what the higher ones leave of the budget.
            choice[precision] = names if holds(choice | {precision: names}) else shortened(choice, precision, data)
    plan = candidates.plan(choice)
    if holds(choice):
        return plan, trials[tuple(choice.items())]
    found = list(evaluator.evidence(plan))
    for evidence in found:
        if budget.violations(evidence):
            raise _budget_error(plan, evidence, budget)
    build_log.note("the error budget is met by less than one standard error: validate on more samples")
    return plan, found


def rank(nodes: Nodes, error_of: Callable[[Nodes], float], build_log: BuildLog) -> Nodes:
    """Sort the nodes by the error that each causes when it alone has low precision, largest first.

    If there are too many nodes, runs of neighbors are measured together, and the worst runs are split in half.
    """
    total = min(len(nodes), _MAX_PROBES)
    length = 1 if len(nodes) <= _MAX_PROBES else -(-len(nodes) // (_MAX_PROBES // 4))
    pending = [nodes[start : start + length] for start in range(0, len(nodes), length)]
    errors: dict[Nodes, float] = {}
    for _ in build_log.track("Ranking nodes by sensitivity", range(total), total):
        if pending:
            run = pending.pop()
            errors[run] = error_of(run)
        if not pending and (longer := [run for run in errors if len(run) > 1]):
            run = max(longer, key=errors.__getitem__)
            pending = [run[: len(run) // 2], run[len(run) // 2 :]]
            errors |= dict.fromkeys(pending, errors.pop(run) / 2)
    return tuple(node for run in sorted(errors, key=lambda run: -errors[run] / len(run)) for node in run)


def _fewest_restored(ranked: Nodes, holds: Callable[[Nodes], bool], failing: int, most: int) -> int:
    """Bisect for how many of the first nodes must be left out for the rest to pass. Return at most `most`."""
    # Do not try `most` first: it can fail by chance, on a near tie, although smaller counts pass.
    while most - failing > 1:
        middle = (failing + most) // 2
        failing, most = (failing, middle) if holds(ranked[middle:]) else (middle, most)
    return most


def _budget_error(plan: PrecisionPlan, evidence: Evidence, budget: ErrorBudget) -> BudgetError:
    lowered = sorted({*plan.types.values()} - {FP32}, reverse=True)
    left = " and ".join(f"{len(plan.nodes_in(each))} {each}" for each in lowered) or "no"
    return BudgetError(
        f"the error budget cannot be met, so nothing was written. Relax it, or use a higher precision. With only "
        f"{left} node(s) left, on {evidence.samples} sample(s), in {LOWERING_NAMES[evidence.lowering]}:"
        f"{listed(budget.violations(evidence))}"
    )
