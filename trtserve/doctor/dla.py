"""The DLA's answers, and whether TensorRT places nodes where the rules predict."""

from trtserve.backends.selection import ON_GPU
from trtserve.backends.tensorrt.release import Release
from trtserve.doctor import accuracy, models
from trtserve.doctor.models import Model
from trtserve.doctor.probes import usable_dla_cores
from trtserve.doctor.steps import NotApplicableError, require
from trtserve.doctor.subject import Subject
from trtserve.graph.dla.placement import generation_of, predict
from trtserve.graph.network import Network
from trtserve.prepared_model import PreparedModel


def fp16(subject: Subject) -> str:
    return _measure(subject, models.DLA_FP16, "fp16")


def int8(subject: Subject) -> str:
    return _measure(subject, models.DLA_INT8, "int8")


def placement(subject: Subject) -> str:
    release, model, gpu = _release_with_dla(subject), models.DLA_FP16, subject.device.gpu
    if (generation := generation_of(gpu.capability)) is None:
        raise NotApplicableError(f"there are no rules for the DLA of {gpu.name}")
    graph = PreparedModel.of(
        Network.from_onnx(model.onnx()), subject.config(model), ON_GPU[subject.backend]
    ).prepared.model
    reasons = predict(graph, {node.name or "": "fp16" for node in graph.graph}, generation, release.version).reasons
    predicted = {node: "gpu" if against else "dla" for node, against in reasons.items()}
    placed = subject.engine(model).info.placement
    require(placed == predicted, f"TensorRT has {_spelled(placed)}, and the rules predict {_spelled(predicted)}")
    return f"as predicted: {_spelled(placed)}"


def _measure(subject: Subject, model: Model, precision: str) -> str:
    _release_with_dla(subject)
    info = subject.engine(model).info
    on_dla = [node for node, place in info.placement.items() if place == "dla"]
    require(
        any(info.precisions[node] == precision for node in on_dla if node in models.CONVOLUTIONS),
        f"no {precision.upper()} convolution is on the DLA: {info.placement_reasons or info.precisions}",
    )
    return f"{accuracy.measure(subject, model, precision)}, with {len(on_dla)} of {len(info.placement)} nodes on core 0"


def _release_with_dla(subject: Subject) -> Release:
    assert subject.release is not None and subject.index is not None
    if not usable_dla_cores(subject.index):
        raise NotApplicableError(f"{subject.release} finds no DLA that it can use on {subject.device.gpu.name}")
    return subject.release


def _spelled(places: dict[str, str]) -> str:
    return ", ".join(f"{node} on {place.upper()}" for node, place in places.items())
