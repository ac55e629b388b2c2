"""What decoding, evaluation and replay ask of a target."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jspec.cache.spec import StateSpec
from jspec.common.console import warn
from jspec.common.errors import JspecError, require
from jspec.core.packing import Packing
from jspec.core.protocols import SampleKey, Taps
from jspec.core.settings import Settings
from jspec.models.generation_config import requested_settings
from jspec.models.layers import LayerConfig
from jspec.models.origin import Origin
from jspec.models.tokenizer import Tokenizer
from jspec.models.weights import weights_digest
from jspec.storage.fingerprints import own_parts


class Target:
    """The model whose output is wanted. For your own, subclass this and `nnx.Module`, set the three sizes, and define
    `init_cache`, `__call__` and `logits`. The rest has defaults.
    """

    vocab_size: int
    """V, the number of logits."""
    hidden_size: int
    """H, the size of the residual stream."""
    max_positions: int
    """The longest sequence."""
    origin: Origin = Origin()
    """Its `name`, `revision` and tokenizer. With the default, prompts are token ids."""
    mesh: Mesh | None = None
    """The devices that it is split over."""
    layer_config: LayerConfig | None = None
    """The sizes of its layers. Without them, attention runs on the kernel "xla"."""

    def init_cache(self, spec: StateSpec) -> Any:
        """An empty cache for `spec`, such as a `KVCache`."""
        raise NotImplementedError

    def __call__(
        self, tokens: Array, positions: Int[Array, "B T"], mask: Bool[Array, "B T N"], cache: Any, taps: Taps = ()
    ) -> tuple[Float[Array, "B T H"], Float[Array, "B T F"], Any]:
        """Run new tokens over the cache, under `jit`.

        Args:
            tokens: [B, T].
            positions: [B, T].
            mask: [B, T, N], which of the new tokens each one sees. It always sees the cache's final tokens.
            cache: From `init_cache`.
            taps: The layers whose input to return.

        Returns:
            The last hidden state [B, T, H], the taps side by side [B, T, F], and the cache with these tokens in its
            scratch.
        """
        raise NotImplementedError

    def run_packed(
        self, packing: Packing, tokens: Array, positions: Array, mask: Array, cache: Any, taps: Taps = ()
    ) -> tuple[Array, Array, Any]:
        """`__call__` of `tokens`, `positions`, `mask`, `cache` and `taps`, when only the tokens that `packing` keeps
        matter. The default runs them all.
        """
        return self(tokens, positions, mask, cache, taps)

    def logits(self, hidden: Float[Array, "*B H"]) -> Float[Array, "*B V"]:
        """Float32 logits [..., V], from `hidden` [..., H]."""
        raise NotImplementedError

    def check_taps(self, taps: Taps) -> None:
        """Raise a `JspecError` unless `__call__` can return these `taps`. The default is that it has none."""
        require(not taps, f"The drafter taps layers {list(taps)}, but {type(self).__name__} defines no `check_taps`.")

    def prepare_row(self, cache: Any, sample: SampleKey) -> Any:
        """A one-row `cache`, made ready on the host for the next `sample`. The default changes nothing."""
        return cache

    @property
    def dtype(self) -> Any:
        """That of its hidden states, as a NumPy dtype. The default is that of its first weights."""
        return jax.tree.leaves(self)[0].dtype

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

    def weights_digest(self) -> str:
        """A hash of all its weights, as they are now."""
        return weights_digest(self)

    def architecture(self) -> dict[str, Any]:
        """What it computes with, apart from its weights. The code and attributes of your own modules count."""
        if not isinstance(self, nnx.Module):
            raise JspecError(f"{type(self).__name__} must subclass nnx.Module as well as Target.")
        own = own_parts(self, without=("origin", "mesh"))
        return {"family": type(self).__name__, "max_positions": self.max_positions, "own_parts": own}

    def identity(self) -> dict[str, Any]:
        """What corpora, heads, recordings and results record about their target."""
        tokenizer = self.origin.tokenizer
        return {
            "name": self.origin.name,
            "revision": self.origin.revision,
            "weights": self.weights_digest(),
            "tokenizer": tokenizer and tokenizer.digest,
            "chat_template": tokenizer and tokenizer.template,
            "system": tokenizer and tokenizer.system,
            "thinking": tokenizer and tokenizer.thinking,
            "tokenizer_steps": tokenizer and tokenizer.steps,
            "keeps_first_space": (tokenizer and tokenizer.keeps_first_space) or None,
            "end_tokens": self.end_tokens,
            "template_adds_end_token": self.origin.template_adds_end_token or None,
            "config": self.architecture(),
        }

    def check_provenance(self, recorded: Mapping[str, Any] | None, what: str) -> None:
        """Refuse `what` if its `recorded` identity has another tokenizer, and warn of other weights or template."""
        if recorded is None:
            return
        tokenizer = self.origin.tokenizer
        require(
            recorded["tokenizer"] == (tokenizer and tokenizer.digest),
            f"{what} was made with the tokenizer of {recorded['name']}, and {self.origin.name} has a different one.",
        )
        self._warn_of_other_weights(recorded, what)
        if recorded["chat_template"] != (tokenizer and tokenizer.template):
            warn(f"{what} was made with another chat template, so acceptance may be lower.")

    def _warn_of_other_weights(self, recorded: Mapping[str, Any], what: str) -> None:
        # A warning is not worth hashing the weights of the same commit.
        same_commit = self.origin.revision is not None and self.origin.revision == recorded["revision"]
        if not same_commit and recorded["weights"] != self.weights_digest():
            warn(f"{what} was made with other weights ({recorded['name']}), so acceptance may be lower.")
