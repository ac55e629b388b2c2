import functools
import tempfile
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import jspec
from jspec.common.pytrees import Notes
from jspec.data.sample import CorpusSample
from jspec.training import unroll as module
from jspec.training.packing import pack
from tests.support.models import deep_checkpoint, random_head


def head_inputs(head, length=12):
    """Random tokens, and features for each."""
    rng, (hidden_size, vocab_size) = np.random.default_rng(0), head.target_sizes
    features = rng.normal(size=(1, length, len(head.taps) * hidden_size)).astype(np.float32)
    return rng.integers(0, vocab_size, length), features


def unroll(head, rows, features, steps):
    everywhere = np.broadcast_to(np.arange(rows.tokens.shape[1]), rows.tokens.shape)
    return module.predict(head, rows, features, steps, everywhere, "xla")


@jax.jit
def _logits(head, rows, features):
    return head.logits(unroll(head, rows, features, 2))[:, 0]


def draft_logits(head):
    """Two unroll steps on `head_inputs`. Entry [s, i] predicts token i + 1, and is defined for i > s."""
    tokens, features = head_inputs(head)
    return np.asarray(_logits(head, pack([CorpusSample(tokens, (), "")], len(tokens)), features))


@functools.cache
def shipping(name):
    """A stand-in for the package's folder of heads, with a random one for the deep checkpoint under this name."""
    target, folder = jspec.load_target(deep_checkpoint()), Path(tempfile.mkdtemp(dir=deep_checkpoint().parent))
    head = random_head(target)
    head.notes = nnx.static(Notes(target=target.identity() | {"name": name}))
    jspec.save_head(head, folder / "head@1", compact=True)
    return folder
