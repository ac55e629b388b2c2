"""What the kernels share: the choice of back end, and the precision of their products."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

Kernel = Literal["xla", "pallas", "mosaic"]  # "pallas" is Pallas's Triton back end, and "mosaic" its Mosaic GPU one.

# A finite stand-in for minus infinity, so that a range with no visible key gives no NaN.
MASKED = -1e30


def precision_for(dtype: DTypeLike) -> lax.Precision | None:
    """Full precision for float32, which a GPU would otherwise round to TF32."""
    return lax.Precision.HIGHEST if jnp.dtype(dtype) == jnp.float32 else None


def unmet_need(kernel: Kernel, head_size: int, dtype: DTypeLike) -> str | None:
    """What a back end needs that this model or this JAX lacks, if anything."""
    if kernel == "pallas" and (head_size < 16 or head_size.bit_count() > 1):
        return f"a head size that is a power of two from 16, not {head_size}"
    if kernel == "mosaic" and head_size not in (64, 128):
        return f"a head size of 64 or 128, not {head_size}"
    if kernel == "mosaic" and jnp.dtype(dtype) != jnp.bfloat16:
        return "bfloat16, since Hopper's tensor cores round float32"
    if kernel == "mosaic" and jax.__version_info__ < (0, 11, 2):
        return f"JAX 0.11.2 or newer, not {jax.__version__}"
    return None


def plgpu() -> Any:
    """Mosaic GPU, which is slow to import."""
    return importlib.import_module("jax.experimental.pallas.mosaic_gpu")


def mosaic_kernel(
    body: Callable[..., None], grid: Mapping[str, int], scratch: Any, results: Any, interpret: bool
) -> Any:
    return plgpu().kernel(
        body,
        out_type=results,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu().CompilerParams(approx_math=True),
        interpret=plgpu().InterpretGPUParams(detect_races=True) if interpret else None,
    )


def on_cpu() -> bool:
    """Whether the code being traced is for a CPU. An abstract mesh can name a GPU that is not there."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (jax.default_backend() if device is None else device.platform) == "cpu"
