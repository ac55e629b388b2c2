"""Tune, write a corpus, train a head and measure it, as a user would, with the kernel "auto"."""

import tempfile
from functools import cached_property

import numpy as np

import jspec
from jspec.heads.random_weights import random_target
from jspec.workflows.tune import TuneOptions, tune_kernels


class MainJob:
    """Each stage is a row, so its time is kept whatever becomes of the next. A new process must make again what the
    earlier stages made, and the row then names those stages.
    """

    STAGES = "tune", "corpus", "train", "bench"

    def __init__(self, sizes):
        self._sizes, self._length = sizes, 4 * sizes.new_tokens + 16
        self._target = random_target(sizes.model | {"num_hidden_layers": sizes.job_layers})
        self._prompts = np.random.default_rng(0).integers(0, 512, (16, 16)).tolist()
        self._folder = tempfile.TemporaryDirectory()
        self._made = []

    def run(self, stage):
        before = len(self._made)
        figures = getattr(self, stage)()
        again = [one for one in self._made[before:] if one != stage]
        return figures | ({"stages run again": again} if again else {})

    def tune(self):
        shapes = TuneOptions(
            batch_sizes=(1,), max_lengths=(self._length,), nodes=(self._sizes.tree["nodes"],), trials=self._sizes.trials
        )
        seconds = {found.problem.kernel: found.seconds for found in tune_kernels(self._target, shapes)}
        assert all(seconds.values()), f"a kernel is wrong: {seconds}"
        return {"attention seconds": seconds}

    def corpus(self):
        return {"tokens": int(self._corpus.tokens)}

    def train(self):
        return {"kernel": self._decoder.kernel}

    def bench(self):
        settings = jspec.Settings(max_new_tokens=self._sizes.new_tokens)
        config = jspec.EngineConfig(max_length=self._length)
        summary = jspec.evaluate(self._decoder, self._prompts[:2], settings, config, baseline=True).summary
        kept = "acceptance_length", "identical_share", "plain_steps_per_round", "stage_seconds"
        return {"kernel": self._decoder.kernel, **{key: summary[key] for key in kept}}

    @cached_property
    def _corpus(self):
        tokens = self._sizes.new_tokens
        config = jspec.CorpusConfig(max_new_tokens=tokens, max_length=self._length, temperature=1.0)
        self._made.append("corpus")
        return jspec.build_corpus(
            self._target, 12 * tokens, self._prompts[2:], config, batch_size=self._sizes.job_batch
        )

    @cached_property
    def _decoder(self):
        """With the head that is trained here, read back from its files."""
        steps, rows = self._sizes.new_tokens, 4 * self._length
        config = jspec.TrainConfig(
            arch_options={"taps": (0, 1, 1)}, steps=steps, batch_tokens=rows, unroll=self._sizes.tree["depth"]
        )
        jspec.train(self._target, self._corpus, config, out=self._folder.name)
        self._made.append("train")
        return jspec.build_decoder(
            self._target, "head", drafter_options={"draft": self._folder.name}, **self._sizes.tree
        )
