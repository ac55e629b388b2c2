"""First weights with which a block head's mask tokens already see the root and the end of the context.

All mask tokens are alike, so a new head must learn where to look before it can learn anything else. In the first
layer, a third of the heads start out attending to the root, and another third to the latest context.
"""

import jax.numpy as jnp
import numpy as np

from jspec.models.layers import Attention

_WIRED_GAIN = 8.0  # Against the random weights, which stay so that these heads can learn more.
_RECENCY_RANGE = 300  # RoPE's channels that turn within about this many tokens tell near from far.


def wire_block(fc: np.ndarray, attention: Attention, embeddings: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Change `attention`, and return the new `fc`, whose first tap must be the embedding, scaled to unit size."""
    config, size = attention.config, len(mask)
    width, third = config.head_size, config.heads // 3
    normed, mask = (x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True)) for x in (embeddings, mask))

    # Two readings of a token: one is about 1 for every token, and the other is 1 for all but the mask, which has -1.
    gram = normed.T @ normed / len(normed) + np.outer(mask, mask) + 1e-2 * np.eye(size)
    is_token, is_root = (np.linalg.solve(gram, normed.mean(axis=0) + sign * mask) for sign in (1, -1))
    # The context is marked in the direction that embeddings use least, and gives 0 for both readings.
    basis = np.linalg.qr(np.stack([is_token, is_root, np.linalg.eigh(gram)[1][:, 0]], axis=1))[0]
    mark = basis[:, 2]
    fc = 0.3 * fc + np.eye(size, fc.shape[1], fc.shape[1] - size)
    fc -= basis @ (basis.T @ fc)
    fc[:, :size] += 0.3 * np.sqrt(size) * np.outer(mark, is_token)
    is_context = mark / (0.3 * np.sqrt(size))

    half = np.arange(width // 2)
    frequencies = config.rope.theta ** (-half / len(half))
    slowest = np.eye(width)[width // 2 - 1]  # A match here holds at any distance.
    recency = np.r_[frequencies > 1 / _RECENCY_RANGE, np.zeros(len(half))]
    linears = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
    queries, keys, values, outputs = (np.array(linear.weight[...], np.float32) for linear in linears)
    for head in range(2 * third):
        rows = slice(head * width, (head + 1) * width)
        channels, key = (slowest, is_root - is_context) if head < third else (recency, is_context - is_token)
        channels = _WIRED_GAIN * channels / np.linalg.norm(channels) * np.sqrt(width) / 4
        queries[rows] += np.outer(channels, is_token)
        keys[rows] += np.outer(channels, key)
        outputs[:, rows] = values[rows].T  # What the head reads passes on into the slot.
    for linear, weight in zip(linears, (queries, keys, values, outputs), strict=True):
        linear.weight[...] = jnp.asarray(weight, jnp.float32)
    return fc.astype(np.float32)
