"""Add a model to a Triton repository."""

import os
from dataclasses import replace
from pathlib import Path

from trtserve.backends.cpu.library import load_onnxruntime
from trtserve.backends.tensorrt.payload import PLAN, Settings, read_settings
from trtserve.backends.tensorrt.release import RTX
from trtserve.core.config import BuilderConfig, changed_options, given_flags
from trtserve.core.errors import InputError
from trtserve.core.info import EngineInfo
from trtserve.core.progress import Progress
from trtserve.core.text import quoted
from trtserve.exporters.bare_plan import as_in_plan, plan_notes
from trtserve.exporters.folder import filling, header, one_line, write_text
from trtserve.exporters.source import described_engine
from trtserve.exporters.triton_config import LABELS, check_tensors, config_text, labeled, why_unbatched
from trtserve.graph import onnx_file
from trtserve.precision.accuracy.budget import check_stored

CONFIG = "config.pbtxt"
_LONGEST_NAME = 255


def export_triton(
    path: Path, repository: Path, name: str, config: BuilderConfig, *, progress: Progress | None
) -> EngineInfo:
    stored = described_engine(path)
    if stored is not None and (idle := given_flags(config, *changed_options(config))):
        raise InputError(
            f"{idle} would have no effect, because an engine goes to Triton as it is: "
            "give that to `trtserve build` first"
        )
    _check_place(repository, name)
    if stored is not None:
        check_stored(stored)
    if stored is not None and PLAN in stored.payload:
        model, settings = None, read_settings(stored.payload, str(path))
        info = given = as_in_plan(stored.info, settings)
        check_tensors(info, is_plan=True)
        notes, warnings = _plan_remarks(stored.info, settings)
    else:
        load_onnxruntime()
        from trtserve.exporters.runtime_onnx import make_portable, new_graph, stored_graph

        model, given = new_graph(path, config, progress) if stored is None else (stored_graph(stored), stored.info)
        check_tensors(given, is_plan=False)
        info = make_portable(model, given)
        notes, warnings = _runtime_notes(given), []
    notes = [*_interface_notes(given, info), *notes]
    info = replace(info, notes=tuple(notes), warnings=(*info.warnings, *warnings))

    with filling(repository) as partial:
        (version := partial / name / "1").mkdir(parents=True)
        if model is not None:
            onnx_file.write(model, version / "model.onnx")
        elif stored is not None:
            (version / "model.plan").write_bytes(stored.payload[PLAN].read())
        if labeled(info):
            write_text(partial / name / LABELS, "".join(f"{each}\n" for each in one_line(info.class_names)))
        write_text(partial / name / CONFIG, f"{header(info)}\n{config_text(name, info, is_plan=model is None)}")
    return info


def _check_place(repository: Path, name: str) -> None:
    is_plain = name.isprintable() and name == name.strip() and "/" not in name and not name.startswith(".")
    if not (is_plain and 0 < len(name.encode()) <= _LONGEST_NAME):
        raise InputError(
            f"{name!r} cannot be the name of a model's folder: give a --name that is printable, "
            "with no slash, no dot in front and no space at either end"
        )
    if not repository.resolve().parent.is_dir() or (os.path.lexists(repository) and not repository.is_dir()):
        raise InputError(f"cannot write {repository}: name a repository, or a new folder inside one that exists")
    if (repository / CONFIG).exists():
        raise InputError(f"{repository} is one model's folder: name the repository above it")
    if os.path.lexists(repository / name):
        raise InputError(f"{repository / name} exists, and an export replaces nothing: remove it, or give a --name")


def _interface_notes(given: EngineInfo, info: EngineInfo) -> list[str]:
    reason = why_unbatched(info)
    notes = [
        f"Triton will not merge requests: {reason}"
        if reason
        else f"Triton merges requests, up to {info.max_batch} rows"
    ]
    rank = 0 if reason else 1
    if widened := [spec.name for spec in (*given.inputs, *given.outputs) if len(spec.shape or ()) == rank]:
        notes.append(
            f"Triton's dims cannot be empty, so clients see {quoted(widened)} as {'[1]' if reason else '[N, 1]'}"
        )
    if info.preprocess:
        notes.append(f"Triton takes no image files: clients must send tensors made by the recipe {info.preprocess!r}")
    if info.class_names and not labeled(info):
        notes.append(f"the class names are left out: no output ends in an axis of {len(info.class_names)}")
    return notes


def _plan_remarks(info: EngineInfo, settings: Settings) -> tuple[list[str], list[str]]:
    notes, warnings = plan_notes(info, settings), []
    if info.backend == RTX:
        warnings.append(
            "Triton's tensorrt backend cannot load a TensorRT-RTX plan, so only trtserve can serve this model. "
            "For Triton, first run `trtserve build` on the engine with --backend tensorrt or cpu"
        )
    elif settings.version_compatible:
        notes.append("the plan holds native code: start Triton with --backend-config=tensorrt,version-compatible=true")
    else:
        notes.append("Triton never rebuilds a plan: build the engine with the TensorRT of Triton's own container")
    if settings.plugins:
        paths = ";".join(f"/path/to/{each}" for each in settings.plugins)
        notes.append(f"its plugins are not copied: start Triton with --backend-config='tensorrt,plugins={paths}'")
    return notes, warnings


def _runtime_notes(info: EngineInfo) -> list[str]:
    notes, used = ["it runs on Triton's onnxruntime backend, on the CPU"], info.precision.split("+")
    if "fp16" in used:
        notes.append("FP16 is slower than FP32 on a CPU: for speed, export an engine built with --backend tensorrt")
    if "int8" in used:
        notes.append("weights that use all 8 bits are unsigned, which is slower, so that sums saturate on no processor")
    return notes
