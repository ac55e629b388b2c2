"""The versions of a report's list of its files. The first reports had no list, and are moved out of the way."""

import base64
import itertools
from pathlib import Path

from jspec.common.console import say
from jspec.storage.files import Format, writing

FORMAT = Format(1)
PAGE, EARLIER = "report.html", "earlier-report"
_TABLES = (
    "paper", "paper_per_sample", "paper_speedup", "paper_likelihood", "paper_score", "results", "differences", "groups",
    "categories", "round", "details", "causes", "ceilings", "causes_by_depth", "causes_by_category", "missed_tokens",
    "by_nodes", "fastest", "by_context", "speed_bench", "paper_speed_bench",
)  # fmt: skip


def unlisted_files(folder: Path) -> list[str]:
    """The files of a report that has no list: its page, the plots that it embeds, and tables in all three formats."""
    page = (folder / PAGE).read_bytes() if (folder / PAGE).is_file() else b""
    if b"<title>jspec report</title>" not in page:
        return []
    plots = [path.stem for path in folder.glob("plots/*.png") if b"," + base64.b64encode(path.read_bytes()) in page]
    groups = [[f"plots/{name}.{suffix}" for suffix in ("png", "pdf")] for name in plots]
    groups += [[f"tables/{name}.{suffix}" for suffix in ("md", "csv", "tex")] for name in _TABLES]
    return [PAGE, *(name for group in groups if all((folder / one).is_file() for one in group) for name in group)]


def set_aside(folder: Path, names: list[str]) -> None:
    """With no hashes, nothing shows whether these have been edited, so they are kept."""
    if not names:
        return
    choices = (folder / (f"{EARLIER}-{number}" if number > 1 else EARLIER) for number in itertools.count(1))
    kept = next(path for path in choices if not path.exists())
    with writing(kept, "The earlier report is intact"):
        for name in reversed(names):  # The page is last, since it identifies the rest.
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).rename(kept / name)
    say(f"The report that was in {folder} is now in {kept}, in case you have edited it.")
