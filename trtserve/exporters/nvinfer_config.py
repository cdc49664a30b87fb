"""Write an nvinfer configuration, and choose its keys for the batch size and the outputs."""

from dataclasses import dataclass, field

from trtserve.core.errors import ModelError
from trtserve.core.info import EngineInfo
from trtserve.core.option_names import option
from trtserve.core.shapes import DYNAMIC, format_shape
from trtserve.core.tensors import TensorSpec
from trtserve.core.text import quoted
from trtserve.exporters.folder import single_line_labels

CONFIG, LABELS = "config_infer.txt", "labels.txt"
MODES = {"fp32": 0, "int8": 1, "fp16": 2}
_LARGEST_BATCH = 1024
_CLASSIFIER, _OTHER = 1, 100
_OUTPUT_TYPES = ("float32", "float16", "float64", "int8", "uint8", "int32", "int64", "bool")  # float64 is narrowed.


@dataclass
class NvinferConfig:
    """The keys, labels, notes and warnings so far. No key's value holds a user's text, so none needs escaping."""

    keys: dict[str, object] = field(default_factory=lambda: {"gie-unique-id": 1, "gpu-id": 0, "process-mode": 1})
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    labels: str = ""

    def text(self) -> str:
        return "[property]\n" + "".join(f"{key}={value}\n" for key, value in self.keys.items())

    def set_dla(self, core: int) -> None:
        self.keys |= {"enable-dla": 1, "use-dla-core": core}

    def set_batch(self, info: EngineInfo) -> int:
        least = max(1, info.shape_ranges[info.inputs[0].name].min[0])
        if least > _LARGEST_BATCH:
            raise ModelError(f"nvinfer takes a batch of up to {_LARGEST_BATCH}, not {least}: build for a smaller one")
        self.keys["batch-size"] = batch = min(info.max_batch or least, _LARGEST_BATCH)
        if not info.batching.mergeable and batch == 1:
            self.notes.append(f"frames run one at a time: {info.batching.reason}")
        return batch

    def set_outputs(self, info: EngineInfo, batch: int) -> None:
        self._check_outputs(info, batch)
        names = single_line_labels(info.class_names)
        if names and all(_is_scores(spec, len(names)) for spec in info.outputs):
            self.keys |= {"network-type": _CLASSIFIER, "classifier-threshold": 0}
            self.labels = (";".join(name.replace(";", ",") for name in names) + "\n") * len(info.outputs)
            self.notes.append(
                "nvinfer reports the best class, and treats its score as a probability: it adds no softmax, "
                "and reports nothing where no score is above 0"
            )
        else:
            self.keys |= {"network-type": _OTHER, "output-tensor-meta": 1}
            self.labels = "".join(f"{name.replace(';', ',') or ' '}\n" for name in names)  # nvinfer skips empty lines.
            self.notes.append(
                "nvinfer attaches the raw outputs to each frame. For boxes, set network-type=0 and name a parser; "
                + (
                    "a classifier needs every output to be float32 scores for the class names"
                    if names
                    else f"for a classifier's labels, give {option('class_names')}"
                )
            )
        if self.labels:
            self.keys["labelfile-path"] = LABELS

    def _check_outputs(self, info: EngineInfo, batch: int) -> None:
        """nvinfer allocates its output buffers once, and splits them into frames along the first axis."""
        varying = (info.inputs[0].shape or ())[1:].count(DYNAMIC)
        for spec in info.outputs:
            if spec.dtype not in _OUTPUT_TYPES:
                raise ModelError(f"output {spec.name!r} is {spec.dtype}, which nvinfer lacks: cast it in the model")
            if spec.shape is not None and spec.shape[:1] not in ((batch,), (DYNAMIC,)):
                raise ModelError(
                    f"nvinfer needs each output's first axis to be the batch of {batch}, and {spec.name!r} is "
                    f"{format_shape(spec.spelled())}: give it that axis in the model"
                )
        unknown = [
            spec.name
            for spec in info.outputs
            if spec.shape is None
            or (DYNAMIC in spec.shape[1:] and not varying)
            or (spec.shape[0] == DYNAMIC and not info.batching.mergeable)
        ]
        if unknown:
            self.warnings.append(
                f"nvinfer needs outputs with one row for each frame and a size that does not depend on the data, "
                f"which is not proven for {quoted(unknown)}: check it yourself"
            )


def _is_scores(spec: TensorSpec, classes: int) -> bool:
    """nvinfer's classifier reads every output as float32, with the classes on the second axis."""
    shape = spec.shape or ()
    return spec.dtype == "float32" and shape[1:2] == (classes,) and set(shape[2:]) <= {1}
