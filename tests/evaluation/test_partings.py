"""A server's results beside a local run's, in Python, in the terminal and on the page."""

import csv
from dataclasses import replace

import pytest

import jspec
from jspec import report
from jspec.cli import main
from jspec.report.study import Study
from tests.support.runs import simulated

WORDS = ["The", " sea", " is", " salt", "y", "."]
ODD = " <b>[red]"


def local_run(**cell):
    run = simulated({"drafter": "eagle", "nodes": 5, **cell}, [0.5] * 4)
    run.manifest["target"] |= {"name": "org/tiny@abc", "weights": "w"}
    samples = [jspec.Sample(id, 0, None, [id], list(range(6)), "".join(WORDS), "length", [2, 3]) for id in range(4)]
    return replace(run, samples=samples, cell={})


def served_run(**cell):
    """Prompt 0 agrees, 1 takes other rounds, 2 has another fourth token, and 3 ends early."""
    run = local_run(**cell)
    first, second, third, fourth = (
        replace(one, rounds=[], round_count=2, token_ends=[3, 7, 10, 15, 16, 17]) for one in run.samples
    )
    third = replace(third, token_ids=[0, 1, 2, 9, 4, 5], text=f"The sea is s{ODD}", token_ends=[3, 7, 10, 12, 15, 21])
    fourth = replace(fourth, token_ids=[0, 1], text="The sea", token_ends=[3, 7], round_count=1)
    manifest = {key: run.manifest[key] for key in ("settings", "prompts", "in_training_corpus")} | {
        "server": {"kind": "sglang", "model": "tiny"},
        "target": {"name": "/models/tiny"},
        "drafter": {"name": "sglang", "options": {}},
        "verifier": {"name": "sglang", "lossless": None},
        "tree": {"nodes": 5},
    }
    return jspec.Results([first, replace(second, round_count=4), third, fourth], manifest)


@pytest.fixture
def report_on(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(report, "_draw_plots", lambda study: ({}, []))  # Drawing takes seconds.

    def run(*runs):
        for index, results in enumerate(runs):
            results.save(tmp_path / str(index))
        assert main(["report", str(tmp_path)]) == 0
        return capsys.readouterr(), (tmp_path / "report.html").read_text()

    return run


def test_what_a_server_does_not_report_is_absent():
    results = served_run()
    assert results.acceptance_length == results.summary["acceptance_length"] == 16 / 9
    assert results.summary["rounds"] == 9 and [row["rounds"] for row in results.rows()] == [2, 4, 2, 1]
    for key in ("by_depth", "conditional_by_depth", "by_position", "by_context", "tokens_per_second"):
        assert results.summary[key] is None
    runs = {"server": results, "local": local_run()}
    assert [text.get_text() for text in jspec.plot(runs, "by_depth").get_legend().texts] == ["local"]


def test_partings_name_the_first_token_that_differs():
    rounds, token, end = served_run().partings(local_run())
    assert (rounds["id"], rounds["position"], rounds["our_rounds"], rounds["their_rounds"]) == (1, None, 4, 2)
    assert (token["position"], token["our_token"], token["their_token"]) == (3, 9, 3)
    assert (token["before"], token["our_text"], token["their_text"]) == ("The sea is", f" s{ODD}", " salty.")
    assert (end["position"], end["our_token"], end["their_token"]) == (2, None, 2)
    other = local_run()
    other.samples[0].rounds[:] = [3, 2]
    assert [(row["id"], row["round"]) for row in other.partings(local_run())] == [(0, 0)]


def test_a_report_shows_where_they_part(report_on, tmp_path):
    (printed, _), page = report_on(local_run(), served_run())
    assert f"' s{ODD}' (id 9)" in printed and "' salty.' (id 3)" in printed and "nothing more" in printed
    assert ODD not in page and "(id 9)" in page and "did not report each round" in page
    (row,) = csv.DictReader((tmp_path / "tables/servers.csv").read_text().splitlines())
    expected = served_run().minus(local_run())
    assert [float(row[key]) for key in ("difference", "low", "high")] == [expected.value, *expected.interval]
    assert (row["server"], row["local run"], row["same tokens"], row["and rounds"]) == (
        "sglang", "eagle", "2 of 4", "1 of 4",
    )  # fmt: skip


def test_a_sample_that_was_given_other_tokens_is_not_compared(report_on):
    local = local_run()
    local.samples[0].prompt_ids.append(7)
    (printed, _), _ = report_on(local, served_run())
    assert "1 of 3" in printed


def test_only_samples_that_both_finished_are_paired(report_on, tmp_path):
    local, served = local_run(), served_run()
    local.samples[3] = replace(local.samples[3], rounds=[1] * 5)
    served.samples[:] = [*local.samples[:3], replace(local.samples[3], finish_reason="error", error="Too long.")]
    (_, warned), _ = report_on(local, served)
    (row,) = csv.DictReader((tmp_path / "tables/servers.csv").read_text().splitlines())
    assert [float(row[key]) for key in ("on the server", "locally", "difference")] == [2.5, 2.5, 0]
    assert "only one run finished" in warned and served.minus(local).value == 0


def test_a_server_is_paired_with_the_local_run_of_its_tree_and_conditions():
    runs = [served_run(), local_run(), local_run(nodes=16), local_run(temperature=1.0), local_run(drafter="none")]
    study = Study(dict(enumerate(runs)), named=False)
    assert study.local_twins(study.entries[0]) == [study.entries[1]]


@pytest.mark.parametrize(
    ("cell", "note"), [({"nodes": 16}, "has another tree"), ({"temperature": 1.0}, "none has its temperature")]
)
def test_a_report_says_why_the_runs_do_not_compare(report_on, cell, note):
    (_, warned), page = report_on(local_run(**cell), served_run())
    assert note in warned and note in page


def test_sampled_runs_are_paired_and_their_tokens_are_not_compared(report_on):
    (printed, _), _ = report_on(local_run(temperature=1.0), served_run(temperature=1.0))
    assert "difference" in printed and "same tokens" not in printed and "wrote" not in printed
