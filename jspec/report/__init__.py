"""Turn results into one HTML page, with tables and plots for a paper beside it."""

import base64
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from jspec.common.errors import require
from jspec.evaluation import plots
from jspec.evaluation.costs import RoundCosts
from jspec.evaluation.results import Results, load_all
from jspec.report import contents, drawing, servers
from jspec.report.charts import charts
from jspec.report.folder import PAGE, replace_report
from jspec.report.paper import table_of
from jspec.report.study import MEASURES, Study
from jspec.storage.files import PathLike, is_read_only


def write_report(
    folder: PathLike,
    results: Mapping[str, Results] | None = None,
    *,
    rows: Sequence[str] = (),
    columns: Sequence[str] = (),
    baseline: Mapping[str, Any] | None = None,
    costs: RoundCosts | None = None,
) -> Path:
    """Write report.html, tables/ and plots/ beside some results. They replace an earlier report's, and nothing else.

    Args:
        folder: That of one run, of an experiment, or of several runs.
        results: Results by name, to report in place of those in the folder. A name labels a method that has one run.
        rows: The factors in the rows of the paper's table, as in `paper_table`.
        columns: Those in its columns.
        baseline: Pair each cell with the one that has these values at its own settings, such as
            `{"drafter": "ngram"}`. The default pairs all cells that differ in one way.
        costs: For the fastest tree at each batch size.

    Returns:
        The path of report.html.
    """
    folder = Path(folder)
    study = Study(load_all(folder, details=False), named=False) if results is None else Study(results)
    return report_on(study, folder, rows, columns, baseline, costs)


def report_on(
    study: Study, folder: Path, rows: Sequence[str], columns: Sequence[str], baseline: Mapping[str, Any] | None,
    costs: RoundCosts | None,
) -> Path:  # fmt: skip
    require(not is_read_only(folder), f"{folder} is read-only. Give the report another folder, with --out.")
    runs, pairs = study.names(), study.pairs(baseline)
    papers = {measure: table_of(study, rows, columns, measure) for measure in MEASURES}
    papers = {"paper" if name == "acceptance" else f"paper_{name}": one for name, one in papers.items()}
    tables, diagnosis = contents.tables(runs, study, pairs), contents.diagnosis_tables(runs, costs)
    papers, tables, diagnosis = (_with_rows(papers), _with_rows(tables), _with_rows(diagnosis))
    served, files = servers.tables(study), {}
    for name, table in (papers | tables | diagnosis | served).items():
        as_data = contents.with_factors(tables[name], study) if name == "results" else table
        for suffix, text in (("md", table.markdown()), ("csv", as_data.csv()), ("tex", table.latex())):
            files[f"tables/{name}.{suffix}"] = text.encode()
    drawn, left_out = _draw_plots(study)
    files |= {f"plots/{name}.{suffix}": data for name, own in drawn.items() for suffix, data in own.items()}
    images = {name: base64.b64encode(own["png"]).decode() for name, own in drawn.items()}
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "."), autoescape=True)
    page = templates.get_template("page.html").render(
        runs=runs, papers=papers, tables=tables, diagnosis=diagnosis, images=images, hints=contents.hints(runs),
        served=served, notes=contents.notes(runs) + servers.notes(study) + left_out,
        passages=contents.passages(study, pairs), viewer=contents.viewer_data(runs),
    )  # fmt: skip
    replace_report(folder, files | {PAGE: page.encode()})
    return folder / PAGE


def _with_rows(tables: Mapping[str, Any]) -> dict[str, Any]:
    return {name: table for name, table in tables.items() if table.rows}


def _draw_plots(study: Study) -> tuple[dict[str, dict[str, bytes]], list[str]]:
    """Returns each plot as a PNG and a PDF, and a note if some had too many panels."""
    drawn, styles, cut = dict[str, dict[str, bytes]](), drawing.styles_of(study), []
    for name, make in charts(study).items():
        if (chart := make()).curves:
            figure = drawing.figure_of(chart, styles)
            png = plots.rendered(figure, "png")
            figure.set_layout_engine("none")  # Laying out takes most of the time, and once is enough.
            drawn[re.sub(r"[^\w.-]", "_", name)] = {"png": png, "pdf": plots.rendered(figure, "pdf")}
            cut += [name] * (len(chart.panels()) > drawing.MOST_PANELS)
    note = f"Only the first {drawing.MOST_PANELS} panels are drawn of {', '.join(cut)}. jspec.plot draws any one."
    return drawn, [note] if cut else []
