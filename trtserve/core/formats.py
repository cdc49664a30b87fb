"""Recognize file formats by content or suffix, and explain what to do with those that no importer reads."""

import json
import re
import struct
import zipfile
from mmap import mmap
from pathlib import Path

HEAD_BYTES = 1 << 16
MANIFEST = "manifest.json"
_PLAN_MAGICS = (b"ftrt", b"vtrt", b"ptrt")
PLAN_HEADER_BYTES = 28
_ONLY_RUNS = "which holds no model and can only be run, profiled and served"
_FROM_ONNX = "build an engine from the ONNX model that it was made from: `trtserve build model.onnx -o model.engine`"

_CAFFE = "a Caffe model. Convert it to ONNX, for example with caffe2onnx, and build that"
_UFF = (
    "a UFF model, which TensorRT 10 no longer reads. "
    "Convert the TensorFlow model that it came from with `python -m tf2onnx.convert`, and build that"
)
_TFLITE = "a TFLite model. Convert it with `python -m tf2onnx.convert --tflite FILE --output model.onnx`"
_GRAPHDEF = (
    "a TensorFlow graph. Convert it with "
    "`python -m tf2onnx.convert --graphdef FILE --inputs NAME:0 --outputs NAME:0 --output model.onnx`"
)
_SAVED_MODEL = (
    "a TensorFlow SavedModel. Convert it with `python -m tf2onnx.convert --saved-model FOLDER --output model.onnx`"
)
_KERAS = 'a TensorFlow Keras model. Load it in Keras and call `model.export("model.onnx", format="onnx")`'
_PYTORCH = 'a PyTorch file. Load the model in PyTorch and call `torch.onnx.export(model, example, "model.onnx")`'
_CORE_ML = (
    "a Core ML model. Export ONNX from the framework that trained it, or convert it with `onnxmltools.convert_coreml`"
)
_BY_SUFFIX = {
    **dict.fromkeys((".caffemodel", ".prototxt"), _CAFFE),
    **dict.fromkeys((".pt", ".pth", ".pt2", ".ckpt", ".safetensors"), _PYTORCH),
    **dict.fromkeys((".mlmodel", ".mlpackage", ".mlmodelc"), _CORE_ML),
    **dict.fromkeys((".pb", ".pbtxt"), _GRAPHDEF),
    **dict.fromkeys((".h5", ".keras"), _KERAS),
    ".uff": _UFF,
    ".tflite": _TFLITE,
}


def is_engine(head: bytes) -> bool:
    """Whether these first bytes are an engine file's: a ZIP whose first member is the manifest."""
    return head.startswith(b"PK\x03\x04") and head[30:].startswith(MANIFEST.encode())


def is_onnx(head: bytes) -> bool:
    """Whether these first bytes look like ONNX: an IR version, then a ModelProto field, and not a similar protobuf."""
    return bool(re.match(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", head)) and not _by_protobuf_layout(head)


def identify_folder(path: Path) -> str | None:
    if (path / "saved_model.pb").exists():
        return _SAVED_MODEL
    return _BY_SUFFIX.get(path.suffix.lower())


def identify_non_model(head: bytes) -> str | None:
    """Finish the sentence "FILE is ..." for a failed download, a gzip file or a plan, whatever its suffix says."""
    if not head:
        return "empty (0 bytes). Export or download it again"
    if head.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository"
    if head.lstrip()[:14].lower().startswith((b"<!doctype html", b"<html")):
        return "a web page, probably saved by a failed download. Download the raw file"
    if head.startswith(b"\x1f\x8b"):
        return "compressed with gzip. Unpack it first"
    if head[:4] in _PLAN_MAGICS:
        return f"a bare {_describe_plan(head)}, {_ONLY_RUNS}; {_FROM_ONNX}"
    if (plan := _behind_ultralytics_header(head)) is not None:
        return (
            f"an Ultralytics export: JSON metadata, then a {_describe_plan(plan)}, {_ONLY_RUNS}. "
            f"Run `yolo export format=onnx`, then {_FROM_ONNX}"
        )
    return None


def identify(path: Path, head: bytes) -> str | None:
    """Finish the sentence "FILE is ..." for a file that could not be read. Content takes priority over the suffix."""
    if kind := identify_non_model(head):
        return kind
    if head[4:8] == b"TFL3":
        return _TFLITE
    if head[4:8] == b"ORTM":
        return "in ONNX Runtime's own .ort format. Use the .onnx file that it was made from"
    if head.startswith(b"\x89HDF"):
        return _KERAS
    if re.match(rb"\x80[\x02-\x05]", head):
        return _PYTORCH
    if head.startswith(b"PK\x03\x04"):
        return _by_zip_members(path)
    if re.search(rb"^\s*layers?\s*\{", head, re.MULTILINE):
        return _CAFFE
    if path.name == "saved_model.pb":
        return _SAVED_MODEL
    return _by_protobuf_layout(head) or _BY_SUFFIX.get(path.suffix.lower())


def _by_protobuf_layout(head: bytes) -> str | None:
    if re.match(rb"\x08\x01\x10\x01", head):  # Format version, then the core descriptor's.
        return _UFF
    if re.match(rb"\x08\x01\x12[\x80-\xff]*[\x00-\x7f]\x0a", head) and b"serve" in head:
        return _SAVED_MODEL
    if re.match(rb"\x08[\x01-\x09]\x12[\x80-\xff]*[\x00-\x7f]\x0a", head):  # A description, not a producer's name.
        return _CORE_ML
    if head.startswith(b"\x0a") and re.search(rb"\x12\x0bPlaceholder|\x12\x05Const", head):
        return _GRAPHDEF
    if head[:1] in b"\x0a\xa2" and re.search(rb"\x12\x0bConvolution|\x12\x0cInnerProduct", head):
        return _CAFFE
    return None


def _by_zip_members(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, OSError, NotImplementedError, UnicodeError):
        names = set()
    if names & {"data.pkl", "constants.pkl", "archive_format", "serialized_exported_program.json"}:
        return _PYTORCH
    if "model.weights.h5" in names:
        return _KERAS
    return _BY_SUFFIX.get(path.suffix.lower(), "a ZIP archive. Unpack it first")


def _behind_ultralytics_header(head: bytes) -> bytes | None:
    end = 4 + int.from_bytes(head[:4], "little")
    if head[4:5] != b"{":
        return None
    if end > len(head):  # A long list of class names can extend past `head`.
        return b"" if b"ltralytics" in head else None
    try:
        json.loads(head[4:end])
    except (ValueError, RecursionError):
        return None
    return head[end:]


def plan_start(content: bytes | mmap) -> int | None:
    """Return the plan's offset in a bare plan or in an Ultralytics export, or None for any other file."""
    start = 0 if content[:4] in _PLAN_MAGICS else 4 + int.from_bytes(content[:4], "little")
    is_wrapped = content[4:5] == b"{" and content[start - 1 : start] == b"}"
    return start if (not start or is_wrapped) and content[start : start + 4] in _PLAN_MAGICS else None


def plan_release(plan: bytes) -> tuple[str, str]:
    """Return the backend and the version from a plan's header. The version is empty before TensorRT 8.6."""
    backend = "tensorrt-rtx" if plan[:4] == b"vtrt" else "tensorrt"
    if plan[:4] in (b"ftrt", b"vtrt") and len(plan) >= PLAN_HEADER_BYTES:
        return backend, "{}.{}.{}".format(*struct.unpack_from("3B", plan, 24))
    return backend, ""


def _describe_plan(plan: bytes) -> str:
    backend, version = plan_release(plan)
    return " ".join(filter(None, ("TensorRT-RTX" if backend == "tensorrt-rtx" else "TensorRT", version, "plan")))
