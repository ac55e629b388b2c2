"""Gemma 4's assistant: a few layers with queries alone, which attend to the target's own keys and values."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jspec.cache.attention import Attend
from jspec.common.errors import require
from jspec.common.half_width import Weight, stored
from jspec.core.protocols import FINAL_TAP
from jspec.heads.assistant_drafter import AssistantDrafter
from jspec.heads.head import Borrowed, Fixed, Head
from jspec.models.families.gemma4 import Gemma4, last_of_each
from jspec.models.gemma4_layer import AttentionPlan, Gemma4Layer, Gemma4Plan
from jspec.models.layers import Embedding, Linear, RMSNorm, Wide
from jspec.models.outline import Outline
from pallas_kernels.common import precision_for
from pallas_kernels.top_k.reference import top


@dataclass(frozen=True)
class AssistantConfig:
    hidden_size: int = 256
    """Its own width."""
    mlp_size: int = 2048
    """The MLP's inner size."""
    heads: int | None = None
    """Query heads. The default is the target's."""
    layer_types: tuple[str, ...] = ("sliding_attention",) * 3 + ("full_attention",)
    """Each layer attends to the target's last layer of that type that has keys and values of its own."""
    clusters: int = 0
    """How many equal clusters the vocabulary is divided into. With 0, every token gets a logit."""
    top_clusters: int = 32
    """How many of them get logits."""
    norm_eps: float = 1e-6
    """The epsilon of its norms."""
    banned: tuple[int, ...] = ()
    """Tokens that it never drafts."""


class Assistant(Head):
    """Its state is what the next step reads [H], and then what the logits are made from [hidden_size].

    Its taps after the first are only for training, which makes the target's keys and values from them.
    """

    drafter_name = "assistant"
    trains_on = "target_keys"
    audit_options: ClassVar = {
        "hidden_size": 16,
        "mlp_size": 16,
        "layer_types": ("sliding_attention", "full_attention"),
        "clusters": 5,
        "top_clusters": 4,
    }

    def __init__(self, config: AssistantConfig, target: Outline, rngs: nnx.Rngs):
        super().__init__(target, vocabulary=None)
        model, size, self.config = gemma4_of(target, "An assistant"), config.hidden_size, config
        sources = layers_read(model, config.layer_types, "The assistant")
        _check_options(config, model, sources)
        self.reads_layers, self.target_windows = tuple(sorted({*sources})), model.windows
        self.taps, self.cache_layers = (FINAL_TAP, *self.reads_layers), len(sources)
        self.input_scale = model.input_scale

        def layer(index: int, source: int) -> Gemma4Layer:
            theirs = model.plans[source].sizes
            own: Any = {"hidden_size": size, "mlp_size": config.mlp_size, "norm_eps": config.norm_eps}
            sizes = replace(theirs, heads=config.heads or theirs.heads, qkv_bias=False, output_bias=False, **own)
            return Gemma4Layer(Gemma4Plan(sizes, mixer=AttentionPlan(reads=source)), index, rngs)

        self.pre_projection = Linear(2 * target.hidden_size, size, rngs)
        self.layers = nnx.List([layer(index, source) for index, source in enumerate(sources)])
        self.norm, self.post_projection = RMSNorm(size, config.norm_eps), Linear(size, target.hidden_size, rngs)
        self.lm_head = Embedding.random(target.vocab_size, size, rngs)
        if config.clusters:
            self.centroids = Linear(size, config.clusters, rngs)
            self.token_ordering = Wide(jnp.arange(target.vocab_size, dtype=jnp.float32))  # Exact below 2 ** 24.

    def fuse(self, features: Array) -> Array:
        return jnp.pad(features[..., : self.target_sizes[0]], ((0, 0), (0, 0), (0, self.config.hidden_size)))

    def __call__(self, tokens: Array, hidden: Array, positions: Array, attend: Attend) -> Array:
        """`positions` are that of the token before the root, at every step. `attend` is given no keys or values."""
        embedded = self.embed_tokens(tokens) * jnp.asarray(self.input_scale, hidden.dtype)
        x = self.pre_projection(jnp.concatenate([embedded, hidden[..., : self.target_sizes[0]]], axis=-1))
        for layer in self.layers:
            x = layer(x, positions, attend)
        x = self.norm(x)
        return jnp.concatenate([self.post_projection(x), x], axis=-1)

    def logits(self, hidden: Array) -> Array:
        """A token outside the chosen clusters loses as much as its cluster lacks to be chosen. So training has a
        finite loss, and teaches the centroids too.
        """
        own = hidden[..., self.target_sizes[0] :]
        logits = self.lm_head.logits(own)
        if not self.config.clusters:
            return logits
        scores = self.centroids(own).astype(jnp.float32)
        lack = jnp.minimum(scores - top(scores, self.config.top_clusters)[0][..., -1:], 0)
        members = self._members()
        cluster_of = jnp.zeros(members.size, int).at[members].set(jnp.arange(len(members))[:, None])
        return logits + lack[..., cluster_of[self.columns[...]] if hasattr(self, "columns") else cluster_of]

    def clustered_logits(self, hidden: Float[Array, "*B H"]) -> tuple[Float[Array, "*B C"], Int[Array, "*B C"]]:
        """The logits of the tokens in the chosen clusters, and their ids. No other output row is read."""
        own = hidden[..., self.target_sizes[0] :]
        chosen = top(self.centroids(own).astype(jnp.float32), self.config.top_clusters)[1]
        ids = self._members()[chosen].reshape(*own.shape[:-1], -1)
        logits = jnp.einsum("...ch,...h->...c", self.lm_head(ids), own, precision=precision_for(own.dtype))
        return logits.astype(jnp.float32), ids

    def _members(self) -> Int[Array, "clusters size"]:
        return self.token_ordering[...].astype(jnp.int32).reshape(self.config.clusters, -1)

    def narrow(self, columns: Array) -> None:
        self.lm_head = Embedding(Weight(self.lm_head(columns)))
        if self.config.clusters:
            self.columns = Fixed(columns)

    def drafter(self, min_confidence: float | None = None) -> AssistantDrafter:
        require(
            self.vocabulary is None or not self.config.clusters,
            "This assistant's clusters already limit its tokens. Leave draft_vocab out.",
        )
        return AssistantDrafter(self, min_confidence)

    def check_fits(self, target: Outline) -> None:
        model = gemma4_of(target, "The assistant")
        super().check_fits(target)
        for layer, source in zip(
            self.layers, layers_read(model, self.config.layer_types, "The assistant"), strict=True
        ):
            own, theirs = layer.self_attn, model.plans[source].sizes
            require(
                (own.own.reads, own.config.kv_heads, own.config.head_size)
                == (source, theirs.kv_heads, theirs.head_size),
                f"The assistant reads other layers than {target.origin.name} has. Use the target it was trained for.",
            )
        require(
            not self.config.clusters or np.array_equal(np.sort(self._members(), axis=None), range(target.vocab_size)),
            "The assistant's token_ordering must list every token once. Its files are damaged or untrained.",
        )

    def take_weights_from(self, target: Outline) -> bool:
        """Borrow what makes the target's keys and values, which only training needs."""
        parts = [(layer.input_layernorm, layer.self_attn) for layer in target.layers_at(self.reads_layers)]
        self.key_makers = nnx.data(jax.tree.map(lambda one: Borrowed(stored(one)), parts, is_leaf=_is_variable))
        return False

    def target_keys_and_values(self, features: Array, positions: Array) -> dict[int, tuple[Array, Array]]:
        """Those of each layer that it reads, from that layer's input."""
        inputs = jnp.split(features, len(self.taps), axis=-1)[1:]
        return {
            attention.index: attention.keys_and_values(norm(x), positions)
            for (norm, attention), x in zip(self.key_makers, inputs, strict=True)
        }


def gemma4_of(target: Outline, who: str) -> Gemma4:
    """The target, or the shapes of a `Checkpoint`."""
    model: Any = getattr(target, "shapes", target)
    require(
        isinstance(model, Gemma4),
        f"{who} reads the cache of a Gemma 4, and {target.origin.name} is not one that jspec runs. "
        "Use the target it was trained for.",
    )
    return model


def layers_read(model: Gemma4, kinds: Any, who: str) -> list[int]:
    """The target's layer that each of an assistant's attends to."""
    last = last_of_each(model.kinds[: model.own_count])
    for kind in kinds:
        require(kind in last, f"{who} has a {kind!r} layer, and {model.origin.name} has only {' and '.join(last)}.")
    return [last[kind] for kind in kinds]


def _check_options(config: AssistantConfig, model: Gemma4, sources: list[int]) -> None:
    require(sources and min(config.hidden_size, config.mlp_size) > 0, "An assistant needs layers, of sizes above 0.")
    for kv_heads in (model.plans[source].sizes.kv_heads for source in sources):
        require((config.heads or 0) % kv_heads == 0, f"heads must be a multiple of the target's {kv_heads} KV heads.")
    require(
        not config.clusters or (model.vocab_size % config.clusters == 0 and 0 < config.top_clusters <= config.clusters),
        f"The {config.clusters} clusters must divide the {model.vocab_size} tokens, and the {config.top_clusters} "
        "that are chosen must be among them.",
    )


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)
