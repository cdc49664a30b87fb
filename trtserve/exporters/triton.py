"""The `triton` format: a model's folder in a Triton repository."""

import os
from dataclasses import replace
from pathlib import Path

from trtserve.backends.cpu.library import load_onnxruntime
from trtserve.backends.tensorrt.payload import PLAN, Settings, read_settings
from trtserve.backends.tensorrt.release import RTX
from trtserve.core.config import BuilderConfig, changed_options, given_flags
from trtserve.core.errors import InputError
from trtserve.core.info import EngineInfo
from trtserve.core.option_names import option
from trtserve.core.progress import Progress
from trtserve.core.text import quoted
from trtserve.exporters.bare_plan import plan_notes, plan_signature
from trtserve.exporters.exportable import Exportable, engine_with_signature, label_of, network_of
from trtserve.exporters.folder import comment_header, filling, single_line_labels, write_text
from trtserve.exporters.triton_config import LABELS, check_tensors, config_text, labeled_outputs, unbatched_reason
from trtserve.graph import onnx_file
from trtserve.precision.accuracy.budget import check_stored

CONFIG = "config.pbtxt"
_LONGEST_NAME = 255


def model_folder(repository: Path, name: str) -> Path:
    """Return the folder of the model `name`. Refuse a name that is not a plain folder name."""
    is_plain = name.isprintable() and name == name.strip() and "/" not in name and not name.startswith(".")
    if not (is_plain and 0 < len(name.encode()) <= _LONGEST_NAME):
        raise InputError(
            f"{name!r} cannot be the name of a model's folder: give a {option('name')} that is printable, "
            "with no slash, no leading dot and no space at either end"
        )
    return repository / name


def export_triton(
    model: Exportable, folder: Path, config: BuilderConfig, *, source: Path | None, progress: Progress | None
) -> EngineInfo:
    stored, repository, name = engine_with_signature(model), folder.parent, folder.name
    if stored is not None and (unused := given_flags(config, *changed_options(config))):
        raise InputError(
            f"{unused} would have no effect, because an engine is exported to Triton unchanged: "
            "give that when you build the engine"
        )
    _check_repository(repository, name)
    if stored is not None:
        check_stored(stored)
    if stored is not None and PLAN in stored.payload:
        graph, settings = None, read_settings(stored.payload, label_of(model))
        info = original = plan_signature(stored.info, settings)
        check_tensors(info, is_plan=True)
        notes, warnings = _plan_notes_and_warnings(stored.info, settings)
    else:
        load_onnxruntime()
        from trtserve.exporters.triton_onnx import make_portable, new_graph, stored_graph

        if stored is None:
            graph, original = new_graph(network_of(model), config, progress)
        else:
            graph, original = stored_graph(stored), stored.info
        check_tensors(original, is_plan=False)
        info = make_portable(graph, original)
        notes, warnings = _onnxruntime_notes(original), []
    info = replace(info, notes=(*_interface_notes(original, info), *notes), warnings=(*info.warnings, *warnings))

    with filling(repository) as partial:
        (version := partial / name / "1").mkdir(parents=True)
        if graph is not None:
            onnx_file.write(graph, version / "model.onnx")
        elif stored is not None:
            (version / "model.plan").write_bytes(stored.payload[PLAN].read())
        if labeled_outputs(info):
            write_text(partial / name / LABELS, "".join(f"{each}\n" for each in single_line_labels(info.class_names)))
        write_text(partial / name / CONFIG, f"{comment_header(info)}\n{config_text(name, info, is_plan=graph is None)}")
    return info


def _check_repository(repository: Path, name: str) -> None:
    if not repository.resolve().parent.is_dir() or (os.path.lexists(repository) and not repository.is_dir()):
        raise InputError(f"cannot write {repository}: name a repository, or a new folder inside one that exists")
    if (repository / CONFIG).exists():
        raise InputError(f"{repository} is one model's folder: name the repository above it")
    if os.path.lexists(folder := repository / name):
        raise InputError(
            f"{folder} exists, and an export replaces nothing: remove it, or give another {option('name')}"
        )


def _interface_notes(original: EngineInfo, info: EngineInfo) -> list[str]:
    reason = unbatched_reason(info)
    batching = f"is off: {reason}" if reason else f"is on, up to a batch size of {info.max_batch}"
    notes = [f"Triton's dynamic batching {batching}"]
    rank = 0 if reason else 1
    if widened := [spec.name for spec in (*original.inputs, *original.outputs) if len(spec.shape or ()) == rank]:
        notes.append(
            f"Triton's dims cannot be empty, so clients see {quoted(widened)} as {'[1]' if reason else '[N, 1]'}"
        )
    if info.preprocess:
        notes.append(f"Triton does not decode images: clients must apply the preprocessing {info.preprocess!r}")
    if info.class_names and not labeled_outputs(info):
        notes.append(f"the class names are left out: no output has a last dimension of {len(info.class_names)}")
    return notes


def _plan_notes_and_warnings(info: EngineInfo, settings: Settings) -> tuple[list[str], list[str]]:
    notes, warnings = plan_notes(info, settings), []
    if info.backend == RTX:
        warnings.append(
            "Triton's tensorrt backend cannot load a TensorRT-RTX plan, so only trtserve can serve this model. "
            f"For Triton, first rebuild the engine with {option('backend', 'tensorrt')} or {option('backend', 'cpu')}"
        )
    elif settings.version_compatible:
        notes.append("the plan holds native code: start Triton with --backend-config=tensorrt,version-compatible=true")
    else:
        notes.append("Triton never rebuilds a plan: build the engine with the TensorRT of Triton's own container")
    if settings.plugins:
        paths = ";".join(f"/path/to/{each}" for each in settings.plugins)
        notes.append(f"its plugins are not copied: start Triton with --backend-config='tensorrt,plugins={paths}'")
    return notes, warnings


def _onnxruntime_notes(info: EngineInfo) -> list[str]:
    notes, used = ["it runs on Triton's onnxruntime backend, on the CPU"], info.precision.split("+")
    if "fp16" in used:
        notes.append(f"FP16 is slower than FP32 on a CPU: for speed, build with {option('backend', 'tensorrt')}")
    if "int8" in used:
        notes.append("full-range INT8 weights are stored as unsigned, which is slower but cannot saturate on any CPU")
    return notes
