"""Meet an error budget: rank the nodes by sensitivity, and raise as few as possible, in that order."""

from collections.abc import Callable, Sequence
from functools import cache

from trtserve.core.errors import BudgetError
from trtserve.core.evidence import Evidence
from trtserve.core.progress import BuildLog
from trtserve.core.text import listed
from trtserve.data.dataset import Dataset
from trtserve.precision.accuracy.budget import LOWERING_NAMES, Budget
from trtserve.precision.accuracy.evaluator import AccuracyEvaluator
from trtserve.precision.candidates import PrecisionCandidates
from trtserve.precision.plan import FP16, INT8, PrecisionPlan

_RANKING_SAMPLES = 16
_MAX_PROBES = 96
Nodes = tuple[str, ...]


def meet_budget(
    choices: PrecisionCandidates,
    budget: Budget,
    evaluator: AccuracyEvaluator,
    ranking_data: Dataset,
    build_log: BuildLog,
) -> tuple[PrecisionPlan, list[Evidence]]:
    """Both lowerings must meet it. Raising every node of a precision that was asked for counts as failure."""
    samples = ranking_data.spread(_RANKING_SAMPLES)

    @cache
    def trial(fp16: Nodes, int8: Nodes) -> list[Evidence]:
        """It stops at the first lowering that fails."""
        raised = len(choices.free[FP16]) + len(choices.free[INT8]) - len(fp16) - len(int8)
        found = []
        for evidence in evaluator.evidence(choices.plan(fp16, int8), f"With {raised} raised, checking"):
            found.append(evidence)
            if not budget.holds_with_margin(evidence):
                break
        return found

    def holds(fp16: Nodes, int8: Nodes) -> bool:
        return budget.holds_with_margin(trial(fp16, int8)[-1])

    def harm(fp16: Nodes, int8: Nodes, lowering: str) -> float:
        outputs = evaluator.compare(choices.plan(fp16, int8), lowering, samples).outputs
        return sum(output.relative_error**2 for output in outputs)

    fp16, int8 = tuple(choices.free[FP16]), tuple(choices.free[INT8])
    if not holds(fp16, int8) and fp16 and not holds(fp16, ()):
        ranked = rank(fp16, lambda nodes: harm(nodes, (), "cpu"), build_log)
        may_empty = bool(int8 or choices.base.nodes_in(FP16))
        fp16 = _keep_most(ranked, lambda nodes: holds(nodes, ()), may_empty=may_empty)
    if int8 and not holds(fp16, int8):
        failing = trial(fp16, int8)[-1].lowering
        ranked = rank(int8, lambda nodes: harm((), nodes, failing), build_log)
        int8 = _keep_most(ranked, lambda nodes: holds(fp16, nodes), may_empty=bool(choices.base.nodes_in(INT8)))
    plan = choices.plan(fp16, int8)
    if holds(fp16, int8):
        return plan, trial(fp16, int8)
    found = list(evaluator.evidence(plan))
    for evidence in found:
        if budget.breaches(evidence):
            raise _out_of_reach(plan, evidence, budget)
    build_log.note("the budget holds on these samples, but by less than one standard error: check it on more")
    return plan, found


def rank(nodes: Nodes, harm: Callable[[Nodes], float], build_log: BuildLog) -> Nodes:
    """The most harmful first, judged by lowering each alone.

    With too many nodes for that, runs of neighbors are lowered together, and the most harmful runs are halved.
    """
    total = min(len(nodes), _MAX_PROBES)
    length = 1 if len(nodes) <= _MAX_PROBES else -(-len(nodes) // (_MAX_PROBES // 4))
    pending = [nodes[start : start + length] for start in range(0, len(nodes), length)]
    harms: dict[Nodes, float] = {}
    for _ in build_log.track("Ranking nodes by sensitivity", range(total), total):
        if pending:
            run = pending.pop()
            harms[run] = harm(run)
        if not pending and (longer := [run for run in harms if len(run) > 1]):
            run = max(longer, key=harms.__getitem__)
            pending = [run[: len(run) // 2], run[len(run) // 2 :]]
            harms |= dict.fromkeys(pending, harms.pop(run) / 2)
    return tuple(node for run in sorted(harms, key=lambda run: -harms[run] / len(run)) for node in run)


def _keep_most(ranked: Sequence[str], holds: Callable[[Nodes], bool], *, may_empty: bool) -> Nodes:
    """The longest tail of `ranked` that holds, by bisection, or the shortest one allowed if none does."""
    failing, passing = 0, len(ranked) if may_empty else len(ranked) - 1
    # The shortest is not tried first: a near tie can fail there by chance, although longer tails hold.
    while passing - failing > 1:
        middle = (failing + passing) // 2
        failing, passing = (failing, middle) if holds(tuple(ranked[middle:])) else (middle, passing)
    return tuple(ranked[passing:])


def _out_of_reach(plan: PrecisionPlan, evidence: Evidence, budget: Budget) -> BudgetError:
    left = " and ".join(f"{len(plan.nodes_in(each))} {each}" for each in (INT8, FP16) if plan.nodes_in(each)) or "no"
    return BudgetError(
        f"the error budget cannot be met, so nothing was written. Loosen it, or ask for more precision. With only "
        f"{left} node(s) left, on {evidence.samples} sample(s), in {LOWERING_NAMES[evidence.lowering]}:"
        f"{listed(budget.breaches(evidence))}"
    )
