"""What every back end shares."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

# A finite stand-in for minus infinity, so that a range with no visible key gives no NaN.
MASKED = -1e30
PAGE = 64  # Slots in a page of the cache. Hopper's matrix instruction takes 64 keys, and a block lies in one page.


class HeadShape(NamedTuple):
    """The heads of one attention layer. A slot of its cache has `width` entries for each KV head: the key is the first
    `key_size` of them and the value the last `value_size`. In latent attention the two overlap.
    """

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    width: int

    @classmethod
    def plain(cls, heads: int, kv_heads: int, size: int) -> "HeadShape":
        """Keys and values of one size, side by side."""
        return cls(heads, kv_heads, size, size, 2 * size)


def precision_for(dtype: DTypeLike) -> lax.Precision | None:
    """Full precision for float32, which a GPU would otherwise round to TF32."""
    return lax.Precision.HIGHEST if jnp.dtype(dtype) == jnp.float32 else None


def dot(first: jax.Array, second: jax.Array) -> jax.Array:
    """A matrix product in the dtype of `second`, which is summed and returned in float32."""
    precision = precision_for(second.dtype)
    return jnp.dot(first.astype(second.dtype), second, precision=precision, preferred_element_type=jnp.float32)


def on_cpu() -> bool:
    """Whether the code being traced is for a CPU. An abstract mesh can name a GPU that is not there."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (jax.default_backend() if device is None else device.platform) == "cpu"


def power_of_2_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


def column_pieces(size: int) -> list[tuple[int, int]]:
    """`size` columns as the start and count of one or two pieces, of which the last is the larger.

    Triton pads what it multiplies to a power of two, which would make 1,024 of 576. In pieces, that is 64 and 512.
    """
    rest = size - (1 << size.bit_length() - 1)
    return [(0, rest), (rest, size - rest)] if 16 <= rest == power_of_2_from(rest) else [(0, size)]


def triton_width(count: int) -> int:
    """The least size that holds `count` columns, and that Triton can multiply."""
    return max(16, power_of_2_from(count))


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
