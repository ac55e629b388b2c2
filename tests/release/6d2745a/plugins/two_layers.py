# two_layers.py
from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx

import jspec


@dataclass(frozen=True)
class Config:
    tap: int = 5
    """The layer whose input is read, beside the last hidden state."""


class TwoLayers(jspec.Head):
    cache_layers = 2

    def __init__(self, config: Config, target, vocabulary, rngs):
        super().__init__(target, vocabulary)
        size = target.hidden_size
        self.taps = (config.tap, jspec.FINAL_TAP)
        self.fc, self.mix = jspec.Linear(2 * size, size, rngs), jspec.Linear(2 * size, size, rngs)
        self.layers = nnx.List([jspec.DecoderLayer(self.layer_config, index, rngs) for index in range(2)])
        self.norm = jspec.RMSNorm(size, 1e-6)

    def fuse(self, features):
        return self.fc(features)

    def __call__(self, tokens, hidden, positions, attend):
        hidden = self.mix(jnp.concatenate([self.embed_tokens(tokens), hidden], axis=-1))
        for layer in self.layers:
            hidden = layer(hidden, positions, attend)
        return self.norm(hidden)


def squared_error(draft: jspec.Prediction, target: jspec.Prediction):
    return jnp.mean((draft.logits - target.logits) ** 2, axis=-1)
