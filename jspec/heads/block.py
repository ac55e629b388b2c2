"""Block heads, which predict several positions in one pass: DFlash, and DSpark on top of it."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jspec.cache.attention import Attend
from jspec.common.errors import require
from jspec.common.half_width import Weight
from jspec.common.pytrees import pick
from jspec.core.protocols import Drafter, Taps
from jspec.core.tree import USUAL_SCRATCH
from jspec.heads.block_drafter import BlockDrafter
from jspec.heads.block_wiring import wire_block
from jspec.heads.eagle import plain_layer
from jspec.heads.head import Head
from jspec.heads.tap_scales import ScaledTaps
from jspec.models.layers import DecoderLayer, Embedding, LayerConfig, Linear, RMSNorm
from jspec.models.outline import Outline

SCALARS = "input_embedding_scale", "output_multiplier", "final_logit_softcapping"  # z-lab's format names them so too.


@dataclass(frozen=True)
class DFlashConfig:
    block_size: int = 16
    """Slots in the block, the root's included."""
    layers: int = 5
    """Decoder layers."""
    taps: tuple[int, ...] | None = None
    """Layers whose input the head reads. The default is one for each of its layers, evenly from 2 to L - 2."""
    mask_token: int | None = None
    """The token whose embedding fills the block. The default is one that text never has."""
    windows: tuple[int, ...] = ()
    """For each layer, how many of the latest tokens it sees. 0 is all."""
    causal: bool = False
    """Make every layer causal within the block."""
    shifted: bool = False
    """Slot k predicts the token after its own position, so that the root's slot drafts too."""
    markov_rank: int = 0
    """The rank of a correction to the logits from the token before. 0 is none."""
    confidence: bool = False
    """Also predict whether each token is accepted."""
    confidence_with_markov: bool = True
    """Show that prediction the token before, if there is a Markov head."""
    weighting: Literal["position", "dpace"] = "position"
    """In training, weight slot k by exp(-k / gamma), or by D-PACE's estimate of what it adds to the accepted length."""
    gamma: float | None = None
    """The default is half the block size, up to 7."""
    own_lm_head: bool = False
    """Train the output rows, in place of using the target's."""
    rope_theta: float | None = None
    """RoPE's base in its layers. The default is the target's."""
    wired: bool = False
    """Start with attention that sees the root and the latest context. The first tap must be 0."""
    causal_windows: bool | None = None
    """Whether a layer with a window is causal within the block. By default it is."""
    input_embedding_scale: float | None = None
    """Multiply the target's embeddings by this."""
    output_multiplier: float | None = None
    """Multiply the logits by this."""
    final_logit_softcapping: float | None = None
    """Then map each logit z to this times tanh(z / this)."""

    def __post_init__(self) -> None:
        least = 1 if self.shifted else 2
        require(least <= self.block_size <= USUAL_SCRATCH, f"block_size must be from {least} to {USUAL_SCRATCH}.")
        require(self.layers >= 1 and self.markov_rank >= 0, "layers must be at least 1, and markov_rank 0 or more.")
        require(len(self.windows) in (0, self.layers), f"windows needs one number for each of {self.layers} layers.")
        require(all(size == 0 or size > self.block_size for size in self.windows), "A window must exceed block_size.")
        for name in ("gamma", *SCALARS):
            require(getattr(self, name) is None or getattr(self, name) > 0, f"{name} must be above 0.")
        for name in SCALARS:  # Tools differ on whether they apply before or after its correction.
            require(not (self.markov_rank and getattr(self, name)), f"A head with a Markov head cannot have {name}.")
        require(self.rope_theta is None or self.rope_theta > 1, "rope_theta must be above 1.")


@dataclass(frozen=True)
class DSparkConfig(DFlashConfig):
    block_size: int = 7
    """Slots in the block, the root's included."""
    shifted: bool = True
    """Slot k predicts the token after its own position, so that the root's slot drafts too."""
    markov_rank: int = 256
    """The rank of a correction to the logits from the token before. 0 is none."""
    confidence: bool = True
    """Also predict whether each token is accepted."""
    gamma: float | None = 4.0
    """For the weighting by position."""


def default_taps(target_layers: int, layers: int) -> Taps:
    """z-lab's choice, in jspec's numbering."""
    outputs = [target_layers // 2] if layers == 1 else np.linspace(1, target_layers - 3, layers)
    return tuple(round(float(layer)) + 1 for layer in outputs)


def _unused_token(target: Outline) -> int:
    """The first padding row of the embedding, or else the last special token that ends nothing."""
    tokenizer = target.origin.tokenizer
    if tokenizer is None or tokenizer.core.get_vocab_size() < target.vocab_size:
        return tokenizer.core.get_vocab_size() if tokenizer else target.vocab_size - 1
    return max(set(tokenizer.special_tokens.values()) - set(target.end_tokens), default=target.vocab_size - 1)


class MarkovHead(nnx.Module):
    def __init__(self, vocab_size: int, draft_vocab: int, rank: int, rngs: nnx.Rngs):
        self.markov_w1 = Embedding.random(vocab_size, rank, rngs)
        self.markov_w2 = Embedding(Weight(jnp.zeros((draft_vocab, rank))))  # So that it starts by changing nothing.


class ConfidenceHead(nnx.Module):
    def __init__(self, inputs: int, rngs: nnx.Rngs):
        self.proj = Linear(inputs, 1, rngs, bias=True)


class BlockHead(ScaledTaps, Head):
    """DFlash (Chen et al., 2026, arXiv:2602.06036). Attributes are named as checkpoints name them.

    A block is the root and some mask tokens. Its layers attend to it and to the context, whose keys and values come
    straight from the target's features.
    """

    predicted_tokens: int
    default_loss = "corpus_token"
    trains_on: ClassVar = "blocks"
    audit_options: ClassVar = {"taps": (0, 1, 2), "layers": 2, "block_size": 4, "windows": (6, 0), "mask_token": 2}

    def __init__(
        self, config: DFlashConfig, target: Outline, vocabulary: Array | None, rngs: nnx.Rngs,
        layer_config: LayerConfig | None = None,
    ):  # fmt: skip
        fresh = layer_config is None  # A stored head brings its own layer, and weights to replace these.
        super().__init__(target, vocabulary, layer_config or _qwen3_layer(config, target))
        size, eps = self.layer_config.hidden_size, self.layer_config.norm_eps
        require(
            size == target.hidden_size, f"A block head has the target's hidden size, {target.hidden_size}, not {size}."
        )
        require(
            config.taps or len(target.layers) >= 4,
            f"{target.origin.name} has too few layers for default taps. Set taps.",
        )
        self.taps = config.taps or default_taps(len(target.layers), config.layers)
        target.check_taps(self.taps)
        mask_token = _unused_token(target) if config.mask_token is None else config.mask_token
        require(
            0 <= mask_token < target.vocab_size,
            f"The mask token {mask_token} is outside the vocabulary of {target.vocab_size} tokens.",
        )
        self.config = replace(config, taps=self.taps, mask_token=mask_token)
        self.cache_layers, self.windows = config.layers, tuple(config.windows)
        self.predicted_tokens = config.block_size - (not config.shifted)
        self.fc, self.feature_scale = Linear(len(self.taps) * size, size, rngs), nnx.data(None)
        self.hidden_norm, self.norm = RMSNorm(size, eps), RMSNorm(size, eps)
        self.layers = nnx.List([self.new_layer(index, rngs) for index in range(config.layers)])
        rank = config.markov_rank
        self.markov_head = MarkovHead(target.vocab_size, len(self.token_ids()), rank, rngs) if rank else None
        self.confidence_head = (
            ConfidenceHead(size + rank * config.confidence_with_markov, rngs) if config.confidence else None
        )
        self.norm.weight[...] = 0.3 * target.final_gain  # As for EAGLE-3.
        if config.wired and fresh:
            require(self.taps[0] == 0, f"wired needs 0, the embedding, as its first tap, not {self.taps[0]}.")
            embeddings = np.asarray(self.embed_tokens(jnp.append(self.token_ids(), mask_token)), np.float32)
            fc = wire_block(np.asarray(self.fc.weight[...]), self.layers[0].self_attn, embeddings[:-1], embeddings[-1])
            self.fc.weight[...] = jnp.asarray(fc)
        if config.own_lm_head:
            self.lm_head = Embedding(Weight(self.lm_head.weight[...]))

    @property
    def drafter_name(self) -> str:
        return "dspark" if self.markov_head else "dflash"

    def new_layer(self, index: int, rngs: nnx.Rngs) -> DecoderLayer:
        return DecoderLayer(self.layer_config, index, rngs)

    def is_causal(self, layer: int) -> bool:
        """By its config's windows, since a window that is set only for drafting must not change the block's mask."""
        config = self.config
        return config.causal or bool(config.windows and config.windows[layer] and config.causal_windows is not False)

    def context(self, features: Float[Array, "B T F"], positions: Int[Array, "B T"]) -> list[tuple[Array, Array]]:
        """Each layer's keys and values [B, T, Hkv, D]. They skip the layers' input norms."""
        fused = self.hidden_norm(self.fc(self.scaled(features)))
        return [layer.self_attn.keys_and_values(fused, positions) for layer in self.layers]

    def block(self, roots: Int[Array, "B"], positions: Int[Array, "B"], attend: Attend) -> Float[Array, "B P H"]:
        """The state that predicts each of the P tokens after the `roots`, which are at `positions`."""
        slots = jnp.arange(self.config.block_size)
        hidden = self.embed_tokens(jnp.where(slots == 0, roots[:, None], self.config.mask_token or 0))
        if scale := self.config.input_embedding_scale:
            hidden *= scale
        for layer in self.layers:
            hidden = layer(hidden, positions[:, None] + slots, attend)
        return self.norm(hidden[:, -self.predicted_tokens :])

    def logits(self, hidden: Array) -> Array:
        logits, scale, cap = super().logits(hidden), self.config.output_multiplier, self.config.final_logit_softcapping
        logits = scale * logits if scale else logits
        return cap * jnp.tanh(logits / cap) if cap else logits

    def correction(self, before: Int[Array, "*B"]) -> Float[Array, "*B C"] | float:
        """What the Markov head adds to the logits of the token after `before`."""
        markov = self.markov_head
        return 0.0 if markov is None else markov.markov_w2.logits(markov.markov_w1(before))

    def confidence(self, hidden: Float[Array, "*B H"], before: Int[Array, "*B"]) -> Float[Array, "*B"]:
        """The logit of the chance that the token after `before` is accepted, if `before` is."""
        assert self.confidence_head is not None
        if self.markov_head is not None and self.config.confidence_with_markov:
            hidden = jnp.concatenate([hidden, self.markov_head.markov_w1(before)], axis=-1)
        return self.confidence_head.proj(hidden)[..., 0].astype(jnp.float32)

    def judge(
        self, hidden: Float[Array, "T H"], before: Int[Array, "T"], logits: Float[Array, "T C"],
        target_logits: Float[Array, "T C"], labels: Int[Array, "T"],
    ) -> tuple[Float[Array, "T"], Bool[Array, "T"]]:  # fmt: skip
        """In training: what its own parts add to any loss, and whether it would draft the column in `labels`."""
        is_right = (labels >= 0) & (pick(logits, labels) == logits.max(axis=-1))
        if self.confidence_head is None:
            return jnp.zeros(len(labels)), is_right
        accepted = jnp.minimum(jax.nn.softmax(logits), jax.nn.softmax(target_logits)).sum(axis=-1)
        confidence = self.confidence(hidden, before)
        return optax.sigmoid_binary_cross_entropy(confidence, jax.lax.stop_gradient(accepted)), is_right

    def slot_weights(self, label_probs: Float[Array, "*B P"] | None = None) -> Float[Array, "*B P"]:
        """The weights of the loss. D-PACE needs the head's probability of each right token, and is even without."""
        if self.config.weighting == "position":
            return jnp.exp(
                -jnp.arange(self.predicted_tokens) / (self.config.gamma or min(self.config.block_size / 2, 7))
            )
        if label_probs is None:
            return jnp.ones(self.predicted_tokens)
        reached = jnp.cumprod((1 + jax.lax.stop_gradient(label_probs)) / 2, axis=-1)
        return jax.lax.cumsum(reached, reached.ndim - 1, reverse=True)

    def narrow(self, columns: Array) -> None:
        super().narrow(columns)
        if self.markov_head is not None:
            self.markov_head.markov_w2 = Embedding(Weight(self.markov_head.markov_w2.weight[...][columns]))

    def drafter(self, min_confidence: float | None = None, confidence_threshold: float | None = None) -> Drafter:
        return BlockDrafter(self, min_confidence, confidence_threshold)


class DSpark(BlockHead):
    """DSpark (DeepSeek, 2026, arXiv:2607.05147): DFlash, shifted, with a Markov head and a confidence head."""

    default_loss = "dspark"
    audit_options: ClassVar = {"taps": (0, 1, 2), "layers": 1, "block_size": 3, "markov_rank": 4, "mask_token": 2}

    def __init__(
        self, config: DSparkConfig, target: Outline, vocabulary: Array | None, rngs: nnx.Rngs,
        layer_config: LayerConfig | None = None,
    ):  # fmt: skip
        super().__init__(config, target, vocabulary, rngs, layer_config)


def _qwen3_layer(config: DFlashConfig, target: Outline) -> LayerConfig:
    """Every block format has Qwen3's layer, whatever the target's family."""
    layer = plain_layer(target, config.rope_theta)
    require(not config.wired or layer.heads >= 3, "wired needs 3 heads or more.")
    return replace(layer, qk_norm=True, kv_heads=layer.heads if config.wired else layer.kv_heads)
