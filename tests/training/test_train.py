import json
import os
import resource
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jspec
from jspec.cli import main
from jspec.hidden_states.local import LocalSource
from jspec.models.weights import weights_digest
from jspec.training import loop
from jspec.training.log import MetricsLog
from tests.support.decoding import engine_for
from tests.support.faults import interrupted
from tests.support.heads import draft_logits
from tests.support.marks import slow
from tests.support.models import checkpoint, random_head, tiny_target
from tests.support.paths import read_rows
from tests.support.training import CORPUS, config, tiny_corpus

pytestmark = pytest.mark.usefixtures("one_batch_size")


def losses(folder):
    return [row["loss"] for row in read_rows(folder / "metrics.jsonl")]


@pytest.fixture(scope="module")
def whole(target, tmp_path_factory):
    """A run that nothing interrupts."""
    folder = tmp_path_factory.mktemp("whole")
    jspec.train(target, tiny_corpus(), config(), out=folder)
    return folder


@pytest.mark.parametrize(
    "arch", [{}, *slow({"arch": "eagle1", "arch_options": {}, "input_noise": 0.0, "loss": "cross_entropy"})]
)
def test_eight_samples_are_learned_saved_loaded_and_decoded_near_the_maximum(target, tmp_path, arch):
    samples = [sample for sample in tiny_corpus().samples if sample.supervised.sum() == 12][:8]
    recipe = config(steps=250, unroll=3, draft_vocab=24, learning_rate=1e-2, checkpoint_every=400, **arch)
    jspec.train(target, jspec.Corpus(samples), recipe, out=tmp_path)
    decoder = jspec.build_decoder(target, "eagle", depth=3, width=1, drafter_options={"draft": str(tmp_path)})
    prompts = [sample.token_ids[: sample.spans[0][0]].tolist() for sample in samples]
    decoded = engine_for(decoder, batch_size=1).generate(prompts, jspec.Settings(max_new_tokens=9))
    assert len(decoded) == 8 and np.mean([count for sample in decoded for count in sample.rounds]) > 3.4


def test_a_killed_run_resumes_bit_for_bit_past_a_half_written_checkpoint(target, whole, tmp_path, monkeypatch):
    def run():
        return jspec.train(target, tiny_corpus(), config(checkpoint_every=5), out=tmp_path)

    interrupted(monkeypatch, MetricsLog, "add", 7, run)
    (tmp_path / "checkpoints/10.orbax-checkpoint-tmp").mkdir()
    run()
    assert (tmp_path / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    assert losses(tmp_path) == losses(whole)


@pytest.mark.parametrize(("number", "stop"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_a_checkpoint(target, tmp_path, monkeypatch, number, stop):
    monkeypatch.setattr(MetricsLog, "add", lambda _, row: row["step"] == 2 and os.kill(os.getpid(), number))
    with pytest.raises(stop):
        jspec.train(target, tiny_corpus(), config(), out=tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["3"]


def test_a_full_disk_stops_with_the_last_checkpoint_intact(target, tmp_path, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=0 if (tmp_path / "checkpoints/4").exists() else 10**9)
    )
    with pytest.raises(jspec.JspecError, match=r"last good checkpoint \(step 4\) is intact"):
        jspec.train(target, tiny_corpus(), config(checkpoint_every=4), out=tmp_path)


def test_a_loss_that_is_not_finite_stops_training(target):
    with pytest.raises(jspec.JspecError, match="not finite at step 1"):
        jspec.train(target, tiny_corpus(), config(), loss=lambda draft, _: jnp.log(-(draft.logits[:, 0] ** 2)))


@pytest.mark.parametrize("name", ["taps[2,4]", "plain"])
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_truncated_checkpoint_gives_way_to_the_one_before(target, name, tmp_path, capsys):
    run, out = config(checkpoint_every=5), tmp_path / name
    jspec.train(target, tiny_corpus(), run, out=out)
    whole = (out / "model.safetensors").read_bytes()
    (out / "config.json").unlink()
    largest = max((path for path in (out / "checkpoints/10").rglob("*") if path.is_file()), key=os.path.getsize)
    largest.write_bytes(largest.read_bytes()[:100])
    jspec.train(target, tiny_corpus(), run, out=out)
    said = capsys.readouterr().err
    assert "step 10 cannot be read" in said and "Resuming from step 5" in said and "Traceback" not in said
    assert (out / "model.safetensors").read_bytes() == whole


def test_a_damaged_or_missing_file_of_a_feature_cache_is_made_again(target, tmp_path):
    run = config(features="cache", feature_folder=str(tmp_path))
    expected = weights_digest(jspec.train(target, tiny_corpus(), run))
    gone, short, zeroed, *_ = sorted(tmp_path.glob("*/*.safetensors"))
    gone.unlink()
    short.write_bytes(short.read_bytes()[:-9])
    zeroed.write_bytes(zeroed.read_bytes()[:-200] + bytes(200))
    assert weights_digest(jspec.train(target, tiny_corpus(), run)) == expected


def test_other_settings_are_refused(target, whole):
    with pytest.raises(jspec.JspecError, match="seed was 0 and is now 1"):
        jspec.train(target, tiny_corpus(), config(seed=1), out=whole)


def test_a_run_is_known_wherever_it_and_its_first_head_and_its_loss_lie(target, whole, tmp_path, capsys):
    def run(root, **changes):
        files = {"init": str(root / "first"), "loss": f"{root}/loss.py:own"}
        jspec.train(target, tiny_corpus(), config(steps=0, arch_options={}, **files | changes), out=root / "out")

    shutil.copytree(whole, tmp_path / "here/first")
    (tmp_path / "here/loss.py").write_text("def own(draft, target):\n    return draft.logits[:, 0]\n")
    run(tmp_path / "here")
    moved = (tmp_path / "here").rename(tmp_path / "there")
    run(moved)
    assert "already trained" in capsys.readouterr().err
    jspec.save_head(random_head(target), tmp_path / "other")
    with pytest.raises(jspec.JspecError, match="first_weights was"):
        run(moved, init=str(tmp_path / "other"))


def test_a_first_release_run_of_an_own_head_stays_finished_with_options_left_out(tmp_path, capsys):
    """From Python, that release stored only the options that were given."""
    first = Path(__file__).parents[1] / "release/6d2745a"
    own = {"arch": f"{first}/plugins/two_layers.py:TwoLayers", "arch_options": {}, "steps": 0}
    target, out = tiny_target(num_hidden_layers=6), tmp_path / "out"
    corpus = jspec.Corpus(tiny_corpus().samples)
    jspec.train(target, corpus, config(**own), out=out)
    now, then = (json.loads((one / "training.json").read_text())["settings"] for one in (out, first / "head"))
    header = {"format_version": 1, "settings": {key: now.get(key) for key in then} | own}
    (out / "training.json").write_text(json.dumps(header))
    with pytest.raises(jspec.JspecError, match="tap was None and is now 1"):
        jspec.train(target, corpus, config(**own | {"arch_options": {"tap": 1}}), out=out)
    for _ in range(2):  # The first rewrites the header.
        jspec.train(target, corpus, config(**own), out=out)
        assert "already trained" in capsys.readouterr().err


def test_an_idle_option_is_named_even_at_its_default_value(capsys):
    jspec.TrainConfig(validate_every=200, clip_norm=1.0).warn_of_idle_options(20, False, own_optimizer=True)
    said = capsys.readouterr().err
    assert "validate_every has no effect" in said and "clip_norm has no effect" in said and "betas" not in said


def test_a_warm_start_of_no_steps_changes_nothing(target, tmp_path):
    head = random_head(target, own_lm_head=True)
    jspec.save_head(head, tmp_path)
    again = jspec.train(target, tiny_corpus(), config(steps=0, arch_options={}, init=str(tmp_path), draft_vocab=5))
    assert weights_digest(again) == weights_digest(head)
    np.testing.assert_array_equal(draft_logits(again), draft_logits(head))


@pytest.mark.parametrize(
    ("changes", "tolerance"), [({"accumulate": 2, "remat": True}, 1e-4), ({"features": "cache"}, 2e-2)]
)
def test_ways_to_save_memory_or_time_give_the_same_losses(target, whole, tmp_path, changes, tolerance):
    jspec.train(target, tiny_corpus(), config(**changes), out=tmp_path)
    np.testing.assert_allclose(losses(tmp_path), losses(whole), rtol=tolerance)
    assert not (tmp_path / "features").exists()


def test_a_feature_cache_is_refused_if_it_will_not_fit(target, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(jspec.JspecError, match=r"The feature cache needs [\d.]+ MB"):
        jspec.train(target, tiny_corpus(), config(features="cache"))


def test_features_stored_with_a_corpus_spare_training_the_target(target, whole, tmp_path, monkeypatch, capsys):
    folder = str(tmp_path / "features")
    corpus = jspec.build_corpus(target, 300, config=CORPUS, batch_size=4, feature_folder=folder, feature_taps=(2, 0, 1))
    monkeypatch.setattr(LocalSource, "_run", None)
    jspec.train(target, corpus, config(features="auto", feature_folder=folder), out=tmp_path / "head")
    assert "which takes 0.0 MB more" in capsys.readouterr().err
    np.testing.assert_allclose(losses(tmp_path / "head"), losses(whole), rtol=2e-2)


def test_bfloat16_with_muon_learns_in_float32_weights(tmp_path):
    import safetensors.numpy

    target = jspec.load_target(checkpoint(), dtype="bfloat16")
    head = jspec.train(
        target, tiny_corpus(), config(steps=40, optimizer="muon", loss="acceptance", sampled_vocab=18), out=tmp_path
    )
    assert head.fc.weight.dtype == jnp.bfloat16 and np.mean(losses(tmp_path)[-5:]) < 0.8 * losses(tmp_path)[0]
    assert safetensors.numpy.load_file(tmp_path / "model.safetensors")["fc.weight"].dtype == np.float32


@pytest.mark.slow
def test_held_out_acceptance_is_the_live_decoders(target, tmp_path):
    corpus = tiny_corpus()
    head = jspec.train(target, corpus, config(validation_samples=4, validate_every=5, tensorboard=True), out=tmp_path)
    logged = {row["step"]: row["acceptance_length"] for row in read_rows(tmp_path / "metrics.jsonl") if len(row) > 5}
    prompts = [sample.token_ids[: sample.spans[0][0]] for sample in corpus.samples[:4]]
    live = jspec.evaluate(
        jspec.build_decoder(target, jspec.EagleDrafter(head)), prompts, replace(jspec.Settings(), max_new_tokens=12)
    )
    assert logged.keys() == {0, 5, 10} and logged[10] == live.acceptance_length
    assert (tmp_path / "learning_curve.png").exists() and any((tmp_path / "tensorboard").iterdir())


@pytest.mark.slow
def test_a_run_that_ends_worse_says_so_and_keeps_its_best_head(target, tmp_path, capsys):
    corpus, seen = tiny_corpus(), []
    good = jspec.train(target, corpus, config(steps=60, learning_rate=1e-2))
    (tmp_path / "held.txt").write_text("hi\na cab\n")
    tree = {"validation_depth": 2, "validation_width": 1}
    run = config(steps=2, arch_options={}, validation_prompts=str(tmp_path / "held.txt"), **tree)
    jspec.train(
        target, corpus, run, init=good, optimizer=optax.sgd(-300.0), out=tmp_path / "out", on_metrics=seen.append
    )
    assert "ended worse than it began" in capsys.readouterr().err
    assert seen == read_rows(tmp_path / "out/metrics.jsonl") and [row["step"] for row in seen] == [0, 1, 2]
    best = jspec.load_head(tmp_path / "out/best", target)
    np.testing.assert_array_equal(draft_logits(best), draft_logits(good))
    assert 1 < seen[0]["acceptance_length"] <= 3 and len(jspec.Corpus.load(tmp_path / "out/validation")) == 2
    with pytest.raises(jspec.JspecError, match="own_optimizer was"):
        jspec.train(target, corpus, run, init=good, optimizer=optax.sgd(-200.0), out=tmp_path / "out")


def test_epochs_count_only_rows_with_something_to_learn(target, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock())
    late = [jspec.CorpusSample(np.arange(80) % 20, ((70, 80),))] * 30
    corpus, run = tiny_corpus() + jspec.Corpus(late), config(steps=None, epochs=2, wandb="team/heads")
    jspec.train(target, corpus, run, out=tmp_path)
    rows = read_rows(tmp_path / "metrics.jsonl")
    assert f"30 of {len(corpus)} samples are left out" in capsys.readouterr().err and min(losses(tmp_path)) > 1
    assert rows[-2]["tokens"] < 2 * tiny_corpus().tokens <= rows[-1]["tokens"]
    assert [call.args[0]["loss"] for call in wandb.init().log.call_args_list] == losses(tmp_path)
    assert wandb.init().log.call_args.args[0]["tokens"] == rows[-1]["tokens"]
    assert wandb.init.call_args_list[0].kwargs.items() >= {"entity": "team", "project": "heads"}.items()


def test_the_schedule_and_the_optimisers_options():
    released = optax.warmup_cosine_decay_schedule(1.5e-3 / 20, 1.5e-3, 50, 1000, 1.5e-3 / 20)
    np.testing.assert_allclose(jspec.TrainConfig().schedule()(np.arange(1000)), released(np.arange(1000)), rtol=1e-5)
    run = jspec.TrainConfig(steps=20, learning_rate=1.0, warmup_steps=10, lr_schedule="linear")
    np.testing.assert_allclose(run.schedule()(np.array([0, 10, 15, 20])), [0.05, 1, 0.525, 0.05], rtol=1e-5)
    run = replace(run, warmup_steps=0, lr_schedule="constant", betas=(0.5, 0.6), clip_norm=3.0, weight_decay=0.1)
    theirs = optax.chain(optax.clip_by_global_norm(3.0), optax.adamw(1.0, 0.5, 0.6, weight_decay=0.1))

    def second_update(optimizer):
        state = optimizer.update(jnp.array([9.0]), optimizer.init(jnp.ones(1)), jnp.ones(1))[1]
        return optimizer.update(jnp.array([-2.0]), state, jnp.ones(1))[0]

    np.testing.assert_allclose(second_update(run.build_optimizer()), second_update(theirs))


def test_a_step_is_queued_before_the_metrics_of_the_one_before_are_read(target, monkeypatch):
    events, step = [], loop.train_step
    monkeypatch.setattr(loop, "train_step", lambda *arguments: events.append("queued") or step(*arguments))
    jspec.train(target, tiny_corpus(), config(), on_metrics=lambda row: events.append(row["step"]))
    assert events[:6] == ["queued", "queued", 1, "queued", 2, "queued"] and events[-3:] == ["queued", 9, 10]


def test_a_finished_run_is_extended_and_keeps_its_head_until_then(target, whole, tmp_path, monkeypatch):
    out = shutil.copytree(whole, tmp_path / "run")
    before = (out / "model.safetensors").read_bytes()
    interrupted(
        monkeypatch, MetricsLog, "add", 1, lambda: jspec.train(target, tiny_corpus(), config(steps=14), out=out)
    )
    assert (out / "model.safetensors").read_bytes() == before
    head = jspec.train(target, tiny_corpus(), config(steps=14), out=out)
    assert losses(out)[:10] == losses(whole) and len(losses(out)) == 14
    assert weights_digest(jspec.load_head(out, target)) == weights_digest(head)
    assert head.notes["training"].items() >= {"steps": 14, "extended_from": [10]}.items()

    monkeypatch.setattr(loop.Run, "fit", None)
    jspec.train(target, tiny_corpus(), config(steps=14), out=out)
    with pytest.raises(jspec.JspecError, match="steps was 14 and is now 10"):
        jspec.train(target, tiny_corpus(), config(), out=out)
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(jspec.JspecError, match="checkpoints are gone"):
        jspec.train(target, tiny_corpus(), config(steps=20), out=out)


def test_a_run_goes_on_with_its_own_defaults_when_the_best_ones_change(target, whole, monkeypatch, capsys):
    monkeypatch.setattr("jspec.training.recipes._RECIPES", {"plain": {"optimizer": "muon"}})
    jspec.train(target, tiny_corpus(), config(), out=whole)
    assert "already trained" in capsys.readouterr().err


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_warm_start_takes_the_tables_of_its_new_target(target, whole, tmp_path, is_stored):
    new = jax.tree.map(lambda weight: 1.5 * weight, target)
    init, run = jspec.load_head(whole, new if is_stored else target), config(steps=0, arch_options={})
    head = jspec.train(new, jspec.Corpus(tiny_corpus().samples), run, init=init, out=tmp_path)
    np.testing.assert_array_equal(head.embed_tokens.weight[...], new.embed_tokens.weight[...])
    np.testing.assert_array_equal(head.lm_head.weight[...], new.output_head.weight[...][head.token_ids()])
    assert weights_digest(jspec.load_head(tmp_path, new)) == weights_digest(head)


def test_training_deletes_only_its_own_files(target, tmp_path, monkeypatch):
    def run():
        jspec.train(target, tiny_corpus(), config(features="cache", checkpoint_every=2), out=tmp_path)

    interrupted(monkeypatch, MetricsLog, "add", 5, run)
    (cache,) = (tmp_path / "features").iterdir()
    folders = cache, "features/mine", "checkpoints/mine", "damaged-checkpoint-4", "best"
    mine = [tmp_path / folder / "mine.safetensors" for folder in folders]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    shutil.rmtree(tmp_path / "checkpoints/4/default")
    run()
    assert all(path.exists() for path in mine) and list(cache.iterdir()) == mine[:1]
    assert (tmp_path / "damaged-checkpoint-4-2").is_dir()


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_write_that_fails_midway_gives_one_message(target, whole, tmp_path, capfd, caplog):
    """A limit on the size of files stands in for a disk that fills after the check for room."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(row):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, before[1]))

    try:
        with pytest.raises(jspec.JspecError, match=r"Cannot write a checkpoint.*File too large.*Free some space"):
            jspec.train(target, tiny_corpus(), config(), out=tmp_path, on_metrics=fill_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "Traceback" not in capfd.readouterr().err and not [one for one in caplog.records if one.exc_info]
    jspec.train(target, tiny_corpus(), config(), out=tmp_path)
    assert losses(tmp_path) == losses(whole)


@pytest.mark.parametrize(("name", "message"), [("a/b/c", "ENTITY/PROJECT"), ("heads", "Weights & Biases: No key")])
def test_wandbs_errors_come_before_the_model_loads(name, message, monkeypatch, capsys):
    wandb = mock.Mock(Error=LookupError, **{"login.side_effect": LookupError("No key.")})
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    for command in ("train --corpus", "finetune --prompts"):
        assert main(f"{command} absent --target absent --wandb {name} --out absent".split()) == 2
        assert message in capsys.readouterr().err


def test_the_target_is_the_corpuss_or_else_the_heads(whole, tmp_path, monkeypatch):
    def target_of(line):
        monkeypatch.setattr("jspec.cli.train.train", train := mock.Mock())
        assert main(f"train {line} --out {tmp_path}/out".split()) == 0
        return train.call_args.args[0].origin.name, train.call_args.args[2].arch_options

    tiny_corpus().save(tmp_path / "known")
    jspec.Corpus(tiny_corpus().samples).save(tmp_path / "unknown")
    assert target_of(f"--corpus {tmp_path}/known --arch.no-wired") == (str(checkpoint()), {"wired": False})
    assert target_of(f"--corpus {tmp_path}/unknown --init {whole}") == (str(checkpoint()), {})


@pytest.mark.slow
def test_finetune_writes_a_corpus_and_trains_its_first_head_on_it(whole, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("hi\na cab\nbig\n")
    line = f"finetune --init {whole} --prompts {tmp_path}/prompts.txt --max-new-tokens 12 --out {tmp_path}/out"
    assert main(f"{line} --validation-samples 0 --optimizer adamw --batch-tokens 64 --unroll 1".split()) == 0
    settings = json.loads((tmp_path / "out/head/training.json").read_text())["settings"]
    assert settings["warm_start"] and settings["epochs"] == 2 and len(jspec.Corpus.load(tmp_path / "out/corpus")) == 3
    assert f"--draft {tmp_path}/out/head" in capsys.readouterr().out
