"""The image preprocessor: JPEG and PNG files in place of an engine's image input."""

import binascii
import math
import threading
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from trtserve.core import dtypes
from trtserve.core.errors import InputError
from trtserve.core.info import EngineInfo
from trtserve.core.machine import usable_cores
from trtserve.core.shapes import DYNAMIC
from trtserve.core.sizes import MAX_PIXELS
from trtserve.core.tensors import Array, Arrays
from trtserve.processing.preprocessors.base import Preprocessed
from trtserve.processing.preprocessors.image_files import is_jpeg_or_png, open_image
from trtserve.processing.preprocessors.image_transform import ImageTransform

_BASE64_STARTS = (b"/9j/", b"iVBORw0KGg")  # JSON cannot hold bytes, so HTTP clients send a JPEG or PNG as base64.
_large_image = threading.Lock()  # Large images are decoded one at a time, so that memory does not grow with the cores.


class ImagePreprocessor:
    """A `Preprocessor` that applies the engine's `ImageTransform`. Each row's context is an `ImageGeometry`."""

    def __init__(self, info: EngineInfo, max_pixels: int = MAX_PIXELS) -> None:
        assert info.preprocess is not None
        self._transform, self._spec = ImageTransform.parse(info.preprocess), info.inputs[0]
        self._max_pixels, self._small_pixels = max_pixels, max_pixels // max(4, usable_cores())
        height, width, channels, channels_first = self._transform.geometry(self._spec)
        self._sample_shape = (channels, height, width) if channels_first else (height, width, channels)
        self._has_batch = len(self._spec.shape or ()) == 4
        self._dtype = dtypes.BY_NAME[self._spec.dtype].numpy
        self.input_name, self.bytes_per_item = self._spec.name, math.prod(self._sample_shape) * self._dtype.itemsize
        limits = info.shape_ranges[self.input_name]
        self._min_batch, self._max_batch = (max(limits.min[0], 1), limits.max[0]) if self._has_batch else (1, 1)

    def load_libraries(self) -> None:
        """Import the image decoders now. Otherwise the first image takes a tenth of a second longer."""
        import simplejpeg  # noqa: F401
        from PIL import Image

        Image.preinit()

    def as_items(self, value: object) -> Array | None:
        if isinstance(value, np.ndarray) and value.dtype.kind != "O":
            return None
        given = value.ravel().tolist() if isinstance(value, np.ndarray) else value
        items: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
        if items and all(isinstance(item, bytes | bytearray) for item in items):
            return np.array([bytes(item) for item in items], object).reshape(getattr(value, "shape", ()) or -1)
        return None

    def count_items(self, shape: Sequence[int], max_batch: int = 0) -> int:
        subject = f"input {self.input_name!r} holds"
        if not shape or list(shape[1:]) not in ([], [1]):  # Triton's clients send [N, 1] to a model that batches.
            raise InputError(f"{subject} files in the shape {list(shape)}, expected [N] for N files")
        least, most = self._min_batch, min((each for each in (self._max_batch, max_batch) if each > 0), default=DYNAMIC)
        if shape[0] < least or DYNAMIC != most < shape[0]:
            upper = " or more" if most == DYNAMIC else f" to {most}" * (most != least)
            raise InputError(f"{subject} {shape[0]} files, expected {least}{upper}")
        return shape[0]

    def check_items(self, items: Sequence[bytes]) -> None:
        for index, content in enumerate(items):
            if not (is_jpeg_or_png(content) or content.startswith(_BASE64_STARTS)):
                raise InputError(
                    f"{self._describe(index)} starts with {content[:12]!r}, expected the bytes of a JPEG or PNG file"
                )

    def placeholder(self, count: int) -> Arrays:
        shape = (count, *self._sample_shape) if self._has_batch else self._sample_shape
        return {self.input_name: np.broadcast_to(np.zeros((), self._dtype), shape)}

    def preprocess(self, item: bytes, index: int) -> Preprocessed:
        if item.startswith(_BASE64_STARTS):
            with suppress(binascii.Error):
                item = binascii.a2b_base64(item)
        sample, contexts = self.preprocess_file(item, self._describe(index), ("JPEG", "PNG"))
        return Preprocessed({self.input_name: sample[np.newaxis] if self._has_batch else sample}, contexts)

    def preprocess_file(
        self, content: bytes, origin: str, formats: tuple[str, ...] | None = None
    ) -> tuple[Array, Sequence[object]]:
        """One sample without a batch axis, and its context. By default, any format that Pillow reads is accepted."""
        image = open_image(content, origin, self._max_pixels, formats)
        is_large = self._transform.peak_pixels(image.size, self._spec) > self._small_pixels
        with _large_image if is_large else nullcontext():
            try:
                sample, geometry = self._transform.apply(image, content, self._spec, origin, self._max_pixels)
            finally:
                image.close()
        return sample, (geometry,)

    def _describe(self, index: int) -> str:
        return f"file {index} of input {self.input_name!r}"
