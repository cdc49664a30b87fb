"""`trtserve profile`."""

from typing import Annotated

import typer

from trtserve.cli import options
from trtserve.cli.options import EngineOrModel, Json


def profile(
    engine: EngineOrModel,
    shapes: options.GeneratedShapes = None,
    input: options.RealInputs = None,
    preprocess: options.Preprocess = None,
    runs: Annotated[
        int | None,
        typer.Option(metavar="N", help="The runs to average. Default: as many as fit in a second, up to 100."),
    ] = None,
    live: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Sample a server's real traffic for this long.")
    ] = None,
    html: options.Html = None,
    against: options.Against = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
    allow_host_code: options.AllowHostCode = False,
    cuda_graphs: options.CudaGraphs = True,
    json: Json = False,
) -> None:
    """Measure the time of each layer. A server with --sample-layers reports its real traffic, unless given inputs."""
    from trtserve.commands.loading import gpu_options
    from trtserve.commands.profile import profile_engine
    from trtserve.report import terminal
    from trtserve.report.profile import profile_document, show_profile

    load = gpu_options(device, plugins, allow_host_code, cuda_graphs)
    with terminal.showing_messages() as log:
        measured = profile_engine(
            engine,
            load,
            log,
            shapes=shapes,
            input=input,
            preprocess=preprocess,
            runs=runs,
            live=live,
            html=html,
            against=against,
        )
    generated_inputs = input is None and not measured.sampled
    if json:
        terminal.show_json(profile_document(measured, generated_inputs=generated_inputs))
    else:
        show_profile(measured, generated_inputs=generated_inputs)
