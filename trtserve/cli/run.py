"""`trtserve run`."""

from pathlib import Path
from typing import Annotated, Any

from trtserve.cli import options
from trtserve.cli.options import DATA_HELP, EngineOrModel, Json, option


@options.with_options(options.gpu_options)
def run(
    engine: EngineOrModel,
    input: Annotated[Path | None, option("DATA", DATA_HELP, "--input", "-i")] = None,
    preprocess: options.Preprocess = None,
    output: Annotated[Path | None, option("FILE.npz", "Save the outputs, keyed by name.", "--output", "-o")] = None,
    *,
    json: Json = False,
    **shared: Any,
) -> None:
    """Run one inference. For a classifier, print the top five classes."""
    from trtserve.commands.run import run_once
    from trtserve.report import terminal
    from trtserve.report.outputs import outputs_document, show_outputs, top_classes

    with terminal.showing_messages() as log:
        info, outputs, images = run_once(engine, log, input=input, preprocess=preprocess, output=output, **shared)
    rankings, saved_to = top_classes(info, outputs, images), None if output is None else str(output)
    if json:
        terminal.show_json(outputs_document(info, outputs, rankings, saved_to))
    else:
        show_outputs(info, outputs, rankings, saved_to)
