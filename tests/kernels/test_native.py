"""The C++ back end among JAX's transformations, in threads, and without its library."""

import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jspec.common.errors import JspecError
from jspec.devices.kernels import resolve_kernel
from jspec.workflows.doctor import describe_install
from pallas_kernels import native
from pallas_kernels.native import build
from pallas_kernels.product import product
from pallas_kernels.tokenwise import reference, rms_norm, swiglu
from pallas_kernels.top_k import argmax, top
from tests.support.kernels import described_target

RANDOM = np.random.default_rng(0)
X, NARROW = RANDOM.normal(size=(2, 4, 8)).astype(np.float32), RANDOM.normal(size=(2, 6, 8)).astype(jnp.bfloat16)
HALF, WIDE = NARROW.view(np.uint16), NARROW.astype(np.float32)


def is_native(function, *arguments):
    return native.TARGET in jax.jit(function).lower(*arguments).as_text()


@pytest.mark.parametrize(
    ("axes", "formula"), [((0, None), "bri,goi->brgo"), ((0, 0), "bri,boi->bro"), ((None, 0), "bri,goi->gbro")]
)
def test_a_product_under_vmap(axes, formula):
    batched = jax.vmap(product, axes)
    assert is_native(batched, X, HALF)
    np.testing.assert_allclose(jax.jit(batched)(X, HALF), np.einsum(formula, X, WIDE), atol=1e-5)


def test_derivatives_and_vmap_agree_with_the_reference():
    def gradients(multiply, norm, gate, argnums):
        def loss(x, gain, weight):
            return jax.vmap(lambda row: gate(multiply(norm(row, gain, 0.1), weight)).sum())(x).var()

        return jax.jit(jax.value_and_grad(loss, argnums))

    def in_xla(x, weight):
        return jnp.tensordot(x, weight, (-1, -1))

    expected = jax.tree.leaves(gradients(in_xla, reference.rms_norm, reference.swiglu, (0, 1, 2))(X, X[0, 0], WIDE))
    for weight, argnums in ((WIDE, (0, 1, 2)), (HALF, (0, 1))):
        found = jax.tree.leaves(gradients(product, rms_norm, swiglu, argnums)(X, X[0, 0], weight))
        for own, other in zip(found, expected, strict=False):
            np.testing.assert_allclose(own, other, rtol=1e-4, atol=1e-3)


def test_the_top_under_vmap_and_grad():
    def weighted(find):
        return jax.vmap(lambda rows: find(rows, 3)[0] @ np.float32([1, 2, 3]))

    assert is_native(weighted(top), X) and is_native(jax.vmap(argmax), X)
    np.testing.assert_array_equal(jax.vmap(argmax, 1)(X), X.argmax(axis=-1).T)
    found, expected = (jax.jit(jax.grad(lambda x, f=f: weighted(f)(x).sum()))(X) for f in (top, jax.lax.top_k))
    np.testing.assert_array_equal(found, expected)


def test_on_a_mesh_only_a_devices_own_part_goes_to_the_library():
    mesh, split = Mesh(np.array(jax.devices()[:2]), ("model",)), PartitionSpec("model")
    per_device = jax.shard_map(
        product, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=PartitionSpec(None, None, "model")
    )
    weight = jax.device_put(HALF, NamedSharding(mesh, split))
    assert is_native(per_device, X, weight) and not is_native(product, X, weight)
    for function in (per_device, product):
        np.testing.assert_allclose(jax.jit(function)(X, weight), np.einsum("bri,goi->brgo", X, WIDE), atol=1e-5)


def test_more_callers_than_threads_all_finish_with_the_same_bits():
    x, weight = RANDOM.normal(size=(5, 256)).astype(np.float32), RANDOM.normal(size=(256, 256)).astype(np.float32) / 16
    chain = jax.jit(lambda x, weight: jax.lax.fori_loop(0, 50, lambda _, x: product(x, weight), x))
    with ThreadPoolExecutor(8) as callers:
        found = list(callers.map(lambda _: np.asarray(chain(x, weight)), range(32)))
    assert all(np.array_equal(one, found[0]) for one in found)
    np.testing.assert_allclose(found[0], x @ np.linalg.matrix_power(weight.T.astype(float), 50), atol=1e-3)


def test_shapes_that_do_not_fit_never_reach_the_library():
    with pytest.raises(TypeError, match="do not fit"):
        product(X, HALF[..., :-1])


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A copy of the sources and the library, which the back end then looks at."""
    folder = Path(shutil.copytree(build.FOLDER, tmp_path / "native"))
    monkeypatch.setattr(build, "FOLDER", folder)
    monkeypatch.setattr(native, "FOLDER", folder)
    native.missing.cache_clear()
    yield folder
    native.missing.cache_clear()


def test_a_library_from_other_sources_is_not_used_and_the_user_is_told(checkout, capsys):
    target = described_target()
    target.dtype = jnp.dtype("float32")
    with (checkout / "product.h").open("a") as source:
        source.write("\n")
    assert resolve_kernel("auto", target) == "xla" and "built from other sources" in capsys.readouterr().err
    assert not is_native(lambda *own: product(*own), X, HALF)
    with pytest.raises(JspecError, match=r"build\.py"):
        resolve_kernel("native", target)


def test_the_doctor_asks_for_a_compiler(checkout, monkeypatch):
    (checkout / build.library_name()).unlink()
    assert "is not built" in describe_install()
    native.missing.cache_clear()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "lacks 'native'" in describe_install() and "a C++ compiler" in describe_install()


def test_the_copy_of_xlas_header_is_that_of_the_oldest_jaxlib():
    if jax.__version__ != "0.10.2":
        pytest.skip("XLA keeps its binary interface, but a newer header has more in it")
    assert (build.FOLDER / "xla/c_api.h").read_bytes() == Path(
        jax.ffi.include_dir(), "xla/ffi/api/c_api.h"
    ).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(("processor", "path"), [("Nehalem", "portable"), ("Haswell", "avx2")])
def test_an_older_processor_gets_a_path_that_it_can_run(processor, path):
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-user on x86-64")
    code = "import ctypes as c, sys; f = c.CDLL(sys.argv[1]).vector_path; f.restype = c.c_char_p; print(f().decode())"
    command = "qemu-x86_64", "-cpu", processor, sys.executable, "-S", "-c", code, build.FOLDER / build.library_name()
    assert subprocess.run(command, capture_output=True, text=True, env={}).stdout.strip() == path
