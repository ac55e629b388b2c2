"""What every back end shares."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

# A finite stand-in for minus infinity, so that a range with no visible key gives no NaN.
MASKED = -1e30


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


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
