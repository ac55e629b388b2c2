"""A run has one name and one interval, wherever it is shown."""

import csv
import json
import re
from dataclasses import replace

import pytest

import jspec
from jspec.cli import main
from jspec.evaluation.speed import summarise_timings
from jspec.report.contents import headline, labelled
from jspec.report.study import Study
from tests.support.paths import edit_json
from tests.support.runs import simulated


def run_of(drafter, chance=0.5, options=None, **settings):
    run = simulated({"drafter": drafter, **settings}, [chance] * 8)
    run.manifest["drafter"]["options"] = options or {}
    return replace(run, cell={}, samples=[replace(one, category=None) for one in run.samples])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    speed = summarise_timings([{"speedup": value} for value in (1.2, 1.5, 1.3)])
    replace(run_of("eagle", 0.7), speed=speed).save(folder / "monday")
    run_of("ngram", 0.3).save(folder / "tuesday")
    edit_json(folder / "tuesday/summary.json", acceptance_interval=[1.4, 1.4])  # As an earlier release had it.
    assert main(f"report {folder}/monday {folder}/tuesday --baseline drafter=ngram --out {folder}".split()) == 0
    return folder


def table(folder, name):
    return list(csv.DictReader((folder / f"tables/{name}.csv").read_text().splitlines()))


def ends(row):
    return float(row["low"]), float(row["high"])


def test_a_run_has_one_interval(folder):
    runs = {name: jspec.Results.load(folder / name) for name in ("monday", "tuesday")}
    intervals = [run.summary["acceptance_interval"] for run in runs.values()]
    stored = json.loads((folder / "monday/summary.json").read_text())
    assert intervals[0] == tuple(stored["acceptance_interval"]) and intervals[1][0] < 1.39
    assert [*map(ends, table(folder, "results"))] == [*map(ends, table(folder, "paper"))] == intervals
    assert [tuple(line.get_xdata()) for line in jspec.plot(runs, "comparison").lines] == intervals
    assert [row[2] for row in headline(runs).rows] == ["{:.3f} to {:.3f}".format(*one) for one in intervals]
    assert [*ends(*table(folder, "paper_speedup"))] == stored["speed_intervals"]["speedup"]
    (row,), expected = table(folder, "differences"), runs["monday"].minus(runs["tuesday"])
    assert (float(row["difference"]), ends(row)) == (expected.value, expected.interval)


def test_a_method_and_a_figure_each_have_one_name(folder):
    for name in ("results", "details"):
        assert [row["method"] for row in table(folder, name)] == ["eagle", "ngram"]
    assert [(row["method"], row["against"]) for row in table(folder, "differences")] == [("eagle", "ngram")]
    assert [row["run"] for row in table(folder, "results")] == ["monday", "tuesday"]
    for path in (folder / "report.html", *folder.glob("tables/*.md"), *folder.glob("tables/*.tex")):
        assert "monday" not in path.read_text()
    summary = json.loads((folder / "monday/summary.json").read_text())
    figures = [*table(folder, "details")[0]][1:] + [row["measure"] for row in table(folder, "paper_per_sample")]
    assert {name.replace(" ", "_") for name in figures} <= summary.keys()


def test_a_pdf_has_the_width_of_a_column_and_fonts_that_venues_take(folder):
    pdf = (folder / "plots/by_depth.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf and re.search(rb"/MediaBox \[ 0 0 234 ", pdf)


def coupled(run):
    run.manifest["tree"]["coupled"] = True
    return run


@pytest.mark.parametrize(
    ("runs", "rows", "labels"),
    [
        ({"Ours": run_of("eagle"), "Theirs": run_of("ngram")}, ["Ours", "Theirs"], ["Ours", "Theirs"]),
        ({"a": run_of("eagle", seed=0), "b": run_of("eagle", seed=1)}, ["eagle"], ["eagle, seed 0", "eagle, seed 1"]),
        (
            {"greedy": run_of("eagle"), "sampled": coupled(run_of("eagle", temperature=1.0))},
            ["eagle", "eagle"],
            ["eagle, temperature 0.0", "eagle, temperature 1.0"],
        ),
        (
            {
                "by folder": run_of("eagle", options={"draft": "runs/head"}, nodes=4),
                "by copy": run_of("eagle", options={"draft": "runs/copy"}, nodes=8),
                "as object": run_of("eagle", nodes=16),
            },
            *[["eagle, nodes 4", "eagle, nodes 8", "eagle, nodes 16"]] * 2,
        ),
        ({"a": run_of("eagle"), "b": run_of("eagle")}, *[["eagle, run a", "eagle, run b"]] * 2),
    ],
)
def test_the_terminal_and_the_papers_table_label_runs_alike(runs, rows, labels):
    assert [row for block in jspec.paper_table(runs).blocks.values() for row in block] == rows
    assert list(labelled(runs)) == labels


def test_costs_that_were_stored_under_a_class_name_fit_the_methods_runs(tmp_path):
    method = {"target": "tiny", "drafter": "EagleDrafter", "depth": 4, "width": 4}
    stored = {"format_version": 1, "device": "cpu", "method": method, "seconds": {"1": {"1": 0.5}}}
    (tmp_path / "costs.json").write_text(json.dumps(stored))
    assert jspec.RoundCosts.load(tmp_path / "costs.json").fits(run_of("eagle"))


def test_a_verifier_that_declares_nothing_is_marked():
    run = simulated({"drafter": "eagle"}, [0.5] * 3, lossless=None)
    assert list(Study({"": run}).names()) == ["eagle (not declared lossless)"]
