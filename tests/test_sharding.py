"""Four virtual devices, and two real processes, against one device."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import replace

import jax
import numpy as np
import pytest

import jspec
from jspec.cli import main
from jspec.training.checkpoints import Checkpoints
from jspec.training.log import MetricsLog
from tests.support.decoding import ENDLESS, engine_for
from tests.support.faults import interrupted
from tests.support.models import checkpoint, make_drafter, random_prompts
from tests.support.paths import read_rows
from tests.support.training import CORPUS, config, tiny_corpus

WIDE = {"num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 2}


def load(shape=None, **changes):
    mesh = shape and jax.make_mesh(shape, ("data", "model"))
    return jspec.load_target(checkpoint(**changes or WIDE), dtype="float32", mesh=mesh)


def losses(folder):
    return [row["loss"] for row in read_rows(folder / "metrics.jsonl")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "drafter", "kernel"),
    [
        ((2, 2), "eagle+ngram", "pallas"),
        ((2, 2), "dflash2+ngram", "auto"),
        ((4, 1), "dspark", "xla"),
        ((1, 4), "model", "xla"),
    ],
)
def test_sharded_decoding_gives_the_same_tokens(shape, drafter, kernel, compilations):
    def engine(target, kernel, **config):
        return engine_for(jspec.build_decoder(target, make_drafter(drafter, target), kernel=kernel), **config)

    prompts, settings = random_prompts(6), [replace(ENDLESS, temperature=row % 2) for row in range(6)]
    expected = engine(load(), "xla", smaller_batches=()).generate(prompts, settings)
    # In one case the batch also changes between sizes that do not divide over the devices.
    sizes = {"batch_size": 5, "smaller_batches": (1,)} if shape == (4, 1) else {"smaller_batches": ()}
    sharded = engine(load(shape), kernel, **sizes)
    sharded.warm_up()
    compilations.clear()
    assert sharded.generate(prompts, settings) == expected
    assert not compilations
    weight = sharded.decoder.target.layers[0].mlp.down_proj.weight[...]
    assert weight.addressable_shards[0].data.shape == (32, 48 // shape[1])
    pages = sharded.regain_memory().state.cache.layers[0].pages.addressable_shards[0].data
    assert (pages.shape[0], pages.shape[2]) == (1, 4 // shape[1])


@pytest.mark.slow
@pytest.mark.usefixtures("one_batch_size")
def test_a_corpus_and_a_replay_are_the_same_on_a_mesh():
    def work(target):
        corpus = jspec.build_corpus(target, 100, config=CORPUS, batch_size=4)
        decoder = jspec.build_decoder(target, make_drafter("eagle", target))
        return corpus.digest(), jspec.evaluate(decoder, random_prompts(4), ENDLESS, replay=True).samples

    assert work(load((2, 2))) == work(load())


@pytest.mark.slow
def test_sharded_training_gives_the_same_losses_with_the_kernels(tmp_path):
    jspec.train(load(), tiny_corpus(), config(), out=tmp_path / "one")
    jspec.train(load((2, 2)), tiny_corpus(), config(kernel="pallas"), out=tmp_path / "four")
    np.testing.assert_allclose(losses(tmp_path / "four"), losses(tmp_path / "one"), rtol=1e-4)


def test_each_device_holds_a_part_of_what_is_learned_and_another_mesh_resumes_it(tmp_path, monkeypatch):
    run, held = config(checkpoint_every=5), []
    monkeypatch.setattr(
        Checkpoints, "save", lambda *args, save=Checkpoints.save: held.append(shares(args[2])) or save(*args)
    )

    def shares(learned):
        return {leaf.addressable_shards[0].data.size / leaf.size for leaf in jax.tree.leaves(learned) if leaf.ndim}

    interrupted(
        monkeypatch, MetricsLog, "add", 7, lambda: jspec.train(load((2, 2)), tiny_corpus(), run, out=tmp_path / "a")
    )
    jspec.train(load(), tiny_corpus(), run, out=tmp_path / "a")
    assert held == [{0.25}, {1}]
    jspec.train(load(), tiny_corpus(), run, out=tmp_path / "b")
    np.testing.assert_allclose(losses(tmp_path / "a"), losses(tmp_path / "b"), rtol=1e-4)


def test_a_mesh_that_does_not_divide_the_heads():
    with pytest.raises(jspec.JspecError, match="over 4 devices does not divide the 2 heads and 1 key-value heads"):
        load((1, 4), seed=0)


@pytest.mark.slow
def test_two_processes_resume_after_a_kill_and_on_another_number_of_devices(tmp_path):
    tiny_corpus().save(tmp_path / "corpus")
    command = f"train --corpus {tmp_path}/corpus --recipe plain --arch.taps 0 1 2 --steps 40 --unroll 2"
    command += " --batch-tokens 256 --features compute --checkpoint-every 10"
    command += " --validation-samples 1 --validation-depth 1 --validate-every 40"
    environment = os.environ | {"XLA_FLAGS": os.environ["XLA_FLAGS"].replace("count=4", "count=1")}
    out = tmp_path / "killed"

    @contextlib.contextmanager
    def two_processes():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            hosts = f"--hosts.coordinator 127.0.0.1:{probe.getsockname()[1]} --hosts.count 2 --hosts.index"
        lines = (f"{command} --out {out} --data-parallel 2 {hosts} {index}" for index in range(2))
        processes = [subprocess.Popen([sys.executable, "-m", "jspec", *one.split()], env=environment) for one in lines]
        try:
            yield processes
        finally:
            for process in reversed(processes):
                process.kill()
                process.wait()

    with two_processes() as (first, _):
        while not (out / "checkpoints/20").exists() and first.poll() is None:
            time.sleep(0.01)
    assert not (out / "config.json").exists()
    # Going back a checkpoint has the resumed run take steps again that the first has logged.
    oldest, *newer = sorted(int(path.name) for path in (out / "checkpoints").iterdir() if path.name.isdigit())
    for step in newer:
        shutil.rmtree(out / f"checkpoints/{step}")
    before = losses(shutil.copytree(out, tmp_path / "alone"))
    with two_processes() as processes:
        assert not any(process.wait(300) for process in processes)
    assert len(before) >= oldest + 10 and losses(out)[: len(before)] == before
    assert main(f"{command} --out {tmp_path}/alone".split()) == 0
    np.testing.assert_allclose(losses(tmp_path / "alone"), losses(out), rtol=1e-2)
