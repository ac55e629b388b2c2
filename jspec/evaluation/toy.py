"""Tiny random models, and a slow, cache-free account of what they should generate."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jspec.cache.attention import causal_mask
from jspec.cache.spec import StateSpec
from jspec.common.errors import unknown
from jspec.core.sampling import draw
from jspec.core.settings import Settings
from jspec.models.checkpoint import shapes_of
from jspec.models.config import complete_config
from jspec.models.model import Model
from jspec.models.origin import Origin
from jspec.models.weights import named_variables

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_RECURRENT = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_GEMMA_4 = {
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "num_kv_shared_layers": 1,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 64,
}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 24, "qk_nope_head_dim": 8, "qk_rope_head_dim": 16, "v_head_dim": 12}
_LATENT |= {"head_dim": 16, "n_routed_experts": 8, **_EXPERTS}
# By model_type, what a family's toy of three layers needs beyond a Llama's sizes.
TOY_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "qwen3_moe": {"num_experts": 6, **_EXPERTS},
    "qwen3_5_text": _RECURRENT,
    "qwen3_5_moe_text": {"num_experts": 6, "shared_expert_intermediate_size": 16, **_EXPERTS, **_RECURRENT},
    "gemma3_text": {"query_pre_attn_scalar": 24, **_SLIDING},
    "gemma4_text": {"global_head_dim": 32, "final_logit_softcapping": 4.0, **_GEMMA_4},
    "gpt_oss": {"num_local_experts": 6, "num_experts_per_tok": 2, **_SLIDING},
    "glm4_moe": {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5, **_EXPERTS},
    "deepseek_v3": {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2, **_LATENT},
    "glm4_moe_lite": _LATENT,
    "mimo": {},
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": None},
    "granitemoe": {"num_local_experts": 6, "attention_multiplier": 0.3, "residual_multiplier": 0.7},
}


def toy_model(
    vocab_size: int = 5, layers: int = 3, seed: int = 0, max_positions: int = 64, family: str = "llama"
) -> Model:
    """A random model whose next token depends strongly on the context."""
    config: dict[str, Any] = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    config |= {"vocab_size": vocab_size, "num_hidden_layers": layers, "max_position_embeddings": max_positions}
    if family not in TOY_FAMILIES:
        raise unknown("family", family, TOY_FAMILIES)
    config |= {"model_type": family, **TOY_FAMILIES[family]}
    if family != "llama":  # A Llama needs none of transformers' defaults, which take seconds to import.
        config = complete_config(config | {"head_dim": 16, "tie_word_embeddings": False}, family)
    model, rng = shapes_of(config, "float32"), np.random.default_rng(seed)
    for variable in named_variables(model).values():
        shape = variable.shape
        values = np.ones(shape) if len(shape) == 1 else rng.normal(size=shape) * 1.2 / np.sqrt(shape[-1])
        variable.set_value(jnp.asarray(values, np.float32))
    model.origin = Origin("the toy model")
    return model


@jax.jit
def _all_logits(model: Model, tokens: jax.Array) -> jax.Array:
    batch, length = tokens.shape
    positions, cache = jnp.tile(jnp.arange(length), (batch, 1)), model.init_cache(StateSpec(batch, length))
    return model.logits(model(tokens, positions, causal_mask(batch, length), cache)[0])


def next_logits(model: Model, contexts: Sequence[Sequence[int]]) -> np.ndarray:
    """The logits after each context, computed from nothing."""
    tokens = np.array([[*context, *[0] * (model.max_positions - len(context))] for context in contexts], np.int32)
    return np.asarray(_all_logits(model, tokens))[np.arange(len(contexts)), [len(context) - 1 for context in contexts]]


def exact_probs(logits: np.ndarray, context: Sequence[int], settings: Settings) -> np.ndarray:
    """The textbook sampling rules in NumPy, which share no code with the decoder's."""
    logits, seen, penalty = logits.astype(np.float64), np.unique(context), settings.repetition_penalty
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if settings.temperature == 0:
        return np.eye(len(logits))[logits.argmax()]
    probs = np.exp((logits - logits.max()) / settings.temperature)
    order = np.argsort(-probs)
    probs[order[settings.top_k or len(probs) :]] = 0
    probs /= probs.sum()
    probs[order[np.cumsum(probs[order]) - probs[order] >= settings.top_p]] = 0
    return probs / probs.sum()


def exact_distribution(model: Model, prompt: Sequence[int], settings: Settings) -> np.ndarray:
    """The probability of every output, with one axis per new token."""
    vocabulary, distribution = range(model.vocab_size), np.ones(())
    paths = [path for length in range(settings.max_new_tokens) for path in itertools.product(vocabulary, repeat=length)]
    logits = dict(zip(paths, next_logits(model, [[*prompt, *path] for path in paths]), strict=True))
    for length in range(settings.max_new_tokens):
        steps = [exact_probs(logits[path], [*prompt, *path], settings) for path in paths if len(path) == length]
        distribution = distribution[..., None] * np.reshape(steps, (*distribution.shape, -1))
    return distribution


def greedy_outputs(model: Model, prompts: Sequence[Sequence[int]], settings: Settings) -> list[list[int]]:
    return _outputs(model, prompts, settings, lambda _, probs: probs.argmax(axis=1))


draw_each = jax.jit(jax.vmap(draw))


def sampled_outputs(model: Model, prompts: Sequence[Sequence[int]], settings: Settings, keys: Any) -> list[list[int]]:
    """What plain decoding draws with each prompt's key."""
    return _outputs(model, prompts, settings, partial(draw_each, keys))


def _outputs(
    model: Model, prompts: Sequence[Sequence[int]], settings: Settings, choose: Callable[[np.ndarray, np.ndarray], Any]
) -> list[list[int]]:
    texts = [list(prompt) for prompt in prompts]
    for _ in range(settings.max_new_tokens):
        probs = [exact_probs(*row, settings) for row in zip(next_logits(model, texts), texts, strict=True)]
        chosen = choose(np.array([len(text) for text in texts]), np.array(probs))
        texts = [[*text, token] for text, token in zip(texts, chosen.tolist(), strict=True)]
    return [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]
