import csv
import shutil
from dataclasses import replace

import pytest

import jspec
from jspec.evaluation.tables import Table
from tests.support.decoding import ENDLESS, decoder_for

pytestmark = pytest.mark.usefixtures("one_batch_size")
HOSTILE = "=1+1 </script><img src=x onerror=\"document.title='ran'\"> $\\frac{a$ & 5% _x_ [red]y[/] |"


@pytest.fixture(scope="module")
def results():
    prompts = [
        jspec.Prompt(HOSTILE, ("ab ab ab",), HOSTILE),
        *(jspec.Prompt(id, ("cd cd",), "plain") for id in range(3)),
    ]
    run = jspec.evaluate(decoder_for("ngram"), prompts, ENDLESS, jspec.EngineConfig(4, prefill_chunk=8), trace=1)
    first = replace(run.samples[0], text=HOSTILE, text_ends=[*range(len(run.samples[0].rounds)), len(HOSTILE)])
    trace = run.traces[0] | {"pieces": dict.fromkeys(run.traces[0]["pieces"], HOSTILE)}
    return replace(run, samples=[first, *run.samples[1:]], traces=[trace])


@pytest.fixture(scope="module")
def report(results, tmp_path_factory):
    lossy = replace(
        results, manifest=results.manifest | {"verifier": {"name": "typical", "lossless": False}}, traces=[]
    )
    return jspec.write_report(tmp_path_factory.mktemp("report"), {HOSTILE: results, "typical": lossy}).parent


def test_users_text_stays_text_in_every_table(report):
    assert "<img src=x" not in (report / "report.html").read_text()
    assert list(csv.reader((report / "tables/results.csv").read_text().splitlines()))[1][0] == f"'{HOSTILE}"
    assert r"\$\textbackslash{}frac\{a\$ \& 5\% \_x\_" in (report / "tables/results.tex").read_text()
    assert r"\<img src=x" in (report / "tables/categories.md").read_text()


def test_users_text_stays_text_in_a_terminal(capsys):
    Table("", ["name"], [[HOSTILE + "\x1b[2J"]]).print()
    assert HOSTILE + r"\x1b[2J" in capsys.readouterr().out


def test_plots_and_the_mark_of_a_lossy_verifier(report):
    assert (report / "plots/comparison.png").read_bytes().startswith(b"\x89PNG")
    assert (report / "plots/by_depth.pdf").read_bytes().startswith(b"%PDF")
    for name in ("report.html", "tables/results.md", "tables/details.csv", "tables/differences.tex"):
        assert "typical (lossy)" in (report / name).read_text()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_page_in_a_browser(report, results):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        errors, fetched = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: fetched.append(request.url))
        page.goto((report / "report.html").as_uri())
        assert page.text_content("#output") == HOSTILE and page.title() == "jspec report"
        assert page.locator("#output span").count() == 1 + len(results.samples[0].rounds)
        for entry in results.traces[0]["rounds"][:-1]:
            assert page.locator("#tree .node").count() == len(entry["tokens"])
            assert page.locator("#tree .accepted").count() == len(entry["path"])
            page.click("#next")
        assert page.is_disabled("#next")
        page.select_option("#run", label="typical (lossy)")
        assert page.is_visible("#untraced")
    assert not errors and len([url for url in fetched if not url.startswith("data:")]) == 1
