"""Catch wrong layers, a wrong final norm or another model's states before any work rests on them."""

import itertools
from collections.abc import Sequence

import numpy as np

from jspec.common.errors import require
from jspec.hidden_states.outside import OutsideSource
from jspec.hidden_states.source import Source, TokenIds

NEAR_TIE = 0.5  # The most that rounding in bfloat16 is taken to move one logit past another.
_SAMPLES, _TOKENS = 4, 2048  # How many samples are checked, and how much of each one's reply.
_MOST_SURPRISE = 5.0  # Mean nats a token. A model gives people's text 2 to 4, and its own much less.
_WAY_OUT = "Check that hidden_states_layers are vLLM's eagle_aux_hidden_state_layer_ids."


def check_source(source: Source, samples: Sequence[tuple[TokenIds, int]]) -> None:
    """`samples` are tokens, each with the place where its reply starts. The first few are read, if the source is
    outside jspec.
    """
    if not isinstance(source, OutsideSource) or not (usable := [one for one in samples if 0 < one[1] < len(one[0])]):
        return
    chosen = [(np.asarray(ids[: start + _TOKENS]), start) for ids, start in usable[:_SAMPLES]]
    streams = list(source.streams([ids[:-1] for ids, _ in chosen]))
    if source.kind != "transformers":  # There, jspec picks the layers itself.
        tokens, stream = np.concatenate([ids[:-1] for ids, _ in chosen]), np.concatenate(streams).astype(np.float32)
        embedded = np.concatenate([source.embedded(ids[:-1]) for ids, _ in chosen])
        _check_first_layer(source, stream, embedded)
        _check_order(source, stream, embedded)
        if len({*tokens}) > 3:
            _check_not_normalised(source, stream)
    source.check_logits(chosen[0][0][:-1])
    if source.kind == "stored":  # The others have just shown their own next tokens, which is a sharper test.
        _check_likelihood(source, chosen, streams)


def check_greedy(source: OutsideSource, prompt: list[int], reply: list[int]) -> None:
    """A sampled reply would give a wrong figure for greedy decoding."""
    stream = next(source.streams([(prompt + reply)[:-1]]))[len(prompt) - 1 :]
    pairs = zip(source.logits(stream), reply, strict=True)
    wrong = sum(logits.max() - logits[token] > NEAR_TIE for logits, token in pairs)
    require(
        wrong <= len(reply) // 50,
        f"{wrong} of the {len(reply)} tokens of a stored reply are not the likeliest by its last hidden states. Replay "
        f"needs greedy replies of {source.target.origin.name}, with states at the layer id {source.layers[-1]}.",
    )


def _check_first_layer(source: OutsideSource, stream: np.ndarray, embedded: np.ndarray) -> None:
    """Layer 0's input is the embedding, times a constant in some families, and no other layer's is."""
    for column, layer in enumerate(source.layers):
        is_embedding = _similarity(stream[:, column], embedded) > 0.9999
        require(
            is_embedding == (layer == 0),
            f"The states for layer {layer} are {'' if is_embedding else 'not '}the target's embeddings. {_WAY_OUT}",
        )


def _check_order(source: OutsideSource, stream: np.ndarray, embedded: np.ndarray) -> None:
    """The residual stream grows, leaves the embedding and nears its last value. One sign may fail, but not all."""
    signs = [
        (np.median(np.linalg.norm(one, axis=-1)), -_similarity(one, embedded), _similarity(one, stream[:, -1]))
        for one in stream.swapaxes(0, 1)[:-1]
    ]
    for (layer, earlier), (next_layer, later) in itertools.combinations(zip(source.layers, signs, strict=False), 2):
        require(
            not np.greater(earlier, later).all(),
            f"The states for layer {layer} look deeper than those for layer {next_layer}. They must be in rising "
            "order, as vLLM writes them.",
        )


def _check_not_normalised(source: OutsideSource, stream: np.ndarray) -> None:
    """Once its gain and bias are undone, the final norm's output has the same length at every token."""
    gain, bias = np.asarray(source.target.final_gain), getattr(source.target.norm, "bias", None)
    unbiased = stream if bias is None else stream - np.asarray(bias[...], np.float32)
    is_usable = np.abs(gain) > 1e-3 * np.abs(gain).max()
    lengths = np.linalg.norm(unbiased[..., is_usable] / gain[is_usable], axis=-1)
    for layer, (shortest, longest) in zip(source.layers, np.percentile(lengths, (5, 95), axis=0).T, strict=True):
        require(
            layer == 0 or longest > 1.02 * shortest,
            f"The states for layer {layer} have been through the final norm, which jspec would apply again. Store them "
            "before it, as vLLM does. The last of transformers' hidden_states is after it.",
        )


def _check_likelihood(source: OutsideSource, samples: list[tuple[np.ndarray, int]], streams: list[np.ndarray]) -> None:
    surprises = [
        np.logaddexp.reduce(logits) - logits[token]
        for (ids, start), stream in zip(samples, streams, strict=True)
        for logits, token in zip(source.logits(stream[start - 1 :]), ids[start:], strict=True)
    ]
    require(
        np.mean(surprises) < _MOST_SURPRISE,
        f"By the last hidden states, the replies' own tokens are unlikely ({np.mean(surprises):.1f} nats each). They "
        f"must be those of {source.target.origin.name}, at the layer id {source.layers[-1]}. {_WAY_OUT}",
    )


def _similarity(first: np.ndarray, second: np.ndarray) -> float:
    """The median cosine, over tokens."""
    lengths = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return float(np.median((first * second).sum(axis=-1) / np.maximum(lengths, 1e-30)))
