"""Turn results into one HTML page, with tables and plots for a paper beside it."""

import base64
from collections.abc import Mapping
from pathlib import Path

import jinja2

from jspec.evaluation import plots
from jspec.evaluation.report import contents
from jspec.evaluation.results import Results, load_all
from jspec.storage.files import PathLike, write_text

PAGE = "report.html"


def write_report(folder: PathLike, results: Mapping[str, Results] | None = None) -> Path:
    """Write report.html, tables/ and plots/ beside some results.

    Args:
        folder: That of one run, of an experiment, or of several runs.
        results: Results by name, to report in place of those in the folder.

    Returns:
        The path of report.html.
    """
    folder = Path(folder)
    runs = contents.labelled(load_all(folder) if results is None else results)
    tables, images = contents.tables(runs), {}
    for name, table in tables.items():
        for suffix, text in (("md", table.markdown()), ("csv", table.csv()), ("tex", table.latex())):
            write_text(folder / "tables" / f"{name}.{suffix}", text)
    for name, figure in contents.figures(runs).items():
        for suffix in ("png", "pdf"):
            plots.save(figure, folder / "plots" / f"{name}.{suffix}")
        images[name] = base64.b64encode((folder / "plots" / f"{name}.png").read_bytes()).decode()
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "."), autoescape=True)
    page = templates.get_template("page.html").render(
        runs=runs, tables=tables, images=images, notes=contents.notes(runs), viewer=contents.viewer_data(runs)
    )
    write_text(folder / PAGE, page)
    return folder / PAGE
