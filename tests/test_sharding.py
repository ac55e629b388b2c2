"""Four virtual devices, and two real processes, against one device."""

import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest

import jspec
from jspec.training.checkpoints import Checkpoints
from jspec.training.hosts import Hosts
from jspec.training.log import MetricsLog
from tests.support.decoding import ENDLESS, engine_for
from tests.support.faults import interrupted
from tests.support.models import checkpoint, make_drafter, random_prompts
from tests.support.paths import read_rows
from tests.support.training import CORPUS, config, tiny_corpus

WIDE = {"num_attention_heads": 8, "num_key_value_heads": 4}


def load(shape=None, **changes):
    mesh = shape and jax.make_mesh(shape, ("data", "model"))
    return jspec.load_target(checkpoint(**changes or WIDE), dtype="float32", mesh=mesh)


def losses(folder):
    return [row["loss"] for row in read_rows(folder / "metrics.jsonl")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "drafter", "kernel"),
    [((2, 2), "eagle+ngram", "pallas"), ((4, 1), "dspark", "xla"), ((1, 4), "model", "xla")],
)
def test_sharded_decoding_gives_the_same_tokens(shape, drafter, kernel, compilations):
    def engine(target, kernel):
        return engine_for(jspec.build_decoder(target, make_drafter(drafter, target), kernel=kernel))

    prompts, settings = random_prompts(6), [replace(ENDLESS, temperature=row % 2) for row in range(6)]
    expected, sharded = engine(load(), "xla").generate(prompts, settings), engine(load(shape), kernel)
    sharded.warm_up()
    compilations.clear()
    assert sharded.generate(prompts, settings) == expected
    assert not compilations
    weight = sharded.decoder.target.layers[0].mlp.down_proj.weight[...]
    assert weight.addressable_shards[0].data.shape == (32, 48 // shape[1])
    batch = sharded.regain_memory()
    batch.fit([], 4)
    assert batch.state.cache.layers[0].addressable_shards[0].data.shape[:2] == (4 // shape[0], 4 // shape[1])


@pytest.mark.slow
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


def test_an_address_turns_off_slurms_choice_of_gpus_and_leaves_binding_to_jax(monkeypatch):
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    Hosts("first:7700", 2, 1).connect()
    initialize.assert_called_once_with("first:7700", 2, 1, cluster_detection_method="deactivate")


def test_a_mesh_that_does_not_divide_the_heads():
    with pytest.raises(jspec.JspecError, match="over 4 devices does not divide the 2 heads and 1 key-value heads"):
        load((1, 4), seed=0)


@pytest.mark.slow
def test_two_processes_resume_after_a_kill_and_on_another_number_of_devices(tmp_path):
    tiny_corpus().save(tmp_path / "corpus")
    command = f"train --target {checkpoint()} --corpus {tmp_path}/corpus --arch.taps 0 1 2 --steps 120 --unroll 2"
    command += (
        " --batch-tokens 256 --features compute --checkpoint-every 20 --validation-samples 2 --validate-every 120"
    )
    environment = os.environ | {"XLA_FLAGS": os.environ["XLA_FLAGS"].replace("count=4", "count=1")}

    def start(out, count=2):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            environment["JAX_COORDINATOR_BIND_ADDRESS"] = f"127.0.0.1:{probe.getsockname()[1]}"
            hosts = f"--hosts.coordinator 127.0.0.1:{probe.getsockname()[1]} --hosts.count {count} --hosts.index"
        lines = (f"{command} --out {tmp_path / out} --data-parallel {count} {hosts} {index}" for index in range(count))
        return [subprocess.Popen([sys.executable, "-m", "jspec", *line.split()], env=environment) for line in lines]

    def finish(processes):
        try:
            assert not any(process.wait(300) for process in processes)
        finally:
            for process in processes:
                process.kill()

    finish(start("whole"))
    first, second = start("killed")
    while not (tmp_path / "killed/checkpoints/20").exists() and first.poll() is None:
        time.sleep(0.01)
    for process in (second, first):
        process.kill()
        process.wait()
    assert not (tmp_path / "killed/config.json").exists()
    shutil.copytree(tmp_path / "killed", tmp_path / "alone")
    finish(start("killed"))
    assert (tmp_path / "killed/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()
    finish(start("alone", count=1))
    assert losses(tmp_path / "alone")[:20] == losses(tmp_path / "whole")[:20]
    np.testing.assert_allclose(losses(tmp_path / "alone"), losses(tmp_path / "whole"), rtol=1e-2)
