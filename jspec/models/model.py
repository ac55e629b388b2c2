"""What all model families share: the target's interface, on top of a stack of layers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jspec.cache.attention import CachedAttention
from jspec.cache.keys_values import KVCache
from jspec.cache.spec import StateSpec
from jspec.common.console import warn
from jspec.common.errors import require
from jspec.common.sharding import MODEL
from jspec.core.protocols import FINAL_TAP, Attend, SampleKey, Taps
from jspec.core.settings import Settings
from jspec.models.checkpoint import digest_before_reading
from jspec.models.generation_config import requested_settings
from jspec.models.layers import Embedding, LayerConfig
from jspec.models.mtp_layout import MtpLayout
from jspec.models.origin import Origin
from jspec.models.plans import LayerPlan
from jspec.models.tokenizer import Tokenizer
from jspec.models.weights import Stored, weights_digest
from jspec.storage.fingerprints import own_parts
from jspec.storage.identity import Fields, later_facts, later_option, options_of


class Model(nnx.Module):
    """A causal language model, from `load_target`. Each family is a subclass that sets the attributes below.

    Args:
        config: The family's Hugging Face config.
        rngs: For random weights.
    """

    layer_config: LayerConfig
    """The sizes of its layers."""
    max_positions: int
    """The longest sequence."""
    embed_tokens: Embedding
    """Its embedding."""
    layers: Sequence[Callable[[Array, Array, Attend], Array]]
    """Its L layers."""
    norm: Any
    """Its final norm."""
    lm_head: Embedding | None
    """Its output layer. None if that is tied to the embedding."""
    origin: Origin = Origin()
    """Its `name`, `revision` and tokenizer."""
    mesh: Mesh | None = None
    """The devices that it is split over."""
    # For tensor parallelism: the layers whose outputs are split over devices, and those whose inputs are.
    split_outputs: tuple[str, ...] = ()
    """For tensor parallelism, the products whose outputs are split over devices."""
    split_inputs: tuple[str, ...] = ()
    """Those whose inputs are."""
    mtp: MtpLayout | None = None
    """Where its family keeps a multi-token-prediction layer, if it has one."""
    next_plan: LayerPlan | None = None
    """What a further layer with full attention would be, such as that one. None is Llama's, with `layer_config`."""

    def __init__(self, config: Mapping[str, Any], rngs: nnx.Rngs):
        raise NotImplementedError

    def __repr__(self) -> str:
        weights = sum(leaf.size for leaf in jax.tree.leaves(self))
        sizes = f"{len(self.layers)} layers of size {self.hidden_size}, {self.vocab_size:,} tokens, {weights:,} weights"
        return f"{type(self).__name__}({self.origin.name}: {sizes}, {self.dtype.name})"

    __str__ = __repr__

    def adopt(self, name: str, tensor: Stored) -> tuple[str, Stored] | None:
        """A checkpoint's `tensor` with its `name` turned into an attribute path, or None if it carries nothing."""
        raise NotImplementedError

    def mesh_axes(self, name: str) -> tuple[str | None, ...]:
        """The mesh axis for each dimension of the tensor whose attribute path is `name`."""
        layer = name.split(".")[-2]
        return (MODEL,) if layer in self.split_outputs else (None, MODEL) if layer in self.split_inputs else ()

    def embed(self, tokens: Int[Array, "B T"], positions: Int[Array, "B T"]) -> Float[Array, "B T H"]:
        """[B, T, H], the input of the first layer for `tokens` [B, T] at `positions` [B, T]."""
        return self.embed_tokens(tokens)

    @property
    def output_head(self) -> Embedding:
        """Its output layer, tied or not."""
        return self.embed_tokens if self.lm_head is None else self.lm_head

    @property
    def final_gain(self) -> Float[Array, "H"]:
        """[H] in float32, what its final norm multiplies by: that norm's `gain()`, or else its `weight`."""
        return (self.norm.gain() if hasattr(self.norm, "gain") else self.norm.weight[...]).astype(jnp.float32)

    @property
    def vocab_size(self) -> int:
        """V, the number of logits."""
        return self.embed_tokens.weight.shape[0]

    @property
    def hidden_size(self) -> int:
        """H, the size of the residual stream."""
        return self.layer_config.hidden_size

    @property
    def dtype(self) -> Any:
        """That of its weights."""
        return self.embed_tokens.weight.dtype

    @property
    def windows(self) -> tuple[int, ...]:
        """For each layer, how many of the latest tokens it sees. 0, or no entry, is all of them."""
        return ()

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The ids that end a reply."""
        return self.origin.end_tokens

    @property
    def tokenizer(self) -> Tokenizer:
        """`encode_chat(messages)` gives a prompt's ids, and `decode(ids)` gives text."""
        return self.origin.require_tokenizer("text")

    def generation_settings(self, **changes: Any) -> Settings:
        """Settings that sample as the model's generation_config.json says. `changes` win over it."""
        return Settings(**requested_settings(self.origin.generation) | changes)

    def architecture(self) -> Fields:
        """What the model computes with, apart from its weights."""
        sizes = {"family": type(self).__name__, "layers": len(self.layers), "max_positions": self.max_positions}
        own = own_parts(self, without=("origin", "mesh"))
        # An earlier jspec did not record a user's own code.
        users = later_facts(own_parts=own) if own else later_option("own_parts", None, None)
        return options_of(self.layer_config) | sizes | users

    def identity(self) -> Fields:
        """What corpora, heads, recordings and results record about their target."""
        tokenizer = self.origin.tokenizer
        first = {
            "name": self.origin.name,
            "revision": self.origin.revision,
            "weights": weights_digest(self) if self.origin.has_layers else digest_before_reading(self),
            "tokenizer": tokenizer and tokenizer.digest,
            "chat_template": tokenizer and tokenizer.template,
            "system": tokenizer and tokenizer.system,
            "thinking": tokenizer and tokenizer.thinking,
        }
        steps = tokenizer and tokenizer.steps
        later = later_facts(config=self.architecture(), end_tokens=self.end_tokens, tokenizer_steps=steps)
        return Fields(first) | later | later_option("corrections", list(self.origin.corrections), [])

    def check_provenance(self, recorded: Mapping[str, Any] | None, what: str) -> None:
        """Refuse `what` if its `recorded` identity has another tokenizer, and warn of other weights or template."""
        if recorded is None:
            return
        origin, tokenizer = self.origin, self.origin.tokenizer
        require(
            recorded["tokenizer"] == (tokenizer and tokenizer.digest),
            f"{what} was made with the tokenizer of {recorded['name']}, and {origin.name} has a different one.",
        )
        same_commit = (
            origin.revision is not None and origin.revision == recorded["revision"]
        )  # This saves hashing them.
        if origin.has_layers and not same_commit and recorded["weights"] != weights_digest(self):
            warn(f"{what} was made with other weights ({recorded['name']}), so acceptance may be lower.")
        elif recorded["chat_template"] != (tokenizer and tokenizer.template):
            warn(f"{what} was made with another chat template, so acceptance may be lower.")

    def check_taps(self, taps: Taps) -> None:
        """Raise a `JspecError` unless the model has these `taps`."""
        require(
            all(tap == FINAL_TAP or 0 <= tap <= len(self.layers) for tap in taps),
            f"The drafter taps layers {list(taps)}, but {self.origin.name} has {len(self.layers)} layers.",
        )

    def init_cache(self, spec: StateSpec) -> Any:
        """An empty cache for `spec`: a `KVCache` if all layers have full attention and no experts."""
        config = self.layer_config
        return KVCache.empty(spec, len(self.layers), config.kv_heads, config.head_size, self.dtype)

    def prepare_row(self, cache: Any, sample: SampleKey) -> Any:
        """`cache` as it is, since a model needs to know nothing of the `sample` that comes next."""
        return cache

    def forward(
        self, tokens: Int[Array, "B T"], positions: Int[Array, "B T"], attend: Attend, taps: Taps = ()
    ) -> tuple[Float[Array, "B T H"], Float[Array, "B T F"]]:
        """Run the layers.

        Args:
            tokens: [B, T].
            positions: [B, T].
            attend: Such as a `CachedAttention`.
            taps: The layers whose input to return.

        Returns:
            The last hidden state [B, T, H], after the final norm, and the taps side by side [B, T, F].
        """
        require(self.origin.has_layers, f"{self.origin.name} was loaded without its layers, so it cannot be run.")
        stream = [self.embed(tokens, positions)]
        for layer in self.layers:
            stream.append(layer(stream[-1], positions, attend))
        stream.append(self.norm(stream[-1]))
        return stream[-1], jnp.concatenate([stream[tap] for tap in taps] or [stream[0][..., :0]], axis=-1)

    def __call__(
        self, tokens: Array, positions: Array, mask: Bool[Array, "B T N"], cache: Any, taps: Taps = ()
    ) -> tuple[Array, Array, Any]:
        """`forward` of `tokens`, `positions` and `taps`, over `cache` under `mask` [B, T, N]. It also returns the
        cache, with these tokens in its scratch.
        """
        attend = CachedAttention(cache, mask)
        return *self.forward(tokens, positions, attend, taps), attend.cache

    def logits(self, hidden: Float[Array, "*B H"]) -> Float[Array, "*B V"]:
        """Float32 logits [..., V], from `hidden` [..., H]."""
        return self.output_head.logits(hidden)
