from pathlib import Path
from typing import Annotated

import typer

from trtserve.cli import options
from trtserve.cli.options import DATA_HELP, Json, Target


def run(
    engine: Target,
    input: Annotated[Path | None, typer.Option("--input", "-i", metavar="DATA", help=DATA_HELP)] = None,
    preprocess: options.Preprocess = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.npz", help="Save the outputs, keyed by name.")
    ] = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
    allow_host_code: options.AllowHostCode = False,
    json: Json = False,
) -> None:
    """Run one inference. For a classifier, print the top five."""
    from trtserve.cli.target import open_target
    from trtserve.core.config import BuilderConfig
    from trtserve.core.errors import InputError
    from trtserve.core.text import quoted
    from trtserve.data.destination import check_destination
    from trtserve.data.samples import data_files, read_batch, save_arrays
    from trtserve.processing.preprocessors.image_files import is_image
    from trtserve.report import terminal
    from trtserve.report.classes import top_classes
    from trtserve.report.outputs import outputs_document, show_outputs

    options.check_preprocess(preprocess, input)
    if output is not None:
        if output.suffix.lower() != ".npz":
            raise InputError(f"the outputs are saved as an .npz file, so {output} needs that suffix")
        check_destination(output, engine, input, *plugins or ())
    with open_target(engine, BuilderConfig(), options.load_options(locals()), preprocess) as target:
        if input is None and target.info.inputs:
            raise InputError(f"give --input DATA for {quoted([spec.name for spec in target.info.inputs])}")
        outputs = target.run({} if input is None else read_batch(input, target.info, terminal.note))
    if output is not None:
        save_arrays(output, outputs, terminal.note)
    saved_to = None if output is None else str(output)
    files = [] if input is None else data_files(input)
    rankings = top_classes(target.info, outputs, files if all(map(is_image, files)) else [])
    if json:
        terminal.show_json(outputs_document(target.info, outputs, rankings, saved_to))
    else:
        show_outputs(target.info, outputs, rankings, saved_to)
