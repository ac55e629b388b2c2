"""Random block heads, and what they should compute, in NumPy with no cache."""

import numpy as np
from flax import nnx
from scipy.special import log_softmax

from jspec.heads.architectures import ARCHITECTURES
from jspec.heads.block import DFlashConfig, DSparkConfig
from jspec.heads.dflash2 import DFlash2Config
from jspec.models.weights import named_variables

SMALL = {
    "dflash": (DFlashConfig, {}),
    "dflash2": (DFlash2Config, {"selector_rank": 4, "selector_top_k": 5, "conv_group_size": 8}),
    "dspark": (DSparkConfig, {"markov_rank": 4}),
}
SCALED = {"input_embedding_scale": 1.5, "output_multiplier": 0.8, "final_logit_softcapping": 3.0}


def random_block_head(target, arch="dflash", vocabulary=True, **options):
    config_class, small = SMALL[arch]
    config = config_class(**{"block_size": 4, "layers": 2, "taps": (0, 1, 2)} | small | options)
    ids = np.delete(np.arange(target.vocab_size), [0, 4, 9]) if vocabulary else None
    head, rng = ARCHITECTURES[arch](config, target, ids, nnx.Rngs(0)), np.random.default_rng(0)
    for variable in named_variables(head, nnx.Param).values():
        variable[...] += 0.2 * rng.normal(size=variable.shape).astype(np.float32)
    return head


def slow_block_logits(head, features, root):
    """[P, C], before any Markov correction or selector."""
    return _logits_of(head, slow_block_states(head, features, root))


def _logits_of(head, states):
    logits = states @ np.asarray(head.lm_head.weight[...]).T * (head.config.output_multiplier or 1)
    return cap * np.tanh(logits / cap) if (cap := head.config.final_logit_softcapping) else logits


def slow_scores(head, state, before):
    """[C], every token's logit at the slot with this `state` [H], with what the token `before` adds to it."""
    scores = _logits_of(head, state) + slow_correction(head, before)
    if selector := getattr(head, "candidate_selector", None):
        projected = np.asarray(selector.hidden_projection.weight[...]) @ state
        pair = np.asarray(selector.predecessor_codebook[...])[before] * projected
        scores = scores + np.asarray(selector.successor_codebook[...]) @ pair
    return scores


def slow_log_probs(head, state, before):
    """[C], what the head proposes there."""
    scores = slow_scores(head, state, before)
    scores[np.argsort(-_logits_of(head, state))[getattr(head.config, "selector_top_k", len(scores)) :]] = -np.inf
    return log_softmax(scores)


def slow_block_states(head, features, root):
    """[P, H], for a root that follows the tokens with these `features` [T, F]."""
    weights = {
        name.removesuffix(".weight"): np.asarray(value[...], float) for name, value in named_variables(head).items()
    }
    config, layer, start = head.config, head.layer_config, len(features)
    positions = np.arange(start + config.block_size)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + layer.norm_eps) * weights[name]

    def rotated(x, at):
        angles = at[:, None, None] * layer.rope.theta ** -np.linspace(0, 1, layer.head_size // 2, endpoint=False)
        a, b = np.split(x, 2, axis=-1)
        return np.concatenate([a * np.cos(angles) - b * np.sin(angles), b * np.cos(angles) + a * np.sin(angles)], -1)

    def convolved(x, normed, name, side):
        if f"{name}.base_kernel" not in weights:
            return x
        base, found = weights[f"{name}.base_kernel"], np.zeros_like(x)
        for slot, back in np.ndindex(len(x), base.shape[1]):
            own = (weights[f"{name}.kernel_projection"] @ normed[slot]).reshape(2, base.shape[1], -1)[side, back]
            kernel = base[side, back] + own[np.arange(x.shape[1]) // config.conv_group_size]
            found[slot] += kernel * x[slot - back] * (slot >= back)
        return found

    context = norm(features @ weights["fc"].T, "hidden_norm")
    x = weights["embed_tokens"][[root] + [config.mask_token] * (config.block_size - 1)]
    x = x * (config.input_embedding_scale or 1)
    for index in range(config.layers):
        own = f"layers.{index}"
        normed = norm(x, f"{own}.input_layernorm")
        both = np.concatenate([context, convolved(normed, normed, f"{own}.attention_conv", 0)])
        q, k, v = (
            (both @ weights[f"{own}.self_attn.{n}_proj"].T).reshape(len(both), -1, layer.head_size) for n in "qkv"
        )
        q, k = (rotated(norm(y, f"{own}.self_attn.{n}_norm"), positions) for y, n in ((q, "q"), (k, "k")))
        k, v = (np.repeat(y, layer.heads // layer.kv_heads, axis=1) for y in (k, v))
        scores = np.einsum("qhd,khd->hqk", q[start:], k) / np.sqrt(layer.head_size)
        behind, window = positions[start:, None] - positions, config.windows and config.windows[index]
        is_causal = config.causal or bool(window and config.causal_windows in (None, True))
        scores = np.where(((behind >= 0) | (not is_causal)) & (behind < (window or np.inf)), scores, -np.inf)
        attention = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
        mixed = np.einsum("hqk,khd->qhd", attention, v).reshape(len(x), -1) @ weights[f"{own}.self_attn.o_proj"].T
        x = x + convolved(mixed, normed, f"{own}.attention_conv", 1)
        normed = norm(x, f"{own}.post_attention_layernorm")
        inputs = convolved(normed, normed, f"{own}.mlp_conv", 0)
        gate, up = (inputs @ weights[f"{own}.mlp.{n}_proj"].T for n in ("gate", "up"))
        added = (gate / (1 + np.exp(-gate)) * up) @ weights[f"{own}.mlp.down_proj"].T
        x = x + convolved(added, normed, f"{own}.mlp_conv", 1)
    return norm(x, "norm")[not config.shifted :]


def slow_correction(head, before):
    markov = head.markov_head
    return (
        0 if markov is None else np.asarray(markov.markov_w2.weight[...]) @ np.asarray(markov.markov_w1.weight[before])
    )
