"""Random block heads, and what they should compute, in NumPy with no cache."""

import numpy as np
from flax import nnx

from jspec.heads.architectures import ARCHITECTURES
from jspec.heads.block import DFlashConfig, DSparkConfig
from jspec.models.weights import named_variables


def random_block_head(target, arch="dflash", vocabulary=True, **options):
    small = {"block_size": 4, "layers": 2, "taps": (0, 1, 2)} | ({"markov_rank": 4} if arch == "dspark" else {})
    config = (DSparkConfig if arch == "dspark" else DFlashConfig)(**small | options)
    ids = np.delete(np.arange(target.vocab_size), [0, 4, 9]) if vocabulary else None
    head, rng = ARCHITECTURES[arch](config, target, ids, nnx.Rngs(0)), np.random.default_rng(0)
    for variable in named_variables(head, nnx.Param).values():
        variable[...] += 0.2 * rng.normal(size=variable.shape).astype(np.float32)
    return head


def slow_block_logits(head, features, root):
    """[P, C], before any Markov correction."""
    return slow_block_states(head, features, root) @ np.asarray(head.lm_head.weight[...]).T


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

    context = norm(features @ weights["fc"].T, "hidden_norm")
    x = weights["embed_tokens"][[root] + [config.mask_token] * (config.block_size - 1)]
    for index in range(config.layers):
        own = f"layers.{index}"
        both = np.concatenate([context, norm(x, f"{own}.input_layernorm")])
        q, k, v = (
            (both @ weights[f"{own}.self_attn.{n}_proj"].T).reshape(len(both), -1, layer.head_size) for n in "qkv"
        )
        q, k = (rotated(norm(y, f"{own}.self_attn.{n}_norm"), positions) for y, n in ((q, "q"), (k, "k")))
        k, v = (np.repeat(y, layer.heads // layer.kv_heads, axis=1) for y in (k, v))
        scores = np.einsum("qhd,khd->hqk", q[start:], k) / np.sqrt(layer.head_size)
        behind, window = positions[start:, None] - positions, config.windows and config.windows[index]
        if window or config.causal:
            scores = np.where((behind >= 0) & (behind < (window or np.inf)), scores, -np.inf)
        attention = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
        x = x + np.einsum("hqk,khd->qhd", attention, v).reshape(len(x), -1) @ weights[f"{own}.self_attn.o_proj"].T
        gate, up = (
            norm(x, f"{own}.post_attention_layernorm") @ weights[f"{own}.mlp.{n}_proj"].T for n in ("gate", "up")
        )
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[f"{own}.mlp.down_proj"].T
    return norm(x, "norm")[not config.shifted :]


def slow_correction(head, before):
    markov = head.markov_head
    return (
        0 if markov is None else np.asarray(markov.markov_w2.weight[...]) @ np.asarray(markov.markov_w1.weight[before])
    )
