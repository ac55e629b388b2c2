from types import SimpleNamespace

import jax.numpy as jnp
import pytest

from pallas_kernels.back_ends import unmet_need


def skip_unless_supported(kernel, head_size, dtype):
    if need := unmet_need(kernel, head_size, dtype):
        pytest.skip(f"{kernel} needs {need}; `make test-cuda` has a JAX that is new enough")


# Mosaic GPU takes only bfloat16.
BACK_ENDS = [
    *((kernel, dtype) for kernel in ("xla", "pallas") for dtype in ("float32", "bfloat16")),
    ("mosaic", "bfloat16"),
]


def described_target(mesh=None):
    """All that the choice of a kernel reads of a target."""
    layer = SimpleNamespace(heads=1, kv_heads=1, head_size=64)
    return SimpleNamespace(layer_config=layer, dtype=jnp.dtype("bfloat16"), mesh=mesh)
