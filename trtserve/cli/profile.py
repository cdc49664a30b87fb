from typing import TYPE_CHECKING, Annotated

import typer

from trtserve.cli import options
from trtserve.cli.options import Json, Target
from trtserve.core.errors import InputError, ServerError

if TYPE_CHECKING:
    from trtserve.cli.target import OpenTarget
    from trtserve.core.timing import Profile
    from trtserve.enginefile.container import EngineFile


def profile(
    engine: Target,
    shapes: options.GeneratedShapes = None,
    input: options.RealInputs = None,
    preprocess: options.Preprocess = None,
    runs: Annotated[
        int | None,
        typer.Option(metavar="N", help="Runs to average. By default, as many as fit in a second, up to 100."),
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
    """Measure the time of each layer. Without inputs, a server that samples its real traffic is read instead."""
    options.check_preprocess(preprocess, input)
    load = options.load_options(locals())

    from trtserve.cli.target import check_target, open_target
    from trtserve.core.config import BuilderConfig
    from trtserve.data.destination import check_destination
    from trtserve.data.samples import read_batch
    from trtserve.report import terminal
    from trtserve.report.profile import profile_document, show_profile

    def measure(name: str) -> "tuple[str, EngineFile | None, Profile]":
        with open_target(name, BuilderConfig(shapes=shapes), load, preprocess) as target:
            inputs = None if input is None else read_batch(input, target.info, terminal.note)
            sampled = _sampled(target, live, is_directed=(shapes, input, runs) != (None, None, None))
            return name, target.file, sampled or target.profile(inputs, shapes=shapes, runs=runs)

    if html is not None:
        check_destination(html, engine, against, input, *plugins or ())
    elif against is not None:
        raise InputError("--against would have no effect without --html: add it")
    if against is not None:
        check_target(against)
    profiles = [measure(name) for name in (engine, against) if name is not None]
    measured = profiles[0][2]
    generated_inputs = input is None and not measured.sampled
    if json:
        terminal.show_json(profile_document(measured, generated_inputs=generated_inputs))
    else:
        show_profile(measured, generated_inputs=generated_inputs)
    if html is not None:
        from trtserve.cli.pages import profiled_side
        from trtserve.report.model_page import write_model_page

        write_model_page(html, [profiled_side(*each, input) for each in profiles])


def _sampled(target: "OpenTarget", seconds: float | None, *, is_directed: bool) -> "Profile | None":
    if target.sampled_profile is None or is_directed:
        if seconds is not None:
            raise InputError("--live reads a server's own traffic: give grpc://host:port/model, and no inputs or runs")
        return None
    try:
        sampled = target.sampled_profile(seconds=seconds or 0)
    except ServerError as error:
        if seconds is not None or error.status != "UNIMPLEMENTED":  # From an older trtserve.
            raise
        return None
    if seconds is not None and not sampled.runs:
        raise InputError(f"no run was sampled in {seconds:g} s: send the model requests meanwhile, or wait for longer")
    return sampled if sampled.runs else None
