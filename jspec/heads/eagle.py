"""The EAGLE-3 and EAGLE-1 heads. EAGLE-2 is EAGLE-1's head with a dynamic tree."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from jspec.cache.attention import Attend
from jspec.common.errors import require
from jspec.common.half_width import Weight
from jspec.core.protocols import FINAL_TAP, Taps
from jspec.heads.head import Head
from jspec.heads.tap_scales import ScaledTaps
from jspec.heads.wiring import wire
from jspec.models.layers import DecoderLayer, Embedding, LayerConfig, Linear, RMSNorm
from jspec.models.outline import Outline
from jspec.models.rope import Rope


def default_taps(layers: int, wired: bool = False) -> Taps:
    return 0 if wired else 2, layers // 2, layers - 3


def plain_layer(target: Outline, rope_theta: float | None = None) -> LayerConfig:
    """Llama's layer with unscaled RoPE whatever the target has, since every head format can express that."""
    require(rope_theta is None or rope_theta > 1, "rope_theta must be above 1.")
    rope = Rope(rope_theta or target.layer_config.rope.theta)
    return replace(target.layer_config, rope=rope, qkv_bias=False, output_bias=False, mlp_bias=False, qk_norm=False)


@dataclass(frozen=True)
class Eagle3Config:
    taps: tuple[int, ...] | None = None
    """Layers whose input the head reads. The default is 2, L // 2 and L - 3."""
    own_lm_head: bool = False
    """Train the output rows, in place of using the target's."""
    norm_before_residual: bool = False
    """Use the normalised hidden state as the residual."""
    norm_before_fc: bool = False
    """One RMSNorm over all taps together."""
    fc_norm: bool = False
    """One RMSNorm for each tap."""
    norm_output: bool = False
    """Feed the state back after the final norm, not before it."""
    norm_logits: bool = True
    """Apply the final norm before the output head."""
    kv_heads: int | None = None
    """Key-value heads of its layer. The default is the target's, or with wired one for each head."""
    rope_theta: float | None = None
    """RoPE's base in its layer. The default is the target's. A larger one leaves more channels to match by content."""
    wired: bool = False
    """Start with attention that sees the newest token and copies from the context. The recipe small turns it on."""
    layers: int = 1
    """Decoder layers. Only the first is given the token's embedding."""
    windows: tuple[int, ...] = ()
    """For each layer, how many of the latest tokens it sees. 0 is all of them, which is the default."""


def can_be_wired(config: Eagle3Config, target: Outline, draft_tokens: int) -> bool:
    heads = target.layer_config.heads
    return (config.kv_heads or heads) == heads >= 3 and draft_tokens >= target.hidden_size


def _eagle3_layer(config: Eagle3Config, target: Outline) -> LayerConfig:
    layer = plain_layer(target, config.rope_theta)
    kv_heads = config.kv_heads or (layer.heads if config.wired else layer.kv_heads)
    require(kv_heads > 0 and layer.heads % kv_heads == 0, f"kv_heads must divide the {layer.heads} heads.")
    require(not config.wired or kv_heads == layer.heads >= 3, "wired needs 3 heads or more, and as many kv_heads.")
    return replace(layer, kv_heads=kv_heads)


class Eagle3Layer(DecoderLayer):
    def __init__(self, config: LayerConfig, rngs: nnx.Rngs):
        super().__init__(config, 0, rngs, inputs=2 * config.hidden_size)
        self.hidden_norm = RMSNorm(config.hidden_size, config.norm_eps)


class Eagle3(ScaledTaps, Head):
    """EAGLE-3 (Li et al., 2025, arXiv:2503.01840)."""

    drafter_name = "eagle"
    audit_options: ClassVar = {"taps": (0, 1, 2)}

    def __init__(
        self,
        config: Eagle3Config,
        target: Outline,
        vocabulary: Array | None,
        rngs: nnx.Rngs,
        layer_config: LayerConfig | None = None,
    ):
        fresh = layer_config is None  # A stored head brings its own layer, and weights to replace these.
        super().__init__(target, vocabulary, layer_config or _eagle3_layer(config, target))
        self.taps = config.taps or default_taps(len(target.layers), config.wired)
        require(
            config.taps or len(target.layers) >= 7,
            f"EAGLE-3's default taps need 7 layers, and {target.origin.name} has {len(target.layers)}. Set taps.",
        )
        target.check_taps(self.taps)
        self.config = replace(config, taps=self.taps)
        size, eps, tap_size = self.layer_config.hidden_size, self.layer_config.norm_eps, target.hidden_size
        features = len(self.taps) * tap_size
        self.input_norm = RMSNorm(features, eps) if config.norm_before_fc else None
        self.fc_norm = nnx.List([RMSNorm(tap_size, eps) for _ in self.taps] if config.fc_norm else [])
        self.fc = Linear(features, size, rngs)
        self.midlayer = Eagle3Layer(self.layer_config, rngs)
        require(config.layers >= 1, f"layers must be at least 1, not {config.layers}.")
        require(
            len(config.windows) in (0, config.layers), f"windows needs one number for each of {config.layers} layers."
        )
        self.cache_layers, self.windows = config.layers, tuple(config.windows)
        self.later_layers = nnx.List(
            [DecoderLayer(self.layer_config, index, rngs) for index in range(1, config.layers)]
        )
        self.norm = RMSNorm(size, eps)
        self.feature_scale = nnx.data(None)
        if size == tap_size:
            # Start near the target: its last tap passes through, into a scaled-down copy of its final norm.
            # Short runs learn much faster from here than from random weights.
            self.fc.weight[...] = 0.3 * self.fc.weight[...] + jnp.eye(size, features, features - size)
            self.norm.weight[...] = 0.3 * target.final_gain
        if config.wired and fresh:
            require(len(self.token_ids()) >= size, f"wired needs a draft vocabulary of at least {size} tokens.")
            embeddings = np.asarray(self.embed_tokens(self.token_ids()), np.float32)
            rows = np.asarray(self.lm_head.weight[...] * self.norm.weight[...], np.float32)
            fc = wire(np.asarray(self.fc.weight[...]), self.midlayer.self_attn, embeddings, rows)
            self.fc.weight[...] = jnp.asarray(fc)
        if config.own_lm_head:
            rows = self.lm_head.weight[...]
            same_size = size == tap_size
            self.lm_head = Embedding(Weight(rows)) if same_size else Embedding.random(len(rows), size, rngs)

    def _fc_input(self, features: Array) -> Array:
        if self.input_norm is not None:
            features = self.input_norm(features)
        if self.config.fc_norm:
            taps = jnp.split(features, len(self.taps), axis=-1)
            features = jnp.concatenate([norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)], axis=-1)
        return features

    def fuse(self, features: Array) -> Array:
        return self.fc(self.scaled(features))

    def __call__(self, tokens: Array, hidden: Array, positions: Array, attend: Attend) -> Array:
        layer = self.midlayer
        normed = layer.hidden_norm(hidden)
        both = jnp.concatenate([layer.norm_input(self.embed_tokens(tokens)), normed], axis=-1)
        out = layer.update(normed if self.config.norm_before_residual else hidden, both, positions, attend)
        for later in self.later_layers:
            out = later(out, positions, attend)
        return self.norm(out) if self.config.norm_output else out

    def logits(self, hidden: Array) -> Array:
        needs_norm = self.config.norm_logits and not self.config.norm_output
        return self.lm_head.logits(self.norm(hidden) if needs_norm else hidden)


@dataclass(frozen=True)
class Eagle1Config:
    bias: bool = True
    """Give `fc` a bias."""
    layers: int = 1
    """Decoder layers."""


class Eagle1(Head):
    """EAGLE (Li et al., 2024, arXiv:2401.15077)."""

    taps = (FINAL_TAP,)
    drafter_name = "eagle"
    default_loss = "eagle1"
    default_input_noise = 0.1

    def __init__(
        self,
        config: Eagle1Config,
        target: Outline,
        vocabulary: Array | None,
        rngs: nnx.Rngs,
        layer_config: LayerConfig | None = None,
    ):
        super().__init__(target, vocabulary, layer_config or plain_layer(target))
        self.config = config
        self.fc = Linear(2 * target.hidden_size, target.hidden_size, rngs, config.bias)
        require(config.layers >= 1, f"layers must be at least 1, not {config.layers}.")
        self.cache_layers = config.layers
        layers = [DecoderLayer(self.layer_config, index, rngs, input_norm=index > 0) for index in range(config.layers)]
        self.layers = nnx.List(layers)

    def fuse(self, features: Array) -> Array:
        return features

    def __call__(self, tokens: Array, hidden: Array, positions: Array, attend: Attend) -> Array:
        hidden = self.fc(jnp.concatenate([self.embed_tokens(tokens), hidden], axis=-1))
        for layer in self.layers:
            hidden = layer(hidden, positions, attend)
        return hidden
