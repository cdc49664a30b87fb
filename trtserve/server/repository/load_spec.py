"""Decide what to load for a model. It is decided once, so that every worker loads the same."""

import os
from dataclasses import dataclass
from pathlib import Path

from trtserve.core.errors import ModelError
from trtserve.core.files import read_limited, real_path
from trtserve.core.fingerprints import model_fingerprints
from trtserve.core.text import decoded
from trtserve.protocol.messages import Message, inference
from trtserve.server.repository.config import read_config
from trtserve.server.repository.layout import CONFIG, MODEL_FILES, Source, version_folders
from trtserve.server.repository.model_kinds import find_loader
from trtserve.server.repository.siblings import check_siblings
from trtserve.server.repository.version import Version

MAX_LABEL_BYTES, MAX_WARMUP_BYTES = 16 << 20, 256 << 20


@dataclass(frozen=True)
class LoadSpec:
    name: str
    versions: tuple[Version, ...]  # From the oldest to the newest.
    warnings: tuple[str, ...] = ()

    def log_name(self, number: str) -> str:
        """How the log names one of the versions."""
        return repr(self.name) if number == "1" and len(self.versions) == 1 else f"{self.name!r} version {number}"


def make_load_spec(name: str, source: Source) -> LoadSpec:
    folder = source.path
    if source.engine is not None:
        return LoadSpec(
            name, (Version(name=name, number="1", file=source.path, fingerprints=(), engine=source.engine),)
        )
    if not source.has_versions:
        check_siblings(source.path, source.siblings, "serve one by its own path")
        return LoadSpec(
            name, (Version(name=name, number="1", file=source.path, fingerprints=model_fingerprints(source.path)),)
        )
    config = (
        read_config(folder / CONFIG, name, find_loader) if os.path.lexists(folder / CONFIG) else inference.ModelConfig()
    )
    try:
        present, others = version_folders(folder)
    except OSError as error:
        raise ModelError(f"cannot list {folder}: {error.strerror}") from None
    warnings = [f"{each} is passed over: a version's folder is named by a number, with no leading 0" for each in others]
    labels = {each.name: _labels(folder, each.label_filename) for each in config.output if each.label_filename}
    named = {tensor.input_data_file for sample in config.model_warmup for tensor in sample.inputs.values()} - {""}
    warmup_files = {
        each: read_limited(_confined(folder, f"warmup/{each}"), MAX_WARMUP_BYTES, ModelError) for each in named
    }
    files = {number: _model_file(folder / str(number), config) for number in _chosen(folder, present, config, warnings)}
    versions = tuple(
        Version(
            name=name,
            number=str(number),
            file=file,
            fingerprints=model_fingerprints(file),
            in_repository=True,
            serialized_config=config.SerializeToString(deterministic=True),
            labels=labels,
            warmup_files=warmup_files,
        )
        for number, file in files.items()
    )
    return LoadSpec(name, versions, tuple(warnings))


def _chosen(folder: Path, present: list[int], config: Message, warnings: list[str]) -> list[int]:
    policy = config.version_policy
    if policy.HasField("specific"):
        chosen = [number for number in present if number in policy.specific.versions]
        missing = sorted(set(policy.specific.versions) - set(present))
        warnings += [f"version_policy names version {number}, which {folder} lacks" for number in missing]
    elif policy.HasField("all"):
        chosen = present
    else:
        count = policy.latest.num_versions if policy.HasField("latest") else 1
        chosen = present[max(0, len(present) - count) :]
    if not present:
        raise ModelError(f"{folder} has no version: put the model in {folder / '1'}, as {' or '.join(MODEL_FILES)}")
    if not chosen:
        raise ModelError(f"the version_policy in {folder / CONFIG} picks none of the versions {present}: change it")
    return chosen


def _model_file(folder: Path, config: Message) -> Path:
    if given := config.default_model_filename:
        if Path(given).name != given or given == ".." or "\0" in given:
            raise ModelError(f"the default_model_filename {given!r} is a path, expected the name of a file in {folder}")
        names: tuple[str, ...] = (given,)
    else:
        names = MODEL_FILES
    present = [name for name in names if os.path.lexists(folder / name)]
    if not present:
        raise ModelError(f"{folder} holds no {' or '.join(names)}: put it there, or name it by default_model_filename")
    runtimes = config.backend, config.platform
    if any(each.startswith("onnxruntime") for each in runtimes):
        present = [name for name in present if name == "model.onnx"] or present
    elif any(each.startswith("tensorrt") for each in runtimes):
        present = [name for name in present if name != "model.onnx"] or present
    # Triton lets a folder of that name hold an ONNX model with its weights. Path.is_dir raises where access is denied.
    paths = [folder / name for name in present]
    file, *siblings = [path / "model.onnx" if os.path.isdir(path) else path for path in paths]  # noqa: PTH112
    check_siblings(file, siblings, f"name the one to serve as default_model_filename in {CONFIG}")
    return file


def _labels(folder: Path, name: str) -> tuple[str, ...]:
    text = decoded(read_limited(_confined(folder, name), MAX_LABEL_BYTES, ModelError))
    return tuple(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"))


def _confined(folder: Path, name: str) -> Path:
    """Clients get to see labels, so not even a link may lead elsewhere. A cache may link all files into one folder."""
    file = real_path(folder / name.replace("\0", "?"))
    is_link_beside_config = Path(name).name == name and file.parent == real_path(folder / CONFIG).parent
    if not (file.is_relative_to(real_path(folder)) or is_link_beside_config):
        raise ModelError(f"{folder / CONFIG} names {name!r}, outside the model's folder: keep the file itself there")
    return file
