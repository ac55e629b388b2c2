"""Turn results into one HTML page, with tables and plots for a paper beside it."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from jspec.evaluation import plots
from jspec.evaluation.diagnosis.costs import RoundCosts
from jspec.evaluation.report import contents, diagnoses, drawing
from jspec.evaluation.report.charts import charts
from jspec.evaluation.report.paper import table_of
from jspec.evaluation.report.study import MEASURES, Study
from jspec.evaluation.results import Results, load_all
from jspec.storage.files import PathLike, write_text

PAGE = "report.html"


def write_report(
    folder: PathLike,
    results: Mapping[str, Results] | None = None,
    *,
    rows: Sequence[str] = (),
    columns: Sequence[str] = (),
    baseline: Mapping[str, Any] | None = None,
    costs: RoundCosts | None = None,
) -> Path:
    """Write report.html, tables/ and plots/ beside some results.

    Args:
        folder: That of one run, of an experiment, or of several runs.
        results: Results by name, to report in place of those in the folder.
        rows: The factors in the rows of the paper's table, as in `paper_table`.
        columns: Those in its columns.
        baseline: Pair each cell with the one that has these values at its own settings, such as
            `{"drafter": "ngram"}`. The default pairs all cells that differ in one way.
        costs: For the fastest tree at each batch size.

    Returns:
        The path of report.html.
    """
    folder = Path(folder)
    study = Study(load_all(folder, details=False) if results is None else results)
    runs, pairs = contents.labelled(study.runs), study.pairs(baseline)
    papers = {measure: table_of(study, rows, columns, measure) for measure in MEASURES}
    papers = {"paper" if name == "acceptance" else f"paper_{name}": one for name, one in papers.items()}
    tables, diagnosis = contents.tables(runs, study, pairs), diagnoses.tables(runs, costs)
    for name, table in (papers | tables | diagnosis).items():
        if not table.rows:
            _remove(folder / "tables", name, "md", "csv", "tex")
            continue
        as_data = contents.with_factors(tables[name], study) if name == "results" else table
        for suffix, text in (("md", table.markdown()), ("csv", as_data.csv()), ("tex", table.latex())):
            write_text(folder / "tables" / f"{name}.{suffix}", text)
    papers, tables, diagnosis = (_with_rows(papers), _with_rows(tables), _with_rows(diagnosis))
    images, left_out = _write_plots(study, folder / "plots")
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "."), autoescape=True)
    page = templates.get_template("page.html").render(
        runs=runs, papers=papers, tables=tables, diagnosis=diagnosis, images=images, hints=diagnoses.hints(runs),
        notes=contents.notes(runs) + left_out, passages=diagnoses.passages(study, pairs),
        viewer=contents.viewer_data(runs),
    )  # fmt: skip
    write_text(folder / PAGE, page)
    return folder / PAGE


def _with_rows(tables: Mapping[str, Any]) -> dict[str, Any]:
    return {name: table for name, table in tables.items() if table.rows}


def _remove(folder: Path, name: str, *suffixes: str) -> None:
    """What an earlier report left under this name would pass for this one's."""
    for suffix in suffixes:
        (folder / f"{name}.{suffix}").unlink(missing_ok=True)


def _write_plots(study: Study, folder: Path) -> tuple[dict[str, str], list[str]]:
    """Returns each plot's PNG in base 64, and a note if some had too many panels."""
    images, styles, cut = {}, drawing.styles_of(study), []

    def save(name: str, figure: Any, exact_size: bool = True) -> None:
        for suffix in ("png", "pdf"):
            plots.save(figure, folder / f"{name}.{suffix}", exact_size)
            figure.set_layout_engine("none")  # Laying out takes most of the time, and once is enough.
        images[name] = base64.b64encode((folder / f"{name}.png").read_bytes()).decode()

    for name, make in charts(study).items():
        if (chart := make()).curves:
            save(name, drawing.figure_of(chart, styles))
            cut += [name] * (len(chart.panels()) > drawing.MOST_PANELS)
        else:
            _remove(folder, name, "png", "pdf")
    chosen = {
        name: ([call["at"] for call in run.choices], [call["shape"]["nodes"] for call in run.choices])
        for name, run in study.runs.items()
        if run.choices
    }
    if chosen:
        save("choices", plots.lines(chosen, "seconds", "nodes in the chosen tree (1 is plain)"), exact_size=False)
    note = f"Only the first {drawing.MOST_PANELS} panels are drawn of {', '.join(cut)}. jspec.plot draws any one."
    return images, [note] if cut else []
