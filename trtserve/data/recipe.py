"""Recipes that turn an image file into a model's input."""

import io
import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trtserve.core import dtypes
from trtserve.core.errors import InputError
from trtserve.core.shapes import OPEN, format_shape
from trtserve.core.tensors import Array, TensorSpec

MAX_PIXELS = 64_000_000
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF")
_USAGE = (
    "use `imagenet`, settings such as `resize=stretch,scale=255,mean=0.5,std=0.5,order=bgr,size=224x224`, "
    "or `imagenet` followed by settings"
)


@dataclass(frozen=True)
class Recipe:
    """Each pixel becomes (value / scale - mean) / std, with mean and std in the model's channel order."""

    resize: str = "stretch"  # "crop" scales the short side and cuts out the middle; "letterbox" fits the long one.
    crop: float = 1.0  # The share of the short side that a crop keeps.
    pad: int = 114  # The grey around a letterbox, from 0 to 255. YOLO's is the default.
    order: str = "rgb"
    scale: float = 255.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    size: tuple[int, ...] | None = None  # Height and width, for a model that leaves them open.

    @classmethod
    def parse(cls, text: str) -> "Recipe":
        words = [word.strip().lower() for word in text.split(",")]
        recipe = cls()
        if words[0] == "imagenet":
            recipe, words = cls("crop", 224 / 256, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)), words[1:]
        for word in words:
            key, _, value = (part.strip() for part in word.partition("="))
            try:
                recipe = replace(recipe, **{key: _setting(key, value)})
            except ValueError:
                raise InputError(f"cannot read {word!r} in the recipe {text!r}: {_USAGE}") from None
        return recipe

    def geometry(self, spec: TensorSpec) -> tuple[int, int, int, bool]:
        """Height, width, channels, and whether the channels come first."""
        shape = spec.shape or ()
        subject = f"input {spec.name!r} is {format_shape(spec.spelled())}"
        if len(shape) not in (3, 4) or not {shape[-3], shape[-1]} & {1, 3}:
            raise InputError(f"{subject}, which is not an image of 1 or 3 channels: leave out --preprocess")
        first = shape[-3] in (1, 3)
        channels, declared = (shape[-3], shape[-2:]) if first else (shape[-1], shape[-3:-1])
        height, width = self.size or declared
        if any(
            size == OPEN or fixed not in (OPEN, size) for size, fixed in zip((height, width), declared, strict=True)
        ):
            raise InputError(f"{subject}: give the recipe a size that fits it, as in `imagenet,size=224x224`")
        if {len(self.mean), len(self.std)} - {1, channels}:
            raise InputError(f"{subject}, with {channels} channel(s): give the recipe that many values of mean and std")
        if "float" not in spec.dtype and (spec.dtype, self.scale, self.mean, self.std) != ("uint8", 1, (0,), (1,)):
            raise InputError(f"input {spec.name!r} is {spec.dtype}: images need a float type, or uint8 with `scale=1`")
        return height, width, channels, first

    def apply(self, content: bytes, spec: TensorSpec, origin: str) -> Array:
        """One sample, without a batch axis."""
        from PIL import Image

        height, width, channels, first = self.geometry(spec)
        image = _decode(content, origin).convert("RGB" if channels == 3 else "L")
        if self.resize == "stretch":
            image = image.resize((width, height), Image.Resampling.BILINEAR)
        elif self.resize == "letterbox":
            ratio = min(width / image.width, height / image.height)
            scaled = max(1, round(image.width * ratio)), max(1, round(image.height * ratio))
            inner, image = (
                image.resize(scaled, Image.Resampling.BILINEAR),
                Image.new(image.mode, (width, height), (self.pad,) * channels),
            )
            image.paste(inner, ((width - scaled[0]) // 2, (height - scaled[1]) // 2))
        else:
            # The side that needs the most scaling lands exactly; the other, and the crop's offset, round down.
            target = round(width / self.crop), round(height / self.crop)
            scaled = (
                max(target[0], target[1] * image.width // image.height),
                max(target[1], target[0] * image.height // image.width),
            )
            if math.prod(scaled) > MAX_PIXELS:
                raise InputError(f"{origin} is too long and thin to scale and crop: use `resize=stretch`")
            left, top = (scaled[0] - width) // 2, (scaled[1] - height) // 2
            image = image.resize(scaled, Image.Resampling.BILINEAR).crop((left, top, left + width, top + height))
        pixels = np.asarray(image, dtype=np.float32).reshape(height, width, channels)
        pixels = pixels[..., ::-1] if self.order == "bgr" else pixels
        pixels = (pixels / np.float32(self.scale) - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        return np.ascontiguousarray(pixels.transpose(2, 0, 1) if first else pixels, dtypes.BY_NAME[spec.dtype].numpy)


def _setting(key: str, value: str) -> Any:
    if value in {"resize": ("crop", "letterbox", "stretch"), "order": ("rgb", "bgr")}.get(key, ()):
        return value
    if key == "pad" and 0 <= int(value) <= 255:
        return int(value)
    if key == "size":
        height, width = map(int, value.split("x"))
        if min(height, width) > 0 and height * width <= MAX_PIXELS:
            return height, width
    elif key in ("crop", "scale"):
        if 0 < float(value) <= (1 if key == "crop" else 2**32):
            return float(value)
    elif key in ("mean", "std"):
        numbers = tuple(map(float, value.split(":")))
        if all(map(math.isfinite, numbers)) and (key == "mean" or all(numbers)):
            return numbers
    raise ValueError


def _decode(content: bytes, origin: str) -> Any:
    from PIL import Image, ImageOps

    too_large = InputError(f"{origin} has over {MAX_PIXELS:,} pixels: shrink it first")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(io.BytesIO(content), formats=IMAGE_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        upright = ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError):
        raise InputError(f"{origin} is damaged or is not an image: save it again as JPEG or PNG") from None
    if upright.mode.startswith("I;16"):  # Pillow would clip these at 255.
        return Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    if upright.mode in ("I", "F"):
        raise InputError(f"{origin} has 32-bit pixels, whose range is unknown: save it with 8 bits, or as .npy")
    return upright
