"""A trained EAGLE-3 head with other taps and another vocabulary, as a start for more training."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from flax import nnx

import jspec
from jspec.common.pytrees import Notes
from jspec.heads.eagle import Eagle3
from jspec.hidden_states.source import Source
from jspec.training.step import trainable, with_params


def carried_over(head: Eagle3, target: jspec.Model, taps: tuple[int, ...], vocabulary: np.ndarray | None) -> Eagle3:
    """Its output rows are the target's, so any vocabulary suits its weights. With other taps, `fc` needs a `refit`."""
    blank = Eagle3(replace(head.config, taps=taps), target, vocabulary, nnx.Rngs(0), head.layer_config)
    new = with_params(blank, trainable(head))
    new.notes = nnx.static(Notes(head.notes))
    return new


def refit(head: Eagle3, target: jspec.Model, source: Source, samples: list[jspec.CorpusSample]) -> None:
    """Change `fc`, whose first tap was the embedding, so that the new taps give nearly the same state."""
    weight, size = np.asarray(head.fc.weight[...]), target.hidden_size
    taps, embeddings = [], []
    for sample, features in zip(samples, source.read([one.token_ids for one in samples], head.taps), strict=True):
        # The first token's state is far larger than any other, and the last has none.
        taps.append(features[1:].astype(np.float32))
        embeddings.append(np.asarray(target.embed_tokens.weight[...])[sample.token_ids[1:-1]])
    inputs, wanted = np.concatenate(taps), np.concatenate(embeddings) @ weight[:, :size].T
    gram = (inputs.T @ inputs).astype(np.float64)
    fit = np.linalg.solve(gram + 1e-3 * np.diag(np.diag(gram)), inputs.T @ wanted).T
    head.fc.weight[...] = jnp.asarray(np.pad(weight[:, size:], ((0, 0), (size, 0))) + fit, jnp.float32)
