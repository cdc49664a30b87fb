"""The image preprocessor: JPEG files, PNG files and frames in place of an engine's image input."""

import binascii
import math
import string
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from trtserve.core.errors import InputError
from trtserve.core.info import EngineInfo
from trtserve.core.machine import usable_cores
from trtserve.core.shapes import DYNAMIC
from trtserve.core.sizes import MAX_PIXELS
from trtserve.core.tensors import Array, Arrays
from trtserve.core.timing import DECODE, NORMALIZE, RESIZE, Lap
from trtserve.processing.preprocessors import jpeg
from trtserve.processing.preprocessors.base import Admit, Cost, Item, Preprocessed
from trtserve.processing.preprocessors.image_files import (
    check_size,
    decoding_cost,
    is_jpeg,
    is_jpeg_or_png,
    open_image,
    opening_cost,
    rotation_of,
)
from trtserve.processing.preprocessors.image_input import ImageInput
from trtserve.processing.preprocessors.image_transform import ImageGeometry, ImageTransform
from trtserve.processing.preprocessors.resizing import Size, fastest_resize, resizing_cost

_BASE64_STARTS = (b"/9j/", b"iVBORw0KGg")  # JSON cannot hold bytes, so HTTP clients send a JPEG or PNG as base64.
_BASE64_PIECE = 1 << 20  # Decoding holds the GIL, so it takes no more than this at once.
_NOT_BASE64 = bytes(set(range(256)) - set(f"{string.ascii_letters}{string.digits}+/=".encode()))
_PIXELS_PER_FILE_BYTE = 3  # The time that a file's length adds.
# Outside a server, large images are decoded one at a time, so that memory does not grow with the cores.
_large_image = threading.Lock()
_Resized = tuple[Array, ImageGeometry]


class _Scaling(NamedTuple):
    """What follows from an upright image's size."""

    scaled: Size
    geometry: ImageGeometry
    is_large: bool


@lru_cache(512)
def _scaling_for(target: ImageInput, size: Size, small_pixels: int) -> _Scaling:
    scaled, is_large = target.scaled_size(size), target.peak_pixels(size) > small_pixels
    return _Scaling(scaled, target.geometry(size, scaled), is_large)


def _admitted(scaling: _Scaling, cost: Cost, admit: Admit | None) -> AbstractContextManager[Any]:
    """What to hold while the image is decoded and resized."""
    if admit is not None:
        admit(cost)
    return _large_image if admit is None and scaling.is_large else nullcontext()


class ImagePreprocessor:
    """A `Preprocessor` that applies the engine's `ImageTransform`. Each row's context is an `ImageGeometry`.

    With `pixels`, a row is the resized and padded image, as RGB uint8 [H, W, C], for an engine that normalizes it
    itself. An image of more than 8 bits still gives the model's own tensor.
    """

    def __init__(self, info: EngineInfo, max_pixels: int = MAX_PIXELS, pixels: bool = False) -> None:
        assert info.preprocess is not None
        spec = info.inputs[0]
        self._input, self._gives_pixels = ImageInput(ImageTransform.parse(info.preprocess), spec), pixels
        self._max_pixels, self._small_pixels = max_pixels, max_pixels // max(4, usable_cores())
        self._max_scaled_pixels = max(max_pixels, 16 * self._input.width * self._input.height)
        self._has_batch = len(spec.shape or ()) == 4
        self._row_shape = self._input.pixels_shape if pixels else self._input.shape
        self._dtype = np.dtype(np.uint8) if pixels else self._input.dtype
        self.input_name, self.bytes_per_item = spec.name, math.prod(self._row_shape) * self._dtype.itemsize
        self._subject = f"input {spec.name!r}"
        self._range = limits = info.shape_ranges[spec.name]
        self._min_batch, self._max_batch = (max(limits.min[0], 1), limits.max[0]) if self._has_batch else (1, 1)
        # Pixels of four bytes are faster to resize and to split into planes, but slower to pack into three.
        self._color_space = "RGB" if pixels or self._input.channels == 1 else "RGBX"

    def load_libraries(self) -> None:
        """Import the image libraries now. Otherwise the first image takes a tenth of a second longer."""
        import simplejpeg  # noqa: F401
        from PIL import Image

        Image.preinit()
        fastest_resize(self._input.transform.antialias)

    def as_items(self, value: object) -> Array | None:
        if isinstance(value, np.ndarray) and value.dtype.kind != "O":
            if value.dtype != np.uint8 or not self.takes_frames("uint8", value.shape):
                return None
            return _object_array([value] if value.ndim == 3 else list(value))
        given = value.ravel().tolist() if isinstance(value, np.ndarray) else value
        items: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
        if not any(isinstance(item, bytes | bytearray) or self._is_meant_as_frame(item, len(items)) for item in items):
            return None
        if not all(isinstance(item, bytes | bytearray | np.ndarray) for item in items):
            return None
        items = [item if isinstance(item, np.ndarray) else bytes(item) for item in items]
        return _object_array(items).reshape(getattr(value, "shape", ()) or -1)

    def _is_meant_as_frame(self, item: object, count: int) -> bool:
        """Whether an element of a list is a frame, even a faulty one, and not a row of a uint8 tensor."""
        if not isinstance(item, np.ndarray) or item.dtype != np.uint8:
            return False
        return self._is_frame(item.shape) or not self._is_tensor((count, *item.shape))

    def _is_frame(self, shape: Sequence[int]) -> bool:
        return len(shape) == 3 and shape[2] in (3, self._input.channels)

    def _is_tensor(self, shape: Sequence[int]) -> bool:
        return self._input.dtype == np.uint8 and self._range.admits(shape)

    def takes_frames(self, dtype: str, shape: Sequence[int]) -> bool:
        if dtype != "uint8" or self._is_tensor(shape):
            return False
        is_stack = len(shape) == 4
        if not self._is_frame(frame := shape[1:] if is_stack else shape):
            raise self._not_a_frame(self._subject, dtype, shape)
        self._check_count(shape[0] if is_stack else 1, 0, "frames")
        self._check_frame_size(frame, f"a frame of {self._subject}")
        return True

    def count_items(self, shape: Sequence[int], max_batch: int = 0) -> int:
        if not shape or list(shape[1:]) not in ([], [1]):  # Triton's clients send [N, 1] to a model that batches.
            raise InputError(f"{self._subject} holds files in the shape {list(shape)}, expected [N] for N files")
        self._check_count(shape[0], max_batch, "files")
        return shape[0]

    def _check_count(self, count: int, max_batch: int, noun: str) -> None:
        least, most = self._min_batch, min((each for each in (self._max_batch, max_batch) if each > 0), default=DYNAMIC)
        if count < least or DYNAMIC != most < count:
            upper = " or more" if most == DYNAMIC else f" to {most}" * (most != least)
            raise InputError(f"{self._subject} holds {count} {noun}, expected {least}{upper}")

    def check_items(self, items: Sequence[Item]) -> None:
        for index, item in enumerate(items):
            if isinstance(item, np.ndarray):
                if item.dtype != np.uint8 or not self._is_frame(item.shape):
                    raise self._not_a_frame(self._describe(item, index), item.dtype.name, item.shape)
                self._check_frame_size(item.shape, self._describe(item, index))
            elif not (is_jpeg_or_png(item) or item.startswith(_BASE64_STARTS)):
                raise InputError(
                    f"{self._describe(item, index)} starts with {item[:12]!r}, expected the bytes of a JPEG or PNG file"
                )

    def _check_frame_size(self, shape: Sequence[int], origin: str) -> None:
        if min(shape) < 1:
            raise InputError(f"{origin} has the shape {list(shape)}, so it has no pixels")
        check_size(shape[:2], self._max_pixels, origin)

    def _not_a_frame(self, origin: str, dtype: str, shape: Sequence[int]) -> InputError:
        gray = ", or [height, width, 1] in gray" * (self._input.channels == 1)
        return InputError(
            f"{origin} is {dtype} {list(shape)}, which is no frame: give uint8 [height, width, 3] in RGB order{gray}, "
            f"a stack of such frames, or the model's own {self._input.dtype.name} tensor {self._range}"
        )

    def placeholder(self, count: int) -> Arrays:
        shape = (count, *self._row_shape) if self._has_batch else self._row_shape
        return {self.input_name: np.broadcast_to(np.zeros((), self._dtype), shape)}

    def preprocess(self, item: Item, index: int, admit: Admit | None = None, lap: Lap | None = None) -> Preprocessed:
        origin = self._describe(item, index)
        if isinstance(item, np.ndarray):
            scaling = self._checked_scaling(size := (item.shape[1], item.shape[0]), origin)
            with _admitted(scaling, resizing_cost(size, scaling.scaled), admit):
                pixels, geometry = self._resize(item, origin)
        else:
            is_base64 = item.startswith(_BASE64_STARTS)
            if admit is not None:
                file = Cost(_PIXELS_PER_FILE_BYTE * len(item), 2 * len(item) * is_base64)
                admit(file)
                admit = _with_cost(admit, file)
            if is_base64:
                with suppress(binascii.Error):
                    item = _from_base64(item)
            pixels, geometry = self._read(item, origin, ("JPEG", "PNG"), admit, lap)
        if lap is not None:
            lap(RESIZE)
        as_pixels = self._gives_pixels and pixels.dtype == np.uint8
        row = (self._input.as_pixels if as_pixels else self._input.as_tensor)(pixels, geometry.offset)
        if lap is not None:
            lap(RESIZE if as_pixels else NORMALIZE)
        batch = {self.input_name: row[np.newaxis] if self._has_batch else row}
        return Preprocessed(batch, (geometry,), self.normalized if as_pixels else None)

    def preprocess_file(self, content: bytes, origin: str) -> tuple[Array, Sequence[object]]:
        """The model's own tensor without a batch axis, and its context. Any format of Pillow's is read."""
        pixels, geometry = self._read(content, origin, formats=None)
        return self._input.as_tensor(pixels, geometry.offset), (geometry,)

    def normalized(self, pixels: Array) -> Array:
        """The model's own tensor, for a batch of the rows that `pixels=True` gives."""
        if not self._has_batch:
            return self._input.as_tensor(pixels)
        return np.stack([self._input.as_tensor(row) for row in pixels])

    def _read(
        self,
        content: bytes,
        origin: str,
        formats: tuple[str, ...] | None,
        admit: Admit | None = None,
        lap: Lap | None = None,
    ) -> _Resized:
        if is_jpeg(content, origin) and (result := self._read_ordinary_jpeg(content, origin, admit, lap)):
            return result
        if admit is not None and is_jpeg_or_png(content):
            admit(opening := opening_cost(content, origin))
            admit = _with_cost(admit, opening)
        with closing(open_image(content, origin, self._max_pixels, formats)) as image:
            # The rotation is not known yet. Resizing starts when most of the decoder's memory is free again.
            resizing = max(resizing_cost(size, self._allowed_size(size)) for size in (image.size, image.size[::-1]))
            work, memory = decoding_cost(image, content)
            cost = Cost(work + resizing.work, max(memory, 8 * math.prod(image.size) + resizing.memory))
            with _admitted(self._scaling(image.size), cost, admit):
                pixels = self._input.decode(image, content, origin)
                if lap is not None:
                    lap(DECODE)
                return self._resize(pixels, origin)

    def _read_ordinary_jpeg(self, content: bytes, origin: str, admit: Admit | None, lap: Lap | None) -> _Resized | None:
        """The fast way, which leaves every file with a quirk or a fault to Pillow by returning None."""
        if (header := jpeg.ordinary_header(content)) is None or math.prod(header.size) > self._max_pixels:
            return None
        rotation = None
        if header.may_be_rotated:
            with closing(open_image(content, origin, self._max_pixels, ("JPEG",))) as image:
                rotation = rotation_of(image)
        swaps_sides = rotation is not None and rotation.swaps_sides
        scaling = self._checked_scaling(header.size[::-1] if swaps_sides else header.size, origin)
        stored = scaling.scaled[::-1] if swaps_sides else scaling.scaled  # The image is rotated last, when it is small.
        shrink = jpeg.shrink_factor(header.size, stored)
        cost = jpeg.decoding_cost(header, shrink).plus(
            resizing_cost((header.size[0] // shrink, header.size[1] // shrink), stored)
        )
        with _admitted(scaling, cost, admit):
            if (pixels := jpeg.decode(content, header, self._color_space, shrink)) is None:
                return None
            if lap is not None:
                lap(DECODE)
            pixels = self._input.resize(pixels, stored)
        return pixels if rotation is None else rotation.upright(pixels), scaling.geometry

    def _resize(self, pixels: Array, origin: str) -> _Resized:
        scaled, geometry, _ = self._checked_scaling((pixels.shape[1], pixels.shape[0]), origin)
        return self._input.resize(pixels, scaled), geometry

    def _scaling(self, size: Size) -> _Scaling:
        return _scaling_for(self._input, size, self._small_pixels)

    def _allowed_size(self, size: Size) -> Size:
        """The scaled size. An image that is too thin for it is refused before it is resized."""
        scaled = self._scaling(size).scaled
        return scaled if math.prod(scaled) <= self._max_scaled_pixels else (1, 1)

    def _checked_scaling(self, size: Size, origin: str) -> _Scaling:
        scaling = self._scaling(size)
        if math.prod(scaling.scaled) > self._max_scaled_pixels:
            raise InputError(f"{origin} is too long and thin to scale and crop: cut it, or use `resize=stretch`")
        return scaling

    def _describe(self, item: Item, index: int) -> str:
        return f"{'frame' if isinstance(item, np.ndarray) else 'file'} {index} of {self._subject}"


def _with_cost(admit: Admit, lasting: Cost) -> Admit:
    return lambda cost: admit(cost.plus(lasting))


def _from_base64(text: bytes) -> bytes:
    pieces, rest = [], b""
    for start in range(0, len(text) - _BASE64_PIECE, _BASE64_PIECE):
        digits = rest + text[start : start + _BASE64_PIECE].translate(None, _NOT_BASE64)
        whole = len(digits) // 4 * 4
        pieces.append(binascii.a2b_base64(digits[:whole]))
        rest = digits[whole:]
    return b"".join([*pieces, binascii.a2b_base64(rest + text[len(pieces) * _BASE64_PIECE :])])


def _object_array(items: Sequence[Item]) -> Array:
    """One element for each item. `np.array` would merge frames of one size."""
    return np.fromiter(items, object, len(items))
