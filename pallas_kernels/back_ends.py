"""The table of back ends: their order, what each needs, and which operations it has."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType, ModuleType
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels import native

# "native" is the C++ for CPUs, "pallas" is Pallas's Triton back end, and "mosaic" its Mosaic GPU one.
Kernel = Literal["xla", "native", "pallas", "mosaic"]
Operation = Literal["tree_attention", "gather_path", "span_attention", "top_k", "grouped_product"]


@dataclass(frozen=True)
class BackEnd:
    module: str  # Its file in each operation's package.
    missing: Callable[[], str | None] = lambda: None  # What this install lacks for it.
    generations: range | None = None  # NVIDIA's major compute capabilities. None is any device.
    cards: str = ""  # Those generations, in words.
    head_sizes: tuple[int, ...] | None = None
    dtypes: tuple[str, ...] | None = None
    lacks: tuple[Operation, ...] = ()
    largest_heads: Mapping[str, int] = field(default_factory=dict)  # For each dtype that has a limit.
    lacks_above: Mapping[Operation, int] = field(default_factory=dict)  # Operations that it has up to a head size.


def _without_mosaic() -> str | None:
    return None if jax.__version_info__ >= (0, 11, 2) else f"JAX 0.11.2 or newer, not {jax.__version__}"


def _without_triton() -> str | None:
    return None if jax.__version_info__ < (0, 12, 2) else f"a JAX older than 0.12.2, not {jax.__version__}"


# In order of preference. Mosaic GPU takes no float32, which Hopper's tensor cores would round.
BACK_ENDS: Mapping[Kernel, BackEnd] = MappingProxyType(
    {
        "mosaic": BackEnd(
            "mosaic",
            _without_mosaic,
            generations=range(9, 10),
            cards="a Hopper GPU",
            head_sizes=(64, 80, 96, 128, 256, 512, 576),
            dtypes=("bfloat16",),
            lacks=("top_k", "grouped_product"),
            lacks_above={"span_attention": 256},  # Its gradient holds six blocks in shared memory.
        ),
        "pallas": BackEnd(
            "triton",
            _without_triton,
            generations=range(8, 100),
            cards="an NVIDIA GPU from Ampere on",
            largest_heads={"bfloat16": 576, "float32": 256},
        ),
        "native": BackEnd("native", native.missing, range(0), "a CPU", dtypes=("float32",)),
        "xla": BackEnd("reference"),
    }
)
GPU_KERNELS = tuple(name for name, back_end in BACK_ENDS.items() if back_end.generations)


def unmet_need(kernel: Kernel, head_size: int, dtype: DTypeLike, generation: int | None = None) -> str | None:
    """What a back end needs that this model, card or JAX lacks. With no `generation`, a CPU interprets it."""
    back_end = BACK_ENDS[kernel]
    if generation is not None and back_end.generations is not None and generation not in back_end.generations:
        return back_end.cards
    if back_end.head_sizes and head_size not in back_end.head_sizes:
        return f"a head size of {' or '.join(map(str, back_end.head_sizes))}, not {head_size}"
    if back_end.dtypes and jnp.dtype(dtype).name not in back_end.dtypes:
        return f"{' or '.join(back_end.dtypes)}, not {jnp.dtype(dtype).name}"
    if head_size > (largest := back_end.largest_heads.get(jnp.dtype(dtype).name, head_size)):
        return f"a head size of at most {largest} in {jnp.dtype(dtype).name}, not {head_size}"
    return back_end.missing()


def fastest_for(generation: int) -> Kernel:
    """The first back end that a card can run, whatever this JAX has."""
    return next(name for name, one in BACK_ENDS.items() if one.generations is None or generation in one.generations)


def name_in_identity(kernel: Kernel) -> Kernel:
    """The C++ and XLA both sum in float32, and differ as two CPUs do. So what one has stored serves the other."""
    return "xla" if kernel == "native" else kernel


def back_end_for(operation: Operation, kernel: Kernel, head_size: int = 0) -> Kernel:
    """`kernel` if it has the operation, or else the next in order that has it and that this JAX supports."""
    later = GPU_KERNELS[GPU_KERNELS.index(kernel) + 1 :] if kernel in GPU_KERNELS else ()
    names: tuple[Kernel, ...] = (kernel, *(name for name in later if not BACK_ENDS[name].missing()), "xla")
    having = (name for name in names if operation not in BACK_ENDS[name].lacks)
    return next(name for name in having if head_size <= BACK_ENDS[name].lacks_above.get(operation, head_size))


def implementation(operation: Operation, kernel: Kernel, head_size: int = 0) -> ModuleType:
    """Imported on first use, since Pallas is slow to import and a given JAX may lack a back end."""
    back_end = BACK_ENDS[back_end_for(operation, kernel, head_size)]
    return importlib.import_module(f"pallas_kernels.{operation}.{back_end.module}")
