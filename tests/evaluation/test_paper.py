"""The paper's table, its intervals and its plots, on simulated runs."""

import csv
import itertools
import shutil
import subprocess

import numpy as np
import pytest
from matplotlib.figure import Figure

import jspec
from jspec.cli import main
from jspec.evaluation.tables import Table
from jspec.report.study import Study
from tests.support.runs import simulated

CHANCES = {"eagle": 0.6, "ngram": 0.3, "model": 0.5}
ODD = "=a_b & 5% $x$ [1] \\input{y} <b>#"


@pytest.fixture(scope="module")
def grid():
    rng, found = np.random.default_rng(0), {}
    for drafter, temperature, nodes in itertools.product(CHANCES, (0.0, 1.0), (6, 16)):
        cell = {"drafter": drafter, "temperature": temperature, "nodes": nodes}
        found[str(cell)] = simulated(cell, [CHANCES[drafter] - temperature / 10 + nodes / 100] * 30, rng)
    return found


def pooled(samples):
    return sum(sum(sample.rounds) for sample in samples) / sum(len(sample.rounds) for sample in samples)


def test_the_table_equals_figures_worked_out_from_the_samples(grid):
    table = jspec.paper_table(grid)
    assert table.columns == ["mt_bench", "qa", "rag", "mean"]
    assert list(table.blocks) == ["temperature 0.0", "temperature 1.0"]
    for run in grid.values():
        row = table.blocks[f"temperature {run.cell['temperature']}"]["{drafter}, nodes {nodes}".format(**run.cell)]
        expected = [pooled(run.samples[group::3]) for group in range(3)]
        assert [one.value for one in row] == pytest.approx([*expected, np.mean(expected)])
        assert row[-1].is_best == ((run.cell["drafter"], run.cell["nodes"]) == ("eagle", 16))
    tidy = list(csv.DictReader(table.csv().splitlines()))
    assert len(tidy) == 48 and {"drafter", "temperature", "nodes", "group", "value", "low", "high"} <= tidy[0].keys()
    chosen = jspec.paper_table(grid, ["drafter"], ["nodes"])
    first = next(iter(grid.values()))
    assert chosen.columns == ["nodes 6", "nodes 16"]
    assert chosen.blocks["temperature 0.0"]["eagle"][0].interval == first.summary["acceptance_interval"]


def test_cells_are_paired_at_equal_settings(grid):
    study = Study(grid)
    against = [(ours.factors, base.factors) for ours, base in study.pairs({"drafter": "NGRAM"})]
    assert len(against) == 8 and all(base == ours | {"drafter": "ngram"} for ours, base in against)
    changes = [dict(ours.factors.items() - base.factors.items()).keys() for ours, base in study.pairs()]
    assert sorted(map(list, changes)) == [["drafter"]] * 12 + [["nodes"]] * 6


@pytest.mark.parametrize(
    ("part", "change", "paired"),
    [
        ("target", {"system": "Be brief"}, False),
        ("target", {"weights": "other"}, False),
        ("engine", {"batch_size": 8}, False),
        ("verifier", {"options": {"top_k": 2}}, True),
        ("drafter", {"weights": "other"}, True),
        ("tree", {"nodes": 4}, True),
    ],
)
def test_runs_that_differ_in_more_than_a_seed_are_never_pooled_or_paired_across_conditions(part, change, paired):
    first, second = (simulated({"drafter": "eagle", "seed": seed}, [0.5] * 3) for seed in (0, 1))
    assert len(Study({"a": first, "b": second}).entries) == 1
    second.manifest[part] = second.manifest.get(part, {}) | change
    study = Study({"a": first, "b": second})
    assert len(study.entries) == 2 and len(study.pairs()) == paired


def test_named_cells_are_paired_and_a_whole_number_is_the_same_setting():
    runs = {}
    for drafter, temperature in itertools.product(("eagle", "ngram"), (0, 1)):
        cell = {"name": f"{drafter}{temperature}", "drafter": drafter, "temperature": float(temperature)}
        runs[cell["name"]] = simulated(cell, [0.5] * 3)
    runs["eagle0"].cell["temperature"] = 0
    assert len(Study(runs).pairs({"drafter": "ngram"})) == len(jspec.paper_table(runs).blocks) == 2


def test_a_plot_on_the_users_axes_keeps_each_methods_colour(grid):
    first, second = Figure().subplots(1, 2)
    (
        jspec.plot(grid, "against_nodes", first, temperature=0),
        jspec.plot(grid, "conditional", second, temperature=1, nodes=6),
    )
    assert [line.get_color() for line in first.lines] == [line.get_color() for line in second.lines]
    assert len({line.get_color() for line in first.lines}) == 3
    assert list(first.lines[0].get_ydata()) == pytest.approx([run.acceptance_length for run in grid.values()][:2])
    assert list(second.lines[0].get_ydata()) == pytest.approx([*grid.values()][2].summary["conditional_by_depth"])
    for kind, message in (("by_depth", "4 such panels"), ("causes", "--replay"), ("by_dept", "Did you mean")):
        with pytest.raises(jspec.JspecError, match=message):
            jspec.plot(grid, kind)


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, drafter, prompts in (("a", "eagle", "set"), ("b", "ngram", "set"), ("c", "model", "other")):
        simulated({"drafter": drafter}, [CHANCES[drafter]] * 30, prompts=prompts).save(name)


@pytest.mark.usefixtures("folders")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a b --rows drafer", "Unknown factor 'drafer'. Did you mean 'drafter'"),
        ("a b --baseline drafter=medusa", "No cell has drafter=medusa. Here drafter is eagle or ngram."),
        ("a b --baseline ngram", "FACTOR=VALUE"),
        ("a b c --baseline drafter=ngram", "different prompts"),
        ("a b --rows drafter --columns drafter", "both rows and columns"),
        ("a --costs b/summary.json", "not a table of round costs"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(line, message, capsys, tmp_path):
    assert main(["report", *line.split()]) == 2 and message in capsys.readouterr().err
    assert not (tmp_path / "a/tables").exists()


@pytest.fixture
def oddly_named():
    cells = [{"name": ODD, "drafter": "eagle"}, {"drafter": "model"}, {"drafter": "ngram", "verifier": "typical"}]
    runs = [simulated(cell, [0.2 + place / 4] * 6, lossless=place < 2) for place, cell in enumerate(cells)]
    return jspec.paper_table(dict(enumerate(runs)))


def test_names_stay_text_and_a_lossy_rule_is_never_the_best(oddly_named):
    (rows,) = oddly_named.blocks.values()
    assert {name: row[-1].is_best for name, row in rows.items()} == {
        ODD: False, "model, verifier match": True, "ngram, verifier typical (lossy)": False,
    }  # fmt: skip
    assert r"=a\_b \& 5\% \$x\$ {[}1] \textbackslash{}input\{y\}" in oddly_named.latex()
    assert r"| =a\_b \& 5% \$x\$ \[1\] \\input{y} \<b\>\# " in oddly_named.markdown()
    assert next(csv.DictReader(oddly_named.csv().splitlines()))["name"] == f"'{ODD}"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_the_latex_compiles(grid, oddly_named, tmp_path):
    body = jspec.paper_table(grid).latex() + oddly_named.latex() + Table("", ["a"], [["[1]"], ["*|^"]]).latex()
    (tmp_path / "t.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    assert subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, capture_output=True).returncode == 0
