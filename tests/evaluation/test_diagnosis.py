"""Each answer against separate runs, or against the drafter's own trees."""

import functools
from collections import Counter
from dataclasses import replace

import pytest

import jspec
from jspec.cli import main
from tests.support.decoding import Scripted, decoder_for, greedy
from tests.support.families import target_of
from tests.support.marks import slow
from tests.support.models import make_drafter, random_prompts, tiny_target

pytestmark = pytest.mark.usefixtures("one_batch_size")
PROMPTS = [jspec.Prompt(id, (), "ab"[id % 2], tuple(ids)) for id, ids in enumerate(random_prompts(6))]
SETTINGS, CONFIG = jspec.Settings(max_new_tokens=24, end_tokens=()), jspec.EngineConfig(4, prefill_chunk=8)


def replay(decoder, diagnose="off", settings=SETTINGS, **options):
    return jspec.evaluate(decoder, PROMPTS, settings, CONFIG, replay=True, diagnose=diagnose, **options)


def with_tree(name, growth=None, *, nodes):
    drafter = make_drafter(name, tiny_target())
    return jspec.build_decoder(tiny_target(), drafter, growth=growth, depth=3, width=3, nodes=nodes)


@functools.cache
def diagnosed(name):
    return replay(decoder_for(name), "all", trace=6)


@pytest.mark.parametrize("name", ["ngram", *slow("dspark")])
def test_smaller_budgets_and_ceilings_equal_separate_runs(name):
    """With a width of 3. At 4, the whole tree would run for longer than all the rest takes."""
    found = jspec.Diagnosis(replay(with_tree(name, nodes=12), "all"))
    budgets, ceilings = found.by_nodes(), found.ceilings()
    assert (budgets[1], budgets[12]) == (1, found.results.acceptance_length) and 1 < budgets[3] < budgets[12]
    assert budgets[3] == replay(with_tree(name, nodes=3)).acceptance_length
    whole_tree = replay(with_tree(name, "best_first", nodes=1 + 3 + 9 + 27)).acceptance_length
    every_candidate = whole_tree if name == "dspark" else replay(with_tree(name, nodes=1 + 3 + 9 + 9)).acceptance_length
    assert (ceilings["unlimited_nodes"], ceilings["perfect_choice"]) == (every_candidate, whole_tree)
    assert whole_tree <= ceilings["no_vocabulary_limit"] <= 4 and found.results.findings["by_nodes_is_exact"]


def test_causes_agree_with_the_trees_and_the_heads_vocabulary():
    results = replay(decoder_for("eagle"), "causes", trace=6, settings=replace(SETTINGS, temperature=1.5))
    found, trees = jspec.Diagnosis(results), [tree for trace in results.traces for tree in trace["rounds"]]
    sayable = set(decoder_for("eagle").drafter.head.token_ids().tolist())
    for row, tree in zip(found.rounds(), trees, strict=True):
        children = [token for token, up in zip(tree["tokens"], tree["parents"], strict=True) if up == tree["path"][-1]]
        assert row["token"] == tree["emitted"][-1]
        if row["position"] + row["emitted"] == 24 or row["emitted"] == 4:
            assert row["cause"] == ("stop" if row["position"] + row["emitted"] == 24 else "depth")
        elif row["token"] not in sayable:
            assert row["cause"] == "vocabulary"
        else:
            assert row["rank"] >= len(children) and row["cause"] == ("pruned" if row["rank"] < 4 else "width")
    nodes = found.nodes()
    for above in (node for node in nodes if node["accepted"] and node["rank"] is not None):
        here = [one for one in nodes if (one["id"], one["round"]) == (above["id"], above["round"])]
        children = [one["node_token"] for one in here if one["parent"] == above["node"]]
        assert above["token"] not in children or children.index(above["token"]) == above["rank"]
    (shares,) = found.causes()
    assert shares["rounds"] == len(trees) and all(shares[cause] for cause in ("pruned", "width", "vocabulary", "stop"))
    assert [row["category"] for row in found.causes("category")] == ["a", "b"]
    by_depth = Counter(count for sample in found.results.samples for count in sample.rounds)
    assert [(row["emitted"], row["rounds"]) for row in found.causes("depth")] == sorted(by_depth.items())
    misses = [row["token"] for row in found.rounds() if row["cause"] not in ("stop", "depth")]
    assert found.missed_tokens()[0]["rounds"] == max(map(misses.count, misses))


def test_a_live_traced_run_says_the_same_and_adds_the_targets_probability():
    live = jspec.evaluate(decoder_for("ngram"), PROMPTS, replace(SETTINGS, logprobs=True), CONFIG, trace=6)
    ours, replayed = jspec.Diagnosis(live).rounds(), jspec.Diagnosis(diagnosed("ngram")).rounds()
    assert [row | {"target_prob": None} for row in ours] == replayed and all(
        0 < row["target_prob"] <= 1 for row in ours
    )
    assert live.details[0]["logprobs"] == pytest.approx(live.samples[0].logprobs, abs=1e-4)
    nodes = [node for node in jspec.Diagnosis(live).nodes() if node["depth"]]
    last = {sample.id: len(sample.rounds) - 1 for sample in live.samples}
    accepted = sum(node["accepted"] for node in nodes if node["round"] < last[node["id"]])
    assert sum(row["nodes"] * row["accepted"] for row in jspec.Diagnosis(live).calibration()) == pytest.approx(accepted)


@pytest.mark.slow
def test_a_merged_drafter_names_the_part_that_proposed_a_token():
    merged, alone = diagnosed("eagle+ngram"), jspec.Diagnosis(diagnosed("ngram")).rounds()
    of_ngram = {(row["id"], row["position"], row["emitted"]): row["proposed_by"] for row in alone}
    rows = [(row, (row["id"], row["position"], row["emitted"])) for row in jspec.Diagnosis(merged).rounds()]
    both = [("ngram" in str(row["proposed_by"]), bool(of_ngram[key])) for row, key in rows if key in of_ngram]
    assert set(both) == {(True, True), (False, False)} and not merged.findings["by_nodes_is_exact"]


def test_a_drafter_that_builds_its_own_tree_still_has_causes():
    prompt = list(PROMPTS[0].prompt_ids)
    decoder = jspec.build_decoder(tiny_target(), Scripted(prompt + greedy(prompt, 9)), depth=3, width=3, nodes=10)
    results = jspec.evaluate(decoder, PROMPTS[:1], SETTINGS, CONFIG, replay=True)
    assert results.details[0]["causes"][:3] == ["depth", "depth", "width"]


def test_a_question_that_the_run_cannot_answer_names_the_flag():
    bare = jspec.Diagnosis(replace(diagnosed("ngram"), findings={}, details=[], traces=[]))
    for ask, flag in ((bare.causes, "--replay or --trace"), (bare.ceilings, "--diagnose all"), (bare.nodes, "--trace")):
        with pytest.raises(jspec.JspecError, match=flag):
            ask()
    with pytest.raises(jspec.JspecError, match="--replay"):
        jspec.evaluate(decoder_for("ngram"), PROMPTS, diagnose="all")


def test_the_passage_where_two_runs_differ_most():
    def run(rounds):
        samples = [
            jspec.Sample(id, 0, None, [5], list(range(65)), None, "length", own) for id, own in enumerate(rounds)
        ]
        return replace(diagnosed("ngram"), samples=samples)

    ours, theirs = run([[2] * 32, [1] * 32 + [4] * 8, [1] * 64]), run([[1, 1] + [2] * 31, [1] * 64, [1] * 64])
    first, second = jspec.Diagnosis(ours).passages(theirs)
    assert (first["id"], first["position"], first["rounds_saved"], second["rounds_saved"]) == (1, 33, 24, 1)
    assert (len(first["ours"]), len(first["theirs"])) == (8, 32)


@pytest.mark.slow
def test_the_fastest_tree_and_the_report(tmp_path, capsys):
    results, decoder = diagnosed("ngram"), decoder_for("ngram")
    measured = jspec.RoundCosts.measure(decoder, [2], [12], PROMPTS)
    assert list(measured.seconds[2]) == [1, 12] and min(measured.seconds[2].values()) > 0
    costs = replace(measured, seconds={1: {1: 1.0, 3: 1.0, 12: 9.0}, 8: {1: 1.0, 3: 9.0}})
    found = jspec.Diagnosis(results)
    assert [(row["nodes"], row["speedup"]) for row in found.fastest_trees(costs)] == [(3, found.by_nodes()[3]), (1, 1)]
    results.save(tmp_path / "run"), costs.save(tmp_path / "costs.json")
    assert jspec.Diagnosis(jspec.Results.load(tmp_path / "run")).rounds() == found.rounds()
    line = f"report {tmp_path}/run --costs {tmp_path}/costs.json".split()
    assert main(line) == 0 and "|8|1|" in (tmp_path / "run/tables/fastest.md").read_text().replace(" ", "")
    replace(costs, method=costs.method | {"depth": 9}).save(tmp_path / "costs.json")
    assert main(line) == 2 and "no diagnosed run is of that method" in capsys.readouterr().err


@pytest.mark.slow
def test_a_recurrent_model_that_drafts_for_itself_ranks_every_token_first():
    target = target_of("qwen3_5_text", layers=2)
    decoder = jspec.build_decoder(target, jspec.ModelDrafter(target, target), depth=3, width=1)
    results = jspec.evaluate(decoder, PROMPTS[:1], replace(SETTINGS, logprobs=True), CONFIG, trace=1)
    (details,) = results.details
    assert set(details["ranks"]) == {0, None} and set(details["causes"]) == {"depth", "stop"}
    assert details["logprobs"] == pytest.approx(results.samples[0].logprobs, abs=1e-4)
