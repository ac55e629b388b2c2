"""Targets and heads with random weights in real shapes, for timing with no download."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jspec.heads.eagle import Eagle3, Eagle3Config
from jspec.models.config import complete_config
from jspec.models.families.llama import Llama
from jspec.models.family_table import family_of
from jspec.models.model import Model
from jspec.models.weights import cast

LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_theta": 500_000,
}


def random_target(config: Mapping[str, Any], dtype: DTypeLike = "bfloat16") -> Model:
    """Under `jit`, the float32 weights never exist all at once."""
    family = config.get("model_type")
    build = partial(family_of(family), complete_config(config, family)) if family else partial(Llama, config)
    return jax.jit(lambda: cast(build(nnx.Rngs(jax.random.key(0, impl="rbg"))), dtype))()


def random_head(target: Model) -> Eagle3:
    """An EAGLE-3 head in float32. For Llama 3 it drafts 32,000 tokens, as the published heads do."""
    layers = len(target.layers)
    config = Eagle3Config(taps=(0, layers // 2, layers - 1), own_lm_head=True)
    return Eagle3(config, target, jnp.arange(min(32_000, target.vocab_size // 4)), nnx.Rngs(0))
