"""Every writer of results, costs and reports replaces only its own files."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import jspec
from jspec import report
from jspec.cli import main
from jspec.evaluation.evaluate import claim_run
from jspec.storage import files
from jspec.storage.identity import NOT_RECORDED, by_content
from jspec.storage.migrations.results import FORMAT
from tests.support.faults import interrupted
from tests.support.paths import edit_json
from tests.support.runs import simulated

EAGLE, NGRAM = (simulated({"drafter": name}, [chance] * 4) for name, chance in (("eagle", 0.7), ("ngram", 0.3)))


@pytest.fixture(autouse=True)
def two_runs(tmp_path, monkeypatch):
    def quick_plots(study):  # Drawing takes seconds, and test_report.py covers it.
        runs = study.names()
        return {name: {"png": f"{name} of {len(runs)}".encode(), "pdf": b"%PDF"} for name in runs}, []

    monkeypatch.setattr(report, "_draw_plots", quick_plots)
    monkeypatch.chdir(tmp_path)
    EAGLE.save("a"), NGRAM.save("b")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def put(path, text="mine"):
    files.write_text(Path(path), text)


def run(line):
    return main(line.split())


def test_a_report_removes_what_the_last_one_left_and_nothing_else():
    mine = ["tables/differences.tex", "tables/notes.md", "plots/speedup.pdf"]
    for name in mine:
        put(f"paper/{name}")
    assert run("report a --out paper") == run("report b --out paper") == run("report b --out fresh") == 0
    assert contents("paper") == contents("fresh") | dict.fromkeys(mine, b"mine")


@pytest.mark.parametrize("name", ["tables/differences.tex", "plots/eagle.pdf", "report.html"])
@pytest.mark.parametrize("edited", [False, True])
def test_a_report_overwrites_no_file_that_the_user_wrote_or_edited(name, edited, capsys):
    assert not edited or run("report a b --out paper") == 0
    put(f"paper/{name}")
    before = contents("paper")
    assert run("report a b --out paper") == 2 and name in capsys.readouterr().err
    assert contents("paper") == before


def test_a_report_with_no_list_of_its_files_is_set_aside_whole():
    run("report a b --out paper")
    Path("paper/.jspec-report.json").unlink()
    put("paper/tables/paper.tex", "edited")
    earlier = {f"earlier-report/{name}": data for name, data in contents("paper").items()}
    mine = ["tables/round.tex", "plots/loss.png", "plots/loss.pdf"]
    for name in mine:
        put(f"paper/{name}")
    assert run("report b --out paper") == run("report b --out fresh") == 0
    assert contents("paper") == contents("fresh") | earlier | dict.fromkeys(mine, b"mine")


def test_a_report_that_was_cut_short_can_be_made_again(monkeypatch):
    run("report a b --out paper")
    interrupted(monkeypatch, report.folder, "atomic", 4, lambda: jspec.write_report("paper", {"eagle": EAGLE}))
    assert run("report b --out paper") == run("report b --out fresh") == 0
    assert contents("paper") == contents("fresh")


def test_results_are_never_saved_into_the_folder_of_another_run():
    identity = EAGLE.manifest
    Path("run").mkdir()
    assert not claim_run(Path("run"), identity)
    for finished in (False, True):
        if finished:
            shutil.copytree("a", "run", dirs_exist_ok=True)
        before = contents("run")
        for other in (NGRAM, replace(EAGLE, samples=EAGLE.samples[:2]), replace(EAGLE, manifest=NGRAM.manifest)):
            with pytest.raises(jspec.JspecError, match="another run"):
                other.save("run")
        assert contents("run") == before
    replace(EAGLE, speed={"speedup": 2.0}).save("run")
    assert claim_run(Path("run"), identity) and jspec.Results.load("run").speed == {"speedup": 2.0}
    shutil.copytree("b", "run", dirs_exist_ok=True)
    with pytest.raises(jspec.JspecError, match=r"put there from another run: drafter\.name"):
        claim_run(Path("run"), identity)


@pytest.mark.parametrize("name", ["samples.jsonl", "summary.json", "traces.jsonl", "diagnosis.json"])
def test_saved_results_overwrite_no_file_of_the_users(name):
    put(f"mine/{name}", '{"format_version": 1}')
    with pytest.raises(jspec.JspecError, match=name):
        EAGLE.save("mine")
    assert list(contents("mine")) == [name]


def test_saved_results_replace_earlier_ones_whole_or_not_at_all(monkeypatch):
    diagnosed = replace(EAGLE, details=[{"id": 0}], findings={"causes": []}, traces=[{"id": 0}])
    diagnosed.save("a"), jspec.Results.load("a", details=False).save("a")
    assert jspec.Results.load("a") == replace(diagnosed, cell={})
    before = contents("a")
    interrupted(monkeypatch, jspec.Sample, "to_json", 2, lambda: NGRAM.save("a"))
    assert contents("a") == before
    NGRAM.save("a")
    assert contents("a") == contents("b")


def test_costs_replace_only_costs(capsys):
    costs = jspec.RoundCosts("cpu", {"drafter": "ngram"}, {1: {1: 0.5}})
    costs.save("costs.json"), replace(costs, device="gpu").save("costs.json")
    assert jspec.RoundCosts.load("costs.json").device == "gpu"
    put("notes.txt")
    before = contents(".")
    for path in ("a/summary.json", "notes.txt", "a"):
        with pytest.raises(jspec.JspecError, match="exists, and is not a table of round costs"):
            costs.save(path)
    assert run("costs --target absent --out notes.txt") == 2 and "notes.txt exists" in capsys.readouterr().err
    assert contents(".") == before


def test_finished_results_open_and_report_from_read_only_storage(monkeypatch, capsys):
    put("a/run.json", json.dumps(FORMAT.header(settings=by_content(EAGLE.manifest) | {"new": NOT_RECORDED})))
    edit_json(Path("a/summary.json"), manifest=EAGLE.manifest | {"new": NOT_RECORDED})
    before = contents("a")
    monkeypatch.setattr(files.os, "access", lambda path, mode: Path(path).name != "a")  # Modes do not bind root.
    with files.locked(Path("a")):
        assert claim_run(Path("a"), EAGLE.manifest | {"new": 1})
    assert run("report a") == 2 and "--out" in capsys.readouterr().err
    assert run("report a --out paper") == 0 and contents("a") == before


def test_json_that_is_nested_too_deeply_is_refused():
    put("a/summary.json", "[" * 100_000)
    with pytest.raises(jspec.JspecError, match="nested too deeply"):
        jspec.Results.load("a")
