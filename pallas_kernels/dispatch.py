"""What the kernels share: the choice of back end, and the precision of their products."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

Kernel = Literal["xla", "pallas"]


def precision_for(dtype: DTypeLike) -> lax.Precision | None:
    """Full precision for float32, which a GPU would otherwise round to TF32."""
    return lax.Precision.HIGHEST if jnp.dtype(dtype) == jnp.float32 else None


def run_pallas(kernel: Callable[..., Any], *args: Any) -> Any:
    """Interpret `kernel` on a CPU and compile it elsewhere.

    The choice is made when lowering, so a machine with no GPU can still lower for CUDA.
    """
    return lax.platform_dependent(*args, cpu=partial(kernel, interpret=True), default=partial(kernel, interpret=False))
