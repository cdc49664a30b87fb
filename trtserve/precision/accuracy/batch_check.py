"""Check a graph whose batch was freed: run different rows together, and compare each with the original's result."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from trtserve.core import dtypes
from trtserve.core.errors import ExecutionError, ModelError, UnavailableError
from trtserve.core.info import EngineInfo
from trtserve.core.option_names import option
from trtserve.core.shapes import DYNAMIC, Shape
from trtserve.core.tensors import Array, Arrays
from trtserve.data.dataset import Request
from trtserve.data.origin import Origin
from trtserve.graph.dynamic_shapes.batch_rewrite import FreedBatch, refusal
from trtserve.graph.dynamic_shapes.row_independence import BatchLayout
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.shape_inference.inference import ShapeInference
from trtserve.precision.probe import TensorProbe, measurable_outputs

_ROW_SCALES = (1, 8, 255)  # The range of each row's values. A model may need any of them to respond to its input.
_IMAGE_RANK = 4
_OPEN_SIZES = (64, 224, 512)  # Tried in turn for the dynamic axes that have no size.
_CHOICES = {"TopK": 1, "ArgMax": 0, "ArgMin": 0}  # The output that rounding may change completely, at a near tie.
_SHARE_OF_DISTANCE = 0.02  # The error allowed in a row, as a share of its distance from the nearest other row.


def check_freed_batch(prepared: PreparedGraph, freed: FreedBatch, info: EngineInfo) -> None:
    """Raise ModelError, naming the first node that differs, unless a batch gives what its single rows gave.

    The outputs are compared, and so is the result of every rewritten node. Where the graph picks the largest values,
    the scores are compared, and the batch continues with the picks of the single rows, so that ties do not matter.
    """
    original = freed.original.model.graph
    measurable = [value.name or "" for value in measurable_outputs(original)]
    choosers = [node for node in original if node.op_type in _CHOICES and node.outputs[0].name in freed.layouts]
    picks = [name for node in choosers if (name := node.outputs[_CHOICES[node.op_type]].name)]
    scores = [value.name or "" for node in choosers if (value := node.inputs[0]) is not None]
    compared = {*measurable, *freed.rewritten, *scores}.intersection(freed.layouts).difference(picks)
    rows = _different_rows(freed.original.model, info)
    try:
        probe = TensorProbe(freed.original.model, [*compared, *picks])
        alone = [{**probe.run(_request(row)), **row} for row in rows]
        given = [name for name in (*rows[0], *picks) if name in alone[0]]
        batch = {name: _joined([row[name] for row in alone], freed.layouts[name]) for name in given}
        together = TensorProbe(_with_inputs(prepared.model, picks), compared).run(_request(batch))
    except (ExecutionError, ModelError, UnavailableError) as error:
        hint = f" (set its dynamic axes with {option('opt_shapes')})" if _has_open_axes(info) else ""
        raise refusal(f"the result could not be checked{hint}, because {str(error).rstrip('.')}") from None

    origins, tells_rows_apart = freed.original.origins(), False
    producers = {value.name: node for node in original for value in node.outputs}
    for name in (each for each in (*rows[0], *producers) if each in together):
        expected = [row[name] for row in alone]
        if not _matches(together[name], expected, freed.layouts[name]):
            node = producers[name]
            raise refusal(f"node {origins[node]!r} ({node.op_type}) gives a row another result in a batch than alone")
        tells_rows_apart = tells_rows_apart or not _matches(together[name], expected[::-1], freed.layouts[name])
    if not tells_rows_apart:
        raise refusal("the result could not be checked, because the model gives the same outputs for different inputs")


def _has_open_axes(info: EngineInfo) -> bool:
    return any(DYNAMIC in limits.opt[1:] for limits in info.shape_ranges.values())


def _row_shapes(model: ir.Model, info: EngineInfo) -> dict[str, Shape]:
    for guess in _OPEN_SIZES:
        shapes = {
            name: (1, *(guess if size == DYNAMIC else size for size in limits.opt[1:]))
            for name, limits in info.shape_ranges.items()
        }
        if not _has_open_axes(info) or not ShapeInference(model, shapes).conflicts:
            break
    return shapes


def _different_rows(model: ir.Model, info: EngineInfo) -> list[Arrays]:
    shapes, random = _row_shapes(model, info), np.random.default_rng(0)

    def values(name: str, dtype: dtypes.DType, scale: int) -> Array:
        if "float" in dtype.name:
            noise = random.random(shapes[name], np.float32) * scale
            if (
                noise.ndim == _IMAGE_RANK
            ):  # Plain noise looks alike to a model that pools, so each row has its own dark band.
                noise[:, :, : noise.shape[2] * _ROW_SCALES.index(scale) // 4] = 0
            return noise.astype(dtype.numpy)
        # An integer that is neither a pixel nor an index is most often a mask.
        limit = info.index_limits.get(name, 128 if dtype.name in ("uint8", "int8") else 2)
        whole = random.integers(limit, size=shapes[name])
        return (whole.astype(str) if dtype is dtypes.STRING else whole).astype(dtype.numpy)

    return [
        {spec.name: values(spec.name, dtypes.BY_NAME[spec.dtype], scale) for spec in info.inputs}
        for scale in _ROW_SCALES
    ]


def _request(arrays: Arrays) -> Request:
    return Request(arrays, (Origin("random inputs"),))


def _with_inputs(model: ir.Model, names: Iterable[str]) -> ir.Model:
    """Return a copy in which these index tensors are inputs."""
    model, wanted = model.clone(), set(names)
    for value in (*model.graph.inputs, *(each for node in model.graph for each in node.outputs)):
        value.shape = None  # The shape options may have fixed another batch than the one that is checked.
    for value in [each for node in model.graph for each in node.outputs if each.name in wanted]:
        given = ir.Value(name=value.name, type=ir.TensorType(ir.DataType.INT64))
        value.replace_all_uses_with(given, replace_graph_outputs=True)
        value.name = f"{value.name}/unused"
        model.graph.inputs.append(given)
    return model


def _split(shape: Shape, layout: BatchLayout) -> Shape:
    """Return a shape of three axes for a row of this shape, with the batch in the middle."""
    outer = layout.outer if isinstance(layout.outer, int) else shape[layout.axis]
    return int(np.prod(shape[: layout.axis])) * outer, 1, -1


def _joined(rows: list[Array], layout: BatchLayout) -> Array:
    """Put the tensors of single rows together, as the rewritten graph holds them."""
    shape, axis = rows[0].shape, layout.axis
    joined = np.concatenate([row.reshape(_split(shape, layout)) for row in rows], axis=1)
    return joined.reshape(*shape[:axis], len(rows) * shape[axis], *shape[axis + 1 :])


def _matches(batch: Array, rows: list[Array], layout: BatchLayout) -> bool:
    """Whether each row of `batch` is within rounding of its own entry of `rows`, or far nearer to it than to others."""
    expected = _joined(rows, layout)
    if batch.shape != expected.shape or batch.dtype.kind in "OSU":
        return np.array_equal(batch, expected)
    rounding = np.sqrt(np.finfo(batch.dtype).eps) / 10 if batch.dtype.kind == "f" else 0
    is_finite = np.isfinite(expected)
    if not np.array_equal(np.isfinite(batch), is_finite):
        return False
    by_row = _split(rows[0].shape, layout)[0], len(rows), -1
    found, wanted = (
        np.where(is_finite, each, 0).astype(np.float64).reshape(by_row).swapaxes(0, 1) for each in (batch, expected)
    )
    for index, row in enumerate(wanted):
        nearest = min(np.linalg.norm(row - other) for other in np.delete(wanted, index, axis=0))
        if np.linalg.norm(found[index] - row) > max(rounding * np.linalg.norm(row), _SHARE_OF_DISTANCE * nearest):
            return False
    return True
