import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.span_attention import span_attention
from tests.support.kernels import BACK_ENDS, skip_unless_supported


def by_autodiff(queries, keys, values, first, last):
    slots = np.arange(keys.shape[2])
    visible = (first[:, None, :, None] <= slots) & (slots <= last[:, None, :, None])
    scores = jnp.where(visible, queries @ keys.swapaxes(2, 3), -jnp.inf)
    return jax.nn.softmax(scores) @ values, jax.nn.logsumexp(scores, axis=-1)


@pytest.mark.parametrize(
    ("kernel", "dtype", "size", "value_size"),
    [
        *((*back_end, 80, 64) for back_end in BACK_ENDS),
        ("pallas", "float32", 20, 28),
        ("mosaic", "bfloat16", 256, 256),
        ("mosaic", "bfloat16", 576, 512),  # It hands this size to Triton.
    ],
)
def test_outputs_and_gradients(kernel, dtype, size, value_size, capfd):
    skip_unless_supported(kernel, size, dtype)
    rng, tolerance, heads = np.random.default_rng(0), {"float32": 1e-4, "bfloat16": 0.1}[dtype], 1 + (size < 256)
    shapes = [(2, heads, *own) for own in ((70, size), (150, size), (150, value_size), (70, value_size), (70,))]
    *operands, d_out, d_lse = (1.4 * size**-0.25 * rng.normal(size=shape).astype("f4") for shape in shapes)
    last = np.sort(rng.integers(0, 150, (2, 70))).astype("i4")
    first = (last - rng.integers(0, 90, (2, 70))).clip(0).astype("i4")

    def everything(attend, dtype):
        results, pull_back = jax.vjp(attend, *(jnp.asarray(array, dtype) for array in operands))
        return *results, *pull_back((d_out.astype(dtype), d_lse))

    found = jax.jit(
        lambda: everything(lambda *arrays: span_attention(*arrays, first, last, kernel), jnp.dtype(dtype))
    )()
    expected = jax.jit(lambda: everything(lambda *arrays: by_autodiff(*arrays, first, last), jnp.float32))()
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.asarray(one, np.float32), other, atol=tolerance)
    assert "RACE" not in capfd.readouterr().out
