"""What all model families share: the target's interface, on top of a stack of layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jspec.cache import CachedAttention, KVCache, StateSpec
from jspec.errors import JspecError, require
from jspec.identity import Fields, later_facts, later_option, options_of
from jspec.models.generation_config import requested_settings
from jspec.models.layers import Embedding, LayerConfig
from jspec.models.tokenizer import Tokenizer
from jspec.models.weights import Stored, weights_digest
from jspec.protocols import FINAL_TAP, Attend, Taps
from jspec.settings import Settings
from jspec.sharding import MODEL


@dataclass(frozen=True)
class Origin:
    """Where a model came from. All origins compare equal, so other weights compile nothing."""

    name: str = field(default="(in memory)", compare=False)
    revision: str | None = field(default=None, compare=False)
    tokenizer: Tokenizer | None = field(default=None, compare=False)
    end_tokens: tuple[int, ...] = field(default=(), compare=False)
    architectures: tuple[str, ...] = field(default=(), compare=False)
    generation: Mapping[str, Any] = field(default_factory=dict, compare=False)  # Its generation_config.json.
    # Where jspec now reads these files otherwise than its first release did, which makes that one's results stale.
    corrections: tuple[str, ...] = field(default=(), compare=False)
    has_layers: bool = field(default=True, compare=False)  # False if their weights were left on the disk.
    folder: Path = field(default=Path(), compare=False)

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise JspecError(f"{self.name} has no tokenizer, which {purpose} needs. Give token ids instead.")
        return self.tokenizer


class Model(nnx.Module):
    """A causal language model. A family sets these attributes from a config and a random seed."""

    layer_config: LayerConfig
    max_positions: int
    embed_tokens: Embedding
    layers: Sequence[Callable[[Array, Array, Attend], Array]]
    norm: Any
    lm_head: Embedding | None  # None if it is tied to the embedding.
    origin: Origin = Origin()
    mesh: Mesh | None = None
    # For tensor parallelism: the layers whose outputs are split over devices, and those whose inputs are.
    split_outputs: tuple[str, ...] = ()
    split_inputs: tuple[str, ...] = ()

    def __init__(self, config: Mapping[str, Any], rngs: nnx.Rngs):
        raise NotImplementedError

    def adopt(self, name: str, tensor: Stored) -> tuple[str, Stored] | None:
        """A checkpoint's tensor under its attribute path here, or None if it carries nothing."""
        raise NotImplementedError

    def mesh_axes(self, name: str) -> tuple[str | None, ...]:
        """The mesh axis for each dimension of the tensor with this attribute path."""
        layer = name.split(".")[-2]
        return (MODEL,) if layer in self.split_outputs else (None, MODEL) if layer in self.split_inputs else ()

    def embed(self, tokens: Int[Array, "B T"], positions: Int[Array, "B T"]) -> Float[Array, "B T H"]:
        return self.embed_tokens(tokens)

    @property
    def output_head(self) -> Embedding:
        return self.embed_tokens if self.lm_head is None else self.lm_head

    @property
    def vocab_size(self) -> int:
        return self.embed_tokens.weight.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.layer_config.hidden_size

    @property
    def dtype(self) -> Any:
        return self.embed_tokens.weight.dtype

    @property
    def end_tokens(self) -> tuple[int, ...]:
        return self.origin.end_tokens

    @property
    def tokenizer(self) -> Tokenizer:
        return self.origin.require_tokenizer("text")

    def generation_settings(self, **changes: Any) -> Settings:
        """Settings that sample as the model's generation_config.json says. `changes` win over it."""
        return Settings(**requested_settings(self.origin.generation) | changes)

    def architecture(self) -> Fields:
        """What the model computes with, apart from its weights."""
        sizes = {"family": type(self).__name__, "layers": len(self.layers), "max_positions": self.max_positions}
        return options_of(self.layer_config) | sizes

    def identity(self) -> Fields:
        """What corpora, heads, recordings and results record about their target."""
        tokenizer = self.origin.tokenizer
        first = {
            "name": self.origin.name,
            "revision": self.origin.revision,
            "weights": weights_digest(self),
            "tokenizer": tokenizer and tokenizer.digest,
            "chat_template": tokenizer and tokenizer.template,
            "system": tokenizer and tokenizer.system,
            "thinking": tokenizer and tokenizer.thinking,
        }
        steps = tokenizer and tokenizer.steps
        later = later_facts(config=self.architecture(), end_tokens=self.end_tokens, tokenizer_steps=steps)
        return Fields(first) | later | later_option("corrections", list(self.origin.corrections), [])

    def check_taps(self, taps: Taps) -> None:
        require(
            all(tap == FINAL_TAP or 0 <= tap <= len(self.layers) for tap in taps),
            f"The drafter taps layers {list(taps)}, but {self.origin.name} has {len(self.layers)} layers.",
        )

    def init_cache(self, spec: StateSpec) -> KVCache:
        config = self.layer_config
        return KVCache.empty(spec, len(self.layers), config.kv_heads, config.head_size, self.dtype)

    def forward(
        self, tokens: Int[Array, "B T"], positions: Int[Array, "B T"], attend: Attend, taps: Taps = ()
    ) -> tuple[Float[Array, "B T H"], Float[Array, "B T F"]]:
        require(self.origin.has_layers, f"{self.origin.name} was loaded without its layers, so it cannot be run.")
        stream = [self.embed(tokens, positions)]
        for layer in self.layers:
            stream.append(layer(stream[-1], positions, attend))
        stream.append(self.norm(stream[-1]))
        return stream[-1], jnp.concatenate([stream[tap] for tap in taps] or [stream[0][..., :0]], axis=-1)

    def __call__(
        self, tokens: Array, positions: Array, mask: Bool[Array, "B T N"], cache: KVCache, taps: Taps = ()
    ) -> tuple[Array, Array, KVCache]:
        attend = CachedAttention(cache, mask)
        return *self.forward(tokens, positions, attend, taps), attend.cache

    def logits(self, hidden: Float[Array, "*B H"]) -> Float[Array, "*B V"]:
        return self.output_head.logits(hidden)
