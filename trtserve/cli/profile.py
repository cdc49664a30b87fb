"""`trtserve profile`."""

from typing import Annotated, Any

from trtserve.cli import options
from trtserve.cli.options import EngineOrModel, Json, option


@options.with_options(options.import_options, options.gpu_options)
def profile(
    engine: EngineOrModel,
    shapes: options.GeneratedShapes = None,
    input: options.RealInputs = None,
    preprocess: options.Preprocess = None,
    tokenizer: options.Tokenizer = None,
    max_tokens: options.MaxTokens = None,
    runs: Annotated[
        int | None, option("N", "The runs to average. Default: as many as fit in a second, up to 100.")
    ] = None,
    live: Annotated[float | None, option("SECONDS", "Sample a server's real traffic for this long.")] = None,
    html: options.Html = None,
    against: options.Against = None,
    *,
    cuda_graphs: options.CudaGraphs = True,
    json: Json = False,
    **shared: Any,
) -> None:
    """Measure the time of each layer. A server with --sample-layers reports its real traffic, unless given inputs."""
    keywords = options.keywords(locals())

    import trtserve
    from trtserve.report import terminal
    from trtserve.report.profile import show_profile
    from trtserve.report.progress import showing_progress

    with terminal.showing_messages() as log, showing_progress() as progress:  # The log also has TensorRT's warnings.
        result = trtserve.profile(progress=progress, **keywords)
        if (other := result.against) is not None:
            log.warnings[:] = [each for each in log.warnings if each not in other.warnings]
        for each in filter(None, (result, other)):
            prefix = f"{each.name}: " if each is other else ""
            log.notes += [prefix + note for note in each.notes]
            for warning in each.warnings:
                log.warn(prefix + warning)
    terminal.show_json(result.to_dict()) if json else show_profile(result)
