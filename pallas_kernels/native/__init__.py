"""The C++ back end for CPUs: its library, and how to call an operation in it. See docs/cpu.md."""

import ctypes
import shutil
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.common import on_cpu
from pallas_kernels.half_width import is_half
from pallas_kernels.native.build import FOLDER, compiler, library_name

TARGET = "jspec_native"  # XLA's name for the one handler of all operations.


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(FOLDER / library_name()))
    library.vector_path.restype = ctypes.c_char_p
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.handler), platform="cpu")
    return library


@cache
def missing() -> str | None:
    """What the back end needs and lacks here. If it lacks nothing, XLA can call it from now on."""
    if not (FOLDER / library_name()).exists():
        rebuild = f"run `python {FOLDER / 'build.py'}`"
        if not shutil.which(compiler()[0]):
            return f"a C++ compiler: install GCC 12 or Clang 14, or newer, and {rebuild}"
        state = "was built from other sources" if any(FOLDER.glob("library-*.so")) else "is not built"
        return f"its library, which {state}: {rebuild}"
    try:
        _library()
    except OSError as error:
        return f"a library that loads here ({error}): delete it, and run `python {FOLDER / 'build.py'}`"
    return None


def available() -> bool:
    return missing() is None


def can_run(*arrays: jax.Array) -> bool:
    """Whether the code being traced can give the C++ these arrays: float32 or half-width, and not empty.

    XLA cannot split a custom call over a mesh, so arrays on one must be inside a `shard_map`.
    """
    return on_cpu() and all(map(_suits, arrays)) and available()


def _suits(array: jax.Array) -> bool:
    mesh = jax.typeof(array).sharding.mesh
    is_whole = all(mesh.shape[axis] == 1 or axis in mesh.manual_axes for axis in mesh.axis_names)
    return (array.dtype == np.float32 or is_half(array)) and array.size > 0 and is_whole


def or_reference(in_cpp: Callable[..., Any] | None, reference: Callable[..., Any], *arrays: jax.Array) -> Any:
    """`in_cpp(*arrays)` where that can run, and otherwise the `reference`, which also gives the derivatives.

    The first array may have any leading axes, so `vmap` over it alone stays one call.
    """
    if in_cpp is None or not can_run(*arrays):
        return reference(*arrays)

    def batched(_: int, is_mapped: list[bool], *own: jax.Array) -> tuple[Any, Any]:
        in_xla = jax.vmap(reference, [0 if one else None for one in is_mapped])
        results = (in_xla if any(is_mapped[1:]) else batchable)(*own)
        return results, jax.tree.map(lambda _: True, results)

    batchable = jax.custom_batching.custom_vmap(lambda *own: in_cpp(*own))
    batchable.def_vmap(batched)
    run = jax.custom_jvp(lambda *own: batchable(*own))
    run.defjvp(lambda primals, tangents: jax.jvp(reference, primals, tangents))
    return run(*arrays)


def vector_path() -> str:
    """The instruction set that was chosen for this processor."""
    return _library().vector_path().decode()


def check_shapes(**pairs: tuple[jax.Array, tuple[int, ...]]) -> None:
    """Each array against the shape that it must have, since the C++ would read past its end."""
    for name, (array, shape) in pairs.items():
        if array.shape != shape:
            raise TypeError(f"The shape of {name} must be {shape}, not {array.shape}.")


def like(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def integers(*arrays: Any) -> list[jax.Array]:
    return [jnp.asarray(array, jnp.int32) for array in arrays]


def call(
    operation: str, results: Any, *arguments: jax.Array, aliases: Mapping[int, int] | None = None, **numbers: float
) -> Any:
    """Arrays of the shapes in `results`. `aliases` maps an argument to the result that is written in its place."""
    if any(
        is_half(array) and not (operation.endswith("product") and index == 1) for index, array in enumerate(arguments)
    ):
        raise TypeError(f"Only a product's weights may be half-width, and {operation} was given another such array.")
    _library()
    run = jax.ffi.ffi_call(TARGET, results, vmap_method="sequential", input_output_aliases=dict(aliases or {}))
    return run(*arguments, operation=operation, **{name: np.float64(value) for name, value in numbers.items()})
