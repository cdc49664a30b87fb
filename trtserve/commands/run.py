"""`trtserve run`: one inference, from input files to an .npz file."""

from pathlib import Path
from typing import Any

from trtserve.commands.keywords import require
from trtserve.commands.loading import load_options_for, open_model
from trtserve.core.config import BuilderConfig
from trtserve.core.errors import InputError
from trtserve.core.info import EngineInfo
from trtserve.core.option_names import option
from trtserve.core.progress import BuildLog
from trtserve.core.tensors import Arrays
from trtserve.core.text import quoted
from trtserve.data.destination import check_destination
from trtserve.data.samples import data_files, read_batch, save_arrays
from trtserve.processing.preprocessors.image_files import is_image


def run_once(
    engine: str, log: BuildLog, *, input: Path | None, preprocess: str | None, output: Path | None, **gpu_options: Any
) -> tuple[EngineInfo, Arrays, list[Path]]:
    """Return the engine's description, its outputs, and the input files if all of them are images."""
    options = load_options_for([engine], **gpu_options)
    require("preprocess", preprocess, "input", input)
    if output is not None:
        if output.suffix.lower() != ".npz":
            raise InputError(f"the outputs are saved as an .npz file, so {output} needs that suffix")
        check_destination(output, engine, input, *options.plugins)
    with open_model(engine, BuilderConfig(), options, preprocess, log) as model:
        if input is None and model.info.inputs:
            raise InputError(f"give {option('input', 'DATA')} for {quoted([spec.name for spec in model.info.inputs])}")
        outputs = model.run({} if input is None else read_batch(input, model.info, log.note))
    if output is not None:
        save_arrays(output, outputs, log.note)
    files = [] if input is None else data_files(input)
    return model.info, outputs, files if all(map(is_image, files)) else []
