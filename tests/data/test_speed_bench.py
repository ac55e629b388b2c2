"""SPEED-Bench, on model-written rows in the layouts that NVIDIA's scripts write."""

import json
import statistics
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet
import pytest

import jspec
from jspec.evaluation.evaluate import describe_prompts
from jspec.report.contents import speed_bench
from jspec.workflows.grid import read_experiment
from tests.support.runs import simulated

PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE USING SPECDEC_BENCH"
ROWS = [
    {"question_id": f"{category}{n}", "category": category, "sub_category": None, "source": "here", "src_id": "1"}
    | {"turns": [f"Tell me of {category}, {n}.", "Go on."][: 1 + n % 2], "multiturn": bool(n % 2)}
    for category, count in (("coding", 4), ("math", 2), ("multilingual", 3))
    for n in range(count)
]


def for_model_optimizer(folder, rows=ROWS, config="qualitative"):
    (folder / "speed" / config).mkdir(parents=True)
    pa.parquet.write_table(pa.Table.from_pylist(rows), path := folder / "speed" / config / "test.parquet")
    return path


def for_nemo(folder, rows=ROWS, config="qualitative"):
    def line(row):
        messages = [{"role": "user", "content": turn} for turn in row["turns"]]
        return json.dumps({key: value for key, value in row.items() if key != "turns"} | {"messages": messages})

    (path := folder / f"{config}.jsonl").write_text("\n".join(map(line, rows)))
    return path


each_layout = pytest.mark.parametrize("write", [for_model_optimizer, for_nemo])


@each_layout
def test_both_layouts_give_every_turn_and_the_sets_own_subsets(write, tmp_path):
    def ids(path=tmp_path, **options):
        return [prompt.id for prompt in jspec.load_prompts(f"speed-bench:{path}", **options)]

    long = write(tmp_path, ROWS[:1], "throughput_8k")
    assert ids() == ["coding0"]
    write(tmp_path, ROWS[:2], "throughput_1k")
    with pytest.raises(jspec.JspecError, match=r"several configs .*throughput_1k.*throughput_8k"):
        ids()
    write(tmp_path)
    prompts = jspec.load_prompts(f"speed-bench:{tmp_path}")
    assert [(one.id, one.category, list(one.turns), one.system) for one in prompts] == [
        (row["question_id"], row["category"], row["turns"], None) for row in ROWS
    ]
    assert ids(long) == ids(long.parent if write is for_model_optimizer else long.with_suffix("")) == ["coding0"]
    assert ids(subset=5) == ["coding0", "coding1", "math0", "math1", "multilingual0"]
    assert ids(category="math") == ["math0", "math1"]
    with pytest.raises(jspec.JspecError, match="category"):  # Spec-Bench's name for some of the same categories.
        ids(category="mt_bench")
    (tmp_path / "run.toml").write_text('prompts = "speed-bench:."')
    assert jspec.load_prompts(read_experiment(tmp_path / "run.toml").cells[0]["prompts"]) == prompts


@each_layout
@pytest.mark.parametrize("turns", [[PLACEHOLDER], ["Hello.", PLACEHOLDER], [f"{PLACEHOLDER}\n\nYou are {{role}}."]])
def test_a_placeholder_is_refused_with_the_step_that_fills_it(write, turns, tmp_path):
    path = write(tmp_path, [ROWS[0], ROWS[1] | {"turns": turns}])
    for source in (f"speed-bench:{tmp_path}", path):
        with pytest.raises(jspec.JspecError, match=r"2: a turn is still a placeholder .*prepare_data\.py"):
            jspec.load_prompts(source)


def test_what_is_not_speed_bench_is_refused(tmp_path):
    (tmp_path / "other.jsonl").write_text('{"prompt": "Hello."}')
    for source in ("speed-bench", "speed-bench:", f"speed-bench:{tmp_path}", f"speed-bench:{tmp_path}/gone"):
        with pytest.raises(jspec.JspecError, match="Prepare it with"):
            jspec.load_prompts(source)
    with pytest.raises(jspec.JspecError, match="no row of SPEED-Bench"):
        jspec.load_prompts(f"speed-bench:{tmp_path}/other.jsonl")


def test_its_figure_is_a_mean_over_requests_of_the_steps_that_its_harness_sees(tmp_path):
    # Each turn's rounds, and whether it ended with an end token.
    requests = {
        ("a", "coding"): [([3, 4, 2], True), ([5, 1], True)],
        ("b", "coding"): [([2] * 20, False)],
        ("c", "math"): [([], True), ([4], False)],
    }
    steps = {"a": [1, 3, 4, 1, 1, 5], "b": [1] + [2] * 20, "c": [1, 4]}
    samples = [
        jspec.Sample(
            id, turn, category, [ord(id)], [0] * (1 + sum(rounds)), None, "stop" if ended else "length", rounds
        )
        for (id, category), turns in requests.items()
        for turn, (rounds, ended) in enumerate(turns)
    ]
    for_nemo(tmp_path)
    other = replace(simulated({"drafter": "ngram"}, []), samples=samples)
    described = describe_prompts(jspec.load_prompts(f"speed-bench:{tmp_path}"))
    replace(other, manifest=other.manifest | {"prompts": described}).save(tmp_path / "run")
    run = jspec.Results.load(tmp_path / "run")

    a, b, c = map(statistics.mean, steps.values())
    assert run.summary["speed_bench_length"] == pytest.approx((a + b + c) / 3)
    assert run.summary["speed_bench_by_category"] == pytest.approx({"coding": (a + b) / 2, "math": c})
    assert run.summary["per_prompt_by_category"] == pytest.approx({"coding": (3 + 2) / 2, "math": 4})
    assert [row[1] for row in speed_bench({"ngram": run}).rows] == ["coding", "math", "all"]
    table = jspec.paper_table({"ngram": run}, measure="speed_bench")
    assert table.columns == ["coding", "math", "mean"] and table.rows[0]["value"] == pytest.approx((a + b) / 2)
    assert run.summary["by_group"] == {} and list(other.summary["by_group"]) == ["mt_bench"]
    assert other.summary["speed_bench_length"] is None and not speed_bench({"ngram": other}).rows
