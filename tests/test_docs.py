"""Every example in the docs runs, on tiny stand-ins for the models and with smaller budgets.

A block whose first line is `# NAME.py`, `# NAME.toml` or `# NAME.jsonl` is saved under that name. One that follows
`<!-- not run: REASON -->` is skipped.
"""

import re
import shlex

import pytest

from jspec.cli import main
from jspec.heads import shipped
from tests.support.paths import ROOT
from tests.support.stand_ins import shrunk

PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    ROOT / "experiments/README.md",
    shipped.FOLDER / "README.md",
]
BLOCK = re.compile(r"(<!-- not run: .*? -->\n)?```(\w*)\n(.*?)```", re.DOTALL)


def blocks(page):
    return [
        (kind, code)
        for skipped, kind, code in BLOCK.findall(page.read_text())
        if kind in ("python", "sh", "toml", "jsonl") and not skipped
    ]


@pytest.mark.slow
@pytest.mark.usefixtures("stand_ins", "optimised_audit")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples(page, tmp_path):
    namespace = {}
    for kind, code in blocks(page):
        if name := re.match(r"# (\w+\.(?:py|toml|jsonl))\n", code):
            assert code.count("\n") < 80
            (tmp_path / name[1]).write_text(shrunk(code).partition("\n")[2])
        elif kind == "sh":
            for line in shrunk(code).replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert program == "jspec" and main(arguments) == 0, line
        else:
            exec(shrunk(code), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link
