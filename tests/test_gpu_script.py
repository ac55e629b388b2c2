"""Workers import this file for its made-up rows, so it imports JAX only inside tests."""

import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from experiments.gpu.cards import bandwidth_of
from experiments.gpu.script import supervisor, worker
from experiments.gpu.script.results import ResultsFile
from experiments.gpu.script.supervisor import Options, supervise
from jspec.common.errors import JspecError
from tests.support.paths import ROOT

H100 = {"device": "NVIDIA H100 80GB HBM3", "jax": "0.11.2", "rehearsal": False}


def saved(folder):
    (path,) = folder.glob("*.json")
    return json.loads(path.read_text())


def test_bandwidth_comes_from_the_cards_name():
    names = "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA H200", "NVIDIA A100-SXM4-40GB", "NVIDIA L4", "cpu"
    assert [bandwidth_of(name) for name in names] == [3.35e12, 2e12, 4.8e12, 1.555e12, 0.3e12, None]


def test_ratios_compare_one_kernel_on_one_card(tmp_path):
    results = ResultsFile(tmp_path, H100, [])
    results.add(("plain step", "8B", "auto"), {"kernel": "mosaic", "seconds": 2})
    results.add(("round", "8B", "auto"), {"kernel": "mosaic", "seconds": 3})
    results.add(("round", "8B", "pallas"), {"kernel": "pallas", "seconds": 5})
    for shape, own, best in (("a", 1, 2), ("b", 1, 8)):
        for name, seconds in (("pallas", own), ("xla", 9), ("flex", best)):
            results.add(("attention", shape, name), {"seconds": seconds})
    expected = {"mosaic: plain steps per round, 8B": 1.5, "pallas: attention's speed over the best peer's": 4}
    assert saved(tmp_path)["ratios"] == pytest.approx(expected)
    assert results.path.name == "NVIDIA-H100-80GB-HBM3-jax-0.11.2.json"
    assert not ResultsFile(tmp_path, H100 | {"device": "NVIDIA H200"}, []).has(("round", "8B", "auto"))
    results.add(refused := ("attention", "c", "cudnn"), {"failed": "no"})
    results.add(wrong := ("attention", "c", "pallas"), {"failed": "no"})
    assert results.own_failures([refused, wrong]) == [wrong]


def made_up_rows(kinds, _):
    work = {"works": lambda: {"pid": os.getpid()}, "hangs": partial(time.sleep, 600)}
    work |= {"raises": lambda: 1 / 0, "dies": partial(os._exit, 9)}
    return H100, {(str(place), "", "pallas"): work[kind] for place, kind in enumerate(kinds.split())}


def run_rows(folder, kinds, **options):
    status = supervise(Options(folder, **options), partial(made_up_rows, kinds))
    return status, [row.get("failed", "measured") for row in saved(folder)["rows"]]


def test_a_row_that_raises_dies_or_hangs_stops_no_other_and_is_retried_on_request(tmp_path):
    failures = ["ZeroDivisionError: division by zero", "its process died with the status 9"]
    assert run_rows(tmp_path, "raises dies works") == (1, [*failures, "measured"])
    first = saved(tmp_path)["rows"]
    hung = "it took more than 2 s, which --row-seconds allows"
    assert run_rows(tmp_path, "works works works hangs works", row_seconds=2) == (
        1,
        [*failures, "measured", hung, "measured"],
    )
    assert run_rows(tmp_path, "works " * 5, retry=True) == (0, ["measured"] * 5)
    assert saved(tmp_path)["rows"][2] == first[2]


def test_the_limit_stops_a_row_in_flight_and_the_next_command_begins_with_it(tmp_path, monkeypatch):
    def monotonic():
        """It stands still until the first row is saved, and then runs from just before the limit."""
        files = list(tmp_path.glob("*.json"))
        return Options.seconds - 0.5 + time.time() - files[0].stat().st_mtime if files else 0

    with monkeypatch.context() as patch:
        for module in (supervisor, worker):
            patch.setattr(module, "time", SimpleNamespace(monotonic=monotonic))
        assert run_rows(tmp_path, "works hangs works") == (0, ["measured"])
    (first,) = saved(tmp_path)["rows"]
    assert saved(tmp_path)["rows left"] == 2 and not psutil.pid_exists(first["pid"])
    assert run_rows(tmp_path, "dies works works") == (0, ["measured"] * 3)


def test_words_that_pick_no_row_are_refused(tmp_path):
    with pytest.raises(JspecError, match="No row has those words"):
        run_rows(tmp_path, "works", only=[["pallas", "nothing"]])


def test_the_plan_is_in_order_of_value_and_covers_every_method_and_family():
    import jax

    from experiments.gpu.script import plan
    from jspec.heads.random_weights import random_target
    from jspec.models.family_table import FAMILIES, family_of

    names = [names for names, _ in plan.rows(plan.FULL)]
    kinds = list(dict.fromkeys(what.partition(" of ")[0] for what, *_ in names))
    assert kinds[:5] == ["check kernels", "attention", "plain step", "round", "main job"]
    assert len(set(names)) == len(names) and names.index(("main job", "bench", "auto")) < 22
    timed = {what.removeprefix("round with ") for what, *_ in names} | {"eagle3", "match", "beam"}
    timed |= {arch for _, arch in plan.FULL.families.values()}
    assert timed >= {*plan.ARCHITECTURES, *plan.VERIFIERS, *plan.GROWTH_RULES, "ngram"}
    assert {"check rounds with rejection", "check rounds with block"} <= timed
    checked = "packed prefill", "shared prefixes", "setting back", "samples", "the shared n-gram store"
    assert {f"check {name}" for name in (*checked, "rounds with a node budget")} <= timed
    # Each config must build with this transformers, whose defaults complete it.
    built = {type(jax.eval_shape(partial(random_target, config))) for config in plan.TOYS.values()}
    assert built == set(map(family_of, FAMILIES))


@pytest.mark.slow
def test_a_bare_copy_of_the_checkout_rehearses_each_kind_of_row_and_resumes(tmp_path):
    copy, out = tmp_path / "copy", tmp_path / "out"
    listing = "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / name, copy / name)

    def rehearse(script, folder, *selections):
        command = [sys.executable, *script, "--rehearse", "--out", out, "--seconds", "3000", "--row-seconds", "3000"]
        command += [word for words in selections for word in ("--only", *words)]
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return [line.split(" | ")[0] for line in done.stdout.splitlines() if " | " in line]

    kernel_rows = [["check kernels of training bfloat16 pallas"], ["cudnn"], ["flex"], ["gather", "pallas"]]
    kernel_rows += [["attention 2 x", kernel] for kernel in ("pallas", "xla")]  # Latent attention too.
    assert len(rehearse([copy / "experiments/gpu/run.py"], tmp_path, *kernel_rows)) == 9
    first = saved(out)["rows"]
    model_rows = [["plain step a tiny Llama, 64 auto"], ["round a tiny Llama, 64 auto"], ["main job"]]
    model_rows += [["check rounds with ngram"], ["training step a tiny"]]
    resumed = rehearse(["-m", "experiments.gpu.run"], copy, *kernel_rows, *model_rows)
    assert resumed == ["plain step", "round", *["main job"] * 4, "training step", "check rounds with ngram"]

    found = saved(out)
    rows = {tuple(row["names"]): row for row in found["rows"]}
    assert found["rows"][:9] == first and found["device"] == "cpu" and len(found["ratios"]) == 2
    assert not [names for names, row in rows.items() if "failed" in row or ("skipped" in row and "flex" not in names)]
    assert rows["main job", "bench", "auto"]["plain_steps_per_round"] > 0
    assert not any("stages run again" in row for row in found["rows"])
