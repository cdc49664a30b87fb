from pathlib import Path
from typing import Annotated

import typer

from trtserve.cli import options
from trtserve.cli.options import DATA_HELP, VERDICT_FAILED, option
from trtserve.core.errors import InputError

_FORMS = (".txt", ".csv", ".json")


def _list_targets(wanted: bool) -> None:
    if wanted:
        from trtserve.report.targets import show_targets

        show_targets()
        raise typer.Exit


def analyze(
    model: Annotated[Path, typer.Argument(help="An ONNX file, or an engine.")],
    shapes: options.Shapes = None,
    min_shapes: options.MinShapes = None,
    opt_shapes: options.OptShapes = None,
    max_shapes: options.MaxShapes = None,
    max_batch: options.MaxBatch = None,
    target: Annotated[str | None, option("NAME", "The device, such as jetson-agx-orin, t4 or stm32h743.")] = None,
    list_targets: Annotated[
        bool, typer.Option("--list-targets", callback=_list_targets, is_eager=True, help="List the devices.")
    ] = False,
    ram: Annotated[str | None, option("SIZE", "The RAM that there is, such as 6MiB.", "--ram")] = None,
    flash: Annotated[str | None, option("SIZE", "The flash that there is for the weights.")] = None,
    fp16: Annotated[bool, typer.Option("--fp16", help="Show the sizes in FP16.")] = False,
    int8: Annotated[bool, typer.Option("--int8", help="Show the sizes in INT8.")] = False,
    compression: Annotated[int | None, option("4|8", "Show dense layers' weights shrunk by this factor.")] = None,
    dla_core: Annotated[int | None, option("N", "Place the layers on this DLA core.", min=0)] = None,
    allow_gpu_fallback: options.AllowGpuFallback = None,
    source: options.Source = None,
    output: Annotated[Path | None, option("FILE", "Also write it as .txt, .csv or .json.", "--output", "-o")] = None,
    html: options.Html = None,
    against: options.Against = None,
    input: Annotated[
        Path | None, option("DATA", f"For --html of an engine, to measure each layer's error. {DATA_HELP}", "--input")
    ] = None,
    json: options.Json = False,
) -> None:
    """Tell what a model costs, whether it fits a device, and why a layer leaves the DLA. Nothing is run."""
    shape_options = {name: value for name, value in locals().items() if name.endswith(("shapes", "max_batch"))}
    if compression not in (None, 4, 8):
        raise InputError(f"--compression is {compression}, expected 4 or 8")
    if allow_gpu_fallback and dla_core is None:
        raise InputError("--allow-gpu-fallback would have no effect without --dla-core: add it")
    if html is None and (against or input):
        raise InputError(f"--{'against' if against else 'input'} would have no effect without --html: add it")
    if output is not None and output.suffix.lower() not in _FORMS:
        raise InputError(f"{output} has no known form: end its name with {', '.join(_FORMS)}")
    if output is not None and html is not None and output.resolve() == html.resolve():
        raise InputError(f"--output and --html would both write {html}: name two files")

    from trtserve.analysis.analyze import Subject
    from trtserve.analysis.analyzer import AnalysisOptions
    from trtserve.analysis.fit import MemoryBudget
    from trtserve.analysis.targets import find_target
    from trtserve.core.config import BuilderConfig
    from trtserve.core.sizes import parse_size
    from trtserve.data.destination import check_destination
    from trtserve.report import terminal
    from trtserve.report.analysis import analysis_document, analysis_text, terminal_width, write_analysis

    for written in filter(None, (output, html)):
        check_destination(written, model, against, source, input)
    room = MemoryBudget(
        None if target is None else find_target(target),
        *(None if each is None else parse_size(each) for each in (ram, flash)),
    )
    if flash is not None and (dla_core is not None or not room.is_microcontroller):
        device = "a device with a DLA" if dla_core is not None else target
        raise InputError(f"--flash is for a microcontroller, and {device} loads its weights into RAM: leave it out")
    question = AnalysisOptions(
        room=room,
        fp16=fp16,
        int8=int8,
        compression=compression,
        dla_core=dla_core,
        allow_gpu_fallback=bool(allow_gpu_fallback),
    )
    options.check_source(model, source)
    config = BuilderConfig(**shape_options)
    subject = Subject.open(model, config, source)
    other = None if against is None else Subject.open(Path(against), config)
    analysis = subject.analyze(question)
    if json:
        terminal.show_json(analysis_document(analysis))
    else:
        print(analysis_text(analysis, terminal_width(), terminal.bar_block()), end="", flush=True)
    terminal.note(*analysis.notes)
    terminal.warn(*analysis.warnings)
    if output is not None:
        write_analysis(output, analysis)
    if html is not None:
        from trtserve.cli.pages import analyzed_side
        from trtserve.report.model_page import write_model_page

        sides = [analyzed_side(subject, question, analysis, input)]
        if other is not None:
            sides.append(analyzed_side(other, question, other.analyze(question), input))
        write_model_page(html, sides)
    if analysis.verdict.obstacles:
        raise typer.Exit(VERDICT_FAILED)
