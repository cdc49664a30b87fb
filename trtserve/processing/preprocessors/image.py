"""JPEG and PNG files in place of an engine's image input."""

import binascii
import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from trtserve.core import dtypes
from trtserve.core.errors import InputError
from trtserve.core.info import EngineInfo
from trtserve.core.machine import usable_cores
from trtserve.core.shapes import OPEN, Shape
from trtserve.core.sizes import MAX_PIXELS
from trtserve.core.tensors import Array
from trtserve.processing.preprocessors.image_files import as_files, is_jpeg_or_png, open_image
from trtserve.processing.preprocessors.image_transform import ImageTransform

_BASE64_STARTS = (b"/9j/", b"iVBORw0KGg")  # JSON cannot hold bytes.
_large = threading.Lock()  # One at a time, so that a process holds few times the limit however many cores it has.


class ImagePreprocessor:
    """For an engine with a recipe. Any thread may use it."""

    def __init__(self, info: EngineInfo, max_pixels: int = MAX_PIXELS) -> None:
        assert info.preprocess is not None
        self._recipe, self._spec = ImageTransform.parse(info.preprocess), info.inputs[0]
        self._max_pixels, self._small_pixels = max_pixels, max_pixels // max(4, usable_cores())
        height, width, channels, first = self._recipe.geometry(self._spec)
        self._sample = (channels, height, width) if first else (height, width, channels)
        self._has_batch = len(self._spec.shape or ()) == 4
        self.name, self.dtype = self._spec.name, dtypes.BY_NAME[self._spec.dtype].numpy
        self.bytes_each = math.prod(self._sample) * self.dtype.itemsize
        limits = info.shape_ranges[self.name]
        self.least, self.most = (max(limits.min[0], 1), limits.max[0]) if self._has_batch else (1, 1)

    def count(self, shape: Sequence[int], max_batch: int = 0) -> int:
        """The files in a tensor of this shape. Triton's clients send [N, 1] to a model that batches."""
        if not shape or list(shape[1:]) not in ([], [1]):
            raise InputError(f"input {self.name!r} holds files in the shape {list(shape)}, expected [N] for N files")
        most = min((each for each in (self.most, max_batch) if each > 0), default=OPEN)
        if shape[0] < self.least or OPEN != most < shape[0]:
            upper = " or more" if most == OPEN else f" to {most}" * (most != self.least)
            raise InputError(f"input {self.name!r} holds {shape[0]} files, expected {self.least}{upper}")
        return shape[0]

    def shape(self, count: int) -> Shape:
        return (count, *self._sample) if self._has_batch else self._sample

    def check(self, files: Sequence[bytes]) -> None:
        """Quick: it looks only at how each starts."""
        for index, content in enumerate(files):
            if not (is_jpeg_or_png(content) or content.startswith(_BASE64_STARTS)):
                raise InputError(
                    f"{self._origin(index)} starts with {content[:12]!r}, expected the bytes of a JPEG or PNG file"
                )

    def decode(self, index: int, content: bytes) -> Array:
        """One sample, without a batch axis."""
        origin = self._origin(index)
        if content.startswith(_BASE64_STARTS):
            with suppress(binascii.Error):
                content = binascii.a2b_base64(content)
        image = open_image(content, origin, self._max_pixels, ("JPEG", "PNG"))
        with _large if self._recipe.peak_pixels(image.size, self._spec) > self._small_pixels else nullcontext():
            try:
                return self._recipe.apply_to(image, content, self._spec, origin, self._max_pixels)
            finally:
                image.close()

    def in_place_of_files(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(inputs, Mapping) or (files := as_files(inputs.get(self.name))) is None:
            return inputs
        count, contents = self.count(files.shape), files.ravel().tolist()
        self.check(contents)
        samples = [self.decode(*each) for each in enumerate(contents)]
        return {**inputs, self.name: np.stack(samples).reshape(self.shape(count))}

    def _origin(self, index: int) -> str:
        return f"file {index} of input {self.name!r}"
