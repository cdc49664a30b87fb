"""The options of a build."""

from dataclasses import dataclass

from trtserve.core.errors import InputError
from trtserve.core.shapes import ShapesLike, parse_shapes

BACKENDS = ("auto", "tensorrt", "tensorrt-rtx", "cpu")
SHAPE_OPTIONS = ("shapes", "min_shapes", "opt_shapes", "max_shapes")


@dataclass(frozen=True, kw_only=True)
class BuilderConfig:
    """How to build. Shapes are `{"input": (1, 3, 224, 224)}` or `"input:1x3x224x224"`.

    Attributes:
        backend: "auto", "tensorrt", "tensorrt-rtx" or "cpu". A named backend is used or the build is refused.
        shapes: Another name for `opt_shapes`. Given alone, it fixes the shapes.
        min_shapes: The smallest shapes that the engine accepts.
        opt_shapes: The usual shapes, which `profile` measures.
        max_shapes: The largest shapes that the engine accepts.
        max_batch: Accept a first dimension from 1 to this.
        preprocess: The recipe that turns an image file into the input, such as "imagenet".
        keep_source: Store the model in the engine, so that it can be rebuilt elsewhere.
    """

    backend: str = "auto"
    shapes: ShapesLike | None = None
    min_shapes: ShapesLike | None = None
    opt_shapes: ShapesLike | None = None
    max_shapes: ShapesLike | None = None
    max_batch: int | None = None
    preprocess: str | None = None
    keep_source: bool = True

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise InputError(f"there is no backend {self.backend!r}: choose one of {', '.join(BACKENDS)}")
        if self.max_batch is not None and not (isinstance(self.max_batch, int) and 1 <= self.max_batch < 2**31):
            raise InputError(f"--max-batch must be a whole number from 1 to 2^31 - 1, not {self.max_batch!r}")
        if self.shapes is not None and self.opt_shapes is not None:
            raise InputError("--shapes and --opt-shapes mean the same: give only one of them")
        for option in SHAPE_OPTIONS:
            if (value := getattr(self, option)) is not None:
                object.__setattr__(self, option, parse_shapes(value))
