"""Check the DLA's outputs, and that TensorRT places nodes where the rules in `graph.dla` predict."""

from trtserve.backends.selection import GPU_BACKENDS
from trtserve.backends.tensorrt.release import TensorRtRelease
from trtserve.doctor.checks import accuracy, models
from trtserve.doctor.checks.harness import BackendUnderTest
from trtserve.doctor.checks.models import CheckModel
from trtserve.doctor.probes import usable_dla_cores
from trtserve.doctor.steps import NotApplicableError, require
from trtserve.graph.dla.placement import generation_of, predict
from trtserve.graph.network import Network
from trtserve.prepared_model import PreparedModel


def placement(target: BackendUnderTest) -> str:
    release, model, gpu = _release_with_dla(target), models.DLA_FP16, target.device.gpu
    if (generation := generation_of(gpu.capability)) is None:
        raise NotApplicableError(f"there are no rules for the DLA of {gpu.name}")
    prepared = PreparedModel.of(Network.from_onnx(model.onnx()), target.config(model), GPU_BACKENDS[target.backend])
    graph = prepared.graph.model
    reasons = predict(graph, {node.name or "": "fp16" for node in graph.graph}, generation, release.version).reasons
    predicted = {node: "gpu" if against else "dla" for node, against in reasons.items()}
    placed = target.engine(model).info.placement
    require(placed == predicted, f"TensorRT has {_describe(placed)}, and the rules predict {_describe(predicted)}")
    return f"as predicted: {_describe(placed)}"


def measure(target: BackendUnderTest, model: CheckModel, precision: str) -> str:
    _release_with_dla(target)
    info = target.engine(model).info
    on_dla = [node for node, place in info.placement.items() if place == "dla"]
    require(
        any(info.precisions[node] == precision for node in on_dla if node in models.CONVOLUTIONS),
        f"no {precision.upper()} convolution is on the DLA: {info.placement_reasons or info.precisions}",
    )
    return f"{accuracy.measure(target, model, precision)}, with {len(on_dla)} of {len(info.placement)} nodes on core 0"


def _release_with_dla(target: BackendUnderTest) -> TensorRtRelease:
    assert target.release is not None and target.index is not None
    if not usable_dla_cores(target.index):
        raise NotApplicableError(f"{target.release} finds no DLA that it can use on {target.device.gpu.name}")
    return target.release


def _describe(places: dict[str, str]) -> str:
    return ", ".join(f"{node} on {place.upper()}" for node, place in places.items())
