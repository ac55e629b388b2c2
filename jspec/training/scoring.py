"""The log-probabilities that a target gives to tokens, as a function that can be differentiated."""

from collections.abc import Iterable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.common.errors import require
from jspec.common.pytrees import Record, pick
from jspec.core.sampling import Sampling, penalise, sampled_probs
from jspec.core.sequences import NO_TOKEN
from jspec.core.settings import Settings
from jspec.engine.requests import Sample
from jspec.models.checkpoint import loaded
from jspec.models.model import Model
from jspec.training.chunks import chunk_count, mapped_in_chunks
from jspec.training.packing import Rows
from jspec.training.unroll import UnrolledAttention
from pallas_kernels.back_ends import Kernel


class SampleBatch(Record):
    """Samples as arrays, a row each: the prompt, the reply, and then padding. Only `tokens` is set outside replies."""

    tokens: Int[Array, "B T"]
    """[B, T]."""
    is_reply: Bool[Array, "B T"]
    """[B, T], true at the tokens that were generated."""
    versions: Int[Array, "B T"] | None
    """[B, T], the version of the weights that drew each. None unless every sample is as an engine gave it."""
    logprobs: Float[Array, "B T"] | None
    """[B, T], their raw log-probabilities. None unless every sample has one for each token."""
    sampled_logprobs: Float[Array, "B T"] | None
    """[B, T], likewise, those under the distribution that was sampled."""

    @classmethod
    def of(cls, samples: Iterable[Sample], length: int | None = None) -> "SampleBatch":
        """`samples`, padded to `length`, or else to the longest. Each new length compiles a jitted function again. One
        that failed or was cancelled keeps its row, with no reply.
        """
        samples = list(samples)
        require(samples, "A batch needs at least one sample.")
        longest = max(len(one.prompt_ids) + len(one.token_ids) if one.ok else 1 for one in samples)
        length = longest if length is None else length
        require(longest <= length, f"A sample has {longest} tokens, which is more than the length of {length}.")
        tokens, is_reply = np.zeros((len(samples), length), np.int32), np.zeros((len(samples), length), bool)
        for row, sample in enumerate(samples):
            if sample.ok:
                ids = sample.prompt_ids + sample.token_ids
                tokens[row, : len(ids)], is_reply[row, len(sample.prompt_ids) : len(ids)] = ids, True

        def placed(name: str, dtype: type) -> np.ndarray | None:
            values = [getattr(one, name) or [] for one in samples if one.ok]
            if [*map(len, values)] != [len(one.token_ids) for one in samples if one.ok]:
                return None
            array: np.ndarray = np.zeros(tokens.shape, dtype)
            array[is_reply] = [value for own in values for value in own]
            return array

        logprobs = placed("logprobs", np.float32), placed("sampled_logprobs", np.float32)
        return cls(tokens, is_reply, placed("versions", np.int32), *logprobs)  # type: ignore[arg-type]


def score_tokens(
    target: Model,
    tokens: Int[Array, "B T"],
    where: Bool[Array, "B T"] | None = None,
    settings: Settings | None = None,
    *,
    kernel: Kernel = "xla",
) -> Float[Array, "B T"]:
    """The log-probability of each token after those before it in its row. It is fit for `jit` and `grad`.

    Logits are computed a few tokens at a time, in the backward pass too, so those of a whole batch are never held.

    Args:
        target: The model. Gradients reach all its weights.
        tokens: [B, T], one sequence in each row, with any padding at its end.
        where: [B, T], the tokens to score, such as a `SampleBatch`'s `is_reply`. The default is all.
        settings: Score under their penalty, temperature, top-k and top-p, as `sampled_logprobs` are. A token that those
            rule out gets minus infinity. The default is the raw distribution, as for `logprobs`.
        kernel: The back end of attention. On a GPU, a decoder's `kernel` spares holding a layer's T by T scores.

    Returns:
        [B, T] in float32. It is 0 outside `where`, and at each row's first token, which nothing predicts.
    """
    model, tokens = loaded(target), tokens if isinstance(tokens, jax.Array) else np.asarray(tokens)
    require(isinstance(model, Model), f"score_tokens needs a jspec.Model, and {type(target).__name__} is not one.")
    require(
        tokens.ndim == 2 and tokens.size and jnp.issubdtype(tokens.dtype, jnp.integer),
        f"tokens must be ids of shape [B, T], not {tokens.dtype}{list(tokens.shape)}. SampleBatch.of pads samples.",
    )
    require(
        tokens.shape[1] <= model.max_positions,
        f"The rows have {tokens.shape[1]} tokens, and the model's limit is {model.max_positions}.",
    )
    where = jnp.ones(tokens.shape, bool) if where is None else jnp.asarray(where, bool)
    require(where.shape == tokens.shape, f"where has the shape {where.shape}, and tokens {tokens.shape}.")
    sampling = None
    if settings is not None:
        require(
            settings.temperature > 0,
            "At temperature 0 one token has all the probability, and there is no gradient. Leave settings out.",
        )
        reals = (np.float32(one) for one in (settings.top_p, settings.repetition_penalty))
        sampling = Sampling(np.float32(settings.temperature), np.int32(settings.top_k), *reals)  # type: ignore[arg-type]
    return _scores(model, tokens, where, sampling, kernel, chunk_count(tokens.size, model.vocab_size))


@partial(jax.jit, static_argnames=("kernel", "chunks"))
def _scores(model: Model, tokens: Array, where: Array, sampling: Sampling | None, kernel: Kernel, chunks: int) -> Array:
    rows, positions = jnp.indices(tokens.shape)
    unpacked = Rows(tokens, positions, jnp.zeros_like(tokens), where)
    attend = UnrolledAttention(unpacked, kernel, windows=model.windows, mesh=model.mesh)
    hidden_before = jnp.roll(model.forward(tokens, positions, attend)[0], 1, axis=1)

    def as_sampled(logits: Array, row: Array, position: Array) -> Array:
        assert sampling is not None
        logits = penalise(logits, jnp.where(positions[0] < position, tokens[row], NO_TOKEN), sampling)
        # Which tokens top-k and top-p keep has no gradient. The logarithm of a probability would underflow.
        is_cut = (sampling.top_k > 0) | (sampling.top_p < 1)
        is_kept = ~is_cut | (sampled_probs(lax.stop_gradient(logits), sampling, "loops") > 0)
        return jnp.where(is_kept, (logits - lax.stop_gradient(logits.max())) / sampling.temperature, -jnp.inf)

    def score(model: Model, hidden: Array, own_tokens: Array, *places: Array) -> Array:
        logits = model.logits(hidden)
        logits = logits if sampling is None else jax.vmap(as_sampled)(logits, *places)
        return pick(jax.nn.log_softmax(logits), own_tokens)

    by_token = tuple(lax.collapse(array, 0, 2) for array in (hidden_before, tokens, rows, positions))
    scores = mapped_in_chunks(score, model, by_token, chunks).reshape(tokens.shape)
    is_known = (tokens >= 0) & (tokens < model.vocab_size)  # Under jit, a wrong id cannot be refused.
    return jnp.where(where & (positions > 0), jnp.where(is_known, scores, jnp.nan), 0)
