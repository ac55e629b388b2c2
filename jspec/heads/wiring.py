"""First weights that give an EAGLE-3 head two skills which short runs are slow to find.

Its layer sees the newest token only through attention, so a third of the heads start out attending to
their own position. Another third start as induction heads: they look for earlier places where the
newest token stood, and raise the logit of the token that followed it there.
"""

import jax.numpy as jnp
import numpy as np

from jspec.models.layers import Attention

_CODE = 32  # Channels of the hidden state that hold a code for the token whose features it was made from.
_SELF_GAIN = 2.0
_MATCH_SCORE = 10.0  # Enough for one match to outweigh hundreds of other keys.
_COPY_LOGIT = 3.0
_RIDGE = 1e-3


def wire(fc: np.ndarray, attention: Attention, embeddings: np.ndarray, output_rows: np.ndarray) -> np.ndarray:
    """Change `attention`, and return the new `fc`, which takes its first tap for the embedding, scaled to unit size.

    `embeddings` are those of the draft vocabulary. `output_rows` turn the normalised state into its logits.
    """
    config, size = attention.config, embeddings.shape[1]
    width, third = config.head_size, min(config.heads // 3, (size - 1) // config.head_size)
    linears = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
    queries, keys, values, outputs = (np.array(linear.weight[...], np.float32) for linear in linears)

    own = slice(0, third * width)
    keys[own] = queries[own] = _SELF_GAIN * queries[own]

    # Whitened components tell tokens apart best. The first is what all of them share.
    normed = _unit_size(embeddings)
    variances, directions = np.linalg.eigh(normed.T @ normed / len(normed))
    kept = slice(-2, -2 - third * width, -1)
    whiten = (directions[:, kept] / np.sqrt(variances[kept])).T
    channels = _code_channels(attention)
    code = np.linalg.qr(np.random.default_rng(0).normal(size=(len(whiten), channels)))[0].T @ whiten
    fc = np.array(fc)
    fc[:channels] = np.pad(code, ((0, 0), (0, fc.shape[1] - size)))

    # RoPE turns each half's last channels most slowly, so a match there holds at any distance.
    slowest = np.r_[(width - channels) // 2 : width // 2, width - channels // 2 : width]
    gain = np.sqrt(_MATCH_SCORE * np.sqrt(width) / channels)
    for head in range(third, 2 * third):
        queries[head * width + slowest] = gain * np.pad(code, ((0, 0), (0, size)))
        keys[head * width + slowest] = gain * np.eye(channels, 2 * size, size)
    copying = slice(third * width, 2 * third * width)
    values[copying] = np.pad(whiten, ((0, 0), (0, size)))
    # The change of state whose logits come closest to each whitened component.
    wanted = normed @ whiten.T * _COPY_LOGIT / len(whiten)
    gram = output_rows.T @ output_rows
    outputs[:, copying] = np.linalg.solve(gram + 0.1 * np.median(np.diag(gram)) * np.eye(size), output_rows.T @ wanted)

    for linear, weight in zip(linears, (queries, keys, values, outputs), strict=True):
        linear.weight[...] = jnp.asarray(weight, jnp.float32)
    return fc


def read_code_from_tap(fc: np.ndarray, attention: Attention, tap: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    """`fc` from `wire`, for a first tap that is not the embedding, which SGLang and EAGLE's own code cannot give.

    An early layer's input still tells which token it was made from. So the code is fitted by least squares, to the
    `tap` [T, H] and the `embeddings` [T, H] of some real tokens.
    """
    fc, channels, size = np.array(fc), _code_channels(attention), embeddings.shape[1]
    wanted = _unit_size(embeddings) @ fc[:channels, :size].T
    gram = (tap.T @ tap).astype(np.float64)
    fit = np.linalg.solve(gram + _RIDGE * np.diag(np.diag(gram) + 1), tap.T @ wanted)
    # Least squares shrinks what it cannot explain, and a match must keep its score.
    fc[:channels, :size] = fit.T * np.sum(wanted**2) / np.sum(wanted * (tap @ fit))
    return fc


def _code_channels(attention: Attention) -> int:
    return min(_CODE, attention.config.head_size // 2)


def _unit_size(embeddings: np.ndarray) -> np.ndarray:
    return embeddings / np.sqrt(np.mean(embeddings**2, axis=1, keepdims=True))
