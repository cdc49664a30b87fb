"""From an image file's bytes to upright pixels."""

import io
import re
import threading
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from trtserve.core.errors import InputError
from trtserve.core.sizes import MAX_PIXELS
from trtserve.core.tensors import Array
from trtserve.processing.preprocessors import jpeg

# Pillow only recognizes these, or hands them to another program.
_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
# Cameras and phones write these. Pillow would find no more than a preview in some.
_CAMERA_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw", ".x3f")
_OTHER_SUFFIXES = (".avif", ".dcm", ".exr", ".heic", ".heif", ".hif", ".jxl", ".jxr", ".mpo", *_CAMERA_SUFFIXES)
_HEIF_START = re.compile(rb"....ftyp(?:hei[cmsx]|hev[cx]|m[is]f1|avi[fs])", re.DOTALL)
_JPEG_START, _PNG_START = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_DEEP_LAYOUT = re.compile(r";16[BLN]")  # How Pillow names a file's layout of 16 bits for each channel.
DEEP_WHITE = 65535
_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0  # Of a TIFF file. Pillow heeds it only up to 8 bits.
_ORIENTATION = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_opening = threading.Lock()  # The filters of `warnings` belong to the whole process.


def is_jpeg_or_png(item: object) -> bool:
    return isinstance(item, bytes) and item.startswith((_JPEG_START, _PNG_START))


def as_files(value: object) -> Array | None:
    """An input's value as an array of files, if it is a JPEG or PNG file, or a list of files with one among them."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        items, shape = value.ravel().tolist(), value.shape or (1,)
    elif isinstance(value, bytes | list | tuple):
        items = [value] if isinstance(value, bytes) else list(value)
        shape = (len(items),)
    else:
        return None
    if not all(isinstance(item, bytes) for item in items) or not any(map(is_jpeg_or_png, items)):
        return None
    return np.array(items, object).reshape(shape)


def import_readers() -> None:
    """They would be imported at the first image, which takes a tenth of a second."""
    import simplejpeg  # noqa: F401
    from PIL import Image

    Image.preinit()


@cache
def _formats() -> tuple[str, ...]:
    from PIL import Image

    Image.init()
    return tuple(name for name in Image.ID if name not in _NOT_DECODED)


def is_image(path: Path) -> bool:
    """By its suffix or its content. Common kinds count even where Pillow cannot read them, so that they are named."""
    if (suffix := path.suffix.lower()) in (".npy", ".npz"):  # Arrays are spared the import of Pillow's readers.
        return False
    from PIL import Image

    if suffix in _OTHER_SUFFIXES or Image.registered_extensions().get(suffix) in _formats():
        return True
    if not path.is_file():
        return False
    # A format with no signature would claim files of other kinds.
    signed = [name for name in _formats() if Image.OPEN[name][1] is not None]
    try:
        with path.open("rb") as file, _opening, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if not (is_jpeg_or_png(head := file.read(16)) or _HEIF_START.match(head)):
                Image.open(file, formats=signed)
    except Image.DecompressionBombError:
        return True
    except Exception:  # Pillow's readers raise many kinds.
        return False
    return True


def open_image(
    content: bytes, origin: str, max_pixels: int = MAX_PIXELS, formats: tuple[str, ...] | None = None
) -> Any:
    """Only the header is read, so the size is known before any memory is spent on it."""
    from PIL import Image

    too_large = InputError(f"{origin} has over {max_pixels:,} pixels: shrink it first")
    if origin.lower().endswith(_CAMERA_SUFFIXES):
        raise _damaged(origin)
    try:
        with _opening, warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(io.BytesIO(content), formats=formats or _formats())
        scans = jpeg.scan_headers(content) if image.info.get("progressive") else []
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception:
        raise _damaged(origin) from None
    if image.width * image.height > max_pixels:
        raise too_large
    if len(scans) > jpeg.MAX_SCANS:
        raise InputError(f"{origin} is a progressive JPEG of over {jpeg.MAX_SCANS} scans: save it again")
    return image


def has_16_bits(image: Any) -> bool:
    """Of an image that was only opened. Pillow gives a color image an 8-bit mode, and drops its low bytes."""
    if image.format == "PPM":
        return image.mode == "I" or white_level(image) in _ppm_arguments(image)
    return bool(image.mode.startswith("I;16")) or any(_DEEP_LAYOUT.search(str(tile[3])) for tile in image.tile)


def white_level(image: Any) -> int:
    """The stored value that Pillow reads as 65,535. A PGM file states its own, such as 4,095."""
    return next((each for each in _ppm_arguments(image) if isinstance(each, int) and each > 255), DEEP_WHITE)


def _ppm_arguments(image: Any) -> tuple[object, ...]:
    return next((tile[3] for tile in image.tile if image.format == "PPM" and isinstance(tile[3], tuple)), ())


def decoded(image: Any, content: bytes, mode: str, background: tuple[int, ...] | None, origin: str) -> Any:
    """In "RGB" or "L", and turned as its EXIF data says. 16-bit gray is in "F", from 0 to 65,535.

    Transparent parts show `background`. With None they show whatever color is stored there.
    """
    from PIL import Image

    is_deep_gray = image.mode.startswith("I") and has_16_bits(image)
    try:
        pixels = jpeg.load(image, content) if content.startswith(_JPEG_START) else image
        pixels.load()
    except MemoryError:
        raise
    except Exception:  # Pillow's readers raise many kinds.
        raise _damaged(origin) from None
    turn = _turn(image)
    if is_deep_gray:
        values = np.asarray(pixels).astype(np.float32)
        if image.format == "TIFF" and image.tag_v2.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
            values = DEEP_WHITE - values
        if background is not None and "transparency" in pixels.info:
            values[values == pixels.info["transparency"]] = 257 * sum(background) / len(background)
        pixels = Image.fromarray(values)
    elif pixels.mode in ("I", "F"):
        raise InputError(f"{origin} has 32-bit pixels, whose range is unknown: save it with 8 bits, or as .npy")
    else:
        pixels = pixels.convert("RGB") if pixels.mode == "LAB" else _opaque(pixels, background)
        pixels = pixels if pixels.mode == mode else pixels.convert(mode)
    return pixels if turn is None else pixels.transpose(Image.Transpose[turn])


def _opaque(image: Any, background: tuple[int, ...] | None) -> Any:
    from PIL import Image

    if background is None or not image.has_transparency_data:
        image.info.pop("transparency", None)  # A conversion would drop it too, but with a warning.
        return image
    canvas, drawing = Image.new("RGB", image.size, background), image.convert("RGBA")
    canvas.paste(drawing, mask=drawing)
    return canvas


def _turn(image: Any) -> str | None:
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION))
    except Exception:  # Editors leave such blocks in sound files, which viewers show as they are stored.
        return None


def _damaged(origin: str) -> InputError:
    return InputError(f"{origin} is damaged, or is no image that can be read here: save it again as JPEG or PNG")
