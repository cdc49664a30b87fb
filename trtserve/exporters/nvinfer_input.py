"""How nvinfer makes a frame into the input: it scales, then writes factor * (pixel - offset[channel]) as float32."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from trtserve.core.errors import InputError, ModelError
from trtserve.core.info import EngineInfo
from trtserve.core.shapes import format_shape
from trtserve.core.text import quoted
from trtserve.graph.edit import Editor
from trtserve.graph.passes.prepare import TypeHints
from trtserve.processing.preprocessors.image_transform import ImageTransform

_BILINEAR = 1  # Its default is the nearest pixel.
_RGB, _BGR, _GRAY = range(3)
_SLICE_TAKES_INPUTS_FROM = 10


@dataclass(frozen=True)
class FrameInput:
    recipe: ImageTransform
    height: int
    width: int
    channels: int
    channels_first: bool
    kept: tuple[int, int] | None = None  # The height and width of the middle that the graph cuts out.

    @classmethod
    def of(cls, info: EngineInfo, recipe_text: str | None) -> "FrameInput":
        if len(info.inputs) != 1:
            raise ModelError(
                f"nvinfer fills one input, and this model has {quoted([spec.name for spec in info.inputs])}: "
                "make the others constants, or use --format triton with DeepStream's nvinferserver"
            )
        (spec,) = info.inputs
        if len(spec.shape or ()) != 4 or not {1, 3} & {*(spec.shape or ())[1::2]}:
            raise ModelError(
                f"nvinfer feeds a batch of images with 1 or 3 channels, and input {spec.name!r} is "
                f"{format_shape(spec.spelled())}: export the model as Nx3xHxW or NxHxWx3, or use --format triton"
            )
        if recipe_text is None:
            raise InputError(
                "nvinfer must be told how a frame becomes the input, and a guess would give wrong answers: "
                "give --preprocess, such as `imagenet`, or `scale=255` for values from 0 to 1"
            )
        recipe = ImageTransform.parse(recipe_text)
        made, limits = cls(recipe, *recipe.geometry(spec)), info.shape_ranges[spec.name]
        if not limits.admits((limits.min[0], *made.shape)):
            raise InputError(f"the recipe's size is outside {limits}, which {spec.name!r} takes: change one of them")
        return made

    def with_margin(self) -> "FrameInput":
        """For a graph that we write: nvinfer cannot crop, but it can scale to a size that leaves the graph room to."""
        height, width = (round(side / self.recipe.crop) for side in (self.height, self.width))
        if self.recipe.resize != "crop" or (height, width) == (self.height, self.width):
            return self
        return replace(self, height=height, width=width, kept=(self.height, self.width))

    @property
    def shape(self) -> tuple[int, int, int]:
        sides = self.height, self.width
        return (self.channels, *sides) if self.channels_first else (*sides, self.channels)

    @property
    def gains(self) -> tuple[float, ...] | None:
        """What the graph must still multiply each channel by. None where nvinfer does it all."""
        gains = tuple(self._shared_std / std for std in self._each(self.recipe.std))
        return None if set(gains) == {1} else gains

    @property
    def _shared_std(self) -> float:
        """Positive, because nvinfer passes over a factor that is not, and the offsets with it."""
        return max(map(abs, self.recipe.std))

    def _each(self, values: tuple[float, ...]) -> tuple[float, ...]:
        return values * (self.channels // len(values))

    def keys(self) -> dict[str, object]:
        recipe, fits = self.recipe, int(self.recipe.resize == "letterbox")
        return {
            "infer-dims": f"{self.channels};{self.height};{self.width}",  # In this order, whatever the input's.
            "network-input-order": int(not self.channels_first),
            "model-color-format": _GRAY if self.channels == 1 else _BGR if recipe.order == "bgr" else _RGB,
            "net-scale-factor": f"{1 / (recipe.scale * self._shared_std):.9g}",
            "offsets": ";".join(f"{mean * recipe.scale:.9g}" for mean in self._each(recipe.mean)),
            "maintain-aspect-ratio": fits,
            "symmetric-padding": fits,
            "scaling-filter": _BILINEAR,
        }

    def notes(self) -> list[str]:
        """For a graph that `adapt` has changed."""
        steps = {"cuts out the middle": "resize=stretch"} if self.kept else {}
        steps |= {"scales each channel": f"std={self._shared_std:.9g}"} if self.gains else {}
        note = (
            f"the exported model {' and '.join(steps)} by itself, as nvinfer cannot: "
            f"to feed it outside DeepStream, add {','.join(steps.values())} to the recipe"
        )
        return [note] if steps else []

    def warnings(self) -> list[str]:
        if self.recipe.resize == "crop":
            cut = "" if self.kept or self.recipe.crop == 1 else ", and a plan sees the margin that the recipe cuts off"
            return [
                f"nvinfer stretches a frame or an object that the recipe would crop to the input's proportions{cut}, "
                "which may cost accuracy: measure that with `resize=stretch` in the recipe"
            ]
        if self.recipe.resize == "letterbox" and self.recipe.pad:
            return [
                f"nvinfer pads with black, and the recipe with the gray {self.recipe.pad}, which may cost accuracy: "
                "measure that with `pad=0` in the recipe"
            ]
        return []

    def adapt(self, model: ir.Model, hints: TypeHints) -> TypeHints:
        """Make `model` take what nvinfer writes. The tensor that was its input keeps its INT8 range."""
        (value,), editor = model.graph.inputs, Editor(model)
        name, dtype, readers = value.name or "", value.dtype, list(value.uses())
        assert value.shape is not None
        assert dtype is not None
        if value.is_graph_output() and (self.gains or self.kept or dtype != ir.DataType.FLOAT):
            raise ModelError(f"input {name!r} is an output too, and nvinfer would change it: drop that output")
        if dtype == ir.DataType.UINT8 and any(node.op_type != "Cast" for node, _ in readers):
            raise ModelError(
                f"nvinfer writes float32, and the model works on {name!r} as uint8: export it with a float input"
            )
        value.type, value.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape([value.shape[0], *self.shape])
        if not readers:
            return hints
        first = model.graph[0]
        ready = value if self.kept is None else self._middle(editor, first, value, self.kept)
        if self.gains:
            gains = np.array(self.gains, np.float32).reshape((1, -1, 1, 1) if self.channels_first else (1, 1, 1, -1))
            ready = editor.add(first, "Mul", [ready, editor.constant(f"{name}/gains", gains)], f"{name}/normalised")
        if dtype not in (ir.DataType.FLOAT, ir.DataType.UINT8):
            ready = editor.add(first, "Cast", [ready], f"{name}/converted", to=int(dtype))
        for node, index in readers:
            node.replace_input_with(index, ready)
        return replace(hints, ranges={(ready.name or "") if k == name else k: v for k, v in hints.ranges.items()})

    def _middle(self, editor: Editor, first: ir.Node, value: ir.Value, kept: tuple[int, int]) -> ir.Value:
        name, top, left = f"{value.name}/middle", (self.height - kept[0]) // 2, (self.width - kept[1]) // 2
        bounds = {
            "starts": [top, left],
            "ends": [top + kept[0], left + kept[1]],
            "axes": [2, 3] if self.channels_first else [1, 2],
        }
        if editor.model.opset_imports.get("", 0) < _SLICE_TAKES_INPUTS_FROM:
            return editor.add(first, "Slice", [value], name, **bounds)
        operands = [editor.constant(f"{name}/{key}", np.array(each, np.int64)) for key, each in bounds.items()]
        return editor.add(first, "Slice", [value, *operands], name)
