"""Every example in the docs runs, on tiny stand-ins for the models. So does every example in the release's docs."""

import re

import pytest

from jspec.heads import shipped
from tests.support.examples import examples_of, run_examples
from tests.support.paths import ROOT

PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    ROOT / "experiments/README.md",
    shipped.FOLDER / "README.md",
]
RELEASED = ROOT / "tests/release/99d429a-examples"  # Its pages' examples, at the pages' own paths.


def pages_to_run():
    """A released page runs right after today's, whose programs it reuses, unless today's begins with all of it."""
    today = {str(page.relative_to(ROOT)): examples_of(page) for page in PAGES}
    released = {str(page.relative_to(RELEASED)): examples_of(page) for page in RELEASED.rglob("*.md")}
    for name in sorted(today.keys() | released.keys()):
        new, old = today.get(name, []), released.get(name, [])
        if new:
            yield pytest.param(new, id=name)
        if old != new[: len(old)]:
            yield pytest.param(old, id=f"released {name}")


@pytest.mark.slow
@pytest.mark.usefixtures("stand_ins", "optimised_audit")
@pytest.mark.parametrize("examples", list(pages_to_run()))
def test_examples(examples):
    run_examples(examples)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_are_short_and_links_lead_somewhere(page):
    assert [code for _, code in examples_of(page) if code.count("\n") >= 80] == []
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link
