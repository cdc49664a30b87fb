"""The HTML report of `analyze` and `profile`. Its facts, rows and messages come from the code behind the terminal's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trtserve.analysis.results import Analysis, LayerCost
from trtserve.core.timing import ProfileResult
from trtserve.report.analysis import summary_rows
from trtserve.report.layer_rows import Row, analyzed_rows, measured_rows
from trtserve.report.layer_table import SIDES, table_data
from trtserve.report.page import write_page
from trtserve.report.profile_text import fact_rows
from trtserve.report.verdict import verdict_rows

Facts = Sequence[tuple[str, str]]


@dataclass(frozen=True, kw_only=True)
class View:
    """One result for one model: a profile, or an analysis on one compute unit."""

    name: str
    label: str
    headline: str
    fits: bool | None = None
    obstacles: Sequence[str] = ()
    facts: Facts
    notes: Sequence[str]
    warnings: Sequence[str]
    rows: Sequence[Row]
    is_measured: bool = False


def analysis_view(analysis: Analysis, errors: Mapping[str, float], more: Facts) -> View:
    is_on_gpu = analysis.target is not None and not analysis.target.is_microcontroller
    unit = "DLA and GPU" if analysis.dla_core is not None else "GPU" if is_on_gpu else "CPU"
    verdict = list(verdict_rows(analysis))
    return View(
        name=analysis.name,
        label="Analysis" if analysis.target is None else f"{analysis.target.title}: {unit}",
        headline=dict(verdict).get("Verdict", ""),
        fits=analysis.verdict.fits,
        obstacles=[text for label, text in verdict if not label],
        facts=[*(row for row in verdict if row[0] not in ("", "Verdict")), *summary_rows(analysis), *more],
        notes=analysis.notes,
        warnings=analysis.warnings,
        rows=analyzed_rows(analysis.layers, errors),
    )


def profile_view(result: ProfileResult, layers: Sequence[LayerCost], errors: Mapping[str, float], more: Facts) -> View:
    return View(
        name=result.name,
        label="Measured",
        headline=f"{result.mean_ms:.3f} ms per run",
        facts=[*fact_rows(result), *more],
        notes=result.notes,
        warnings=result.warnings,
        rows=measured_rows(result.layers, layers, errors),
        is_measured=True,
    )


def write_model_page(path: Path, models: Sequence[Sequence[View]]) -> None:
    """Write the views of one model, each with the matching view of a second model if there is one."""
    first, *others = models
    tabs = [[view, *(each for other in others for each in _match(view, first, other))] for view in first]
    tables = [table_data([view.rows for view in tab], is_measured=tab[0].is_measured) for tab in tabs]
    names = [views[0].name for views in models]
    files = [Path(name).name for name in names]
    title = " and ".join(files if len(set(files)) == len(set(names)) else names)
    write_page(path, "model.html", title=title, tabs=tabs, tables=tables, sides=SIDES if others else [""])


def _match(view: View, own: Sequence[View], other: Sequence[View]) -> list[View]:
    """The first profiles and the first analyses of two models belong together. Other views match by compute unit."""
    alike = [each for each in other if each.is_measured == view.is_measured]
    if view is next(each for each in own if each.is_measured == view.is_measured):
        return alike[:1]
    return [each for each in alike if each.label == view.label][:1]
