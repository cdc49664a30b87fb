"""Shapes and operation counts of the ai.onnx.ml operators: trees, linear models and support vector machines."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

import onnx

from trtserve.graph.shape_inference import dims
from trtserve.graph.shape_inference.dims import Dim
from trtserve.graph.shape_inference.facts import NodeContext, TensorInfo, whole_numbers

LINEAR_MODELS = ("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor")
TREES = ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")
_FLOAT, _INT64, _STRING = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.STRING


def _rows(site: NodeContext) -> Dim:
    return site.shape()[0] if site.rank() > 1 else 1


def _length(site: NodeContext, *attributes: str) -> int:
    return sum(len(site.attribute(name, ())) for name in attributes)


def linear_operations(site: NodeContext) -> tuple[int, int]:
    """Return the MACs, and the other operations: the intercepts and a kernel function for each support vector."""
    (rows,) = whole_numbers([_rows(site)])
    kernels = sum(site.attribute("vectors_per_class", ())) + site.attribute("n_supports", 0)
    macs = rows * _length(site, "coefficients", "support_vectors")
    return macs, rows * kernels + _length(site, "intercepts", "rho")


def tree_operations(site: NodeContext) -> int:
    """Count, for each row and tree, the comparisons on the way to the deepest leaf, and one addition."""
    children: dict[Hashable, list[Hashable]] = defaultdict(list)
    for side in ("true", "false"):
        targets = site.attribute(f"nodes_{side}nodeids")
        if site.node.op_type == "TreeEnsemble":
            for index, (target, is_leaf) in enumerate(zip(targets, site.attribute(f"nodes_{side}leafs"), strict=True)):
                children[index].append("leaf" if is_leaf else target)
        else:
            columns = (site.attribute(f"nodes_{name}") for name in ("treeids", "nodeids", "modes"))
            for tree, index, mode, target in zip(*columns, targets, strict=True):
                children[tree, index] += [] if mode == "LEAF" else [(tree, target)]
    roots = site.attribute("tree_roots") or children.keys() - {each for pair in children.values() for each in pair}
    return whole_numbers([_rows(site)])[0] * sum(_levels(root, children) for root in roots)


def _levels(root: Hashable, children: Mapping[Hashable, Iterable[Hashable]]) -> int:
    level = {root}
    for count in range(len(children) + 2):
        if not level:
            return count
        level = {child for each in level for child in children.get(each, ())}
    raise ValueError("the tree has a cycle")


def _classifier(site: NodeContext) -> list[TensorInfo]:
    scores = _length(site, "classlabels_strings", "classlabels_ints", "classlabels_int64s")
    if scores > 2 and _length(site, "vectors_per_class") and not _length(site, "prob_a"):
        scores = math.comb(scores, 2)  # Without probabilities, an SVM scores each pair of classes.
    label = _STRING if _length(site, "classlabels_strings") else _INT64
    return [TensorInfo(label, (_rows(site),)), TensorInfo(_FLOAT, (_rows(site), scores))]


def _regressor(site: NodeContext) -> list[TensorInfo]:
    return [TensorInfo(_FLOAT, (_rows(site), site.attribute("n_targets", site.attribute("targets", 1))))]


def _features(site: NodeContext) -> list[TensorInfo]:
    return [TensorInfo(site.fact(0).dtype, (*(site.shape()[:-1] or (1,)), dims.product(site.shape(1))))]


_RULES: dict[str, Callable[[NodeContext], list[TensorInfo]]] = {
    **dict.fromkeys(("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier"), _classifier),
    **dict.fromkeys(("LinearRegressor", "SVMRegressor", "TreeEnsembleRegressor"), _regressor),
    **dict.fromkeys(("Normalizer", "Scaler"), lambda site: [TensorInfo(_FLOAT, site.shape())]),
    "ArrayFeatureExtractor": _features,
    "FeatureVectorizer": lambda site: [TensorInfo(_FLOAT, (_rows(site), sum(site.attribute("inputdimensions"))))],
    "Imputer": lambda site: [TensorInfo(site.fact(0).dtype, site.shape())],
}
CLASSICAL_RULES = {f"ai.onnx.ml.{name}": rule for name, rule in _RULES.items()}
