"""All of a language model but its layers' weights, which is all that a head needs of its target."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jspec.common.errors import require
from jspec.core.protocols import FINAL_TAP, Taps
from jspec.models.layers import Embedding, LayerConfig
from jspec.models.mtp_layout import MtpLayout
from jspec.models.plans import LayerPlan
from jspec.models.target import Target


class Outline(Target):
    """What a `Model` and a `Checkpoint` share, and all that a head needs of its target."""

    layer_config: LayerConfig
    """The sizes of its layers."""
    embed_tokens: Embedding
    """Its embedding."""
    layers: Sequence[Any]
    """Its L layers."""
    norm: Any
    """Its final norm."""
    lm_head: Embedding | None
    """Its output layer. None if that is tied to the embedding."""
    mtp: MtpLayout | None = None
    """Where its family keeps a multi-token-prediction layer, if it has one."""
    next_plan: LayerPlan | None = None
    """What a further layer with full attention would be, such as that one. None is Llama's, with `layer_config`."""
    logit_cap: float | None = None
    """If it soft-caps its logits, their bound."""

    def load(self) -> Any:
        """The `Model`, with all its layers."""
        raise NotImplementedError

    def layers_at(self, indices: Sequence[int]) -> list[Any]:
        """The layers with these `indices`. A `Checkpoint` reads no others."""
        return [self.layers[index] for index in indices]

    def run_elsewhere(self) -> "Outline":
        """This target, for a run that is given its hidden states."""
        return self

    def mesh_axes(self, name: str) -> tuple[str | None, ...]:
        """The mesh axis for each dimension of the tensor whose attribute path is `name`."""
        raise NotImplementedError

    def embed(self, tokens: Any, positions: Any) -> Float[Array, "B T H"]:
        """[B, T, H], the input of the first layer for `tokens` [B, T] at `positions` [B, T]."""
        raise NotImplementedError

    def capped(self, logits: Array) -> Array:
        """The products of a last hidden state with output rows, as `logits`: soft-capped, if the model does that."""
        return logits if self.logit_cap is None else self.logit_cap * jnp.tanh(logits / self.logit_cap)

    @property
    def output_head(self) -> Embedding:
        """Its output layer, tied or not."""
        return self.embed_tokens if self.lm_head is None else self.lm_head

    @property
    def final_gain(self) -> Float[Array, "H"]:
        """[H] in float32, what its final norm multiplies by: that norm's `gain()`, or else its `weight`."""
        return (self.norm.gain() if hasattr(self.norm, "gain") else self.norm.weight[...]).astype(jnp.float32)

    def check_taps(self, taps: Taps) -> None:
        """Raise a `JspecError` unless the model has these `taps`."""
        require(
            all(tap == FINAL_TAP or 0 <= tap <= len(self.layers) for tap in taps),
            f"The drafter taps layers {list(taps)}, but {self.origin.name} has {len(self.layers)} layers.",
        )
